"""Combines the detection loss and the mask loss, in one of three ways.

The mask loss is None for a batch without a labelled pixel.
"""

import math

import chainer
import chainer.functions as F
from chainer import Variable

_MEMORY = 0.85  # This is the decay of the mean losses, and also a new split's weight.


class FixedSplit(chainer.Link):
    """`split` is the detection loss's share of the weight."""

    def __init__(self, split: float) -> None:
        super().__init__()
        self.split = split

    def forward(self, detection: Variable, mask: Variable | None) -> Variable:
        loss = 2 * self.split * detection
        return loss if mask is None else loss + 2 * (1 - self.split) * mask


class DynamicSplit(FixedSplit):
    """Every `period` updates, moves weight to the task whose loss has fallen less."""

    n_updates: int
    has_moved: bool

    def __init__(self, split: float, period: int) -> None:
        super().__init__(float(split))
        self.register_persistent("split")
        self._period = period
        self.add_persistent("n_updates", 0)
        self.add_persistent("has_moved", False)
        self._trends = {"detection": _Trend(), "mask": _Trend()}

    def observe(self, detection: float, mask: float | None) -> None:
        """Take the losses of the whole batch on all ranks. Call this once after each update."""
        self.n_updates += 1
        for trend, loss in zip(self._trends.values(), (detection, mask)):
            if loss:
                trend.add(loss)
        if self.n_updates % self._period or not all(t.latest for t in self._trends.values()):
            return
        lead = self._trends["mask"].restart() - self._trends["detection"].restart()
        wanted = round((1 + math.tanh(lead / 2)) / 2, 4)  # The sigmoid, without its overflow.
        self.split = (1 - _MEMORY) * self.split + _MEMORY * wanted if self.has_moved else wanted
        self.has_moved = True

    def serialize(self, serializer: chainer.AbstractSerializer) -> None:
        super().serialize(serializer)
        for task, trend in self._trends.items():
            for name, value in vars(trend).items():
                setattr(trend, name, float(serializer(f"{task}_{name}", value)))


class _Trend:
    """Follows one task's loss. All values are 0 until the task has had a loss."""

    def __init__(self) -> None:
        self.mean = self.baseline = self.latest = 0.0

    def add(self, loss: float) -> None:
        if not self.latest:
            self.mean = self.baseline = loss
        self.mean, self.latest = _MEMORY * self.mean + (1 - _MEMORY) * loss, loss

    def restart(self) -> float:
        """Return the share by which the loss has fallen since the last call."""
        fall, self.baseline = (self.baseline - self.mean) / self.baseline, self.latest
        return fall


class LearnedWeights(chainer.Chain):
    """Weights the losses by each task's learned uncertainty (Kendall et al., 2018)."""

    def __init__(self) -> None:
        super().__init__()
        with self.init_scope():
            self.detection, self.mask = _Undecayed(), _Undecayed()

    @property
    def split(self) -> float:
        return (1 + math.tanh((self.mask.value - self.detection.value) / 2)) / 2

    def forward(self, detection: Variable, mask: Variable | None) -> Variable:
        a, b = self.detection(), self.mask()
        loss = F.exp(-a) * detection + 2 * a
        return loss if mask is None else loss + F.exp(-b) * mask + b


class _Undecayed(chainer.Link):
    """A learned number that no weight decay reaches, whether a hook or the optimizer applies it.

    The optimizer sees only `step`, which is moved into `total` and so is 0 at every update.
    """

    def __init__(self) -> None:
        super().__init__()
        self.add_persistent("total", 0.0)
        with self.init_scope():
            self.step = chainer.Parameter(0, ())

    @property
    def value(self) -> float:
        return self.total + float(self.step.array)

    def forward(self) -> Variable:
        if chainer.config.train:
            self.total = self.value
            self.step.array.fill(0)
        return self.step + self.total
