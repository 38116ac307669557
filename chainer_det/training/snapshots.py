"""Writing snapshots and weights, and finding snapshots again."""

import contextlib
import json
import logging
import re
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import chainer
import numpy as np

from chainer_det.config.kinds import Count
from chainer_det.errors import UserError
from chainer_det.models.weights import npz
from chainer_det.training.averaging import averaged
from chainer_det.training.run_folder import BEST_WEIGHTS, LAST_WEIGHTS, RunFolder
from chainer_det.training.triggers import Mode, Record

SNAPSHOT_FORMAT = 1
_DEFAULT_NAME = re.compile(r"snapshot_iter_(\d+)")

logger = logging.getLogger(__name__)


@dataclass
class Saved:
    """A snapshot, read whole."""

    path: Path
    run_id: str
    iteration: int
    experiment: dict[str, Any]  # config, label_names, and each extension's class. Empty if stock.
    arrays: npz.Arrays


class Snapshot(chainer.training.Extension):
    """Saves all that a resume needs, and `model.npz`. `keep` limits the number of snapshots."""

    trigger = (1, "epoch")
    priority = -100

    def __init__(
        self,
        run: RunFolder,
        model: Any,
        filename: str = "snapshot_iter_{.updater.iteration}",
        keep: Count | None = None,
    ) -> None:
        self._run, self._model, self._keep = run, model, keep
        self._filename = _checked_filename(filename)

    def __call__(self, trainer: Any) -> None:
        folder, iteration = self._run.path, trainer.updater.iteration
        path = folder / self._filename.format(trainer)
        arrays = npz.arrays_of(trainer)
        npz.require_finite({k: a for k, a in arrays.items() if k.startswith("updater/")}, path)
        classes = {name: class_name(entry.extension) for name, entry in trainer._extensions.items()}
        arrays["experiment"] = np.array(json.dumps(self._run.experiment | {"extensions": classes}))
        earlier = _catalogue(folder)
        notes = {
            "snapshot_format": SNAPSHOT_FORMAT,
            "run_id": self._run.id,
            "iteration": iteration,
            "name": path.name,
            "serial": max((notes["serial"] for notes in earlier.values()), default=0) + 1,
        }
        # The weights go first: once the last snapshot exists, the run counts as finished.
        label_names = self._run.experiment["label_names"]
        npz.write_weights(folder / LAST_WEIGHTS, copy_of_weights(trainer, self._model), label_names)
        npz.write_npz(path, arrays, notes)
        if self._keep:
            # A copy under another name is the user's, and so is another run's snapshot.
            ours = [
                file
                for file, notes in earlier.items()
                if (notes["run_id"], notes["name"]) == (self._run.id, file.name)
                and file != path
                and _fits_template(file.name, self._filename)
            ]
            for file in ours[self._keep - 1 :]:
                file.unlink(missing_ok=True)


class SnapshotObject(chainer.training.Extension):
    """Saves the weights of `target`, by default the model."""

    trigger = (1, "epoch")
    priority = -50

    def __init__(
        self,
        target: Any,
        filename: str = "model_iter_{.updater.iteration}.npz",
        label_names: Sequence[str] = (),
    ) -> None:
        self._target, self._label_names = target, label_names
        self._filename = _checked_filename(filename)

    def __call__(self, trainer: Any) -> None:
        path = Path(trainer.out, self._filename.format(trainer))
        npz.write_weights(path, copy_of_weights(trainer, self._target), self._label_names)


class BestModel(chainer.training.Extension):
    """Keeps the weights with the best `key` so far in `best.npz`."""

    priority = chainer.training.PRIORITY_EDITOR

    def __init__(
        self,
        model: Any,
        key: str = "validation/main/map",
        mode: Mode = "auto",
        label_names: Sequence[str] = (),
    ) -> None:
        self.record, self._model, self._label_names = Record(key, mode), model, label_names
        self.iteration = 0
        # Snapshots carry the weights too, so a branch or a step back has the right ones.
        self.weights: npz.Arrays = {}

    def initialize(self, trainer: Any) -> None:
        if self.weights and not trainer.stop_trigger(trainer):
            self._write(trainer)

    def __call__(self, trainer: Any) -> None:
        value = self.record.read(trainer.observation)
        if value is not None and self.record.beaten_by(value):
            self.iteration = trainer.updater.iteration
            self.weights = copy_of_weights(trainer, self._model)
            self._write(trainer)

    def serialize(self, serializer: chainer.AbstractSerializer) -> None:
        if self.record.serialize(serializer):
            self.iteration = serializer("iteration", self.iteration)
            names = json.loads(serializer("names", json.dumps(list(self.weights))))
            self.weights = {n: serializer["weights"](n, self.weights.get(n)) for n in names}

    def _write(self, trainer: Any) -> None:
        npz.write_weights(Path(trainer.out, BEST_WEIGHTS), self.weights, self._label_names)


def copy_of_weights(trainer: Any, link: Any) -> npz.Arrays:
    with averaged(trainer):
        return {key: array.copy() for key, array in npz.arrays_of(link).items()}


def class_name(extension: Any) -> str:
    return getattr(extension, "__name__", type(extension).__name__)


def read_snapshot(path: Path) -> Saved:
    notes = npz.read_notes(path)
    if "snapshot_format" not in notes:
        arrays = npz.read_npz(path)
        if "updater/iteration" in arrays:
            return Saved(path, uuid.uuid4().hex, int(arrays["updater/iteration"]), {}, arrays)
        raise UserError(
            f"{path} is not a trainer's snapshot. To start a new run from the weights in it, "
            f"use weights={path} instead of --resume."
        )
    npz.require_known_format(path, notes["snapshot_format"], SNAPSHOT_FORMAT)
    arrays = npz.read_npz(path)
    try:
        experiment = json.loads(str(arrays.pop("experiment")))
        return Saved(path, notes["run_id"], notes["iteration"], experiment, arrays)
    except (KeyError, ValueError) as error:
        raise npz.DamagedFile(f"{path}: damaged ({error!r})") from error


def read_latest(folder: Path) -> Saved | None:
    """The snapshot written last that is whole."""
    catalogue = _catalogue(folder)
    unlisted = [
        f for f in folder.glob("*") if _DEFAULT_NAME.fullmatch(f.name) and f not in catalogue
    ]
    newest_listed = next((notes["iteration"] for notes in catalogue.values()), -1)
    newer = [file for file in unlisted if int(file.name.rpartition("_")[2]) >= newest_listed]
    for file in (*sorted(newer, reverse=True), *catalogue):
        try:
            return read_snapshot(file)
        except npz.DamagedFile as error:
            logger.warning(f"Passing over {error}")
    return None


def _catalogue(folder: Path) -> dict[Path, dict[str, Any]]:
    """The notes of each snapshot in `folder`, newest first."""
    found = {}
    for file in sorted(folder.glob("[!.]*")):
        with contextlib.suppress(UserError):
            notes = npz.read_notes(file)
            if notes.keys() >= {"snapshot_format", "run_id", "iteration", "name", "serial"}:
                found[file] = notes
    return dict(sorted(found.items(), key=lambda item: -item[1]["serial"]))


def _fits_template(name: str, template: str) -> bool:
    return bool(re.fullmatch(".*".join(map(re.escape, re.split(r"\{.*?\}", template))), name))


def _checked_filename(template: str) -> str:
    class Updater:
        iteration = epoch = 0
        epoch_detail = 0.0

    class Trainer:
        updater = Updater

    try:
        example = template.format(Trainer)
    except (AttributeError, IndexError, KeyError, ValueError) as error:
        raise ValueError(
            f"filename {template!r} cannot be filled in; write {{.updater.iteration}} or "
            "{.updater.epoch}"
        ) from error
    if not example or example[0] == "." or "/" in example:
        raise ValueError(f"filename {template!r} must be a plain name in the run folder")
    return template
