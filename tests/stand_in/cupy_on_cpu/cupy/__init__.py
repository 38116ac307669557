"""A strict stand-in for CuPy 14 that computes on the CPU. See tests/stand_in/README.md."""

# ruff: noqa: F401, F403

from collections.abc import Callable
from typing import Any

from numpy import (
    bool_,
    dtype,
    finfo,
    float16,
    float32,
    float64,
    iinfo,
    inf,
    int8,
    int16,
    int32,
    int64,
    nan,
    newaxis,
    pi,
    uint8,
    uint16,
    uint32,
    uint64,
)

from cupy import cuda, ledger, lib, linalg, random, testing
from cupy._array import array, ndarray, ufunc
from cupy._kernels import ElementwiseKernel, RawKernel, ReductionKernel
from cupy._routines import *
from cupy._util import clear_memo, memoize

__version__ = "14.2.0"

_UFUNCS = """
    abs absolute add arccos arcsin arctan arctan2 bitwise_and bitwise_or bitwise_xor ceil copysign
    cos cosh divide equal exp expm1 floor floor_divide fmax fmin fmod greater greater_equal invert
    isfinite isinf isnan less less_equal log log10 log1p log2 logical_and logical_not logical_or
    maximum minimum modf multiply negative not_equal power reciprocal remainder rint sign sin sinh
    sqrt square subtract tan tanh true_divide
"""
globals().update({name: ufunc(name) for name in _UFUNCS.split()})


def fuse(*args: Any, **kwargs: Any) -> Callable[..., Any]:
    """Leaves the function as it is, so each of its operations counts as a launch."""
    return args[0] if args and callable(args[0]) else lambda function: function


def get_default_memory_pool() -> cuda.MemoryPool:
    return cuda.MemoryPool()


def get_default_pinned_memory_pool() -> cuda.MemoryPool:
    return cuda.MemoryPool()
