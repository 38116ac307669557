"""The same as `chainer-det train`."""

import sys

from chainer_det.commands import main

if __name__ == "__main__":
    sys.argv.insert(1, "train")
    sys.exit(main())
