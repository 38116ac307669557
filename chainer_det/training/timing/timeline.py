"""Converts between a run's units of time."""

import copy
import math
from fractions import Fraction
from typing import Literal

from chainer.training import Trainer

from chainer_det.config.kinds import NonNegative, Positive
from chainer_det.data.loading.order import BatchOrder
from chainer_det.training.timing.clock import Clock

Unit = Literal["iteration", "epoch", "run"]
Span = tuple[Positive, Unit]
Moment = tuple[NonNegative, Unit]
Deadline = tuple[float, Unit]  # A negative amount counts back from the end of the run.
Iteration = int | Fraction  # After a change of sizes, it may lie between two original updates.

NEVER = (1 << 62, "iteration")


def exact(number: float) -> Fraction:
    """Return the number as it was typed, so that three times 0.1 epochs is 0.3 epochs."""
    return Fraction(str(number))


def progress(iteration: Iteration, start: int, end: float) -> float:
    return 1.0 if iteration >= end else float(max(iteration - start, 0) / max(end - start, 1))


class Timeline:
    """Converts between iterations, epochs and shares of the run.

    A resume may change the batch size or the dataset's size. Schedules, rules and `until` then stay
    on the `original` timeline, which has the sizes that the run began with.

    A run whose `stop` is a plain number of iterations goes on counting its real iterations.
    """

    def __init__(
        self,
        order: BatchOrder,
        stop: tuple[float, str],
        reference_batch_size: int | None = None,
        clock: Clock | None = None,
    ) -> None:
        """With `reference_batch_size`, `stop` counts iterations of a batch of that size.

        A `clock` gives the length and the shares of a run whose `stop` is `NEVER`.
        """
        self._order, self._clock = order, clock
        self._iteration = Fraction(1)  # How many updates a config's `iteration` stands for.
        self._reference_batch_size = reference_batch_size
        first_order = order.with_first_sizes()
        is_resized = first_order is not order
        self.by_epochs = (
            Timeline(first_order, stop, reference_batch_size, clock) if is_resized else self
        )
        follows_epochs = stop[1] == "epoch" or (reference_batch_size and stop != NEVER)
        self.original = self.by_epochs if follows_epochs else self
        if clock:
            self.length = clock.length
        elif stop[1] == "epoch" or not follows_epochs:
            self.length = self.iteration_at(*stop)
        elif is_resized:
            self.length = math.ceil(self.from_original(self.original.length))
        else:
            self.length = math.ceil(exact(stop[0]) / self.batch_ratio)

    @property
    def batch_ratio(self) -> Fraction:
        size = self._order.batch_size
        return Fraction(size, self._reference_batch_size or size)

    def in_reference_iterations(self) -> "Timeline":
        """Return the same timeline, with `iteration` meaning a batch of `reference_batch_size`."""
        scaled = copy.copy(self)
        scaled._iteration = 1 / self.batch_ratio
        return scaled

    def convert(self, iteration: Iteration, other: "Timeline") -> Iteration:
        """Return the iteration at which `other` has reached the same epoch."""
        if other._order is self._order:
            return iteration
        epoch = self._order.epoch_at(iteration)
        return other._order.iteration_at(epoch)

    def from_original(self, iteration: Iteration) -> Iteration:
        return self.original.convert(iteration, self)

    @classmethod
    def of(cls, trainer: Trainer) -> "Timeline":
        return trainer.stop_trigger.timeline(trainer.updater.get_iterator("main").order)

    def iteration_at(self, amount: float, unit: str, since: Fraction | int = 0) -> int:
        """Return the first iteration by which `amount` units have passed, counted from `since`."""
        if self._clock and unit == "run":
            share = (1 if amount < 0 else self._clock.share_at(float(since))) + amount
            return max(math.ceil(self._clock.iteration_at(share)), 0)
        start = (
            self._exact_iteration(self.elapsed(self.length, unit), unit) if amount < 0 else since
        )
        passed = self._exact_iteration(exact(amount), unit)
        if start:
            passed -= self._exact_iteration(Fraction(0), unit)
        return max(math.ceil(start + passed), 0)

    def progress(self, iteration: Iteration, start: Moment, end: Moment, whole: bool) -> float:
        """Return how far `iteration` lies between two moments, from 0 to 1.

        With `whole`, the end is rounded up to an iteration.
        """
        begin = self.iteration_at(*start)
        if self._clock and end[1] == "run":
            now, last = self._clock.share_at(float(iteration)), end[0]
            first = start[0] if start[1] == "run" else self._clock.share_at(begin)
            return 1.0 if now >= last else 0.0 if now <= first else (now - first) / (last - first)
        finish = self._exact_iteration(exact(end[0]), end[1])
        return progress(iteration, begin, math.ceil(finish) if whole else float(finish))

    def start_of_cycle(self, iteration: Iteration, period: float, unit: str) -> Fraction:
        """Return when the cycle of `iteration` began. That may be between two iterations."""
        n_cycles = self.elapsed(iteration, unit) // exact(period)
        return self._exact_iteration(n_cycles * exact(period), unit)

    def _exact_iteration(self, amount: Fraction, unit: str) -> Fraction:
        if unit == "epoch":
            return self._order.iteration_at(amount)
        if unit == "run" and self._clock:
            return Fraction(self._clock.iteration_at(float(amount)))
        if unit == "run" and self.original._order is not self._order:
            return Fraction(min(self.from_original(amount * self.original.length), self.length))
        return amount * (self.length if unit == "run" else self._iteration)

    def elapsed(self, iteration: Iteration, unit: str) -> Fraction:
        if unit == "epoch":
            return self._order.epoch_at(iteration)
        if unit == "run" and self._clock:
            return Fraction(self._clock.share_at(float(iteration)))
        if unit == "run" and iteration < self.length:
            return Fraction(self.convert(iteration, self.original), max(self.original.length, 1))
        return Fraction(iteration) / (max(self.length, 1) if unit == "run" else self._iteration)
