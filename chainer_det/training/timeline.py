"""Converts between a run's units of time."""

import copy
import math
from fractions import Fraction
from typing import Any, Literal

from chainer_det.config.kinds import NonNegative, Positive
from chainer_det.data.order import BatchOrder

Unit = Literal["iteration", "epoch", "run"]
Span = tuple[Positive, Unit]
Moment = tuple[NonNegative, Unit]
Deadline = tuple[float, Unit]  # A negative amount counts back from the end of the run.


def exact(number: float) -> Fraction:
    """The number as typed: three times 0.1 epochs is 0.3 epochs."""
    return Fraction(str(number))


class Timeline:
    def __init__(self, order: BatchOrder, stop: tuple[float, str]) -> None:
        self._order = order
        self._iteration = Fraction(1)  # How many updates a config's `iteration` stands for.
        self.length = self.iteration_at(*stop)

    def for_batch_ratio(self, ratio: Fraction) -> "Timeline":
        """On which iterations are those of a batch that is `ratio` times smaller."""
        scaled = copy.copy(self)
        scaled._iteration = 1 / ratio
        return scaled

    @classmethod
    def of(cls, trainer: Any) -> "Timeline":
        order = trainer.updater.get_iterator("main").order
        return cls(order, trainer.stop_trigger.get_training_length())

    def iteration_at(self, amount: float, unit: str, since: Fraction | int = 0) -> int:
        """The first iteration by which `amount` units have passed, counted from `since`."""
        start = (
            self._exact_iteration(self.elapsed(self.length, unit), unit) if amount < 0 else since
        )
        passed = self._exact_iteration(exact(amount), unit)
        if start:
            passed -= self._exact_iteration(Fraction(0), unit)
        return max(math.ceil(start + passed), 0)

    def unrounded(self, amount: float, unit: str) -> float:
        return float(self._exact_iteration(exact(amount), unit))

    def start_of_cycle(self, iteration: int, period: float, unit: str) -> Fraction:
        """When the cycle that `iteration` lies in began. That may be between two iterations."""
        n_cycles = self.elapsed(iteration, unit) // exact(period)
        return self._exact_iteration(n_cycles * exact(period), unit)

    def _exact_iteration(self, amount: Fraction, unit: str) -> Fraction:
        if unit == "epoch":
            return self._order.iteration_at(amount)
        return amount * (self.length if unit == "run" else self._iteration)

    def elapsed(self, iteration: int, unit: str) -> Fraction:
        if unit == "epoch":
            return self._order.epoch_at(iteration)
        return Fraction(iteration) / (max(self.length, 1) if unit == "run" else self._iteration)
