"""Scores a model in one pass over a dataset, for validation and for `eval`."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from chainer_det.data.dataset import DetectionDataset
from chainer_det.runtime.progress import progress
from chainer_det.runtime.world import Communicator
from chainer_det.structures.boxes import Array
from chainer_det.structures.samples import Prediction
from chainer_det.tasks.base import Results, Task

BATCH_SIZE = 8


class Scored(NamedTuple):
    results: dict[Task, Results]  # A task that had nothing to score is absent.
    examples: dict[int, Prediction]  # By the image's position in the dataset.


def score_tasks(
    tasks: Sequence[Task],
    detect: Callable[[Iterable[Array]], list[Prediction]],
    dataset: DetectionDataset,
    comm: Communicator,
    examples: Collection[int] = (),
) -> Scored:
    """Scores each task, and keeps the whole predictions for the images in `examples`.

    Every rank must call it, and only rank 0's result is not empty. Ranks take whole batches of
    a fixed size, since a user's model may pad an image to the size of the others in its batch.
    """
    measured, kept = {}, {}
    for start in progress(range(0, len(dataset), BATCH_SIZE)[comm.rank :: comm.size], "Detecting"):
        indices = range(start, min(start + BATCH_SIZE, len(dataset)))
        with np.errstate(over="ignore", invalid="ignore"):
            predictions = detect(map(dataset.pixels, indices))
        for i, found in zip(indices, predictions, strict=True):
            measured[i] = [task.measure(dataset, i, found) for task in tasks]
            if i in examples:
                kept[i] = found
    parts = comm.gather_obj((measured, kept) if comm.rank else ({}, {}))
    if comm.rank:
        return Scored({}, {})
    for their_measured, their_kept in parts or ():
        measured |= their_measured
        kept |= their_kept
    by_task = zip(tasks, zip(*(measured[i] for i in range(len(dataset)))))
    results = {task: result for task, own in by_task if (result := task.results(dataset, own))}
    return Scored(results, dict(sorted(kept.items())))
