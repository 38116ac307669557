"""Writing snapshots and weights, and finding snapshots again."""

import abc
import json
import logging
import math
import re
import uuid
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from pathlib import Path

import chainer
import numpy as np
from chainer.training import Trainer

from chainer_det.config.kinds import Count
from chainer_det.errors import Diverged, UserError
from chainer_det.models.weights import npz
from chainer_det.training.access import extension_entries
from chainer_det.training.runs import migrate
from chainer_det.training.runs.file_names import checked_template, fields_in
from chainer_det.training.runs.run_folder import BEST_WEIGHTS, LAST_WEIGHTS, JSONObject, RunFolder
from chainer_det.training.timing.triggers import BestValue, Mode
from chainer_det.training.update.averaging import averaged

_DEFAULT_NAME = re.compile(r"snapshot_iter_(\d+)")


logger = logging.getLogger(__name__)


@dataclass
class Saved:
    """The content of a snapshot file."""

    path: Path
    run_id: str
    iteration: int
    experiment: JSONObject  # config, label_names, and each extension's class. Empty if stock.
    arrays: npz.Arrays
    serial: int = 0  # Counts the snapshots in the order of writing.


class Saving(chainer.training.Extension, abc.ABC):
    """Writes weights, unless they have diverged. That is an error, or a call of `on_divergence`."""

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
        weights, label_names = (
            copy_of_weights(trainer, self._model),
            self._run.experiment["label_names"],
        )
        npz.write_weights(self._run.path / LAST_WEIGHTS, weights, label_names)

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
        earlier = catalogue(folder)
        metadata = {
            "snapshot_format": migrate.SNAPSHOT_FORMAT,
            "run_id": self._run.id,
            "iteration": iteration,
            "name": path.name,
            "serial": max((metadata["serial"] for metadata in earlier.values()), default=0) + 1,
        }
        # The weights go first: once the last snapshot exists, the run counts as finished.
        self._write_last_weights(trainer)
        npz.write_npz(path, arrays, metadata)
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
    ) -> None:
        self._target, self._label_names = target, label_names
        self.filename = checked_template(filename)
        self.output_templates = [filename]

    def save(self, trainer: Trainer) -> None:
        path = Path(trainer.out, self.filename.format(trainer))
        npz.write_weights(path, copy_of_weights(trainer, self._target), self._label_names)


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
    ) -> None:
        self.best, self._model, self._label_names = BestValue(key, mode), model, label_names
        self.iteration = 0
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
        npz.write_weights(Path(trainer.out, BEST_WEIGHTS), self.weights, self._label_names)


def copy_of_weights(trainer: Trainer | None, link: chainer.Link) -> npz.Arrays:
    with averaged(trainer):
        return {key: array.copy() for key, array in npz.arrays_of(link).items()}


def class_name(extension: object) -> str:
    return getattr(extension, "__name__", type(extension).__name__)


def read_snapshot(path: Path) -> Saved:
    metadata = npz.read_metadata(path)
    if "snapshot_format" not in metadata:
        arrays = npz.read_npz(path)
        if "updater/iteration" in arrays:
            return Saved(path, uuid.uuid4().hex, int(arrays["updater/iteration"]), {}, arrays)
        raise UserError(
            f"{path} is not a trainer's snapshot. To start a new run from the weights in it, "
            f"use weights={path} instead of --resume."
        )
    npz.require_known_format(path, metadata["snapshot_format"], migrate.SNAPSHOT_FORMAT)
    arrays = npz.read_npz(path)
    try:
        experiment = json.loads(str(arrays.pop("experiment")))
        migrate.upgrade_snapshot(path, metadata["snapshot_format"], experiment, arrays)
        return Saved(
            path, metadata["run_id"], metadata["iteration"], experiment, arrays, metadata["serial"]
        )
    except (KeyError, ValueError) as error:
        raise npz.DamagedFile(f"{path}: damaged ({error!r})") from error


def read_latest(folder: Path) -> Saved | None:
    """The snapshot written last that is whole."""
    listed = catalogue(folder)
    unlisted = _unlisted(folder, listed)
    newest_listed = next((metadata["iteration"] for metadata in listed.values()), -1)
    newer = [file for file, iteration in unlisted.items() if iteration >= newest_listed]
    for file in dict.fromkeys([*newer, *listed, *unlisted]):
        try:
            return read_snapshot(file)
        except npz.DamagedFile as error:
            logger.warning(f"Passing over {error}")
    return None


def later_than(saved: Saved, folder: Path) -> list[Path]:
    """The snapshots in `folder` that were written after `saved`, or at a later iteration."""
    listed = catalogue(folder)
    later = [
        file
        for file, metadata in listed.items()
        if metadata["iteration"] > saved.iteration
        or (metadata["run_id"] == saved.run_id and metadata["serial"] > saved.serial)
    ]
    return later + [file for file, n in _unlisted(folder, listed).items() if n > saved.iteration]


def catalogue(folder: Path) -> dict[Path, JSONObject]:
    """The metadata of each snapshot in `folder`, newest first."""
    required = {"snapshot_format", "run_id", "iteration", "name", "serial"}
    found = ((file, metadata_of(file)) for file in sorted(folder.glob("[!.]*")))
    listed = [(file, metadata) for file, metadata in found if metadata.keys() >= required]
    return dict(sorted(listed, key=lambda item: -item[1]["serial"]))


def metadata_of(file: Path) -> JSONObject:
    """Empty unless the file is a snapshot or weights of ours."""
    try:
        return npz.read_metadata(file)
    except UserError:
        return {}


def _unlisted(folder: Path, listed: Container[Path]) -> dict[Path, int]:
    """The iterations of stock and damaged snapshots, as their names give them. Newest first."""
    matches = (_DEFAULT_NAME.fullmatch(f.name) for f in folder.glob("*") if f not in listed)
    iterations = {folder / match[0]: int(match[1]) for match in matches if match}
    return dict(sorted(iterations.items(), key=lambda item: -item[1]))
