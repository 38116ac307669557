"""Memory layout, allocation and matrix products, as all kernels need them."""

import ctypes
import math
import threading

import numpy as np

from chainer_det.kernels.cpu.pool import parallel_for
from chainer_det.runtime.threads import available_threads

# Below this many elements, handing work to a thread costs more than it saves.
MIN_ELEMENTS_PER_THREAD = 1 << 14
_CACHE_LINE = 64
_FLOAT32 = np.dtype(np.float32)
_scratch = threading.local()


def is_cpu_float32(*arrays: object) -> bool:
    """None stands for an absent input, such as a bias, and passes."""
    return all(a is None or (type(a) is np.ndarray and a.dtype == np.float32) for a in arrays)


def dense(array: np.ndarray) -> np.ndarray:
    """The array, or a copy, in C order and writable: Numba then compiles each kernel once."""
    return array if array.flags.carray else np.array(array, order="C")


def is_channels_last(x: np.ndarray) -> bool:
    """Whether an array of shape NCHW lies in memory as a contiguous NHWC one."""
    return x.ndim == 4 and x.transpose(0, 2, 3, 1).flags.c_contiguous


def to_nhwc(x: np.ndarray) -> np.ndarray:
    """Copies only if `x` is not channels-last already, as the results of kernels are."""
    return dense(x.transpose(0, 2, 3, 1))


def to_nchw(x: np.ndarray) -> np.ndarray:
    return x.transpose(0, 3, 1, 2)


def empty(*shape: int) -> np.ndarray:
    """A float32 array that starts on a cache line."""
    block = np.ndarray(math.prod(shape) + _CACHE_LINE // 4, _FLOAT32)
    return np.ndarray(shape, _FLOAT32, block, -address_of(block) % _CACHE_LINE)


def address_of(array: np.ndarray) -> int:
    """Of a dense array with a value. This takes a third of the time of `array.ctypes.data`."""
    return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]


def scratch(purpose: str, size: int) -> np.ndarray:
    """A row of at least `size` values for each thread of the caller, which stays in its cache."""
    buffers = vars(_scratch)
    n_rows, length = buffers[purpose].shape if purpose in buffers else (0, 0)
    if n_rows < available_threads() or length < size:
        length = round_up(max(size, length), 1024)  # Prefetching stays within a page.
        buffers[purpose] = empty(max(n_rows, available_threads()), length)
    return buffers[purpose]


def round_up(length: int, multiple: int) -> int:
    return length + -length % multiple


def pad_channels(x: np.ndarray, multiple: int) -> np.ndarray:
    """A dense array whose last axis is filled up with zeros."""
    if x.shape[-1] % multiple == 0:
        return dense(x)
    padded = np.zeros((*x.shape[:-1], round_up(x.shape[-1], multiple)), x.dtype)
    padded[..., : x.shape[-1]] = x
    return padded


def min_rows(row_length: int) -> int:
    """The fewest rows that are worth a thread."""
    return max(1, MIN_ELEMENTS_PER_THREAD // max(row_length, 1))


def matmul(a: np.ndarray, b: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """`a @ b` over the thread pool, split along the longer side. Call it under `serial_blas`."""
    (m, k), n = a.shape, b.shape[1]
    c = empty(m, n) if out is None else out
    least = max(16, 256 * min_rows(k * min(m, n)))
    if m >= n:
        parallel_for(m, lambda i, j: np.matmul(a[i:j], b, out=c[i:j]), least)
    else:
        parallel_for(n, lambda i, j: np.matmul(a, b[:, i:j], out=c[:, i:j]), least)
    return c
