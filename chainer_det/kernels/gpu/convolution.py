"""GPU convolution where Chainer does not use cuDNN itself.

We call cuDNN 9, after comparing its first result with that of Chainer's im2col. If cuDNN differs or
fails, im2col is used, on parts of the batch.
"""

import functools
import logging
import math
from collections.abc import Callable

import numpy as np
from chainer.backend import get_array_module
from chainer.backends import cuda
from chainer.functions.connection.convolution_2d import Convolution2DFunction, Convolution2DGradW
from chainer.functions.connection.deconvolution_2d import Deconvolution2DFunction

from chainer_det.kernels.gpu import channels, cudnn
from chainer_det.kernels.recording import computed
from chainer_det.kernels.window import ConvolutionNode, Window, window_of

MAX_COLUMN_VALUES = 1 << 29  # col2im's index overflows at 2**31, and the buffer is copied once.
TOLERANCE = 0.02  # Of the largest value: TF32 and float16 keep only three digits.

_IM2COL: dict[cudnn.Pass, Callable[..., tuple[cuda.ndarray]]] = {
    "Forward": Convolution2DFunction._forward_gpu_core,
    "BackwardData": Deconvolution2DFunction._forward_gpu_core,
    "BackwardFilter": Convolution2DGradW._forward_gpu_core,
}
# For each pass and dtype, the outcome of comparing cuDNN with im2col, once it is known.
_cudnn_works: dict[tuple[cudnn.Pass, np.dtype], bool] = {}

logger = logging.getLogger(__name__)


def forward(
    node: Convolution2DFunction, x: cuda.ndarray, W: cuda.ndarray, b: cuda.ndarray | None
) -> tuple[cuda.ndarray]:
    size = node._get_out_size(x.shape, W.shape)
    window, n_values = window_of(node, W.shape[2:]), math.prod((*W.shape[1:], *size))
    y = _compute(
        "Forward",
        node,
        (x, W),
        lambda x, W: _cudnn("Forward", x, W, (len(x), len(W), *size), window),
        lambda x, W: _IM2COL["Forward"](node, x, W, None)[0],
        n_values,
    )
    return (_with_bias(y, b),)


def input_gradient(
    node: Deconvolution2DFunction, gy: cuda.ndarray, W: cuda.ndarray, b: cuda.ndarray | None
) -> tuple[cuda.ndarray]:
    shape, window = (W.shape[1], node.outh, node.outw), window_of(node, W.shape[2:])
    gx = _compute(
        "BackwardData",
        node,
        (gy, W),
        lambda gy, W: _cudnn("BackwardData", W, gy, (len(gy), *shape), window),
        lambda gy, W: _IM2COL["BackwardData"](node, gy, W, None)[0],
        math.prod((*W.shape[1:], *gy.shape[2:])),
    )
    return (_with_bias(gx, b),)


def weight_gradient(
    node: Convolution2DGradW, x: cuda.ndarray, gy: cuda.ndarray
) -> tuple[cuda.ndarray]:
    shape, window = tuple(node.W_shape), window_of(node, node.W_shape[2:])
    gW = _compute(
        "BackwardFilter",
        node,
        (x, gy),
        lambda x, gy: _cudnn("BackwardFilter", x, gy, shape, window),
        lambda x, gy: _IM2COL["BackwardFilter"](node, x, gy)[0],
        math.prod((*shape[1:], *gy.shape[2:])),
    )
    return (gW.astype(node.W_dtype, copy=False),)


def _with_bias(y: cuda.ndarray, b: cuda.ndarray | None) -> cuda.ndarray:
    if b is None:
        return y
    return computed(channels.adding_bias(y.shape) if channels.can_take(y, b) else _add_bias, y, b)


def _add_bias(y: cuda.ndarray, b: cuda.ndarray) -> cuda.ndarray:
    y += b.reshape(-1, 1, 1)
    return y


def _cudnn(
    kind: cudnn.Pass, first: cuda.ndarray, second: cuda.ndarray, shape: cudnn.Shape, window: Window
) -> cuda.ndarray:
    return computed(cudnn.prepare(kind, first, second, shape, window), first, second)


def _compute(
    kind: cudnn.Pass,
    node: ConvolutionNode,
    operands: tuple[cuda.ndarray, cuda.ndarray],
    with_cudnn: Callable[[cuda.ndarray, cuda.ndarray], cuda.ndarray],
    with_im2col: Callable[[cuda.ndarray, cuda.ndarray], cuda.ndarray],
    n_column_values: int,
) -> cuda.ndarray:
    """Each callable takes the operands, or those of a part of the batch.

    `n_column_values` is the size of im2col's buffer for one image.
    """
    first, second = operands
    covered = first.dtype == second.dtype and first.dtype.itemsize <= 4 and first.size
    key = (kind, first.dtype)

    def part(start: int, stop: int) -> tuple[cuda.ndarray, cuda.ndarray]:
        return first[start:stop], second[start:stop] if kind == "BackwardFilter" else second

    # If Chainer has cuDNN 8, it calls us only for cases that cuDNN cannot compute.
    if covered and not (node.cover_all or cuda.cudnn_enabled) and _cudnn_works.get(key, True):
        try:
            if key not in _cudnn_works and _agree(
                with_cudnn(*part(0, 1)), with_im2col(*part(0, 1))
            ):
                _cudnn_works[key] = True
            return with_cudnn(first, second)
        except (OSError, cudnn.CudnnError) as error:
            # After a good comparison, one refused shape does not turn cuDNN off for the others.
            _cudnn_works.setdefault(key, False)
            _warn(kind, str(error))
    step = max(MAX_COLUMN_VALUES // max(n_column_values, 1), 1)
    parts = [
        with_im2col(*part(start, start + step)) for start in range(0, max(len(first), 1), step)
    ]
    if kind == "BackwardFilter" or len(parts) == 1:
        return sum(parts[1:], parts[0])
    return get_array_module(first).concatenate(parts)


def _agree(found: cuda.ndarray, expected: cuda.ndarray) -> bool:
    """Raises if the results differ. False if they prove nothing: all zero, or overflowed."""
    largest = float(abs(expected).max())
    if not 0 < largest < math.inf:
        return False
    if not float(abs(found - expected).max()) <= TOLERANCE * largest:
        raise cudnn.CudnnError("its result differs from the plain path's")
    return True


@functools.cache
def _warn(kind: cudnn.Pass, cause: str) -> None:
    logger.warning(
        f"cuDNN is not used for a convolution's {kind} pass: {cause}. "
        "The plain path is slower and needs more memory."
    )
