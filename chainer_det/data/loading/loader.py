"""Iterates over this rank's share of each global batch, which workers prepare ahead."""

import contextlib
import functools
import logging
import time
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import chainer
import numpy as np

from chainer_det.data.dataset import DetectionDataset
from chainer_det.data.loading.order import BatchOrder, Stage
from chainer_det.data.loading.pipeline import Pipeline
from chainer_det.data.loading.sampling import Sampling
from chainer_det.data.loading.workers import WorkerPool
from chainer_det.errors import UserError, listing
from chainer_det.runtime.streams import stream

Batch = list[Any]  # Examples, in whatever form the dataset or the encoder gives them.

logger = logging.getLogger(__name__)


class Loader(chainer.dataset.Iterator):
    def __init__(
        self,
        pipeline: Pipeline,
        batch_size: int,
        seed: int = 0,
        workers: int = 0,
        rank: int = 0,
        n_ranks: int = 1,
        shuffle: bool = True,
        sampling: Sampling | None = None,
    ) -> None:
        """`batch_size` counts all ranks."""
        self._pool: WorkerPool[int, Batch] | None = None
        require_divisible(batch_size, n_ranks)
        self.pipeline, self.dataset, self.workers = pipeline, pipeline.dataset, workers
        # With `sampling`, the order counts places in an epoch, and `_image_at` fills them.
        n_places = len(sampling or self.dataset)
        self.order = BatchOrder(n_places, batch_size, seed, shuffle and not sampling)
        self._images = sampling and functools.lru_cache(2)(
            lambda epoch: sampling.epoch(stream(seed, "order", epoch), shuffle)
        )
        self.batch_size = batch_size // n_ranks
        self.iteration = 0
        self.seconds_waited = 0.0
        self._ahead: Batch | None = None
        self._ends: list[int] = []  # `pipeline.ends()` as it was when the workers were forked.
        # Dealt out in turn, so that the ranks' parts of an accumulated batch belong together.
        self._share = slice(rank, None, n_ranks)

    def __next__(self) -> Batch:
        # Under a time limit the ends move, and a forked worker does not learn of it.
        ends = zip(self._ends, self.pipeline.ends())
        if any((self.iteration < old) != (self.iteration < new) for old, new in ends):
            self.finalize()
        batch, self._ahead = self._ahead or self._fetch(), None
        self.iteration += 1
        return batch

    def look_ahead(self, prepare: Callable[[Batch], Batch]) -> None:
        """Fetch the next batch now, and keep what `prepare` makes of it."""
        self._ahead = self._ahead or prepare(self._fetch())

    def _fetch(self) -> Batch:
        started = time.perf_counter()
        if self._pool is None:
            self._ends = self.pipeline.ends()
        if self.workers:
            pool = self._pool = self._pool or WorkerPool(self.batch_after, self.workers)
            while pool.n_pending < pool.capacity:
                pool.submit(self.iteration + pool.n_pending)
            batch = pool.next_result()
        else:
            batch = self.batch_after(self.iteration)
        self.seconds_waited += time.perf_counter() - started
        return batch

    def batch_after(self, iteration: int) -> Batch:
        return [
            self.pipeline(
                self._image_at(*place), stream(self.order.seed, "sample", *place), iteration
            )
            for place in self.order.batch_after(iteration)[self._share]
        ]

    def names_in_batch_after(self, iteration: int) -> list[str]:
        indices = [
            self._image_at(*place) for place in self.order.batch_after(iteration)[self._share]
        ]
        if isinstance(self.dataset, DetectionDataset):
            return [self.dataset.record(index).name for index in indices]
        return [f"example {index}" for index in indices]

    def _image_at(self, epoch: int, place: int) -> int:
        return int(self._images(epoch)[place]) if self._images else place

    @property
    def epoch(self) -> int:
        return int(self.order.epoch_at(self.iteration))

    @property
    def epoch_detail(self) -> float:
        return float(self.order.epoch_at(self.iteration))

    @property
    def previous_epoch_detail(self) -> float | None:
        return float(self.order.epoch_at(self.iteration - 1)) if self.iteration else None

    @property
    def is_new_epoch(self) -> bool:
        return self.iteration > 0 and self.epoch > int(self.order.epoch_at(self.iteration - 1))

    def serialize(self, serializer: chainer.AbstractSerializer) -> None:
        order = self.order
        position = serializer("position", order.position(self.iteration))
        n_samples = serializer("n_samples", order.n_samples)
        batch_size = serializer("batch_size", order.batch_size)
        self.iteration = serializer("iteration", self.iteration)
        if isinstance(serializer, chainer.Serializer):
            if order.earlier_stages:
                serializer("earlier_stages", np.array(order.earlier_stages, np.int64))
        else:
            stages = None
            with contextlib.suppress(KeyError):  # Absent unless the sizes have changed.
                stages = serializer("earlier_stages", None)
            self.finalize()
            order.earlier_stages = [] if stages is None else [Stage(*s) for s in stages.tolist()]
            if (n_samples, batch_size) != (order.n_samples, order.batch_size):
                order.earlier_stages.append(Stage(self.iteration, position, n_samples, batch_size))
            order.continue_from(self.iteration, Fraction(position, n_samples))
            for what, old, new in (
                ("training images", n_samples, order.n_samples),
                ("batch size", batch_size, order.batch_size),
            ):
                if old != new:
                    logger.info(
                        f"Changed {what}: {old} -> {new}; "
                        f"going on from epoch {self.epoch_detail:.2f}."
                    )

    def finalize(self) -> None:
        self._ahead = None
        if self._pool:
            self._pool.close()
            self._pool = None


def require_divisible(batch_size: int, n_ranks: int) -> None:
    if batch_size % n_ranks:
        below = batch_size // n_ranks * n_ranks
        sizes = " or ".join(str(size) for size in (below, below + n_ranks) if size)
        counts = listing((n for n in range(1, batch_size + 1) if batch_size % n == 0), 12)
        raise UserError(
            f"data.batch_size counts all ranks, and {batch_size} does not divide among {n_ranks}. "
            f"Use data.batch_size={sizes}, or one of these numbers of ranks: {counts}."
        )
