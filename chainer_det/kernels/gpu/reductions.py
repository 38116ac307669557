"""Sums over all axes but the channels, for bias gradients and for batch norm that learns.

CuPy gives each channel one block of threads at most, which leaves most of a GPU idle. Here a first
launch sums many pieces of each channel, and a second adds those up.
"""

from types import ModuleType, NotImplementedType

import numpy as np
from chainer.backends import cuda
from chainer.functions.math.sum import Sum

from chainer_det.kernels.cpu.replacements.supported import ALL_BUT_CHANNELS

Axes = tuple[int, ...] | None
Pair = tuple[cuda.ndarray, cuda.ndarray]

_MIN_PIECES = 1024
# In float64, a variance can come from the sums of the values and of their squares.
_SUMS = """
struct Sums {
    double plain, products;
    __device__ Sums(double plain = 0, double products = 0) : plain(plain), products(products) {}
};
__device__ Sums add(Sums a, Sums b) { return Sums(a.plain + b.plain, a.products + b.products); }
__device__ float variance(Sums means) {
    double v = means.products - means.plain * means.plain;
    return v < 0 ? 0 : v;
}
"""


def channel_sum(node: Sum, inputs: tuple[cuda.ndarray]) -> tuple[cuda.ndarray] | NotImplementedType:
    (x,) = inputs
    if node.keepdims or not _covers(x, node.axis):
        return NotImplemented
    return _sums(x, x, x.dtype)[:1]


def mean_and_variance(
    impl: object, axis: Axes, gamma: cuda.ndarray, x: cuda.ndarray, xp: ModuleType, dtype: np.dtype
) -> Pair | NotImplementedType:
    if not _covers(x, axis) or dtype.itemsize > 4:
        return NotImplemented
    mean, var = (xp.empty(x.shape[1], dtype) for _ in range(2))
    cuda.reduce(
        "float64 plain, float64 products, float64 n",
        "T mean, T var",
        "Sums(plain / n, products / n)",
        "add(a, b)",
        "mean = float(a.plain), var = variance(a)",
        "0",
        "channel_moments",
        reduce_type="Sums",
        preamble=_SUMS,
    )(*_sums_of_pieces(x, x), x.size / x.shape[1], mean, var, axis=(0, 2))
    return mean, var


def batch_norm_gradients(
    impl: object,
    axis: Axes,
    gamma: cuda.ndarray,
    gy: cuda.ndarray,
    x_hat: cuda.ndarray,
    xp: ModuleType,
) -> Pair | NotImplementedType:
    """Returns the gradients of beta and of gamma."""
    if not _covers(gy, axis) or gamma.itemsize > 4:
        return NotImplemented
    return _sums(gy, x_hat, gamma.dtype)


def _covers(x: cuda.ndarray, axis: Axes) -> bool:
    is_batch_of_maps = isinstance(x, cuda.ndarray) and x.ndim == 4 and x.size > 0
    return is_batch_of_maps and axis == ALL_BUT_CHANNELS and x.itemsize <= 4


def _sums(x: cuda.ndarray, y: cuda.ndarray, dtype: np.dtype) -> Pair:
    """Returns each channel's sum of `x`, and its sum of `x * y`."""
    first, second = (cuda.cupy.empty(x.shape[1], dtype) for _ in range(2))
    cuda.reduce(
        "float64 plain, float64 products",
        "T first, T second",
        "Sums(plain, products)",
        "add(a, b)",
        "first = float(a.plain), second = float(a.products)",
        "0",
        "channel_sums",
        reduce_type="Sums",
        preamble=_SUMS,
    )(*_sums_of_pieces(x, y), first, second, axis=(0, 2))
    return first, second


def _sums_of_pieces(x: cuda.ndarray, y: cuda.ndarray) -> Pair:
    """Returns the sums of `x` and of `x * y` in bands of rows, as (images, channels, bands)."""
    n, channels, height, _ = x.shape
    enough = (k for k in range(1, height) if height % k == 0 and n * channels * k >= _MIN_PIECES)
    shape = (n, channels, next(enough, height))
    plain, products = (cuda.cupy.empty(shape, np.float64) for _ in range(2))
    cuda.reduce(
        "T x, U y",
        "float64 plain, float64 products",
        "Sums(float(x), double(float(x)) * float(y))",
        "add(a, b)",
        "plain = a.plain, products = a.products",
        "0",
        "channel_pieces",
        reduce_type="Sums",
        preamble=_SUMS,
    )(x.reshape(*shape, -1), y.reshape(*shape, -1), plain, products, axis=3)
    return plain, products
