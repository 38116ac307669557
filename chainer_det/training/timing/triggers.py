"""Defines triggers. Planned ones are functions of the iteration, so they have no state to save."""

import abc
import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Literal

import chainer
from chainer.training import Trainer

from chainer_det.config.kinds import Count, InSlot, NonNegative, Positive
from chainer_det.runtime.world import Communicator, from_main
from chainer_det.training.access import HasState, TriggerFunction
from chainer_det.training.timing.timeline import Deadline, Iteration, Span, Timeline, Unit, exact

Trigger = Span | Annotated[TriggerFunction, InSlot("trigger")]
Mode = Literal["auto", "max", "min"]


class PlannedTrigger(abc.ABC):
    @abc.abstractmethod
    def count(self, timeline: Timeline, iteration: Iteration) -> int:
        """Return how often it has fired once `iteration` updates are done."""

    def __call__(self, trainer: Trainer) -> bool:
        timeline, iteration = Timeline.of(trainer), trainer.updater.iteration
        return self.count(timeline, iteration) > self.count(timeline, iteration - 1)


class IntervalTrigger(PlannedTrigger):
    """Fires after each `period`.

    `[period, unit]` is short for it. With `first`, it fires first at that time, and not after one
    period.
    """

    def __init__(self, period: Positive, unit: Unit, first: Positive | None = None) -> None:
        self.period, self.unit, self.first = period, unit, first or period

    def count(self, timeline: Timeline, iteration: Iteration) -> int:
        since_first = timeline.elapsed(iteration, self.unit) - exact(self.first)
        return max(since_first // exact(self.period) + 1, 0)


class ManualScheduleTrigger(PlannedTrigger):
    """Fires at each of `points`. A schedule counts a repeated point twice, and a point at 0 too."""

    def __init__(self, points: NonNegative | Sequence[NonNegative], unit: Unit) -> None:
        self.points = [exact(p) for p in (points if isinstance(points, Sequence) else [points])]
        self.unit = unit

    def count(self, timeline: Timeline, iteration: Iteration) -> int:
        now = timeline.elapsed(iteration, self.unit)
        return sum(point <= now for point in self.points)


def as_trigger(trigger: Span | TriggerFunction) -> TriggerFunction:
    return IntervalTrigger(*trigger) if isinstance(trigger, list | tuple) else trigger


def _should_fall(key: str) -> bool:
    """Return whether the key names a loss or an error. The name of a class does not count."""
    name = f"/{key}".split("/main/", 1)[-1].strip("/").lower()
    if name.startswith(("ap/", "iou/", "class_accuracy/")):
        return False
    return "loss" in name or "error" in name or name.split("/")[-1] in ("mae", "rmse", "mape")


class BestValue:
    """Tracks the best value of a reported key. NaN is never the best."""

    def __init__(self, key: str, mode: Mode = "auto") -> None:
        self.rises = not _should_fall(key) if mode == "auto" else mode == "max"
        self.key, self._sign, self.value = key, 1 if self.rises else -1, math.nan
        # A resumed run watched this key before its config was edited.
        self.replaced_key: str | None = None

    def read(self, observation: Mapping[str, chainer.Variable | float]) -> float | None:
        value = observation.get(self.key)
        number = value.array if isinstance(value, chainer.Variable) else value
        return None if number is None else float(number)

    def beaten_by(self, value: float) -> bool:
        """Return whether `value` is a new best, and keep it if so."""
        if math.isnan(value) or self._sign * value <= self._sign * self.value:
            return False
        self.value = value
        return True

    def serialize(self, serializer: chainer.AbstractSerializer) -> bool:
        """Save or load the value. Return False if the stored one is for another key or mode."""
        subject = f"{self._sign} {self.key}"
        stored = serializer("subject", subject)
        if stored == subject:
            self.value = serializer("value", self.value)
        else:
            self.replaced_key = stored.partition(" ")[2]
        return stored == subject


class _Watching:
    """Reads a key whenever it is reported. Given a trigger, it reads the latest value then."""

    def __init__(self, best: BestValue, trigger: Span | None) -> None:
        self.best, self._trigger = best, as_trigger(trigger) if trigger else None
        self._latest: float | None = None

    def forget(self) -> None:
        self.best.value, self._latest = math.nan, None

    def _look(self, trainer: Trainer) -> float | None:
        value = self.best.read(trainer.observation)
        self._latest = self._latest if value is None else value
        if self._trigger and not self._trigger(trainer):
            return None
        value, self._latest = self._latest, None
        return value

    def serialize(self, serializer: chainer.AbstractSerializer) -> None:
        if self.best.serialize(serializer):
            latest = serializer("latest", self._latest)
            self._latest = None if latest is None else float(latest)
            self._serialize_more(serializer)

    def _serialize_more(self, serializer: chainer.AbstractSerializer) -> None:
        """Subclasses save or load their own state here."""


class _BestValueTrigger(_Watching):
    mode: Mode

    def __init__(self, key: str, trigger: Span | None = None) -> None:
        super().__init__(BestValue(key, self.mode), trigger)

    def __call__(self, trainer: Trainer) -> bool:
        value = self._look(trainer)
        return value is not None and self.best.beaten_by(value)


class MaxValueTrigger(_BestValueTrigger):
    """Fires when `key` reaches a new maximum."""

    mode = "max"


class MinValueTrigger(_BestValueTrigger):
    """Fires when `key` reaches a new minimum."""

    mode = "min"


class EarlyStoppingTrigger(_Watching):
    """Ends the run after `patience` checks without a better `monitor`. Use it as `stop`.

    In `auto` mode a loss or an error should fall, and anything else rise.
    """

    def __init__(
        self,
        max_trigger: tuple[Positive, Literal["iteration", "epoch"]] = (100, "epoch"),
        monitor: str = "validation/main/map",
        patience: Count = 3,
        mode: Mode = "auto",
        check_trigger: Span | None = None,
    ) -> None:
        super().__init__(BestValue(monitor, mode), check_trigger)
        self.max_trigger, self.patience = max_trigger, patience
        self.n_without_gain = 0

    @property
    def exhausted(self) -> bool:
        return self.n_without_gain >= self.patience

    def __call__(self, trainer: Trainer) -> bool:
        value = self._look(trainer)
        if value is not None:
            self.n_without_gain = 0 if self.best.beaten_by(value) else self.n_without_gain + 1
        return self.exhausted

    def forget(self) -> None:
        super().forget()
        self.n_without_gain = 0

    def get_training_length(self) -> tuple[float, str]:
        return self.max_trigger

    def _serialize_more(self, serializer: chainer.AbstractSerializer) -> None:
        self.n_without_gain = serializer("n_without_gain", self.n_without_gain)


class TimeTrigger:
    """Fires each time the run has trained for another `period` seconds.

    As `stop`, it makes shares of the `run` follow the clock.
    """

    def __init__(self, period: Positive) -> None:
        self.period = period
        self._last_seen = 0.0

    def __call__(self, trainer: Trainer) -> bool:
        before, self._last_seen = self._last_seen, trainer.elapsed_time
        return self._last_seen // self.period > before // self.period

    def serialize(self, serializer: chainer.AbstractSerializer) -> None:
        self._last_seen = serializer("last_seen", self._last_seen)


class Wrapping:
    """A trigger that keeps the state of the one it wraps."""

    def __init__(self, trigger: TriggerFunction) -> None:
        self.trigger = trigger

    def serialize(self, serializer: chainer.AbstractSerializer) -> None:
        if isinstance(self.trigger, HasState):
            self.trigger.serialize(serializer)


class After(Wrapping):
    """Keeps a trigger from firing before `moment`."""

    def __init__(self, trigger: TriggerFunction, moment: Deadline) -> None:
        super().__init__(trigger)
        self._moment = moment

    def __call__(self, trainer: Trainer) -> bool:
        started = trainer.updater.iteration >= Timeline.of(trainer).iteration_at(*self._moment)
        return started and self.trigger(trainer)


class DecidedByMain(Wrapping):
    """Makes all ranks follow rank 0's trigger, as they must if that reads a clock."""

    def __init__(self, trigger: TriggerFunction, comm: Communicator) -> None:
        super().__init__(trigger)
        self._comm = comm

    def __call__(self, trainer: Trainer) -> bool:
        return from_main(self._comm, bool(self.trigger(trainer)))
