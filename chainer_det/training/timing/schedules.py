"""Defines schedules, which make an optimizer's settings functions of the iteration.

A setting is its one curve (by default, its configured value) times all its factors. After `t`
updates each is evaluated at `t`, and governs update `t + 1`.
"""

import abc
import bisect
import functools
import logging
import math
from collections.abc import Sequence
from fractions import Fraction

import chainer
from chainer.training import Trainer

from chainer_det.config.kinds import Natural, NonNegative, Positive, Share
from chainer_det.errors import UserError
from chainer_det.training.timing.timeline import Iteration, Moment, Span, Timeline, progress
from chainer_det.training.timing.triggers import (
    ManualScheduleTrigger,
    PlannedTrigger,
    Trigger,
    as_trigger,
)
from chainer_det.training.update.optimizer_names import (
    attribute_name,
    clear_momentum,
    momentum_name,
    step_size_name,
)

EVERY_ITERATION: Span = (1, "iteration")

logger = logging.getLogger(__name__)


class Schedule(chainer.training.Extension, abc.ABC):
    priority = chainer.training.PRIORITY_READER - 50  # It runs after the rate has been logged.
    is_curve = False
    counts_epochs = False  # Whether its length is given in epochs.
    scales = True  # Whether its iterations stretch under `reference_batch_size`.
    reset_momentum = False  # Whether each change of its value clears the optimizer's momentum.

    def __init__(self, attr: str, trigger: Trigger) -> None:
        steps = as_trigger(trigger)
        if not isinstance(steps, PlannedTrigger):
            raise ValueError(
                "a schedule's trigger must be computable from the iteration: "
                "an interval or a ManualScheduleTrigger"
            )
        self.attr, self.steps = attr, steps
        self.setting: Setting | None = None

    @abc.abstractmethod
    def evaluate(self, timeline: Timeline, iteration: Iteration, base: float) -> float:
        """Return a curve's value, or a factor. `base` is the configured value."""

    def at(self, timeline: Timeline, iteration: Iteration, base: float) -> float:
        """Evaluate the schedule at its trigger's last firing."""
        count, whole = functools.partial(self.steps.count, timeline), math.floor(iteration)
        if not count(whole - 1) < count(whole) < count(whole + 1):
            iteration = bisect.bisect_left(range(math.ceil(iteration)), count(iteration), key=count)
        return self.evaluate(timeline, iteration, base)

    def attach(self, optimizer: chainer.Optimizer) -> None:
        """Join the other schedules of the same setting."""
        name = attribute_name(optimizer, self.attr)
        if name == "alpha" != step_size_name(optimizer):
            logger.warning(f"{type(optimizer).__name__}'s `alpha` is not its step size; `lr` is.")
        if self.reset_momentum:
            momentum_name(optimizer)  # This refuses an optimizer without momentum.
        self.setting = _setting(optimizer, name)
        self.setting.add(self)

    def initialize(self, trainer: Trainer) -> None:
        if self.setting is None:
            self.attach(trainer.updater.get_optimizer("main"))
        self(trainer)

    def __call__(self, trainer: Trainer) -> None:
        assert self.setting
        timeline, iteration = Timeline.of(trainer), trainer.updater.iteration
        self.setting.apply(timeline, iteration)
        if self.reset_momentum and iteration:
            before, now = (self.setting.part(self, timeline, t) for t in (iteration - 1, iteration))
            if now != before:
                clear_momentum(trainer.updater.get_optimizer("main"))


class Setting:
    """One attribute of an optimizer, with its configured value and its schedules."""

    def __init__(self, optimizer: chainer.Optimizer, name: str) -> None:
        self._optimizer, self._name, self._base = optimizer, name, getattr(optimizer, name)
        self._curve: Schedule | None = None
        self._factors: list[Schedule] = []

    def add(self, schedule: Schedule) -> None:
        if not schedule.is_curve:
            self._factors.append(schedule)
        elif self._curve is None:
            self._curve = schedule
        else:
            raise UserError(
                f"`{schedule.attr}` already follows the curve {type(self._curve).__name__} "
                f"(extensions.{self._curve.name}); remove one with `null`"
            )

    def part(self, schedule: Schedule, timeline: Timeline, iteration: int) -> float:
        """Return the value or the factor that one of the schedules gives."""
        own = timeline.by_epochs if schedule.counts_epochs else timeline.original
        now = timeline.convert(iteration, own)
        return schedule.at(
            own.in_reference_iterations() if schedule.scales else own, now, self._base
        )

    def value(self, timeline: Timeline, iteration: int) -> float:
        of = functools.partial(self.part, timeline=timeline, iteration=iteration)
        value = (of(self._curve) if self._curve else self._base) * math.prod(map(of, self._factors))
        is_step_size = self._name == step_size_name(self._optimizer)
        return value * timeline.batch_ratio if is_step_size else value

    def apply(self, timeline: Timeline, iteration: int) -> None:
        setattr(self._optimizer, self._name, self.value(timeline, iteration))


def settings_of(optimizer: chainer.Optimizer) -> dict[str, Setting]:
    """Return the attributes that follow a schedule."""
    return vars(optimizer).setdefault("scheduled_settings", {})


def _setting(optimizer: chainer.Optimizer, name: str) -> Setting:
    return settings_of(optimizer).setdefault(name, Setting(optimizer, name))


def rescale_for_batch(trainer: Trainer, ratio: Fraction) -> None:
    """Apply the linear scaling rule, for a batch that is `ratio` times the recipe's."""
    optimizer = trainer.updater.get_optimizer("main")
    _setting(optimizer, attribute_name(optimizer, "lr"))
    for setting in settings_of(optimizer).values():
        setting.apply(Timeline.of(trainer), 0)
    logger.info(
        f"reference_batch_size: lr is multiplied by {ratio}, and the iterations of `stop` and of "
        f"the schedules by {1 / ratio}."
    )


class ExponentialShift(Schedule):
    """Multiplies the value by `rate` at each firing of the trigger, until it reaches `target`."""

    def __init__(
        self,
        rate: NonNegative,
        attr: str = "lr",
        target: NonNegative | None = None,
        trigger: Trigger = EVERY_ITERATION,
        reset_momentum: bool = False,
    ) -> None:
        super().__init__(attr, trigger)
        self.rate, self.target, self.reset_momentum = rate, target, reset_momentum

    def evaluate(self, timeline: Timeline, iteration: Iteration, base: float) -> float:
        try:
            factor = float(self.rate) ** self.steps.count(timeline, iteration)
        except OverflowError:
            factor = math.inf
        if self.target is None or not base:
            return factor
        limit = self.target / base
        return max(factor, min(limit, 1)) if self.rate < 1 else min(factor, max(limit, 1))


class Warmup(Schedule):
    """Multiplies the value by a factor that rises from `start_factor` to 1 over `length`.

    The rise is linear, or follows a `power`.
    """

    scales = False

    def __init__(
        self,
        length: Moment = (500, "iteration"),
        start_factor: Share = 0.001,
        power: Positive = 1,
        attr: str = "lr",
        trigger: Trigger = EVERY_ITERATION,
    ) -> None:
        super().__init__(attr, trigger)
        self.length, self.start_factor, self.power = length, start_factor, power
        self.counts_epochs = length[1] == "epoch"

    def evaluate(self, timeline: Timeline, iteration: Iteration, base: float) -> float:
        done = timeline.progress(iteration, (0, "iteration"), self.length, whole=True)
        return self.start_factor + (1 - self.start_factor) * done**self.power


class _Decay(Schedule):
    """Leads from the configured value at `offset` to `target` at `until`."""

    is_curve = True

    def __init__(
        self, attr: str, trigger: Trigger, target: float, offset: Moment, until: Span
    ) -> None:
        super().__init__(attr, trigger)
        self.target, self.offset, self.until = target, offset, until
        self.counts_epochs = until[1] == "epoch"

    @abc.abstractmethod
    def remaining(self, progress: float) -> float:
        """Return the weight of the starting value: 1 at first, and 0 at the target."""

    def evaluate(self, timeline: Timeline, iteration: Iteration, base: float) -> float:
        done = timeline.progress(iteration, self.offset, self.until, whole=False)
        return self.target + (base - self.target) * self.remaining(done)


class PolynomialShift(_Decay):
    """Follows the curve `target + (start - target) * (1 - progress) ** power`."""

    def __init__(
        self,
        power: Positive = 0.9,
        target: float = 0,
        offset: Moment = (0, "iteration"),
        until: Span = (1, "run"),
        attr: str = "lr",
        trigger: Trigger = EVERY_ITERATION,
    ) -> None:
        super().__init__(attr, trigger, target, offset, until)
        self.power = power

    def remaining(self, progress: float) -> float:
        return (1 - progress) ** self.power


class LinearShift(PolynomialShift):
    """Follows a straight line from the configured value to `target`."""

    def __init__(
        self,
        target: float = 0,
        offset: Moment = (0, "iteration"),
        until: Span = (1, "run"),
        attr: str = "lr",
        trigger: Trigger = EVERY_ITERATION,
    ) -> None:
        super().__init__(1, target, offset, until, attr, trigger)


class CosineAnnealing(_Decay):
    """Follows half a cosine from the configured value down to `minimum`."""

    def __init__(
        self,
        minimum: float = 0,
        offset: Moment = (0, "iteration"),
        until: Span = (1, "run"),
        attr: str = "lr",
        trigger: Trigger = EVERY_ITERATION,
    ) -> None:
        super().__init__(attr, trigger, minimum, offset, until)

    def remaining(self, progress: float) -> float:
        return (1 + math.cos(math.pi * progress)) / 2


class ManualShift(Schedule):
    """Takes the next of `values` at each firing of the trigger. It counts as a curve."""

    is_curve = True

    def __init__(
        self,
        values: Sequence[float],
        trigger: Trigger,
        attr: str = "lr",
        reset_momentum: bool = False,
    ) -> None:
        super().__init__(attr, trigger)
        if isinstance(self.steps, ManualScheduleTrigger) and len(self.steps.points) != len(values):
            raise ValueError(f"there are {len(values)} values for {len(self.steps.points)} points")
        self.values, self.reset_momentum = values, reset_momentum

    def evaluate(self, timeline: Timeline, iteration: Iteration, base: float) -> float:
        return [base, *self.values][min(self.steps.count(timeline, iteration), len(self.values))]


class DarknetLRScheduler(Schedule):
    """Follows Darknet's curve: `(t / burn_in) ** power` of the value, then `rate` at each step.

    The steps are iterations. `target` limits the drops, and `init` replaces the configured value.
    """

    is_curve = True

    def __init__(
        self,
        rate: NonNegative = 0.1,
        step_trigger: Sequence[Natural] = (),
        power: Positive = 4,
        burn_in: Natural = 1000,
        init: float | None = None,
        target: NonNegative | None = None,
        attr: str = "lr",
    ) -> None:
        super().__init__(attr, EVERY_ITERATION)
        steps = ManualScheduleTrigger([t for t in step_trigger if t > burn_in], "iteration")
        self._drops = ExponentialShift(rate, attr, target, steps)
        self.power, self.burn_in, self.init = power, burn_in, init

    def evaluate(self, timeline: Timeline, iteration: Iteration, base: float) -> float:
        base = base if self.init is None else self.init
        rise = progress(iteration, 0, self.burn_in) ** self.power
        return base * rise * self._drops.evaluate(timeline, iteration, base)
