"""Turns a float32 export into one that computes in 8 bits, with ONNX Runtime's tools."""

import contextlib
import copy
import itertools
import logging
import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING

import numpy as np

from chainer_det.errors import import_extra

if TYPE_CHECKING:
    from onnx import GraphProto, ModelProto, NodeProto

Inputs = dict[str, np.ndarray]

# Weights get 7 bits, since sums of 8-bit ones overflow on x86 CPUs without VNNI.
_WEIGHT_OPTIONS = {"per_channel": True, "reduce_range": True}
_LARGEST_WEIGHT = 64  # With those options, the tools scale each filter to this.
_N_FOR_MEANS = 16
# These run in 8 bits if their inputs do, which saves converting between the convolutions.
_BETWEEN_CONVOLUTIONS = ("Add", "Concat", "LeakyRelu", "MaxPool", "Relu", "Resize")
_END_OF_MAPS = ("Flatten", "Reshape", "Shape", "Transpose")
_MIN_LINEAR_WEIGHTS = 100_000  # A smaller linear layer costs little, and may give the outputs.


def quantised(model: "ModelProto", examples: Callable[[], Iterator[Inputs]]) -> "ModelProto":
    """Returns a copy in 8 bits. `examples` yields typical inputs, and is called twice.

    The layers that give scores and boxes stay in float32, since rounding their outputs moves boxes.
    """
    onnx, tools = import_extra("onnx", "onnx"), import_extra("onnxruntime.quantization", "onnx")
    with tempfile.TemporaryDirectory() as folder, _without_root_logging():
        given, file = Path(folder, "given.onnx"), Path(folder, "model.onnx")
        onnx.save(model, given)
        tools.quant_pre_process(given, file, skip_symbolic_shape=True)  # Folds the batch norms.
        folded = onnx.load(file)
        inner, inputs = _inner_layers(folded.graph), examples()
        convolutions = [n for n in folded.graph.node if n.op_type == "Conv" and n.name in inner]
        _round_filters(folded, convolutions, _input_means(folded, convolutions, examples()))
        onnx.save(folded, file)
        tools.quantize_static(
            file,
            file,
            SimpleNamespace(get_next=lambda: next(inputs, None)),
            op_types_to_quantize=["Conv", *_BETWEEN_CONVOLUTIONS],
            nodes_to_quantize=inner,
            activation_type=tools.QuantType.QUInt8,
            # A range is the mean of the images' extremes, so that one outlier cannot stretch it.
            extra_options={"CalibMovingAverage": True},
            **_WEIGHT_OPTIONS,
        )
        # A transformer's values vary too much for fixed ranges, so linear layers measure their own.
        if linear := _large_linear_layers(folded.graph):
            tools.quantize_dynamic(
                file, file, ["MatMul"], nodes_to_quantize=linear, **_WEIGHT_OPTIONS
            )
        result = onnx.load(file)
    # The tools add their own notes, and operator sets that other runtimes do not know.
    for part in ("metadata_props", "opset_import"):
        result.ClearField(part)
        getattr(result, part).extend(getattr(model, part))
    return result


def _input_means(
    model: "ModelProto", convolutions: Sequence["NodeProto"], examples: Iterator[Inputs]
) -> list[np.ndarray]:
    """Returns the mean of each input channel of each convolution, over some of the examples."""
    onnx, runtime = import_extra("onnx", "onnx"), import_extra("onnxruntime", "onnx")
    probe, names = copy.deepcopy(model), [f"{node.name}_mean" for node in convolutions]
    for node, name in zip(convolutions, names):
        probe.graph.node.append(onnx.helper.make_node("GlobalAveragePool", node.input[:1], [name]))
        probe.graph.output.add(name=name)
    session = runtime.InferenceSession(probe.SerializeToString(), None, ["CPUExecutionProvider"])
    means = [session.run(names, inputs) for inputs in itertools.islice(examples, _N_FOR_MEANS)]
    return [np.concatenate(own).mean(axis=0).ravel() for own in zip(*means)]


def _round_filters(
    model: "ModelProto", convolutions: Sequence["NodeProto"], means: Sequence[np.ndarray]
) -> None:
    """Rounds the filters better than the tools would, and takes their mean error from the bias."""
    arrays = import_extra("onnx", "onnx").numpy_helper
    tensors = {tensor.name: tensor for tensor in model.graph.initializer}
    exact = {name: arrays.to_array(tensors[name]) for n in convolutions for name in n.input[1:]}
    for node, mean in zip(convolutions, means):
        filters, *bias = (exact[name] for name in node.input[1:])
        rounded = _rounded(filters)
        errors = (rounded - filters).sum(axis=(2, 3))
        of_groups = mean.reshape(-1, filters.shape[1])
        shift = (errors * of_groups.repeat(len(filters) // len(of_groups), axis=0)).sum(axis=1)
        tensors[node.input[1]].CopyFrom(arrays.from_array(rounded, node.input[1]))
        node.input[2:] = [f"{node.name}_bias"]  # Layers that shared a bias now need their own.
        model.graph.initializer.append(arrays.from_array(sum(bias, -shift), node.input[2]))
    used = {name for node in model.graph.node for name in node.input}
    for name in exact.keys() - used:
        model.graph.initializer.remove(tensors[name])


def _rounded(filters: np.ndarray) -> np.ndarray:
    """Rounds each weight up or down, so that the errors within each window nearly cancel.

    Neighbouring pixels are alike, so it is the sum of those errors that reaches the output.
    """
    windows = filters.reshape(*filters.shape[:2], -1)
    step = np.abs(windows).max(axis=(1, 2), keepdims=True).clip(1e-30) / _LARGEST_WEIGHT
    fraction, whole = np.modf(windows / step + _LARGEST_WEIGHT)
    rank = (-fraction).argsort().argsort()
    whole += rank < fraction.sum(axis=2, keepdims=True).round()
    return ((whole - _LARGEST_WEIGHT) * step).reshape(filters.shape)


def _inner_layers(graph: "GraphProto") -> list[str]:
    """Names the convolutions that give features and not predictions, and what joins them."""
    features: set[str] = set()
    for node in reversed(graph.node):
        passes_on = node.output[0] in features and node.op_type not in _END_OF_MAPS
        if passes_on or node.op_type in ("Conv", "Relu", "LeakyRelu"):
            features.update(node.input)
    names, in_8_bits = [], set[str]()
    for node in graph.node:
        maps = node.input if node.op_type in ("Add", "Concat") else node.input[:1]
        is_inner = node.op_type == "Conv" and node.output[0] in features
        if is_inner or (node.op_type in _BETWEEN_CONVOLUTIONS and in_8_bits.issuperset(maps)):
            names.append(node.name)
            in_8_bits.update(node.output)
    return names


def _large_linear_layers(graph: "GraphProto") -> list[str]:
    large = {t.name for t in graph.initializer if math.prod(t.dims) >= _MIN_LINEAR_WEIGHTS}
    nodes = (n for n in graph.node if n.op_type in ("Gemm", "MatMul") and n.input[1] in large)
    # The tool splits a Gemm, and names the product after it.
    return [f"{node.name}_MatMul" if node.op_type == "Gemm" else node.name for node in nodes]


@contextlib.contextmanager
def _without_root_logging() -> Iterator[None]:
    """The tools log to the root logger, which would set up logging for the whole program."""
    handler = logging.NullHandler()
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
