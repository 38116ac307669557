"""The same as `chainer-det predict`."""

import sys

from chainer_det.commands import main

if __name__ == "__main__":
    sys.argv.insert(1, "predict")
    sys.exit(main())
