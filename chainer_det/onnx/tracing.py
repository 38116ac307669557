"""Runs a Chainer network once, and writes each function that it applies as ONNX nodes."""

from collections.abc import Callable, Sequence
from typing import Any

import chainer
import numpy as np
from chainer import FunctionNode, Variable

from chainer_det.errors import UserError
from chainer_det.kernels.plug import observing_functions
from chainer_det.onnx.graph import Graph, Operand, Value

# OpenCV needs the mode spelt out, although it is ONNX's default.
_NEAREST = {
    "mode": "nearest",
    "coordinate_transformation_mode": "asymmetric",
    "nearest_mode": "floor",
}


def trace(
    graph: Graph, network: Callable[..., Sequence[Variable]], x: Value, shape: tuple[int, ...]
) -> list[Value]:
    """Returns the values of `network(x)`, after running it on zeros of `shape`.

    Convolutions and pooling also work on other sizes.
    """
    example = Variable(np.zeros(shape, np.float32))
    # The variables are kept, so that no id is used twice.
    known: dict[int, tuple[Variable, Value]] = {id(example): (example, x)}

    def convert(
        node: FunctionNode, inputs: Sequence[Variable], outputs: Sequence[Variable]
    ) -> None:
        if any(id(variable) in known for variable in inputs):
            function = getattr(node, "function", node)
            values = [known[id(v)][1] if id(v) in known else getattr(v, "array", v) for v in inputs]
            function.shapes = (inputs[0].shape, outputs[0].shape)
            known[id(outputs[0])] = (outputs[0], _converted(graph, function, values))

    with (
        observing_functions(convert),
        chainer.using_config("train", False),
        chainer.no_backprop_mode(),
    ):
        results = network(example)
    if not all(id(result) in known for result in results):
        raise UserError(
            "the model computes on bare arrays, outside Chainer, which cannot be exported"
        )
    return [known[id(result)][1] for result in results]


def _converted(g: Graph, f: FunctionNode, inputs: list[Operand]) -> Value:
    """A function of our own may bring its ONNX form, as `to_onnx(graph, *inputs)`."""
    if hasattr(f, "to_onnx"):
        return f.to_onnx(g, *inputs)
    name = type(f).__name__
    if name not in _CONVERTERS:
        raise UserError(f"the model uses Chainer's {name}, which cannot be exported")
    return _CONVERTERS[name](g, f, *inputs)


def _convolution(g: Graph, f: FunctionNode, *inputs: Operand) -> Value:
    if f.cover_all:
        raise UserError("a convolution with cover_all cannot be exported")
    return g.Conv(
        *inputs, strides=[f.sy, f.sx], pads=[f.ph, f.pw] * 2, dilations=[f.dy, f.dx], group=f.groups
    )


def _deconvolution(g: Graph, f: FunctionNode, *inputs: Operand) -> Value:
    return g.ConvTranspose(
        *inputs, strides=[f.sy, f.sx], pads=[f.ph, f.pw] * 2, dilations=[f.dy, f.dx], group=f.groups
    )


def _linear(g: Graph, f: FunctionNode, x: Value, weights: Operand, *bias: Operand) -> Value:
    """Avoids Gemm, on which OpenCV fails if the number of rows varies."""
    product = g.MatMul(x, g.Transpose(weights))
    return product + bias[0] if bias else product


def _resizing(g: Graph, f: FunctionNode, x: Value) -> Value:
    """Resizes to the size that the output had when it was traced."""
    size = list(f.shapes[1])
    if f.mode == "nearest":
        options = _NEAREST
    else:
        centres = "align_corners" if f.align_corners else "half_pixel"
        options = {"coordinate_transformation_mode": centres, "mode": "linear"}
    return g.Resize(x, None, None, size, **options)


def _unpooling(g: Graph, f: FunctionNode, x: Value) -> Value:
    before, after = f.shapes
    if (f.kh, f.kw) != (f.sy, f.sx) or after[2:] != (before[2] * f.kh, before[3] * f.kw):
        raise UserError("Unpooling2D can be exported only where it enlarges by a whole factor")
    factors = [1.0, 1.0, float(f.kh), float(f.kw)]
    return g.Resize(x, None, factors, **_NEAREST)


def _slice(g: Graph, f: FunctionNode, x: Value) -> Value:
    if not all(isinstance(part, slice) for part in f.slices):
        raise UserError("GetItem can be exported only with plain slices")
    bounds = [part.indices(length) for part, length in zip(f.slices, f.shapes[0])]
    starts, stops, steps = map(list, zip(*bounds))
    return g.Slice(x, starts, stops, list(range(len(bounds))), steps)


_CONVERTERS: dict[str, Any] = {
    "Convolution2DFunction": _convolution,
    "Deconvolution2DFunction": _deconvolution,
    "ResizeImages": _resizing,
    "BroadcastTo": lambda g, f, x: g.Expand(x, list(f.shapes[1])),
    "LinearFunction": _linear,
    "FixedBatchNormalization": lambda g, f, *inputs: g.BatchNormalization(*inputs, epsilon=f.eps),
    "MaxPoolingND": lambda g, f, x: g.MaxPool(
        x, kernel_shape=f.ksize, strides=f.stride, pads=f.pad * 2, ceil_mode=int(f.cover_all)
    ),
    "AveragePooling2D": lambda g, f, x: g.AveragePool(
        x,
        kernel_shape=[f.kh, f.kw],
        strides=[f.sy, f.sx],
        pads=[f.ph, f.pw] * 2,
        count_include_pad=1,
    ),
    "Unpooling2D": _unpooling,
    "NormalizeL2": lambda g, f, x: x / (g.ReduceL2(x, axes=list(f.axis)) + f.eps),
    "ReLU": lambda g, f, x: g.Relu(x),
    "LeakyReLU": lambda g, f, x: g.LeakyRelu(x, alpha=f.slope),
    "ClippedReLU": lambda g, f, x: g.Clip(x, 0.0, float(f.cap)),
    "Sigmoid": lambda g, f, x: g.Sigmoid(x),
    "Softmax": lambda g, f, x: g.Softmax(x, axis=f.axis),
    "LayerNormalization": lambda g, f, *inputs: g.LayerNormalization(*inputs, epsilon=f.eps),
    "Tanh": lambda g, f, x: g.Tanh(x),
    "Add": lambda g, f, a, b: g.Add(a, b),
    "Sub": lambda g, f, a, b: g.Sub(a, b),
    "Mul": lambda g, f, a, b: g.Mul(a, b),
    "Div": lambda g, f, a, b: g.Div(a, b),
    "AddConstant": lambda g, f, x: x + np.asarray(f.value, np.float32),
    "MulConstant": lambda g, f, x: x * np.asarray(f.value, np.float32),
    "Concat": lambda g, f, *inputs: g.Concat(*inputs, axis=f.axis),
    "Transpose": lambda g, f, x: g.Transpose(x, perm=f.axes),
    "Reshape": lambda g, f, x: x.reshape(*f.shape),  # A length of -1 may vary.
    "GetItem": _slice,
}
