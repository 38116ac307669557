"""A list of calls on numbered values, and nested containers of such values."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from chainer_det.kernels.cpu.pool import start_aside

Slots = tuple[int, ...]  # Places in a list of values.


class Call(NamedTuple):
    function: Callable[..., Sequence[object]]
    reads: Slots
    writes: Slots
    aside: bool = False  # See `computed`.
    frees: Slots = ()


class Pass(NamedTuple):
    """A forward or a backward pass."""

    inputs: Slots
    calls: list[Call]
    outputs: Slots

    def run(self, values: list[Any], inputs: Iterable[object]) -> list[Any]:
        """`values` starts with the constants, and keeps what a later pass needs."""
        for slot, value in zip(self.inputs, inputs, strict=True):
            values[slot] = value
        pending: dict[int, Callable[[], Sequence[object]]] = {}

        def read(slots: Slots) -> list[Any]:
            for slot in pending.keys() & slots if pending else ():
                (values[slot],) = pending.pop(slot)()
            return [values[slot] for slot in slots]

        for function, reads, writes, aside, frees in self.calls:
            if aside:
                pending[writes[0]] = start_aside(functools.partial(function, *read(reads)))
            else:
                for slot, value in zip(writes, function(*read(reads))):
                    values[slot] = value
            for slot in frees:
                values[slot] = None
        return read(self.outputs)


def waiting_last(calls: Sequence[Call]) -> list[Call]:
    """Moves the calls that depend on one made aside to the end, so that no other waits for it."""
    first, last, late = list[Call](), list[Call](), set[int]()
    for call in calls:
        waits = not late.isdisjoint(call.reads)
        (last if waits else first).append(call)
        late.update(call.writes if waits or call.aside else ())
    return first + last


def free_early(passes: Sequence[Pass]) -> None:
    """Lets each value go after the last call that reads it."""
    needed: set[int] = set()
    for _, calls, outputs in reversed(passes):
        needed.update(outputs)
        for index, call in reversed(list(enumerate(calls))):
            calls[index] = call._replace(frees=tuple({*call.reads, *call.writes} - needed))
            needed.update(call.reads)


def mapped(tree: Any, function: Callable[[Any], object]) -> Any:
    """Returns a copy of nested tuples, lists and dicts, with `function` applied to all else."""
    if isinstance(tree, dict):
        return {key: mapped(value, function) for key, value in tree.items()}
    if isinstance(tree, tuple | list):
        return getattr(tree, "_make", type(tree))([mapped(item, function) for item in tree])
    return function(tree)


def leaves(tree: object) -> list[Any]:
    found: list[Any] = []
    mapped(tree, found.append)
    return found
