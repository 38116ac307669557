"""The one place that patches Chainer and ChainerCV at run time.

The patches are in place only while some thread is in one of the blocks below. Each patch looks at
the calling thread's settings, so all other threads still compute with Chainer's own code.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Literal

import chainer.functions
import numpy as np
from chainer import FunctionNode, GradientMethod, Optimizer, Variable, as_variable
from chainer.functions.activation.leaky_relu import LeakyReLU, _LeakyReLUGrad
from chainer.functions.activation.relu import ReLU, ReLUGrad2
from chainer.functions.activation.sigmoid import Sigmoid, SigmoidGrad
from chainer.functions.array.concat import Concat
from chainer.functions.connection.convolution_2d import Convolution2DFunction, Convolution2DGradW
from chainer.functions.connection.deconvolution_2d import Deconvolution2DFunction
from chainer.functions.connection.linear import LinearFunction, LinearGradData, LinearGradWeight
from chainer.functions.math.basic_math import Add, MultiAdd
from chainer.functions.math.matmul import MatMul
from chainer.functions.math.sum import Sum
from chainer.functions.noise.dropout import Dropout
from chainer.functions.normalization.batch_normalization import (
    FixedBatchNormalization,
    GeneralBatchNormalizationImpl,
)
from chainer.functions.pooling.max_pooling_nd import MaxPoolingND, MaxPoolingNDGrad
from chainer.functions.pooling.roi_average_align_2d import ROIAverageAlign2D
from chainer.functions.pooling.roi_pooling_2d import ROIPooling2D
from chainer.functions.pooling.unpooling_2d import Unpooling2D, Unpooling2DGrad
from chainer.initializers import Normal
from chainer.optimizer_hooks import GradientClipping

from chainer_det.kernels import frozen_batch_norm, optimizers
from chainer_det.kernels.cpu.replacements import (
    activation,
    batch_norm,
    connection,
    detection,
    merging,
    resizing,
)
from chainer_det.kernels.gpu import channels as gpu_channels
from chainer_det.kernels.gpu import convolution as gpu_convolution
from chainer_det.kernels.gpu import layers as gpu_layers
from chainer_det.kernels.gpu import reductions as gpu_reductions
from chainer_det.runtime.per_thread import PerThread, SharedChange
from chainer_det.runtime.threads import parallel_blas, thread_budget

Kernels = Literal["fast", "stock"]

NodeInputs = Sequence[Variable | np.ndarray]
Variables = tuple[Variable, ...]
Apply = Callable[[FunctionNode, NodeInputs], Variables]
ApplyWrapper = Callable[[Apply, FunctionNode, NodeInputs], Variables]
Observer = Callable[[FunctionNode, Variables, Variables], object]
_Owner = type | ModuleType
_Method = Callable[..., object]

_suppression = importlib.import_module("chainercv.utils.bbox.non_maximum_suppression")

# Each replacement takes the arguments of the method that it replaces, and returns NotImplemented
# for a case that it does not cover. Of two for one method, the later is asked first.
_REPLACEMENTS: tuple[tuple[_Owner, str, _Method], ...] = (
    (Convolution2DFunction, "_forward_cpu_core", connection.convolution_2d),
    (Convolution2DGradW, "_forward_cpu_core", connection.convolution_2d_weight_gradient),
    (Deconvolution2DFunction, "_forward_cpu_core", connection.deconvolution_2d),
    (Convolution2DFunction, "_forward_gpu_core", gpu_convolution.forward),
    (Convolution2DGradW, "_forward_gpu_core", gpu_convolution.weight_gradient),
    (Deconvolution2DFunction, "_forward_gpu_core", gpu_convolution.input_gradient),
    (LinearFunction, "forward", connection.linear),
    (LinearGradData, "forward", connection.linear_input_gradient),
    (LinearGradWeight, "forward", connection.linear_weight_gradient),
    (ReLU, "forward_cpu", activation.relu),
    (ReLUGrad2, "forward_cpu", activation.relu_gradient),
    (LeakyReLU, "forward_cpu", activation.leaky_relu),
    (_LeakyReLUGrad, "forward_cpu", activation.leaky_relu_gradient),
    (Sigmoid, "forward_cpu", activation.sigmoid),
    (SigmoidGrad, "forward_cpu", activation.sigmoid_gradient),
    (Concat, "forward", merging.concat_channels),
    (Concat, "backward", merging.concat_gradient),
    (Add, "forward", merging.add),
    (MultiAdd, "forward", merging.add),
    (Add, "forward", gpu_channels.add),
    (MultiAdd, "forward", gpu_channels.add),
    (ReLU, "forward_gpu", gpu_channels.relu),
    (ReLUGrad2, "forward_gpu", gpu_channels.relu_gradient),
    (Sum, "forward", merging.channel_sum),
    (Sum, "forward", gpu_reductions.channel_sum),
    (Sum, "forward", gpu_channels.channel_sum),
    (MaxPoolingND, "forward_cpu", resizing.max_pooling),
    (MaxPoolingNDGrad, "forward_cpu", resizing.max_pooling_gradient),
    (Unpooling2D, "_integer_scale_forward", resizing.upsample),
    (Unpooling2DGrad, "_integer_scale_forward", resizing.upsample_gradient),
    (FixedBatchNormalization, "forward", batch_norm.fixed_batch_norm),
    (FixedBatchNormalization, "forward", gpu_layers.fixed_batch_norm),
    (chainer.functions, "fixed_batch_normalization", frozen_batch_norm.fixed_batch_normalization),
    (FixedBatchNormalization, "backward", batch_norm.fixed_batch_norm_backward),
    (GeneralBatchNormalizationImpl, "forward", batch_norm.batch_norm),
    (GeneralBatchNormalizationImpl, "backward", batch_norm.batch_norm_backward),
    (GeneralBatchNormalizationImpl, "get_mean_and_var", gpu_reductions.mean_and_variance),
    (GeneralBatchNormalizationImpl, "get_ggamma_and_gbeta", gpu_reductions.batch_norm_gradients),
    (GeneralBatchNormalizationImpl, "forward", gpu_channels.batch_norm),
    (GeneralBatchNormalizationImpl, "backward", gpu_channels.batch_norm_backward),
    (ROIPooling2D, "forward_cpu", detection.roi_max_pool),
    (ROIPooling2D, "backward", detection.roi_max_pool_backward),
    (ROIAverageAlign2D, "forward_cpu", detection.roi_align),
    (ROIAverageAlign2D, "backward_cpu", detection.roi_align_backward),
    (_suppression, "_non_maximum_suppression_cpu", detection.non_maximum_suppression),
    (GradientClipping, "__call__", optimizers.clip_gradients),
    (Optimizer, "call_hook", optimizers.call_hook),
    (GradientMethod, "update", optimizers.update),
)

# Chainer's own methods that call BLAS, whose rounding depends on its thread count.
_MATRIX_PRODUCTS: tuple[tuple[_Owner, str], ...] = (
    (Convolution2DFunction, "_forward_cpu_core"),
    (Convolution2DFunction, "_forward_grouped_convolution"),
    (Convolution2DGradW, "_forward_cpu_core"),
    (Convolution2DGradW, "_forward_grouped_convolution"),
    (Deconvolution2DFunction, "_forward_cpu_core"),
    (Deconvolution2DFunction, "_forward_grouped_convolution"),
    (LinearFunction, "forward"),
    (LinearGradData, "forward"),
    (LinearGradWeight, "forward"),
    (MatMul, "forward"),
)

_kernels: PerThread[Kernels] = PerThread("stock")
_draws_weights = PerThread(True)
_observers: PerThread[tuple[Observer, ...]] = PerThread(())
_apply_wrapper: PerThread[ApplyWrapper | None] = PerThread(None)
_apply_recorder: PerThread[ApplyWrapper | None] = PerThread(None)

apply_directly: Apply = FunctionNode.apply  # No wrapper, observer or recorder sees this one.


@contextlib.contextmanager
def use_kernels(kernels: Kernels = "fast", n_threads: int = 1) -> Iterator[None]:
    """Within the block, the calling thread computes with these kernels on this many threads."""
    with _kernel_patches, _kernels.set(kernels), thread_budget(n_threads):
        yield


def uses_fast_kernels() -> bool:
    return _kernels.get() == "fast"


def may_fuse() -> bool:
    """Whether functions may be merged: not while something watches them or changes them."""
    return uses_fast_kernels() and not (is_observed() or function_wrapper())


def is_observed() -> bool:
    return bool(_observers.get() or chainer.get_function_hooks())


def function_wrapper() -> ApplyWrapper | None:
    return _apply_wrapper.get()


@contextlib.contextmanager
def observing_functions(callback: Observer) -> Iterator[None]:
    """Call `callback(node, inputs, outputs)` after each function that the calling thread applies.

    Unlike a function hook, it gets Variables. An input that was a bare array comes in a new one.
    Functions that the callback itself applies are not observed.
    """
    with _apply_patch, _observers.set((*_observers.get(), callback)):
        yield


@contextlib.contextmanager
def wrapping_functions(wrapper: ApplyWrapper) -> Iterator[None]:
    """In the calling thread, `node.apply(inputs)` becomes `wrapper(apply, node, inputs)`."""
    with _apply_patch, _apply_wrapper.set(wrapper):
        yield


@contextlib.contextmanager
def recording_functions(recorder: ApplyWrapper | None) -> Iterator[None]:
    """As `wrapping_functions`, but beneath it: `recorder` gets the nodes that really run."""
    with _apply_patch, _apply_recorder.set(recorder):
        yield


@contextlib.contextmanager
def without_random_weights() -> Iterator[None]:
    """In the calling thread, weights that would be drawn are zeros. For a model to be loaded."""
    with _drawing_patch, _draws_weights.set(False):
        yield


@contextlib.contextmanager
def _patch(owner: _Owner, name: str, wrap: Callable[..., _Method]) -> Iterator[None]:
    original = vars(owner)[name]
    setattr(owner, name, functools.wraps(original)(wrap(original)))
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextlib.contextmanager
def _patch_kernels() -> Iterator[None]:
    with contextlib.ExitStack() as patches:
        patches.enter_context(_patch(Dropout, "forward_gpu", gpu_layers.dropout_without_cudnn))
        for owner, name in _MATRIX_PRODUCTS:
            patches.enter_context(_patch(owner, name, _with_parallel_blas))
        for owner, name, ours in _REPLACEMENTS:
            patches.enter_context(_patch(owner, name, functools.partial(_with_fallback, ours)))
        yield


def _with_parallel_blas(stock: _Method) -> _Method:
    def method(*args: object, **kwargs: object) -> object:
        with parallel_blas():
            return stock(*args, **kwargs)

    return method


def _with_fallback(ours: _Method, stock: _Method) -> _Method:
    def method(*args: object, **kwargs: object) -> object:
        result = ours(*args, **kwargs) if uses_fast_kernels() else NotImplemented
        return stock(*args, **kwargs) if result is NotImplemented else result

    return method


def _with_wrapper_and_observers(stock_apply: Apply) -> Apply:
    def observed_apply(node: FunctionNode, inputs: NodeInputs) -> Variables:
        recorder = _apply_recorder.get()
        outputs = recorder(stock_apply, node, inputs) if recorder else stock_apply(node, inputs)
        for observer in _observers.get():
            with _observers.set(()):
                observer(node, tuple(map(as_variable, inputs)), outputs)
        return outputs

    def apply(node: FunctionNode, inputs: NodeInputs) -> Variables:
        wrapper = _apply_wrapper.get()
        return wrapper(observed_apply, node, inputs) if wrapper else observed_apply(node, inputs)

    return apply


def _unless_switched_off(draw: _Method) -> _Method:
    def method(initializer: Normal, array: np.ndarray) -> None:
        if _draws_weights.get():
            draw(initializer, array)
        else:
            array.fill(0)

    return method


_drawing_patch = SharedChange(lambda: _patch(Normal, "__call__", _unless_switched_off))
_kernel_patches = SharedChange(_patch_kernels)
_apply_patch = SharedChange(lambda: _patch(FunctionNode, "apply", _with_wrapper_and_observers))
