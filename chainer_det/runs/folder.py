"""Creates, locks and describes a run's folder. Only rank 0 touches it."""

import contextlib
import json
import logging
import os
import shutil
import sys
import time
import uuid
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, Protocol

import chainer
import chainercv
import filelock

from chainer_det.config.tree import plain
from chainer_det.config.yaml_text import dump
from chainer_det.data.seen import SeenImages
from chainer_det.errors import UserError
from chainer_det.files import PARTIAL_SUFFIX, copy_file, read_text, write_text
from chainer_det.models.weights.npz import Arrays
from chainer_det.runs import migrate
from chainer_det.runs.provenance import Provenance, settings_to_predict
from chainer_det.runs.sources import named_files, project_sources
from chainer_det.runs.thresholds import THRESHOLDS, read_threshold
from chainer_det.runtime.locks import process_lock

CONFIG, INFO, LAST_WEIGHTS, BEST_WEIGHTS = "config.yaml", "run.json", "model.npz", "best.npz"
_LOCK = ".lock"
_PENDING_MOVES = ".moving.json"
_RESULTS = ("log", LAST_WEIGHTS, BEST_WEIGHTS, "snapshot_iter_*")

logger = logging.getLogger(__name__)


JSONObject = dict[str, Any]


class SourceConfig(Protocol):
    """A run folder needs these attributes of a loaded config, besides its keys."""

    name: str
    copies: Mapping[str, Path]


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.id = uuid.uuid4().hex
        self.experiment: JSONObject = {}  # Snapshots hold this: config, class names, digests.
        self.seen: SeenImages | None = None
        self._lock: filelock.BaseFileLock | None = None

    @classmethod
    def new_under(cls, parent: Path) -> "RunFolder":
        stamp = time.strftime("%Y-%m-%d_%H-%M-%S")
        for number in range(1, 1000):
            path = parent / (stamp if number == 1 else f"{stamp}_{number:03}")
            try:
                path.mkdir(parents=True)
            except FileExistsError:
                continue
            except OSError as error:
                raise UserError(f"cannot create {path}: {error.strerror}; set `out`") from error
            return cls(path)
        raise UserError(f"cannot find a free name in {parent}; set `out`")

    def provenance(
        self, iteration: int, finished: bool | None, weights: Arrays | None = None
    ) -> Provenance:
        """Describe this run at `iteration`, with the best threshold if `weights` have one."""
        settings = settings_to_predict(self.experiment["config"])
        threshold = read_threshold(self.path, weights) if weights else None
        return Provenance(
            self.experiment["label_names"], settings, iteration, finished, threshold, self.seen
        )

    def results(self) -> list[Path]:
        return [file for pattern in _RESULTS for file in sorted(self.path.glob(pattern))]

    def lock(self) -> None:
        """Lock the folder until `release`, or until the process ends, however it ends."""
        path = self.path / _LOCK
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            path.open("ab").close()
        except OSError as error:
            raise UserError(f"out: cannot write in {self.path}: {error.strerror}") from error
        self._lock = process_lock(path)
        try:
            self._lock.acquire(blocking=False)
        except filelock.Timeout:
            self._lock = None
            raise UserError(
                f"{self.path} is in use by another training; stop it, or set another `out`"
            ) from None
        except (OSError, NotImplementedError):
            logger.warning(
                f"{self.path} cannot be locked, so a second run there would go unnoticed."
            )
        if (self.path / INFO).exists():
            for leftover in self.path.glob(f".*{PARTIAL_SUFFIX}"):
                leftover.unlink()
        self._finish_moving()

    def release(self) -> None:
        """Unlock the folder, and remove it if nothing was ever written there."""
        if self._lock is not None:
            with contextlib.suppress(OSError):
                if os.listdir(self.path) == [_LOCK] and not (self.path / _LOCK).stat().st_size:
                    (self.path / _LOCK).unlink()
                    self.path.rmdir()
            self._lock.release(force=True)
            self._lock = None

    def set_aside(self, files: Sequence[Path]) -> Path | None:
        """Move `files` to a new folder under `earlier/`, with copies of the run's description.

        The moves are listed first. If a kill interrupts them, the next `lock` completes them.
        """
        if not files:
            return None
        aside = RunFolder.new_under(self.path / "earlier").path
        for name in (CONFIG, INFO, THRESHOLDS):
            with contextlib.suppress(FileNotFoundError):
                shutil.copy(self.path / name, aside / name)
        names = [str(file.relative_to(self.path)) for file in files]
        write_text(self.path / _PENDING_MOVES, json.dumps({"to": aside.name, "files": names}))
        self._finish_moving()
        return aside

    def _finish_moving(self) -> None:
        listed = self.path / _PENDING_MOVES
        if not listed.exists():
            return
        moves = json.loads(listed.read_bytes())
        for name in moves["files"]:
            if os.path.lexists(self.path / name):
                target = self.path / "earlier" / moves["to"] / name
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.move(self.path / name, target)
        listed.unlink()

    def describe(
        self, config: SourceConfig, category_ids: Mapping[str, int | str], outputs: Sequence[str]
    ) -> None:
        """Write `run.json` and `config.yaml`, and copy the user's sources.

        `outputs` are the templates of the files that training may write and replace.
        """
        earlier = read_info(self.path)["outputs"] if (self.path / INFO).exists() else None
        packages = {n: metadata.version(n) for n in ("chainer_det", "numpy", "numba")}
        info = {
            migrate.FORMAT: migrate.RUN_FORMAT,
            "id": self.id,
            "name": config.name,
            "label_names": self.experiment["label_names"],
            "category_ids": dict(category_ids),
            "versions": {
                "python": sys.version.split()[0],
                "chainer": chainer.__version__,
                "chainercv": chainercv.__version__,
                **packages,
            },
            "command": sys.argv,
            "outputs": sorted({*(earlier or ()), *outputs}),
        }
        write_text(self.path / INFO, json.dumps(info, indent=2, ensure_ascii=False) + "\n")
        for copy, source in sources_to_copy(config).items():
            if not (self.path / copy).exists():  # An outdated copy has been set aside.
                copy_file(source, self.path / copy)
        self.write_config(self.experiment["config"])

    def write_config(self, config: JSONObject) -> None:
        write_text(self.path / CONFIG, dump(migrate.stamped(config)))


def sources_to_copy(config: SourceConfig) -> dict[str, Path]:
    """Return the user's files that the run folder keeps, by their names there."""
    return {**config.copies, **project_sources(config)}


def read_info(folder: Path) -> JSONObject:
    path = folder / INFO
    if not path.is_file():
        runs = sorted(file.parent for file in folder.glob(f"*/{INFO}"))
        hint = f"; did you mean {runs[-1]}?" if runs else ""
        problem = f"it has no {INFO}" if folder.is_dir() else "no such folder"
        raise UserError(f"{folder} is not a run folder: {problem}{hint}")
    try:
        info = json.loads(read_text(path, 100))
        migrate.upgrade_info(info, path)
        info["label_names"] = list(info["label_names"])
    except (json.JSONDecodeError, KeyError, TypeError) as error:
        raise UserError(f"{path}: damaged ({error!r})") from error
    return info


def saved_form(config: object) -> JSONObject:
    """Return the config as the run folder keeps it.

    It has no `out`, so that the folder can move, and training from it starts a new run.
    """
    saved = plain(config)
    saved.pop("out", None)
    saved.pop("pace", None)  # It is added once the run has ended.
    _point_at_copies(saved, named_files(config))
    return saved


def _point_at_copies(tree: object, copies: Mapping[Path, str]) -> None:
    if isinstance(tree, dict) and ".py:" in str(tree.get("type")):
        path, _, attribute = tree["type"].rpartition(":")
        tree["type"] = f"{copies.get(Path(path), path)}:{attribute}"
    for item in tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list) else ():
        _point_at_copies(item, copies)
