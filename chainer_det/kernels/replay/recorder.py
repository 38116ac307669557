"""Notes the function nodes that Chainer applies, and where each of their arrays came from.

An array is an input, the result of a recorded call, an array of the model, or declared `constant`.
Any other was computed out of the recorder's sight and could go stale, so it spoils the recording.
"""

import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import chainer
from chainer import FunctionNode, Variable
from chainer.functions.activation import leaky_relu, relu, sigmoid, softplus
from chainer.functions.array import broadcast, cast, concat, get_item, reshape, transpose
from chainer.functions.connection import convolution_2d, deconvolution_2d, linear
from chainer.functions.math import basic_math, exponential, square, sum
from chainer.functions.normalization import batch_normalization
from chainer.functions.pooling import unpooling_2d
from chainer.types import NdArray

from chainer_det.kernels import recording
from chainer_det.kernels.frozen_batch_norm import FrozenBatchNormalization
from chainer_det.kernels.fused import FusedLayer
from chainer_det.kernels.plug import (
    Apply,
    NodeInputs,
    Variables,
    apply_directly,
    recording_functions,
)
from chainer_det.kernels.replay.model_state import is_built_in
from chainer_det.kernels.replay.tape import Call, Pass, Slots, leaves, mapped, waiting_last

# The backward pass of these only applies other nodes, which are recorded in its place. That of any
# other node may look at values, so a replay calls it.
_TRANSPARENT = {
    *(basic_math.Add, basic_math.AddConstant, basic_math.MultiAdd, basic_math.Neg),
    *(basic_math.Sub, basic_math.SubFromConstant, basic_math.Mul, basic_math.MulConstant),
    *(basic_math.Div, exponential.Exp, square.Square, sum.Sum),
    *(relu.ReLU, leaky_relu.LeakyReLU, sigmoid.Sigmoid, softplus.Softplus),
    *(broadcast.BroadcastTo, cast.Cast, concat.Concat, get_item.GetItem),
    *(reshape.Reshape, transpose.Transpose, unpooling_2d.Unpooling2D),
    *(convolution_2d.Convolution2DFunction, deconvolution_2d.Deconvolution2DFunction, FusedLayer),
    *(linear.LinearFunction, batch_normalization.BatchNormalization, FrozenBatchNormalization),
}
_ARRAYS = chainer.get_array_types()
_HOLE = object()  # Stands for an array in a node's recorded attributes.


class Recorder:
    def __init__(self, stored: Iterable[NdArray]) -> None:
        """`stored` are the model's arrays. They may change, but only in place."""
        self.constants: list[object] = [None]  # By slot. The first is for an absent value.
        self.passes: list[Pass] = []
        self.refusal: str | None = None  # Why the recording cannot be replayed.
        self._stored = {id(array): array for array in stored}
        # The references are weak, so that recording needs no more memory than a plain pass.
        self._known: dict[int, tuple[weakref.ref, int]] = {}
        self._calls: list[Call] = []

    def record(self, function: Callable[[], Sequence[NdArray | None]], inputs: Sequence) -> None:
        """Adds a pass. `function` computes its outputs from `inputs`, which must be new objects."""
        self._calls, slots = [], tuple(map(self._new_slot, inputs))
        with recording.current.set(self), recording_functions(self._apply):
            outputs = function()
        self.passes.append(Pass(slots, waiting_last(self._calls), self.slots(outputs)))

    def add_constant(self, array: NdArray) -> None:
        self.constants[self._new_slot(array)] = array

    def add_call(
        self,
        function: Callable[..., Sequence],
        reads: Slots,
        results: Iterable,
        aside: bool = False,
    ) -> None:
        self._calls.append(Call(function, reads, tuple(map(self._new_slot, results)), aside))

    def slots(self, values: Iterable[object], user: object = "a result") -> Slots:
        return tuple(0 if value is None else self._slot(value, user) for value in values)

    def _slot(self, value: Any, user: object) -> int:
        reference, slot = self._known.get(id(value), (None, 0))
        if reference and reference() is value:
            return slot
        if id(value) in self._stored:
            self.add_constant(value)
            return len(self.constants) - 1
        self._refuse(f"{user} takes an array that no function computed")
        return 0

    def _new_slot(self, value: object) -> int:
        self.constants.append(None)
        if value is not None:
            self._known[id(value)] = (weakref.ref(value), len(self.constants) - 1)
        return len(self.constants) - 1

    def _refuse(self, reason: str) -> None:
        self.refusal = self.refusal or reason

    def _apply(self, apply: Apply, node: FunctionNode, inputs: NodeInputs) -> Variables:
        kind, variables = type(node), [chainer.as_variable(x) for x in inputs]
        needs_grad = [x.requires_grad for x in variables]
        attributes = vars(node) | {"_input_layouts": tuple(x.layout for x in variables)}
        self._check(kind, attributes)
        held = [value for value in leaves(attributes) if isinstance(value, _ARRAYS)]
        reads = self.slots([*(x.raw_array for x in variables), *held], kind.__name__)
        copy, n_calls, refusal = _copier(kind, attributes), len(self._calls), self.refusal
        with recording_functions(self._apply_nested):
            outputs = apply(node, variables)
        has_backward = chainer.config.enable_backprop and any(needs_grad)
        is_opaque = has_backward and kind not in _TRANSPARENT
        saved = {
            name: value
            for name, value in vars(node).items()
            if has_backward and isinstance(value, _ARRAYS) and name not in attributes
        }
        results = [*(y.raw_array for y in outputs), *([node] if is_opaque else saved.values())]
        written = {slot for call in self._calls[n_calls:] for slot in call.writes}
        if set(self.slots(results)) <= written and not self.refusal:
            return outputs  # Its kernels have recorded themselves, with `computed`.
        self._calls[n_calls:], self.refusal = [], refusal
        if is_opaque:
            self.add_call(functools.partial(_apply_copy, copy, needs_grad), reads, results)
            node.backward = functools.partial(self._backward, weakref.ref(node))
        else:
            call = functools.partial(_forward_copy, copy, len(variables), tuple(saved))
            self.add_call(call, reads, results)
        return outputs

    def _apply_nested(self, apply: Apply, node: FunctionNode, inputs: NodeInputs) -> Variables:
        """A node that another's forward pass applies is replayed by that one."""
        with recording.current.set(None):
            return apply(node, inputs)

    def _backward(
        self, reference: weakref.ref, indexes: tuple[int, ...], grads: Sequence[Variable | None]
    ) -> Sequence[Variable | None]:
        node: Any = reference()
        reads = self.slots([node, *map(array_of, grads)], type(node).__name__)
        with recording.current.set(None), recording_functions(None):
            found = type(node).backward(node, indexes, grads)
        self.add_call(functools.partial(_call_backward, indexes), reads, map(array_of, found))
        return found

    def _check(self, kind: type[FunctionNode], attributes: dict[str, object]) -> None:
        if not is_built_in(kind) or kind.backward_accumulate != FunctionNode.backward_accumulate:
            self._refuse(f"{kind.__name__} is not a built-in function")
        for value in leaves(attributes):
            if isinstance(value, _ARRAYS):
                if value.dtype == bool:  # As an index, it makes shapes depend on values.
                    self._refuse(f"{kind.__name__} holds a mask")
            elif isinstance(value, Variable | FunctionNode | chainer.Function) or (
                callable(value) and not is_built_in(value)
            ):
                self._refuse(f"{kind.__name__} holds a {type(value).__name__}")


def array_of(variable: Variable | None) -> NdArray | None:
    return None if variable is None else variable.raw_array


def _copier(kind: type[FunctionNode], attributes: dict[str, object]) -> Callable[..., FunctionNode]:
    """Returns a function that makes the node anew, as it was before it ran, with other arrays."""
    template = mapped(attributes, lambda value: _HOLE if isinstance(value, _ARRAYS) else value)
    holders = [name for name, value in template.items() if any(v is _HOLE for v in leaves(value))]

    def copy(arrays: Sequence[NdArray]) -> FunctionNode:
        node = object.__new__(kind)
        node.__dict__ = own = template.copy()
        remaining = iter(arrays)
        for name in holders:
            own[name] = mapped(own[name], lambda v: next(remaining) if v is _HOLE else v)
        return node

    return copy


def _forward_copy(
    copy: Callable[..., FunctionNode], n_inputs: int, saved: tuple[str, ...], *arrays: NdArray
) -> Sequence[NdArray]:
    node = copy(arrays[n_inputs:])
    outputs = node.forward(arrays[:n_inputs])
    return (*outputs, *(getattr(node, name) for name in saved)) if saved else outputs


def _apply_copy(
    copy: Callable[..., FunctionNode], needs_grad: Sequence[bool], *arrays: NdArray
) -> Sequence[object]:
    node = copy(arrays[len(needs_grad) :])
    inputs = [Variable(x, requires_grad=needs) for x, needs in zip(arrays, needs_grad)]
    return *map(array_of, apply_directly(node, inputs)), node


def _call_backward(
    indexes: tuple[int, ...], node: FunctionNode, *grads: NdArray | None
) -> Sequence[NdArray | None]:
    variables = tuple(None if grad is None else Variable(grad) for grad in grads)
    return list(map(array_of, node.backward(indexes, variables)))
