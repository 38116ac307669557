"""Which arrays the replacements can compute on, and what they return."""

from types import NotImplementedType

from chainer_det.kernels.cpu.arrays import is_cpu_float32
from chainer_det.structures.boxes import Array

Inputs = tuple[Array, ...]
Outputs = tuple[Array, ...] | NotImplementedType

ALL_BUT_CHANNELS = (0, 2, 3)


def supported(*arrays: Array | None) -> bool:
    """Whether each is a float32 NumPy array with an axis and a value. None is an absent input."""
    return is_cpu_float32(*arrays) and all(a is None or (a.ndim and a.size) for a in arrays)
