"""Keeps an exponential moving average of a model's weights and statistics."""

import contextlib
from collections.abc import Iterator

import chainer
from chainer.training import Trainer
from chainer.types import NdArray

from chainer_det.kernels.many_arrays import approach
from chainer_det.kernels.replay.model_state import ModelState


class MovingAverage:
    """The decay starts low and rises to `decay`, so the random start is soon forgotten."""

    def __init__(self, link: chainer.Link, decay: float) -> None:
        self._link, self._decay = link, decay
        self._averages: dict[str, NdArray] = {}
        # Finding the arrays takes longer than a GPU needs for them, so the list is kept.
        self._pairs: list[tuple[NdArray, NdArray]] = []
        self._state: ModelState | None = None

    def update(self, iteration: int) -> None:
        rate = 1 - min(self._decay, (1 + iteration) / (10 + iteration))
        if self._state is None or self._state.has_changed():
            self._state, self._pairs = ModelState(self._link, self._link.links()), []
            frozen = {id(param.array) for param in self._link.params() if _is_frozen(param)}
            for name, array in self._arrays():
                if name not in self._averages:
                    self._averages[name] = array.copy()
                # The average of a frozen array never moves, once it is equal to it.
                if id(array) not in frozen or (self._averages[name] != array).any():
                    self._pairs.append((self._averages[name], array))
        approach(self._pairs, rate)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Within the block, the model holds the average."""
        live = [(a, a.copy(), name) for name, a in self._arrays() if name in self._averages]
        for array, _, name in live:
            array[...] = self._averages[name]
        try:
            yield
        finally:
            for array, own, _ in live:
                array[...] = own

    def serialize(self, serializer: chainer.AbstractSerializer) -> None:
        self._state = None
        for name, _ in self._arrays():
            average = serializer(name, self._averages.get(name))
            if average is not None:
                self._averages[name] = self._link.device.send(average)

    def _arrays(self) -> Iterator[tuple[str, NdArray]]:
        for path, link in self._link.namedlinks():
            for name in sorted({*link._params, *link._persistent}):
                value = getattr(link, name)
                array = getattr(value, "array", value)
                if getattr(array, "ndim", 0) and array.dtype.kind == "f":
                    yield f"{path}/{name}".lstrip("/"), array


def _is_frozen(param: chainer.Parameter) -> bool:
    return not param.requires_grad and not (param.update_rule and param.update_rule.enabled)


def averaged(trainer: Trainer | None) -> contextlib.AbstractContextManager[None]:
    """Within the block, the model holds its moving average if the run keeps one."""
    average = getattr(getattr(trainer, "updater", None), "average", None)
    return average.applied() if average else contextlib.nullcontext()
