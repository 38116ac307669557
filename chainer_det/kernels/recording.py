"""How code tells a recording of `replay/` about arrays that no function node computes."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, TypeVar

from chainer.types import NdArray

from chainer_det.runtime.per_thread import PerThread

Result = TypeVar("Result", bound=NdArray | tuple[NdArray, ...])


class Recording(Protocol):
    def add_constant(self, array: NdArray) -> None: ...
    def add_call(
        self, function: Callable[..., Any], reads: Any, results: Iterable, aside: bool
    ) -> None: ...
    def slots(self, values: Sequence[object]) -> Any: ...


current: PerThread[Recording | None] = PerThread(None)


def constant(array: NdArray) -> NdArray:
    """Declares that an array follows from shapes and the model's settings alone. Returns it."""
    if recording := current.get():
        recording.add_constant(array)
    return array


def computed(
    function: Callable[..., Result], *arrays: NdArray | None, aside: bool = False
) -> Result:
    """Returns `function(*arrays)`, and has a replay call it too. It must use no other array.

    If all that a node gives comes from such calls, a replay makes only them, and skips the node.
    So the node must not change an array in any other way.

    With `aside`, a replay may make the call on another thread while it goes on. That suits CPU
    kernels whose result is needed only at the end of a pass.
    """
    recording = current.get()
    if recording is None:
        return function(*arrays)
    reads = recording.slots(arrays)
    with current.set(None):
        result = function(*arrays)
    if isinstance(result, tuple):
        recording.add_call(function, reads, result, aside)
    else:
        recording.add_call(lambda *arrays: (function(*arrays),), reads, (result,), aside)
    return result
