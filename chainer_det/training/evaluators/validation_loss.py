"""Computes the train chain's own values, such as loss and accuracy, on validation data."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Annotated, NamedTuple

import chainer
from chainer.dataset import convert
from chainer.training import Trainer

from chainer_det.config.kinds import Count, Function, InSlot
from chainer_det.data.dataset import Dataset
from chainer_det.data.loading.pipeline import Transform
from chainer_det.data.tiles import Tiles
from chainer_det.models.train_chain import converter_of, pipeline_for
from chainer_det.runtime.streams import seed_global_generators, stream
from chainer_det.runtime.world import Alone, Communicator, on_main
from chainer_det.structures.boxes import Array
from chainer_det.tasks.scoring import BATCH_SIZE
from chainer_det.training.evaluators.base import Evaluating
from chainer_det.training.update.step import scalars_in
from chainer_det.training.update.updater import call_with


class _BatchResult(NamedTuple):
    start: int
    size: int
    values: dict[str, float]
    kept: tuple[Array, ...]


class Evaluator(Evaluating):
    """Reports `loss` and all that the train chain reports, as means over the examples.

    The result does not depend on the number of ranks. `converter` is by default the updater's.
    Nothing is augmented: `augment` names the steps that only prepare an example.
    """

    main_score = "loss"

    def __init__(
        self,
        dataset: Dataset,
        train_chain: chainer.Link,
        valid_batch_size: Count = BATCH_SIZE,
        comm: Communicator | None = None,
        converter: Function | None = None,
        augment: Sequence[Annotated[Transform, InSlot("augmentation")]] = (),
        tiles: Tiles | None = None,
    ) -> None:
        self.dataset, self._chain, self._comm = dataset, train_chain, comm or Alone()
        self._batch_size, self._augment = valid_batch_size, augment
        self._converter, self._tiles = converter, tiles

    def initialize(self, trainer: Trainer) -> None:
        self._converter = self._converter or getattr(trainer.updater, "converter", None)

    def evaluate(self) -> dict[str, float]:
        starts = range(0, len(self.dataset), self._batch_size)[self._comm.rank :: self._comm.size]
        with (
            _without_other_ranks(self._chain),
            chainer.using_config("train", False),
            chainer.no_backprop_mode(),
        ):
            own = list(map(self._batch_from, starts))
        parts = self._comm.gather_obj(own) or ()
        batches = sorted(batch for part in parts for batch in part)
        return on_main(self._comm, lambda: self._summarise(batches))

    def _keep(self, inputs: object) -> tuple[Array, ...]:
        """Returns what `_score` needs of a batch. The chain has just been called with `inputs`."""
        return ()

    def _score(self, kept: list[tuple[Array, ...]]) -> dict[str, float]:
        """Lets a subclass add scores that need all batches at once."""
        return {}

    def _summarise(self, batches: list[_BatchResult]) -> dict[str, float]:
        totals: dict[str, list[float]] = {}
        for _, size, values, _ in batches:
            for key, value in values.items():
                total, count = totals.get(key, (0, 0))
                totals[key] = [total + size * value, count + size]
        means = {key.removeprefix("main/"): total / count for key, (total, count) in totals.items()}
        return means | self._score([batch.kept for batch in batches])

    def _batch_from(self, start: int) -> _BatchResult:
        pipeline = pipeline_for(self._chain, self.dataset, self._augment, self._tiles)
        indices = range(start, min(start + self._batch_size, len(self.dataset)))
        batch = [pipeline(index, stream(0, "validation", index)) for index in indices]
        seed_global_generators(stream(0, "validation batch", start))
        reporter, observation = chainer.Reporter(), {}  # type: ignore[var-annotated]
        reporter.add_observer("main", self._chain)
        reporter.add_observers("main", self._chain.namedlinks(skipself=True))
        with reporter.scope(observation):
            converter = self._converter or converter_of(self._chain)
            inputs = convert._call_converter(converter, batch, self._chain.device)
            loss = call_with(self._chain, inputs)
            values = scalars_in({"main/loss": loss} | observation)
            return _BatchResult(start, len(batch), values, self._keep(inputs))


@contextlib.contextmanager
def _without_other_ranks(chain: chainer.Link) -> Iterator[None]:
    """Keep the chain from waiting for other ranks, which may have fewer batches here."""
    comm = getattr(chain, "comm", None)
    if comm:
        chain.comm = Alone()
    try:
        yield
    finally:
        if comm:
            chain.comm = comm
