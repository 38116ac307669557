"""Opens what a training has left: a run folder, a snapshot or a file of weights."""

import contextlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from chainer_det.config.inheritance import load_tree
from chainer_det.config.tree import Section, plain
from chainer_det.data.seen import SeenImages
from chainer_det.errors import UserError
from chainer_det.files import read_text
from chainer_det.models.weights import npz
from chainer_det.runs import migrate
from chainer_det.runs.folder import (
    BEST_WEIGHTS,
    CONFIG,
    INFO,
    LAST_WEIGHTS,
    JSONObject,
    read_info,
)
from chainer_det.runs.provenance import Provenance
from chainer_det.runs.snapshot_files import Saved, read_latest, read_snapshot
from chainer_det.runs.thresholds import read_threshold
from chainer_det.structures.threshold import Threshold


def saved_config(folder: Path, overrides: Iterable[str] = ()) -> Section:
    """Return a run's config, up to date but unchecked, since its data may be elsewhere."""
    read_info(folder)
    tree = load_tree(folder / CONFIG, overrides)
    migrate.upgrade_config(tree, folder / CONFIG, is_saved=True)
    return tree


def read_log(folder: Path) -> list[JSONObject]:
    """Return the entries of a run's log, or none if it has not written one."""
    nodes = (saved_config(folder).get("extensions") or {}).values()
    name = next((n.get("filename") for n in nodes if n and n["type"] == "LogReport"), None)
    with contextlib.suppress(ValueError):
        return json.loads(read_text(folder / (name or "log"), 1000))
    return []


@dataclass(frozen=True)
class StoredRun:
    """Describes a run through one file of its weights. What is unknown is None or empty."""

    file: Path
    folder: Path | None  # The run folder that the file lies in.
    metadata: JSONObject
    provenance: Provenance | None

    @classmethod
    def open(cls, path: Path, weights: str | Path = "last") -> "StoredRun":
        """Open a file, or a run folder with the `weights` "last", "best" or a file."""
        if path.suffix == ".safetensors":
            raise UserError(f"{path}: timm's weights belong in model.pretrained")
        file = weights_in(path, weights) if path.is_dir() else path
        metadata = npz.read_metadata(file)
        version = metadata.get("weights_format", 0)
        migrate.require_known_format(file, version, migrate.WEIGHTS_FORMAT)
        is_in_run = metadata and all((file.parent / name).is_file() for name in (INFO, CONFIG))
        return cls(file, file.parent if is_in_run else None, metadata, Provenance.read(file))

    @property
    def is_snapshot(self) -> bool:
        return "snapshot_format" in self.metadata

    @cached_property
    def snapshot(self) -> Saved | None:
        """Return the file itself if it is a snapshot, or else the newest in its folder."""
        if self.is_snapshot:
            return read_snapshot(self.file)
        latest = read_latest(self.folder) if self.folder else None
        return latest if latest and latest.experiment else None

    @cached_property
    def arrays(self) -> npz.Arrays:
        return (
            self.snapshot.arrays if self.is_snapshot and self.snapshot else npz.read_npz(self.file)
        )

    @cached_property
    def config(self) -> JSONObject:
        """The training's config.

        It has at least the model, the tiles and the rules for reading images.
        """
        if self.provenance:
            return dict(self.provenance.config)
        if self.is_snapshot and self.snapshot:
            return self.snapshot.experiment["config"]
        return plain(saved_config(self.folder)) if self.folder else {}

    @property
    def label_names(self) -> Sequence[str] | None:
        if self.provenance:
            return self.provenance.label_names
        if self.is_snapshot and self.snapshot:
            return self.snapshot.experiment["label_names"]
        names = self.metadata.get("label_names")
        return read_info(self.folder)["label_names"] if names is None and self.folder else names

    @property
    def seen(self) -> SeenImages | None:
        """The images that the weights have seen, if the file lists them.

        For a file that does not, `recall_images` can often work them out.
        """
        return self.provenance.seen if self.provenance else None

    @property
    def iteration(self) -> int | None:
        if self.provenance:
            return self.provenance.iteration
        if self.snapshot and (self.is_snapshot or self.file.name == LAST_WEIGHTS):
            return self.snapshot.iteration
        if self.snapshot and self.file.name == BEST_WEIGHTS:
            kinds = self.snapshot.experiment["extensions"].items()
            keys = (f"extensions/{name}/iteration" for name, kind in kinds if kind == "BestModel")
            return next(
                (int(self.snapshot.arrays[k]) for k in keys if k in self.snapshot.arrays), None
            )
        return None

    @property
    def is_finished(self) -> bool | None:
        """Whether the run has reached its end, which may lie after these weights."""
        if self.folder and self.file.name != LAST_WEIGHTS and (self.folder / LAST_WEIGHTS).exists():
            return StoredRun.open(self.folder).is_finished
        if self.provenance or not self.folder:
            return self.provenance.finished if self.provenance else None
        stop: Any = self.config["stop"]
        if not isinstance(stop, list) or self.config.get("reference_batch_size"):
            return None
        return next(
            (entry[stop[1]] >= int(stop[0]) for entry in read_log(self.folder)[::-1]), False
        )

    def best_threshold(self, run: Path | None = None) -> Threshold | None:
        """Return the threshold that `eval` or training saved. `run` is another folder to search."""
        above = self.file.parents[2] if self.file.parent.parent.name == "earlier" else None
        for folder in filter(None, (self.file.parent, above, run)):
            if (found := read_threshold(folder, self.arrays)) is not None:
                return found
        return self.provenance.threshold if self.provenance else None


def weights_in(run: Path, weights: str | Path) -> Path:
    """Return the file that "last", "best" or a path means for this run."""
    read_info(run)
    named = {"last": LAST_WEIGHTS, "best": BEST_WEIGHTS}.get(str(weights))
    if named is None:
        is_in_run = not Path(weights).exists() and (run / weights).exists()
        return run / weights if is_in_run else Path(weights)
    if not (run / named).exists():
        cause = "was never scored" if named == BEST_WEIGHTS else "stopped before its first snapshot"
        raise UserError(f"{run} has no {named}: the run {cause}")
    return run / named
