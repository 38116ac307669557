"""Operations on many arrays at once, on any device. On a GPU each is one launch or one wait."""

import math
from collections.abc import Sequence

import numpy as np
from chainer.backends import cuda
from chainer.types import NdArray

from chainer_det.kernels.cpu import elementwise
from chainer_det.kernels.gpu import many
from chainer_det.kernels.plug import uses_fast_kernels


def approach(pairs: Sequence[tuple[NdArray, NdArray]], rate: float) -> None:
    """Move each pair's first array by this share of the way to its second."""
    if _in_one_launch([array for pair in pairs for array in pair]):
        many.approach(pairs, [(rate,)] * len(pairs))
    else:
        for average, target in pairs:
            elementwise.approach(average, target, rate)


def divide(arrays: Sequence[NdArray], divisor: float) -> None:
    if _in_one_launch(arrays):
        many.scale([(array,) for array in arrays], shared=np.float32(1 / divisor))
    else:
        for array in arrays:
            array /= divisor


def all_finite(arrays: Sequence[NdArray]) -> bool:
    """Zero times infinity is NaN."""
    if _in_one_launch(arrays):
        return not math.isnan(many.times_zero([(array,) for array in arrays]).sum())
    return not math.isnan(sum((array * 0).sum() for array in arrays))


def to_floats(values: Sequence[NdArray | float]) -> list[float]:
    """Numbers, and arrays of one value."""
    on_gpu = [value for value in values if isinstance(value, cuda.ndarray)]
    read = iter(cuda.cupy.stack([a.reshape(()) for a in on_gpu]).tolist() if on_gpu else ())
    return [float(next(read) if isinstance(value, cuda.ndarray) else value) for value in values]


def _in_one_launch(arrays: Sequence[NdArray]) -> bool:
    return uses_fast_kernels() and many.can_take(arrays)
