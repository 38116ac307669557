"""The same as `chainer-det eval`."""

import sys

from chainer_det.commands import main

if __name__ == "__main__":
    sys.exit(main(["eval", *sys.argv[1:]]))
