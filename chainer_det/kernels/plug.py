"""The one place that puts the fast kernels into Chainer and ChainerCV, and takes them out."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any, Literal

from chainer.functions.activation import relu
from chainer.functions.connection import convolution_2d, deconvolution_2d, linear
from chainer.functions.math import basic_math, sum
from chainer.functions.normalization import batch_normalization
from chainer.functions.pooling import (
    max_pooling_nd,
    roi_average_align_2d,
    roi_pooling_2d,
    unpooling_2d,
)
from chainer.optimizer_hooks import WeightDecay
from chainer.optimizers import adam, momentum_sgd

from chainer_det.kernels import gpu_convolution
from chainer_det.kernels import replacements as fast
from chainer_det.kernels.arrays import keep_freed_memory
from chainer_det.runtime.threads import thread_budget

Kernels = Literal["fast", "stock"]

_suppression = importlib.import_module("chainercv.utils.bbox.non_maximum_suppression")
_batch_norm = batch_normalization.GeneralBatchNormalizationImpl

_REPLACEMENTS: tuple[tuple[Any, str, Callable[..., Any]], ...] = (
    (convolution_2d.Convolution2DFunction, "_forward_cpu_core", fast.convolution_2d),
    (convolution_2d.Convolution2DGradW, "_forward_cpu_core", fast.convolution_2d_weight_gradient),
    (deconvolution_2d.Deconvolution2DFunction, "_forward_cpu_core", fast.deconvolution_2d),
    (convolution_2d.Convolution2DFunction, "_forward_gpu_core", gpu_convolution.forward),
    (convolution_2d.Convolution2DGradW, "_forward_gpu_core", gpu_convolution.weight_gradient),
    (deconvolution_2d.Deconvolution2DFunction, "_forward_gpu_core", gpu_convolution.input_gradient),
    (linear.LinearFunction, "forward", fast.linear),
    (linear.LinearGradData, "forward", fast.linear_input_gradient),
    (linear.LinearGradWeight, "forward", fast.linear_weight_gradient),
    (relu.ReLU, "forward_cpu", fast.relu),
    (relu.ReLUGrad2, "forward_cpu", fast.relu_gradient),
    (basic_math.Add, "forward", fast.add),
    (basic_math.MultiAdd, "forward", fast.add),
    (sum.Sum, "forward", fast.channel_sum),
    (max_pooling_nd.MaxPoolingND, "forward_cpu", fast.max_pooling),
    (max_pooling_nd.MaxPoolingNDGrad, "forward_cpu", fast.max_pooling_gradient),
    (unpooling_2d.Unpooling2D, "_integer_scale_forward", fast.upsample),
    (unpooling_2d.Unpooling2DGrad, "_integer_scale_forward", fast.upsample_gradient),
    (batch_normalization.FixedBatchNormalization, "forward", fast.fixed_batch_norm),
    (batch_normalization.FixedBatchNormalization, "backward", fast.fixed_batch_norm_backward),
    (_batch_norm, "forward", fast.batch_norm),
    (_batch_norm, "backward", fast.batch_norm_backward),
    (roi_pooling_2d.ROIPooling2D, "forward_cpu", fast.roi_max_pool),
    (roi_pooling_2d.ROIPooling2D, "backward", fast.roi_max_pool_backward),
    (roi_average_align_2d.ROIAverageAlign2D, "forward_cpu", fast.roi_align),
    (roi_average_align_2d.ROIAverageAlign2D, "backward_cpu", fast.roi_align_backward),
    (_suppression, "_non_maximum_suppression_cpu", fast.non_maximum_suppression),
    (WeightDecay, "__call__", fast.weight_decay),
    (momentum_sgd.MomentumSGDRule, "update_core_cpu", fast.momentum_sgd),
    (adam.AdamRule, "update_core_cpu", fast.adam),
)


def _with_fallback(ours: Callable[..., Any], stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def method(*args: Any, **kwargs: Any) -> Any:
        result = ours(*args, **kwargs)
        return stock(*args, **kwargs) if result is NotImplemented else result

    return method


_METHODS = {
    "stock": [getattr(owner, name) for owner, name, _ in _REPLACEMENTS],
    "fast": [_with_fallback(ours, getattr(owner, name)) for owner, name, ours in _REPLACEMENTS],
}


@contextlib.contextmanager
def use_kernels(kernels: Kernels = "fast", n_threads: int = 1) -> Iterator[None]:
    """Within the block, the whole process computes with these kernels on this many threads."""
    before = [getattr(owner, name) for owner, name, _ in _REPLACEMENTS]
    if kernels == "fast":
        keep_freed_memory()
    _install(_METHODS[kernels])
    try:
        with thread_budget(n_threads):
            yield
    finally:
        _install(before)


def _install(methods: list[Callable[..., Any]]) -> None:
    for (owner, name, _), method in zip(_REPLACEMENTS, methods):
        setattr(owner, name, method)
