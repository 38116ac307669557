"""Chooses the samples of each global batch, as a function of the iteration."""

import functools
import itertools
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from chainer_det.runtime.streams import stream


class Stage(NamedTuple):
    """The end of a part of the run that had other sizes than the next part."""

    iteration: int
    position: int
    n_samples: int
    batch_size: int


class BatchOrder:
    """Batches are cut from one endless row of shuffled epochs, so every batch is full."""

    def __init__(
        self, n_samples: int, batch_size: int, seed: int = 0, shuffle: bool = True
    ) -> None:
        self.n_samples, self.batch_size, self.seed = n_samples, batch_size, seed
        self._shuffle, self._offset = shuffle, 0
        self.earlier_stages: list[Stage] = []

    def continue_from(self, iteration: int, epoch: Fraction) -> None:
        """Set the position after a resume, even if the batch size has changed."""
        self._offset = round(epoch * self.n_samples) - iteration * self.batch_size

    def position(self, iteration: int) -> int:
        """Returns how many samples `iteration` updates have used."""
        return max(self._offset + iteration * self.batch_size, 0)

    def epoch_at(self, iteration: int | Fraction) -> Fraction:
        for (start, first), (end, last) in self._earlier_spans():
            if start <= iteration < end:
                return first + (last - first) * (iteration - start) / (end - start)
        return Fraction(max(self._offset + iteration * self.batch_size, 0), self.n_samples)

    def iteration_at(self, epoch: Fraction) -> Fraction:
        """Inverts `epoch_at`, without rounding."""
        for (start, first), (end, last) in self._earlier_spans():
            if first <= epoch < last:
                return start + (end - start) * (epoch - first) / (last - first)
        return (epoch * self.n_samples - self._offset) / self.batch_size

    def _earlier_spans(self) -> Iterator[tuple[tuple[int, Fraction], tuple[int, Fraction]]]:
        """Returns the iteration and the epoch at both ends of each earlier stage."""
        ends = [(s.iteration, Fraction(s.position, s.n_samples)) for s in self.earlier_stages]
        return itertools.pairwise([(0, Fraction(0)), *ends])

    def with_first_sizes(self) -> "BatchOrder":
        """Returns the order that the run would have if its sizes had never changed."""
        if not self.earlier_stages:
            return self
        first = self.earlier_stages[0]
        return BatchOrder(first.n_samples, first.batch_size, self.seed, self._shuffle)

    def batch_after(self, iteration: int) -> list[tuple[int, int]]:
        """Returns the epoch and dataset index of each sample of the next update."""
        start = self.position(iteration)
        places = (divmod(p, self.n_samples) for p in range(start, start + self.batch_size))
        if not self._shuffle:
            return list(places)
        return [(e, int(_shuffled(self.seed, self.n_samples, e)[i])) for e, i in places]


@functools.lru_cache(maxsize=4)
def _shuffled(seed: int, n_samples: int, epoch: int) -> np.ndarray:
    return stream(seed, "order", epoch).permutation(n_samples)
