"""Which samples make up each global batch, as a function of the iteration."""

import functools
from fractions import Fraction

import numpy as np

from chainer_det.runtime.streams import stream


class BatchOrder:
    """Batches are cut from one endless row of shuffled epochs, so every batch is full."""

    def __init__(
        self, n_samples: int, batch_size: int, seed: int = 0, shuffle: bool = True
    ) -> None:
        self.n_samples, self.batch_size, self.seed = n_samples, batch_size, seed
        self._shuffle, self._offset = shuffle, 0

    def continue_from(self, iteration: int, epoch: Fraction) -> None:
        """Stand at `epoch` after `iteration` updates, whatever sizes led there."""
        self._offset = round(epoch * self.n_samples) - iteration * self.batch_size

    def position(self, iteration: int) -> int:
        """How many samples `iteration` updates have used."""
        return max(self._offset + iteration * self.batch_size, 0)

    def epoch_at(self, iteration: int) -> Fraction:
        return Fraction(self.position(iteration), self.n_samples)

    def iteration_at(self, epoch: Fraction) -> Fraction:
        """The inverse of `epoch_at`, unrounded."""
        return (epoch * self.n_samples - self._offset) / self.batch_size

    def batch_after(self, iteration: int) -> list[tuple[int, int]]:
        """The epoch and dataset index of each sample of the next update."""
        start = self.position(iteration)
        places = (divmod(p, self.n_samples) for p in range(start, start + self.batch_size))
        if not self._shuffle:
            return list(places)
        return [(e, int(_shuffled(self.seed, self.n_samples, e)[i])) for e, i in places]


@functools.lru_cache(maxsize=4)
def _shuffled(seed: int, n_samples: int, epoch: int) -> np.ndarray:
    return stream(seed, "order", epoch).permutation(n_samples)
