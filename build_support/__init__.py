"""Build-time code: fetches Chainer and ChainerCV and mends them for the wheel."""
