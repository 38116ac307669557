"""`python -m chainer_det`."""

from chainer_det.commands import main

if __name__ == "__main__":
    raise SystemExit(main())
