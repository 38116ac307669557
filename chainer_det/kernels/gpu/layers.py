"""Replacements for the GPU code of batch norm with fixed statistics, and of dropout."""

from collections.abc import Callable
from types import NotImplementedType

import chainer
import numpy as np
from chainer.backends import cuda
from chainer.functions.noise.dropout import Dropout
from chainer.functions.normalization.batch_normalization import FixedBatchNormalization

from chainer_det.kernels.cpu.replacements.supported import ALL_BUT_CHANNELS

Arrays = tuple[cuda.ndarray, ...]


def fixed_batch_norm(node: FixedBatchNormalization, inputs: Arrays) -> Arrays | NotImplementedType:
    x, *terms = inputs
    per_channel = x.ndim == 4 and terms[0].ndim == 1 and node.axis in (None, ALL_BUT_CHANNELS)
    if not isinstance(x, cuda.ndarray) or not per_channel:
        return NotImplemented
    if x.itemsize > 4 or any(term.dtype != np.float32 for term in terms):
        return NotImplemented
    node.retain_inputs((0, 1, 3, 4))
    node.axis, node.key_axis = ALL_BUT_CHANNELS, (1,)
    node.expander = (None, slice(None), None, None)
    kernel = cuda.elementwise(
        "T x, float32 gamma, float32 beta, float32 mean, float32 var, float32 eps",
        "T y",
        "y = (float(x) - mean) * (gamma / sqrt(var + eps)) + beta",
        "fixed_batch_norm",
    )
    return (kernel(x, *(term[:, None, None] for term in terms), node.eps),)


def fixed_batch_norm_gradient(
    gy: cuda.ndarray, gamma: cuda.ndarray, var: cuda.ndarray, eps: float
) -> cuda.ndarray:
    """Of the input alone."""
    kernel = cuda.elementwise(
        "T gy, float32 gamma, float32 var, float32 eps",
        "T gx",
        "gx = float(gy) * (gamma / sqrt(var + eps))",
        "fixed_batch_norm_gradient",
    )
    return kernel(gy, gamma[:, None, None], var[:, None, None], eps)


def dropout_without_cudnn(stock: Callable[[Dropout, Arrays], Arrays]) -> Callable[..., Arrays]:
    """cuDNN draws from a generator of its own, which `seed` does not reach."""

    def forward_gpu(node: Dropout, inputs: Arrays) -> Arrays:
        with chainer.using_config("use_cudnn", "never"):
            return stock(node, inputs)

    return forward_gpu
