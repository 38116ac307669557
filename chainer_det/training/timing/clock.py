"""Works out which share of a time-limited run each iteration has reached."""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import chainer
import numpy as np

_TOLERANCE = 0.002  # The share of the run by which the plan may differ from the clock.
_FIRST_GUESS = 10_000  # The number of iterations, until the speed has been measured.


SECONDS = {"minute": 60, "hour": 3600}


@dataclass(frozen=True)
class Pace:
    """Holds the plans of a finished run that had `seconds`. Its saved config keeps them."""

    seconds: float
    plans: Sequence[tuple[int, float, int]]


class Plan(NamedTuple):
    """From `iteration` on, the share rises evenly from `share`, to reach 1 at `length`."""

    iteration: int
    share: float
    length: int


class Clock:
    """Makes a new plan whenever the last has drifted from the time used.

    A plan never changes earlier iterations. Given the plans, a share of the run is therefore a
    function of the iteration, as it is in a run of a fixed length.
    """

    def __init__(self, seconds: float, recorded: Sequence[Sequence[float]] = ()) -> None:
        """Given the `recorded` plans of an earlier run, repeat those and ignore the time."""
        self.seconds = seconds
        self.preparing = 0.0  # Seconds spent before training, over all resumes.
        self.closing = 0.0  # Seconds that the last validation and the test will take.
        self._recorded = {int(row[0]): Plan(int(row[0]), row[1], int(row[2])) for row in recorded}
        self.plans = [Plan(0, 0.0, _FIRST_GUESS)]
        self._first_tick: tuple[int, float] | None = None

    @property
    def length(self) -> int:
        """The run's number of iterations: an estimate, until the time is up."""
        return self.plans[-1].length

    def share_at(self, iteration: float) -> float:
        place = bisect.bisect_right(self.plans, iteration, key=lambda plan: plan.iteration)
        start, share, length = self.plans[max(place - 1, 0)]
        if iteration >= length:
            return 1.0
        return share + (1 - share) * (iteration - start) / (length - start)

    def iteration_at(self, share: float) -> float:
        """Invert `share_at`. The result is not rounded."""
        if not 0 < share < 1:
            return share * self.length
        place = bisect.bisect_left(self.plans, share, key=lambda plan: plan.share)
        start, first, length = self.plans[place - 1]
        planned = start + (length - start) * (share - first) / (1 - first)
        return min(planned, self.plans[place].iteration if place < len(self.plans) else length)

    def tick(self, iteration: int, elapsed: float) -> None:
        """Update the plan.

        Call this after each update, before any use of that iteration's share.
        """
        if self._recorded:
            self.plans += [self._recorded[iteration]] if iteration in self._recorded else []
            return
        # The first update compiles kernels and starts workers, so it says nothing of the speed.
        first, first_elapsed = self._first_tick = self._first_tick or (iteration, elapsed)
        seconds = max(self.seconds - self.preparing - self.closing, self.seconds / 4)
        share, planned = elapsed / seconds, self.share_at(iteration)
        if share >= 1:
            self.plans.append(Plan(iteration, 1.0, iteration))
        elif planned == 1 or abs(planned - share) > _TOLERANCE:
            length = max(self.length, iteration + 1)
            if elapsed > first_elapsed:
                speed = (iteration - first) / (elapsed - first_elapsed)
                length = iteration + math.ceil((seconds - elapsed) * speed)
            self.plans.append(Plan(iteration, max(share, self.share_at(iteration - 1)), length))

    def resume(self, iteration: int, elapsed: float) -> None:
        """Start from the time used, unless a snapshot has brought plans for this time limit."""
        if len(self.plans) == 1 and iteration and elapsed:
            share = min(elapsed / self.seconds, 1.0)
            length = math.ceil(iteration / share)
            self.plans = [Plan(0, 0.0, length), Plan(iteration, share, length)]

    def serialize(self, serializer: chainer.AbstractSerializer) -> None:
        self.preparing = serializer("preparing", self.preparing)
        self.closing = serializer("closing", self.closing)
        if isinstance(serializer, chainer.Serializer):
            serializer("seconds", float(self.seconds))
            serializer("plans", np.array(self.plans, np.float64))
        elif serializer("seconds", 0.0) == self.seconds:
            rows = serializer("plans", None).tolist()
            self.plans = [Plan(int(start), share, int(length)) for start, share, length in rows]
