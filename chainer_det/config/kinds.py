"""Defines annotations that tell the checker more about an argument than its type does."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from chainer_det.config.tree import Place


@dataclass(frozen=True)
class InSlot:
    """The argument is a component from this slot of the registry."""

    slot: str


@dataclass(frozen=True)
class Range:
    """The argument is a number within these bounds, which `wording` states in messages."""

    wording: str
    low: float
    high: float = math.inf
    open_low: bool = False

    def holds(self, value: float) -> bool:
        return self.low <= value <= self.high and not (self.open_low and value == self.low)


@dataclass(frozen=True)
class OnDisk:
    """The argument is looked up as a path. If not `required`, it may be a plain name instead."""

    required: bool


@dataclass(frozen=True)
class Shorthand:
    """The argument has short forms, which `spell_out` expands. Errors from it name their line."""

    spell_out: Callable[[object, Place], object]


class Uncalled:
    """The argument names a function of the user's, which is passed on as it is."""


Function = Annotated[Any, Uncalled()]
InputPath = Annotated[str | Path, OnDisk(required=True)]
NameOrPath = Annotated[str | Path, OnDisk(required=False)]
Count = Annotated[int, Range("1 or more", 1)]
Natural = Annotated[int, Range("0 or more", 0)]
Positive = Annotated[float, Range("above 0", 0, open_low=True)]
NonNegative = Annotated[float, Range("0 or more", 0)]
Share = Annotated[float, Range("between 0 and 1", 0, 1)]
