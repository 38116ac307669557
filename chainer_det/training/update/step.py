"""Seeds a step, checks its loss and averages over ranks, for our updater and for a user's."""

import math
from collections.abc import Mapping

import chainer
import numpy as np

from chainer_det.errors import Diverged, listing
from chainer_det.kernels.many_arrays import to_floats
from chainer_det.models.train_chain import converter_of
from chainer_det.runtime.means import average_gradients
from chainer_det.runtime.streams import seed_global_generators, stream
from chainer_det.runtime.world import Communicator, all_gather


class Step:
    def __init__(self, updater: chainer.training.Updater, comm: Communicator, seed: int) -> None:
        self._updater, self._comm, self._seed = updater, comm, seed
        self._chain = updater.get_optimizer("main").target

    def begin(self) -> None:
        self._reseed("step", self._comm.rank)

    def before_update(self, loss: float | None = None) -> None:
        """Average reported values and gradients over ranks. Stop if a loss is not finite."""
        observation = chainer.get_current_reporter().observation
        own = ({} if loss is None else {"main/loss": loss}) | scalars_in(observation)
        everyone = all_gather(self._comm, (own.get("main/loss", 0) if loss is None else loss, own))
        for rank, (total, values) in enumerate(everyone):
            if not math.isfinite(total):
                self._raise_divergence(rank, values)
        report_means([values for _, values in everyone])
        average_gradients(self._chain, self._comm)
        self._reseed("update")  # Hooks that add noise must add the same on every rank.

    def _reseed(self, purpose: str, *position: int) -> None:
        rng = stream(self._seed, purpose, self._updater.iteration, *position)
        seed_global_generators(rng, on_gpu=self._chain.xp is not np)

    def _raise_divergence(self, rank: int, values: dict[str, float]) -> None:
        iteration, loader = self._updater.iteration, self._updater.get_iterator("main")
        names = all_gather(self._comm, loader.names_in_batch_after(loader.iteration - 1))
        terms = [f"{key} = {value}" for key, value in values.items() if not math.isfinite(value)]
        where = f" on rank {rank}" if self._comm.size > 1 else ""
        raise Diverged(
            f"the loss is not finite at iteration {iteration + 1}{where}: {listing(terms)}.\n"
            f"The batch: {listing(names[rank], 64)}\n"
            "The update was not applied. If these images are sound, lower optimizer.lr, "
            "add a Warmup, or add GradientClipping to `hooks`, and resume."
        )


def supervise(updater: chainer.training.Updater, comm: Communicator, seed: int) -> None:
    """Give an updater written for stock Chainer exact resume and any number of ranks."""
    step, own_update = Step(updater, comm, seed), updater.update
    optimizer = updater.get_optimizer("main")

    def update() -> None:
        updater.get_iterator("main").look_ahead(list)  # Loading here reseeds the generators.
        step.begin()
        own_update()

    updater.update = update
    optimizer.add_hook(lambda _: step.before_update(), "step", "pre")
    optimizer._hookable._pre_update_hooks.move_to_end("step", last=False)
    if getattr(updater, "converter", None) is chainer.dataset.concat_examples:
        updater.converter = converter_of(optimizer.target)


def report_means(reports: list[dict[str, float]]) -> None:
    """Report each key's mean over the reports that have it."""
    observation = chainer.get_current_reporter().observation
    for key in dict.fromkeys(key for report in reports for key in report):
        values = [report[key] for report in reports if key in report]
        value = sum(values) / len(values)
        reported = observation.get(key)
        if getattr(reported, "creator", None):  # dump_graph is waiting for its graph.
            reported.array = reported.xp.asarray(value, reported.dtype)
        else:
            observation[key] = value


def scalars_in(observation: Mapping[str, chainer.Variable | float]) -> dict[str, float]:
    values = {key: getattr(value, "array", value) for key, value in observation.items()}
    scalars = {
        key: value
        for key, value in values.items()
        if isinstance(value, int | float) or getattr(value, "ndim", None) == 0
    }
    return dict(zip(scalars, to_floats(list(scalars.values()))))
