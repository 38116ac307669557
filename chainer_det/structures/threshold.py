"""Defines the lowest score that a detection needs, which may differ by class."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from chainer_det.errors import listing
from chainer_det.structures.boxes import Array


class Threshold(NamedTuple):
    value: float  # The common threshold, which applies to a class without its own.
    by_label: tuple[float, ...] = ()  # One for each class. Empty if all have the common one.
    source: str = ""  # Where it comes from, in words.

    @property
    def lowest(self) -> float:
        return min(self.by_label, default=self.value)

    def of(self, label: Array) -> Array | float:
        """Returns the threshold for each of these labels."""
        return np.array(self.by_label, np.float32)[label] if self.by_label else self.value

    def scaled(self, share: float) -> "Threshold":
        return Threshold(share * self.value, tuple(share * own for own in self.by_label))

    def levelled(self, score: Array, label: Array) -> Array:
        """Stretches each class's scores so that its threshold falls on the common one."""
        if not self.by_label:
            return score
        own = np.asarray(self.of(label), float).clip(1e-9, 1 - 1e-9)
        above = self.value + (score - own) * (1 - self.value) / (1 - own)
        return np.where(score >= own, above, score * self.value / own)

    def describe(self, label_names: Sequence[str]) -> str:
        own = [f"{name} {t:.3g}" for name, t in zip(label_names, self.by_label) if t != self.value]
        if not own:
            return f"Threshold {self.value:g} ({self.source})."
        others = f"; {self.value:.3g} for the others" if len(own) < len(label_names) else ""
        return f"Thresholds ({self.source}): {listing(own, 20)}{others}."
