"""Converts between a run's units of time."""

import math
from fractions import Fraction
from typing import Any, Literal

from chainer_det.config.kinds import NonNegative, Positive
from chainer_det.data.order import BatchOrder

Unit = Literal["iteration", "epoch", "run"]
Span = tuple[Positive, Unit]
Moment = tuple[NonNegative, Unit]


def exact(number: float) -> Fraction:
    """The number as typed: three times 0.1 epochs is 0.3 epochs."""
    return Fraction(str(number))


class Timeline:
    def __init__(self, order: BatchOrder, stop: tuple[float, str]) -> None:
        self._order = order
        self.length = self.iteration_at(*stop)

    @classmethod
    def of(cls, trainer: Any) -> "Timeline":
        order = trainer.updater.get_iterator("main").order
        return cls(order, trainer.stop_trigger.get_training_length())

    def iteration_at(self, amount: float, unit: str) -> int:
        """The first iteration by which `amount` units have passed."""
        if unit == "epoch":
            return self._order.iteration_at(exact(amount))
        return math.ceil(exact(amount) * (self.length if unit == "run" else 1))

    def elapsed(self, iteration: int, unit: str) -> Fraction:
        if unit == "epoch":
            return self._order.epoch_at(iteration)
        return Fraction(iteration, max(self.length, 1) if unit == "run" else 1)
