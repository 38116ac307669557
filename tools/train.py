"""The same as `chainer-det train`."""

import sys

from chainer_det.commands import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
