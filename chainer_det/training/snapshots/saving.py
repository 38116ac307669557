"""Defines the extensions that write snapshots and weights."""

import abc
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import chainer
import numpy as np
from chainer.training import Trainer

from chainer_det.config.kinds import Count
from chainer_det.errors import Diverged
from chainer_det.models.weights import npz
from chainer_det.runs import migrate
from chainer_det.runs.file_names import checked_template, fields_in
from chainer_det.runs.folder import BEST_WEIGHTS, LAST_WEIGHTS, RunFolder
from chainer_det.runs.provenance import Provenance, write_weights
from chainer_det.runs.snapshot_files import list_snapshots
from chainer_det.training.access import extension_entries
from chainer_det.training.timing.stopping import is_last
from chainer_det.training.timing.triggers import BestValue, Mode
from chainer_det.training.update.averaging import averaged


class Saving(chainer.training.Extension, abc.ABC):
    """Writes weights. If they have diverged, it calls `on_divergence`, or else raises."""

    on_divergence: Callable[[Diverged], None] | None = None

    @abc.abstractmethod
    def save(self, trainer: Trainer) -> None: ...

    def __call__(self, trainer: Trainer) -> None:
        try:
            self.save(trainer)
        except Diverged as error:
            if self.on_divergence is None:
                raise
            self.on_divergence(error)


class Snapshot(Saving):
    """Saves all that a resume needs, and `model.npz`. `keep` limits the number of snapshots."""

    trigger = (1, "epoch")
    priority = -100

    def __init__(
        self,
        run: RunFolder,
        model: chainer.Link,
        filename: str = "snapshot_iter_{.updater.iteration}",
        keep: Count | None = None,
    ) -> None:
        self._run, self._model, self._keep = run, model, keep
        self.filename = checked_template(filename)
        self.output_templates = [filename, LAST_WEIGHTS]

    def initialize(self, trainer: Trainer) -> None:
        is_resumed = not trainer.is_before_training and not trainer.stop_trigger(trainer)
        if is_resumed and not (self._run.path / LAST_WEIGHTS).exists():
            self._write_last_weights(trainer)

    def _write_last_weights(self, trainer: Trainer) -> None:
        weights, iteration = copy_of_weights(trainer, self._model), trainer.updater.iteration
        provenance = self._run.provenance(iteration, is_last(trainer), weights)
        write_weights(self._run.path / LAST_WEIGHTS, weights, provenance)

    def save(self, trainer: Trainer) -> None:
        folder, iteration = self._run.path, trainer.updater.iteration
        path = folder / self.filename.format(trainer)
        arrays = npz.arrays_of(trainer)
        npz.require_finite({k: a for k, a in arrays.items() if k.startswith("updater/")}, path)
        classes = {
            name: class_name(entry.extension) for name, entry in extension_entries(trainer).items()
        }
        stored = {"config": migrate.stamped(self._run.experiment["config"]), "extensions": classes}
        arrays["experiment"] = np.array(json.dumps(self._run.experiment | stored))
        earlier = list_snapshots(folder)
        metadata = {
            "snapshot_format": migrate.SNAPSHOT_FORMAT,
            "run_id": self._run.id,
            "iteration": iteration,
            "name": path.name,
            "serial": max((metadata["serial"] for metadata in earlier.values()), default=0) + 1,
        }
        # The weights go first: once the last snapshot exists, the run counts as finished.
        self._write_last_weights(trainer)
        npz.write_npz(
            path, arrays, metadata, self._run.provenance(iteration, is_last(trainer)).to_bytes()
        )
        if self._keep:
            # A copy under another name is the user's, and so is another run's snapshot.
            ours = [
                file
                for file, metadata in earlier.items()
                if (metadata["run_id"], metadata["name"]) == (self._run.id, file.name)
                and file != path
                and fields_in(file.name, self.filename) is not None
            ]
            for file in ours[self._keep - 1 :]:
                file.unlink(missing_ok=True)


class SnapshotObject(Saving):
    """Saves the weights of `target`, by default the model."""

    trigger = (1, "epoch")
    priority = -50
    DEFAULT_NAME = "model_iter_{.updater.iteration}.npz"

    def __init__(
        self,
        target: chainer.Link,
        filename: str = DEFAULT_NAME,
        label_names: Sequence[str] = (),
        run: RunFolder | None = None,
    ) -> None:
        self._target, self._label_names, self._run = target, label_names, run
        self.filename = checked_template(filename)
        self.output_templates = [filename]

    def save(self, trainer: Trainer) -> None:
        path = Path(trainer.out, self.filename.format(trainer))
        weights = copy_of_weights(trainer, self._target)
        _write(path, weights, trainer.updater.iteration, self._label_names, self._run)


class BestModel(Saving):
    """Keeps the weights with the best `key` so far in `best.npz`."""

    priority = chainer.training.PRIORITY_EDITOR
    output_templates = (BEST_WEIGHTS,)

    def __init__(
        self,
        model: chainer.Link,
        key: str = "validation/main/map",
        mode: Mode = "auto",
        label_names: Sequence[str] = (),
        run: RunFolder | None = None,
    ) -> None:
        self.best, self._model, self._label_names = BestValue(key, mode), model, label_names
        self._run, self.iteration = run, 0
        # Snapshots hold these weights too, so resuming from any of them restores `best.npz`.
        self.weights: npz.Arrays = {}

    def initialize(self, trainer: Trainer) -> None:
        if self.weights and not trainer.stop_trigger(trainer):
            self._write(trainer)

    def save(self, trainer: Trainer) -> None:
        value = self.best.read(trainer.observation)
        if value is not None and self.best.beaten_by(value):
            self.iteration = trainer.updater.iteration
            self.weights = copy_of_weights(trainer, self._model)
            self._write(trainer)

    def serialize(self, serializer: chainer.AbstractSerializer) -> None:
        if self.best.serialize(serializer):
            self.iteration = serializer("iteration", self.iteration)
            names = json.loads(serializer("names", json.dumps(list(self.weights))))
            self.weights = {n: serializer["weights"](n, self.weights.get(n)) for n in names}

    def forget(self) -> None:
        self.best.value, self.iteration, self.weights = math.nan, 0, {}

    def _write(self, trainer: Trainer) -> None:
        path = Path(trainer.out, BEST_WEIGHTS)
        _write(path, self.weights, self.iteration, self._label_names, self._run)


def _write(
    path: Path, weights: npz.Arrays, iteration: int, names: Sequence[str], run: RunFolder | None
) -> None:
    provenance = run.provenance(iteration, None, weights) if run else Provenance()
    write_weights(path, weights, replace(provenance, label_names=names))


def copy_of_weights(trainer: Trainer | None, link: chainer.Link) -> npz.Arrays:
    with averaged(trainer):
        return {key: array.copy() for key, array in npz.arrays_of(link).items()}


def class_name(extension: object) -> str:
    return getattr(extension, "__name__", type(extension).__name__)
