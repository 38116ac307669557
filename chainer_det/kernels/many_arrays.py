"""Operations on many arrays at once, on any device. Each is one call, launch or wait."""

import math
from collections.abc import Sequence
from types import ModuleType

from chainer.backends import cuda
from chainer.types import NdArray

from chainer_det.kernels.optimizers import operations_for
from chainer_det.kernels.plug import uses_fast_kernels


def approach(pairs: Sequence[tuple[NdArray, NdArray]], rate: float) -> None:
    """Move each pair's first array by this share of the way to its second."""
    if many := _operations_for([array for pair in pairs for array in pair]):
        many.approach(pairs, shared=rate)
    else:
        for average, target in pairs:
            average += rate * (target - average)


def divide(arrays: Sequence[NdArray], divisor: float) -> None:
    if many := _operations_for(arrays):
        many.scale([(array,) for array in arrays], shared=1 / divisor)
    else:
        for array in arrays:
            array /= divisor


def all_finite(arrays: Sequence[NdArray]) -> bool:
    """Zero times infinity is NaN."""
    if many := _operations_for(arrays):
        return not math.isnan(many.square([(array,) for array in arrays], shared=0).sum())
    return not math.isnan(sum((array * 0).sum() for array in arrays))


def to_floats(values: Sequence[NdArray | float]) -> list[float]:
    """Numbers, and arrays of one value."""
    on_gpu = [value for value in values if isinstance(value, cuda.ndarray)]
    read = iter(cuda.cupy.stack([a.reshape(()) for a in on_gpu]).tolist() if on_gpu else ())
    return [float(next(read) if isinstance(value, cuda.ndarray) else value) for value in values]


def _operations_for(arrays: Sequence[NdArray]) -> ModuleType | None:
    return operations_for(arrays) if uses_fast_kernels() else None
