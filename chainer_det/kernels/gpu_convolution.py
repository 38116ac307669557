"""GPU convolution where Chainer has no cuDNN: ours if it proves right, or else im2col in parts."""

import functools
import logging
import math
from collections.abc import Callable
from typing import Any

from chainer.backend import get_array_module
from chainer.backends import cuda
from chainer.functions.connection import convolution_2d, deconvolution_2d

from chainer_det.kernels import cudnn
from chainer_det.kernels.convolution import window_of

Node = Any

MAX_COLUMN_VALUES = 1 << 29  # col2im's index overflows at 2**31, and the buffer is copied once.
TOLERANCE = 0.02  # Of the largest value: TF32 and float16 keep only three digits.

_PLAIN: dict[cudnn.Pass, Callable[..., Any]] = {
    "Forward": convolution_2d.Convolution2DFunction._forward_gpu_core,
    "BackwardData": deconvolution_2d.Deconvolution2DFunction._forward_gpu_core,
    "BackwardFilter": convolution_2d.Convolution2DGradW._forward_gpu_core,
}
_trusted: dict[tuple[str, Any], bool] = {}

logger = logging.getLogger(__name__)


def forward(node: Node, x: Any, W: Any, b: Any) -> Any:
    size = node._get_out_size(x.shape, W.shape)
    window, n_values = window_of(node, W.shape[2:]), math.prod((*W.shape[1:], *size))
    y = _compute(
        "Forward",
        node,
        (x, W),
        lambda part: cudnn.convolve("Forward", x[part], W, (len(x[part]), len(W), *size), window),
        lambda part: _PLAIN["Forward"](node, x[part], W, None)[0],
        n_values,
    )
    return (_with_bias(y, b),)


def input_gradient(node: Node, gy: Any, W: Any, b: Any) -> Any:
    shape, window = (W.shape[1], node.outh, node.outw), window_of(node, W.shape[2:])
    gx = _compute(
        "BackwardData",
        node,
        (gy, W),
        lambda part: cudnn.convolve("BackwardData", W, gy[part], (len(gy[part]), *shape), window),
        lambda part: _PLAIN["BackwardData"](node, gy[part], W, None)[0],
        math.prod((*W.shape[1:], *gy.shape[2:])),
    )
    return (_with_bias(gx, b),)


def weight_gradient(node: Node, x: Any, gy: Any) -> Any:
    shape, window = tuple(node.W_shape), window_of(node, node.W_shape[2:])
    gW = _compute(
        "BackwardFilter",
        node,
        (x, gy),
        lambda part: cudnn.convolve("BackwardFilter", x[part], gy[part], shape, window),
        lambda part: _PLAIN["BackwardFilter"](node, x[part], gy[part])[0],
        math.prod((*shape[1:], *gy.shape[2:])),
    )
    return (gW.astype(node.W_dtype, copy=False),)


def _with_bias(y: Any, b: Any) -> Any:
    if b is not None:
        y += b.reshape(-1, 1, 1)
    return y


def _compute(
    kind: str,
    node: Node,
    operands: tuple[Any, Any],
    fast: Callable[[slice], Any],
    plain: Callable[[slice], Any],
    n_column_values: int,
) -> Any:
    """`fast` and `plain` take a part of the batch. `n_column_values` is im2col's for one image."""
    first, second = operands
    covered = first.dtype == second.dtype and first.dtype.itemsize <= 4 and first.size
    key = (kind, first.dtype)
    # With cuDNN 8, Chainer has already found that it does not apply.
    if covered and not (node.cover_all or cuda.cudnn_enabled) and _trusted.get(key, True):
        try:
            if key not in _trusted and _agree(fast(slice(1)), plain(slice(1))):
                _trusted[key] = True
            return fast(slice(None))
        except (OSError, cudnn.CudnnError) as error:
            # Once it is proven, a shape that cuDNN refuses says nothing about the others.
            _trusted.setdefault(key, False)
            _warn(kind, str(error).partition(" for (")[0])
    step = max(MAX_COLUMN_VALUES // max(n_column_values, 1), 1)
    parts = [plain(slice(start, start + step)) for start in range(0, max(len(first), 1), step)]
    if kind == "BackwardFilter" or len(parts) == 1:
        return sum(parts[1:], parts[0])
    return get_array_module(first).concatenate(parts)


def _agree(ours: Any, plain: Any) -> bool:
    """False if these values cannot tell: all zero, or overflowed. Raises if they differ."""
    largest = float(abs(plain).max())
    if not 0 < largest < math.inf:
        return False
    if not float(abs(ours - plain).max()) <= TOLERANCE * largest:
        raise cudnn.CudnnError("its result differs from the plain path's")
    return True


@functools.cache
def _warn(kind: str, cause: str) -> None:
    logger.warning(
        f"cuDNN is not used for a convolution's {kind} pass: {cause}. "
        "The plain path is slower and needs more memory."
    )
