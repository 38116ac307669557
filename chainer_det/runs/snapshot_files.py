"""Reads snapshots, and finds them in a run folder."""

import json
import logging
import re
import uuid
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path

from chainer_det.errors import UserError
from chainer_det.models.weights import npz
from chainer_det.runs import migrate
from chainer_det.runs.folder import JSONObject

_DEFAULT_NAME = re.compile(r"snapshot_iter_(\d+)")

logger = logging.getLogger(__name__)


@dataclass
class Saved:
    """The content of a snapshot file."""

    path: Path
    run_id: str
    iteration: int
    experiment: JSONObject  # It has config, label_names and extensions. A stock file has none.
    arrays: npz.Arrays
    serial: int = 0  # Snapshots are numbered in the order of writing.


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
    migrate.require_known_format(path, metadata["snapshot_format"], migrate.SNAPSHOT_FORMAT)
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
    """Read the newest snapshot that is not damaged."""
    listed = list_snapshots(folder)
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
    """Return the snapshots in `folder` that were written after `saved`, or at a later iteration."""
    listed = list_snapshots(folder)
    later = [
        file
        for file, metadata in listed.items()
        if metadata["iteration"] > saved.iteration
        or (metadata["run_id"] == saved.run_id and metadata["serial"] > saved.serial)
    ]
    return later + [file for file, n in _unlisted(folder, listed).items() if n > saved.iteration]


def list_snapshots(folder: Path) -> dict[Path, JSONObject]:
    """Return the metadata of each snapshot in `folder`, newest first."""
    required = {"snapshot_format", "run_id", "iteration", "name", "serial"}
    found = ((file, metadata_of(file)) for file in sorted(folder.glob("[!.]*")))
    listed = [(file, metadata) for file, metadata in found if metadata.keys() >= required]
    return dict(sorted(listed, key=lambda item: -item[1]["serial"]))


def metadata_of(file: Path) -> JSONObject:
    """Return the file's metadata, which is empty unless it is a snapshot or weights of ours."""
    try:
        return npz.read_metadata(file)
    except UserError:
        return {}


def _unlisted(folder: Path, listed: Container[Path]) -> dict[Path, int]:
    """Return the iterations of stock and damaged snapshots, read from their names, newest first."""
    matches = (_DEFAULT_NAME.fullmatch(f.name) for f in folder.glob("*") if f not in listed)
    iterations = {folder / match[0]: int(match[1]) for match in matches if match}
    return dict(sorted(iterations.items(), key=lambda item: -item[1]))
