"""Kernels for float32 NCHW maps: batch norm, biases, sums and ReLU, with their gradients.

They are raw kernels, which the host launches in a third of the time of CuPy's own. Each function
settles what follows from the shape, and returns a function of the arrays alone. A block of threads
takes a piece of one channel.
"""

import functools
import math
from collections.abc import Callable
from types import NotImplementedType
from typing import TypeAlias

import numpy as np
from chainer.backends import cuda
from chainer.functions.activation.relu import ReLU, ReLUGrad2
from chainer.functions.math.basic_math import Add, MultiAdd
from chainer.functions.math.sum import Sum
from chainer.functions.normalization.batch_normalization import GeneralBatchNormalizationImpl

from chainer_det.kernels.cpu.replacements.supported import ALL_BUT_CHANNELS
from chainer_det.kernels.recording import computed

Shape = tuple[int, ...]
Arrays = tuple[cuda.ndarray, ...]
MaybeArray: TypeAlias = "cuda.ndarray | None"

_THREADS = 256  # In a block, at most.
_VALUES_A_THREAD = 8  # At least, unless the channel is very small.
_BLOCKS = 2048  # These fill any GPU, and more would only lengthen the sums over the pieces.
_NULL = np.uint64(0)

_COMMON = f"""
#define THREADS {_THREADS}
#define KERNEL extern "C" __global__ void
// Runs `at` over this thread's values of the channel `c`, which has `count`.
#define EACH_VALUE \\
    for (long long j = blockIdx.y * blockDim.x + threadIdx.x, at; \\
         at = ((long long)((unsigned)j / area) * gridDim.x + c) * area + (unsigned)j % area, \\
         j < count; j += gridDim.y * blockDim.x)

// Adds up a channel's two sums over the pieces, for every thread of the block.
__device__ void add_pieces(const double* pieces, int c, int n, double* first, double* second) {{
    __shared__ double totals[2];
    if (threadIdx.x < 2) {{
        double total = 0;
        for (int k = 0; k < n; k++) total += pieces[2 * (c * n + k) + threadIdx.x];
        totals[threadIdx.x] = total;
    }}
    __syncthreads();
    *first = totals[0], *second = totals[1];
}}
"""
# The parameters that follow `count` and `area`, and the body.
_KERNELS = {
    "channel_pieces": (
        "const float* x, const float* y, double* pieces",
        """__shared__ double sums[2][THREADS];
        double plain = 0, products = 0;
        EACH_VALUE { plain += x[at]; products += (double)x[at] * y[at]; }
        sums[0][threadIdx.x] = plain, sums[1][threadIdx.x] = products;
        __syncthreads();
        if (threadIdx.x < 32) {
            double total = 0;
            double* own = sums[threadIdx.x / 16];
            for (int k = threadIdx.x % 16; k < blockDim.x; k += 16) total += own[k];
            own[threadIdx.x % 16] = total;
        }
        __syncthreads();
        if (threadIdx.x < 2) {
            double total = 0;
            for (int k = 0; k < 16; k++) total += sums[threadIdx.x][k];
            pieces[2 * (c * gridDim.y + blockIdx.y) + threadIdx.x] = total;
        }""",
    ),
    "channel_totals": (
        "const double* pieces, int n_pieces, float* out",
        """double total = 0;
        for (int k = 0; k < n_pieces; k++) total += pieces[2 * (c * n_pieces + k)];
        out[c] = total;""",
    ),
    "batch_norm": (
        "const double* pieces, const float* x, const float* gamma, const float* beta, float eps, "
        "float decay, float* avg_mean, float* avg_var, float* y, float* means, float* inv_stds",
        """double total, squares;
        add_pieces(pieces, c, gridDim.y, &total, &squares);
        const double spread = (squares - total * total / count) / count;
        const float mean = total / count, var = spread < 0 ? 0 : spread;
        const float inv_std = 1 / sqrt(var + eps), scale = gamma[c] * inv_std, shift = beta[c];
        EACH_VALUE y[at] = (x[at] - mean) * scale + shift;
        if (blockIdx.y || threadIdx.x) return;
        means[c] = mean, inv_stds[c] = inv_std;
        if (!avg_mean) return;
        const float unbiased = count > 1 ? var * (count / (count - 1.0)) : var;
        avg_mean[c] = decay * avg_mean[c] + (1 - decay) * mean;
        avg_var[c] = decay * avg_var[c] + (1 - decay) * unbiased;""",
    ),
    "batch_norm_gradients": (
        "const double* pieces, const float* x, const float* gy, const float* gamma, "
        "const float* means, const float* inv_stds, float* gx, float* ggamma, float* gbeta",
        """double total, products;
        add_pieces(pieces, c, gridDim.y, &total, &products);
        const float mean = means[c], inv_std = inv_stds[c], scale = gamma[c] * inv_std;
        const float of_gamma = (products - total * mean) * inv_std;
        const float slope = inv_std * of_gamma / count, shift = total / count;
        EACH_VALUE gx[at] = scale * (gy[at] - (x[at] - mean) * slope - shift);
        if (!blockIdx.y && !threadIdx.x) ggamma[c] = of_gamma, gbeta[c] = total;""",
    ),
    "add_bias": ("float* y, const float* bias", "EACH_VALUE y[at] += bias[c];"),
    "add": ("const float* a, const float* b, float* y", "EACH_VALUE y[at] = a[at] + b[at];"),
    "relu": ("const float* x, float* y", "EACH_VALUE y[at] = x[at] < 0 ? 0 : x[at];"),
    "relu_gradient": (
        "const float* y, const float* gy, float* gx",
        "EACH_VALUE gx[at] = y[at] > 0 ? gy[at] : 0;",
    ),
    "finish_layer": (
        "float* y, const float* shortcut, const float* gamma, const float* beta, "
        "const float* mean, const float* var, float eps, int relu",
        """const float scale = gamma[c] / sqrt(var[c] + eps), centre = mean[c], shift = beta[c];
        EACH_VALUE {
            const float h = (y[at] - centre) * scale + shift + (shortcut ? shortcut[at] : 0);
            y[at] = relu && h < 0 ? 0 : h;
        }""",
    ),
    "frozen_gradient": (
        "const float* gy, const float* y, const float* gamma, const float* var, float eps, "
        "float* gx",
        """const float scale = gamma[c] / sqrt(var[c] + eps);
        EACH_VALUE gx[at] = gy[at] * (!y || y[at] > 0) * scale;""",
    ),
}


def can_take(x: object, *terms: object) -> bool:
    """Whether `x` is a batch of float32 maps on a GPU, and each term is float32 or None."""
    if not isinstance(x, cuda.ndarray) or x.ndim != 4 or not 0 < x.size < x.shape[1] << 31:
        return False
    return all(a is None or getattr(a, "dtype", None) == np.float32 for a in (x, *terms))


def finishing(shape: Shape, eps: float, relu: bool) -> Callable[..., cuda.ndarray]:
    """Applies fixed batch norm, adds a shortcut and applies ReLU, in place where it can."""
    launch, numbers = _launcher("finish_layer", shape), (np.float32(eps), np.int32(relu))

    def run(y: cuda.ndarray, shortcut: MaybeArray, *terms: cuda.ndarray) -> cuda.ndarray:
        y = _dense(y)
        launch(y, _dense(shortcut), *map(_dense, terms), *numbers)
        return y

    return run


def frozen_gradient(shape: Shape, eps: float) -> Callable[..., cuda.ndarray]:
    launch, number = _launcher("frozen_gradient", shape), np.float32(eps)

    def run(*gy_y_gamma_var: MaybeArray) -> cuda.ndarray:
        gx = cuda.ndarray(shape, np.float32)
        launch(*map(_dense, gy_y_gamma_var), number, gx)
        return gx

    return run


def adding_bias(shape: Shape) -> Callable[..., cuda.ndarray]:
    launch = _launcher("add_bias", shape)

    def run(y: cuda.ndarray, bias: cuda.ndarray) -> cuda.ndarray:
        y = _dense(y)
        launch(y, _dense(bias))
        return y

    return run


def add(node: Add | MultiAdd, inputs: Arrays) -> Arrays | NotImplementedType:
    return _elementwise("add", *inputs) if len(inputs) == 2 else NotImplemented


def relu(node: ReLU, inputs: Arrays) -> Arrays | NotImplementedType:
    node.retain_outputs((0,))
    return _elementwise("relu", *inputs)


def relu_gradient(node: ReLUGrad2, inputs: Arrays) -> Arrays | NotImplementedType:
    return _elementwise("relu_gradient", node.b, *inputs)


def channel_sum(node: Sum, inputs: Arrays) -> Arrays | NotImplementedType:
    (x,) = inputs
    if node.keepdims or node.axis != ALL_BUT_CHANNELS or not can_take(x):
        return NotImplemented
    depth, n_pieces = _grid(x.shape)
    sum_pieces, kernel, number = _summing(x.shape), _kernel("channel_totals"), np.int32(n_pieces)

    def run(x: cuda.ndarray) -> Arrays:
        x, totals = _dense(x), cuda.ndarray(depth, np.float32)
        kernel((depth,), (1,), (number, number, sum_pieces(x, x), number, totals))
        return (totals,)

    return computed(run, x)


def batch_norm(
    implementation: GeneralBatchNormalizationImpl,
    *,
    axis: Shape,
    gamma: cuda.ndarray,
    x: cuda.ndarray,
    beta: cuda.ndarray,
    eps: float,
    decay: float,
    running_mean: MaybeArray,
    running_var: MaybeArray,
    **_: object,
) -> tuple[MaybeArray, ...] | NotImplementedType:
    running = (running_mean, running_var)
    if not _covers(implementation, axis, x, gamma, beta, *running):
        return NotImplemented
    if not all(a is None or a.flags.c_contiguous for a in running):
        return NotImplemented
    shape, numbers = x.shape, (np.float32(eps), np.float32(decay))
    sum_pieces, launch = _summing(shape), _launcher("batch_norm", shape)

    def run(*arrays: MaybeArray) -> Arrays:
        x, gamma, beta, *running = map(_dense, arrays)
        results = _map_and_two_vectors(shape)
        launch(sum_pieces(x, x), x, gamma, beta, *numbers, *running, *results)
        return results

    y, mean, inv_std = computed(run, x, gamma, beta, *running)
    return y, None, *running, mean, None, inv_std, None


def batch_norm_backward(
    implementation: GeneralBatchNormalizationImpl,
    axis: Shape,
    gamma: cuda.ndarray,
    gy: cuda.ndarray,
    x: cuda.ndarray,
    x_layout: object,
    xp: object,
    expander: object,
    mean: cuda.ndarray,
    inv_std: cuda.ndarray,
    *_: object,
    **__: object,
) -> tuple[MaybeArray, ...] | NotImplementedType:
    if not _covers(implementation, axis, x, gy, gamma, mean, inv_std):
        return NotImplemented
    shape = x.shape
    sum_pieces, launch = _summing(shape), _launcher("batch_norm_gradients", shape)

    def run(*arrays: cuda.ndarray) -> Arrays:
        x, gy, *terms = map(_dense, arrays)
        results = _map_and_two_vectors(shape)
        launch(sum_pieces(gy, x), x, gy, *terms, *results)
        return results

    gx, ggamma, gbeta = computed(run, x, gy, gamma, mean, inv_std)
    return gx, None, ggamma, gbeta


def _elementwise(name: str, *inputs: cuda.ndarray) -> Arrays | NotImplementedType:
    shape = inputs[0].shape
    if not can_take(*inputs) or inputs[-1].shape != shape:
        return NotImplemented
    launch = _launcher(name, shape)

    def run(*arrays: cuda.ndarray) -> Arrays:
        result = cuda.ndarray(shape, np.float32)
        launch(*map(_dense, arrays), result)
        return (result,)

    return computed(run, *inputs)


def _covers(implementation: object, axis: Shape, *arrays: MaybeArray) -> bool:
    """ChainerMN's subclass averages over ranks."""
    is_plain = type(implementation) is GeneralBatchNormalizationImpl
    return is_plain and axis == ALL_BUT_CHANNELS and can_take(*arrays)


def _dense(array: MaybeArray) -> cuda.ndarray:
    """Returns what a raw kernel takes for a pointer."""
    return _NULL if array is None else cuda.cupy.ascontiguousarray(array)


def _map_and_two_vectors(shape: Shape) -> Arrays:
    new, single = cuda.ndarray, np.float32
    return new(shape, single), new(shape[1], single), new(shape[1], single)


def _summing(shape: Shape) -> Callable[[cuda.ndarray, cuda.ndarray], cuda.ndarray]:
    """The function returns each piece's sums of `x` and of `x * y`, in float64."""
    launch, size = _launcher("channel_pieces", shape), 2 * math.prod(_grid(shape))

    def run(x: cuda.ndarray, y: cuda.ndarray) -> cuda.ndarray:
        pieces = cuda.ndarray(size, np.float64)
        launch(x, y, pieces)
        return pieces

    return run


def _grid(shape: Shape) -> tuple[int, int]:
    """Returns the number of channels, and of each one's pieces."""
    count = math.prod(shape) // shape[1]
    return shape[1], min(-(-count // (_THREADS * _VALUES_A_THREAD)), -(-_BLOCKS // shape[1]))


def _launcher(name: str, shape: Shape) -> Callable[..., None]:
    kernel, grid, area = _kernel(name), _grid(shape), shape[2] * shape[3]
    sizes = (np.int32(shape[0] * area), np.int32(area))
    block = (min(32 * -(-shape[0] * area // (32 * _VALUES_A_THREAD)), _THREADS),)
    return lambda *arguments: kernel(grid, block, sizes + arguments)


@functools.cache
def _kernel(name: str) -> "cuda.cupy.RawKernel":
    parameters, body = _KERNELS[name]
    head = f"KERNEL {name}(int count, int area, {parameters})"
    common = _COMMON if "add_pieces" in body else _COMMON.partition("// Adds")[0]
    return cuda.cupy.RawKernel(f"{common}{head} {{ const int c = blockIdx.x; {body} }}", name)
