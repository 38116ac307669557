"""Ends a run on all ranks together: at its length, on a condition, or on a signal."""

import time
from collections.abc import Mapping, Sized
from typing import cast

import chainer
from chainer.training import Extension, Trainer

from chainer_det.data.loading.order import BatchOrder
from chainer_det.runtime.signals import StopRequest
from chainer_det.runtime.world import Communicator, all_gather, from_main
from chainer_det.training.access import HasState, TriggerFunction
from chainer_det.training.timing.clock import Clock, Pace
from chainer_det.training.timing.timeline import NEVER, Timeline
from chainer_det.training.timing.triggers import (
    EarlyStoppingTrigger,
    IntervalTrigger,
    TimeTrigger,
    Trigger,
    Wrapping,
    as_trigger,
)


class Stop:
    """The trainer's stop trigger. `stop` is `[length, unit]`, or a trigger that ends the run."""

    def __init__(
        self,
        stop: Trigger | tuple[float, str],
        comm: Communicator,
        reference_batch_size: int | None = None,
        budget: "Budget | None" = None,
    ) -> None:
        trigger = as_trigger(cast(Trigger, stop))
        self._budget = budget
        self._length: tuple[float, str]
        self.trigger: TriggerFunction | None = None
        self.clock: Clock | None = None
        if budget:
            self._length, self.clock = NEVER, budget.clock
        elif isinstance(trigger, IntervalTrigger):
            self._length = (trigger.period, trigger.unit)
        elif isinstance(trigger, TimeTrigger):
            self._length, self.clock = NEVER, Clock(trigger.period)
        elif isinstance(trigger, chainer.training.triggers.TimeTrigger):
            self._length, self.clock = NEVER, Clock(trigger._period)
        else:
            self._length = getattr(trigger, "get_training_length", lambda: NEVER)()
            self.trigger = trigger
        self._reference_batch_size = reference_batch_size
        self.order: BatchOrder | None = None  # This is set once the loader exists.
        self.comm = comm
        self.request = StopRequest()
        self.signal = 0  # This is the signal that any rank has received.
        self.stopped_early = False
        self.asked = False  # Any rank may set this to end the run early.
        self.evaluators: list[Extension] = []
        self.unscheduled: set[str] = set()  # These evaluators ran only because the run ended.
        self.last_scored: int | None = None  # An evaluator last ran in this iteration.

    @property
    def is_bounded(self) -> bool:
        """Whether the number of iterations is known from the start."""
        return self._length != NEVER

    @property
    def has_budget(self) -> bool:
        return self._budget is not None

    @property
    def has_end(self) -> bool:
        """Whether the run has a length or a time limit, so that a share of it is defined."""
        return self.is_bounded or self.clock is not None

    @property
    def is_out_of_patience(self) -> bool:
        return isinstance(self.trigger, EarlyStoppingTrigger) and self.trigger.exhausted

    def get_training_length(self) -> tuple[float, str]:
        if self.clock:
            return self.clock.length, "iteration"
        if self.order and self._reference_batch_size and self._length[1] == "iteration":
            return self.timeline(self.order).length, "iteration"
        return self._length

    def timeline(self, order: BatchOrder) -> Timeline:
        return Timeline(order, self._length, self._reference_batch_size, self.clock)

    def read_clock(self, trainer: Trainer) -> None:
        """Advance the clock, before all other extensions. Every rank goes by rank 0's time."""
        assert self.clock
        clock = self.clock
        if self._budget:
            self._budget.measure(trainer)
        times = from_main(self.comm, (trainer.elapsed_time, clock.preparing, clock.closing))
        elapsed, clock.preparing, clock.closing = times
        clock.tick(trainer.updater.iteration, elapsed)

    def resume_clock(self, trainer: Trainer) -> None:
        """Set the clock after loading a snapshot, whatever `stop` the snapshot's run had."""
        if self.clock:
            self.clock.resume(trainer.updater.iteration, float(trainer._snapshot_elapsed_time))

    def serialize(self, serializer: chainer.AbstractSerializer) -> None:
        if self.clock:
            self.clock.serialize(serializer["clock"])
        if isinstance(self.trigger, HasState):
            self.trigger.serialize(serializer)

    def is_finished(self, trainer: Trainer) -> bool:
        early = self.stopped_early or self.is_out_of_patience
        return early or trainer.updater.iteration >= Timeline.of(trainer).length

    def __call__(self, trainer: Trainer) -> bool:
        return bool(self.signal) or self.is_finished(trainer)

    def decide(self, trainer: Trainer) -> None:
        """Agree on whether to stop, and run the evaluators that the last iteration still needs.

        Call this after the evaluators and before the extensions that write files.
        """
        early = self.trigger is not None and bool(self.trigger(trainer))
        votes = all_gather(self.comm, (early or self.asked, self.request.signal))
        self.stopped_early = any(early for early, _ in votes)
        self.signal = max(signal for _, signal in votes)
        for evaluator in self.evaluators:
            if any(key.startswith(f"{evaluator.name}/") for key in trainer.observation):
                self.last_scored = trainer.updater.iteration
            elif self.is_finished(trainer):
                self.unscheduled.add(evaluator.name)
                evaluator(trainer)


class Budget:
    """Fits reading the data, training, the last validation and the test into one time limit."""

    def __init__(
        self, seconds: float, started: float, datasets: Mapping[str, Sized], pace: Pace | None
    ) -> None:
        """`started` is the `time.monotonic()` at which the budget began."""
        self.clock = Clock(seconds, pace.plans if pace and pace.seconds == seconds else ())
        self._started = started
        self._n_valid, self._n_test = (len(datasets.get(s, ())) for s in ("valid", "test"))
        self._first: tuple[int, float] | None = None
        self._last_elapsed, self._is_measured = 0.0, False

    def measure(self, trainer: Trainer) -> None:
        """Keep the time for what comes before and after training off the clock."""
        iteration, elapsed = trainer.updater.iteration, trainer.elapsed_time
        n_scored = self._n_valid + self._n_test
        if self._first is None:
            self._first, self._is_measured = (iteration, elapsed), self.clock.closing > 0
            trained = elapsed - float(trainer._snapshot_elapsed_time)
            self.clock.preparing += time.monotonic() - self._started - trained
        elif trainer.stop_trigger.last_scored == iteration - 1 and self._n_valid:
            self.clock.closing = (elapsed - self._last_elapsed) * n_scored / self._n_valid
            self._is_measured = True
        elif not self._is_measured:  # Assume that scoring an image costs as much as training.
            batch_size = trainer.updater.get_iterator("main").order.batch_size
            n_trained = (iteration - self._first[0]) * batch_size
            self.clock.closing = (elapsed - self._first[1]) * n_scored / n_trained
        self._last_elapsed = elapsed


class OrAtEnd(Wrapping):
    """Fires in a run's last iteration too and, with `interrupted`, when a signal stops it."""

    def __init__(self, trigger: TriggerFunction, interrupted: bool = False) -> None:
        super().__init__(trigger)
        self._interrupted = interrupted

    def __call__(self, trainer: Trainer) -> bool:
        fired = self.trigger(trainer)
        return fired or (trainer.stop_trigger(trainer) if self._interrupted else is_last(trainer))


def is_last(trainer: Trainer) -> bool:
    return trainer.stop_trigger.is_finished(trainer)
