"""Builds an ONNX graph, with Python's operators on its values."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from chainer_det.errors import import_extra

if TYPE_CHECKING:
    import onnx

# A node takes another node's value, or a constant.
Operand: TypeAlias = "Value | np.ndarray | np.generic | float | Sequence[float]"
Shape = Sequence[int | str]  # A name stands for a length that varies.

OPSET = 17
_IR_VERSION = 8


class Graph:
    """`graph.Relu(x)` adds that node. Python numbers become float32 or int64 constants."""

    def __init__(self) -> None:
        self.onnx = import_extra("onnx", "onnx")
        self._nodes: list[onnx.NodeProto] = []
        self._constants: dict[str, onnx.TensorProto] = {}
        self._shared: dict[int, tuple[np.ndarray, Value]] = {}

    def __getattr__(self, operator: str) -> Callable[..., "Value"]:
        return lambda *inputs, **attributes: self.node(operator, inputs, 1, attributes)[0]

    def node(
        self,
        operator: str,
        inputs: Sequence["Operand | None"],
        n_outputs: int,
        attributes: dict[str, object],
    ) -> list["Value"]:
        names = ["" if value is None else self.constant(value).name for value in inputs]
        # ONNX Runtime 1.20 and 1.21 derive names of their own from a node's, and refuse repeats.
        name = f"{operator}_{len(self._nodes)}"
        outputs = [f"{name}_{i}" for i in range(n_outputs)]
        self._nodes.append(self.onnx.helper.make_node(operator, names, outputs, name, **attributes))
        return [Value(self, name) for name in outputs]

    def constant(self, value: Operand, name: str | None = None) -> "Value":
        if isinstance(value, Value):
            return value
        if id(value) in self._shared:
            return self._shared[id(value)][1]
        array = np.asarray(value)
        if array.dtype == np.float64 and not isinstance(value, np.ndarray | np.generic):
            array = array.astype(np.float32)
        name = name or f"constant_{len(self._constants)}"
        self._constants[name] = self.onnx.numpy_helper.from_array(array, name)
        if isinstance(value, np.ndarray):  # Weights that are used twice are stored once.
            self._shared[id(value)] = (value, Value(self, name))
        return Value(self, name)

    def top(self, scores: "Value", most: int | None) -> list["Value"]:
        """Returns the highest values along the last axis, in order, and their positions."""
        length = self.Shape(scores, start=-1)
        return self.node("TopK", (scores, self.Min(length, [most]) if most else length), 2, {})

    def model(
        self, inputs: dict[str, Shape], outputs: dict[str, tuple["Value", type, Shape]]
    ) -> "onnx.ModelProto":
        """Returns the finished model. `inputs` gives the shape of each float32 input."""
        helper = self.onnx.helper

        def declared(name: str, kind: type, shape: Shape) -> "onnx.ValueInfoProto":
            return helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(np.dtype(kind)), shape
            )

        naming = [
            helper.make_node("Identity", [v.name], [name], f"output_{name}")
            for name, (v, _, _) in outputs.items()
        ]
        graph = helper.make_graph(
            [*self._nodes, *naming],
            "detector",
            [declared(name, np.float32, shape) for name, shape in inputs.items()],
            [declared(name, kind, shape) for name, (_, kind, shape) in outputs.items()],
            list(self._constants.values()),
        )
        opsets = [helper.make_opsetid("", OPSET)]
        return helper.make_model(
            graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="chainer_det"
        )


class Value:
    def __init__(self, graph: Graph, name: str) -> None:
        self.graph, self.name = graph, name

    def __add__(self, other: Operand) -> "Value":
        return self.graph.Add(self, other)

    def __sub__(self, other: Operand) -> "Value":
        return self.graph.Sub(self, other)

    def __mul__(self, other: Operand) -> "Value":
        return self.graph.Mul(self, other)

    def __truediv__(self, other: Operand) -> "Value":
        return self.graph.Div(self, other)

    def __getitem__(self, rows: Operand) -> "Value":
        """Takes rows by their positions along the first axis."""
        return self.graph.Gather(self, rows)

    def last(self, start: int, stop: int) -> "Value":
        """Slices the last axis."""
        return self.graph.Slice(self, [start], [stop], [-1])

    def reshape(self, *shape: int) -> "Value":
        return self.graph.Reshape(self, list(shape))

    def expand(self, axis: int) -> "Value":
        return self.graph.Unsqueeze(self, [axis])

    def astype(self, kind: type) -> "Value":
        return self.graph.Cast(
            self, to=self.graph.onnx.helper.np_dtype_to_tensor_dtype(np.dtype(kind))
        )

    def positions(self) -> "Value":
        """Returns the positions at which a 1-D mask is true."""
        return self.graph.NonZero(self)[0]
