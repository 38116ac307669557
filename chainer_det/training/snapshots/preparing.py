"""Prepares a run folder for training, so that it holds one history and loses no file."""

import filecmp
import logging
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from chainer.training import Trainer

from chainer_det.errors import UserError, listing
from chainer_det.files import copy_file
from chainer_det.models.weights import npz
from chainer_det.runs import snapshot_files
from chainer_det.runs.file_names import fields_in, files_named
from chainer_det.runs.folder import (
    BEST_WEIGHTS,
    INFO,
    LAST_WEIGHTS,
    RunFolder,
    read_info,
)
from chainer_det.runs.snapshot_files import Saved
from chainer_det.runs.thresholds import copy_thresholds
from chainer_det.training.access import WritesFiles, extensions_of
from chainer_det.training.reporting.log_report import LogReport
from chainer_det.training.reporting.trackers import TensorBoard
from chainer_det.training.snapshots.saving import BestModel, Snapshot, SnapshotObject

logger = logging.getLogger(__name__)


def output_templates(trainer: Trainer) -> list[str]:
    """Return the names of the files that the built-in extensions will write."""
    writers = extensions_of(trainer, WritesFiles)  # type: ignore[type-abstract]
    return sorted({name for writer in writers for name in writer.output_templates})


def prepare_folder(
    run: RunFolder, trainer: Trainer, saved: Saved | None, sources: Mapping[str, Path]
) -> None:
    """Refuse, or move to `earlier/`, every file that this training would replace or contradict."""
    folder = run.path
    is_run = (folder / INFO).exists()
    continues = saved is not None and saved.run_id == run.id
    if continues and not is_run:  # Another trainer wrote this folder.
        files = _files_of_history(trainer)
    else:
        files = []
        _require_free(folder, trainer, sources, is_run)
    files += _changed_copies(folder, sources)
    if saved is None or not continues:
        if is_run:
            files += run.results() + _files_of_history(trainer)
            files += _snapshot_objects(trainer, None) + list(snapshot_files.list_snapshots(folder))
        if aside := run.set_aside(files):
            logger.info(f"Moved the earlier attempt's files to {aside}.")
        if saved:  # Its best weights come along.
            copy_thresholds(saved.path.parent, folder)
        return

    is_inside = _is_in_folder(saved, folder)
    later = (
        snapshot_files.later_than(saved, folder)
        if is_inside
        else list(snapshot_files.list_snapshots(folder))
    )
    files += later + _snapshot_objects(trainer, saved, bool(later)) + _outdated_best(trainer)
    if later:
        files += _files_of_history(trainer)
    files = [file for file in dict.fromkeys(files) if not file.samefile(saved.path)]
    if aside := run.set_aside(files):
        names = listing((file.relative_to(folder) for file in files), 12)
        logger.info(f"Going on from iteration {saved.iteration}, so {names} moved to {aside}.")
    if later and not is_inside:  # A kill must not leave the folder without a snapshot.
        copy_file(saved.path, folder / saved.path.name)


def _existing(folder: Path, templates: list[str]) -> list[Path]:
    return [file for template in templates for file in files_named(folder, template)]


def _require_free(
    folder: Path, trainer: Trainer, sources: Mapping[str, Path], is_run: bool
) -> None:
    templates = output_templates(trainer)
    if is_run:
        own = read_info(folder)["outputs"] or templates
        owned = set(_existing(folder, own))
        found = [file for file in _existing(folder, templates) if file not in owned]
    else:
        found = _existing(folder, [*templates, BEST_WEIGHTS]) + _changed_copies(folder, sources)
        found = list(dict.fromkeys(found))
    if found:
        raise UserError(
            f"out: training would replace {listing(found)}, which it did not write; "
            "move that away, or set another `out`"
        )


def _changed_copies(folder: Path, sources: Mapping[str, Path]) -> list[Path]:
    return [
        folder / name
        for name, source in sources.items()
        if (folder / name).exists() and not filecmp.cmp(folder / name, source, shallow=False)
    ]


def _is_in_folder(saved: Saved, folder: Path) -> bool:
    """Return whether the snapshot, or a copy of it, is among the folder's own."""
    return saved.path.parent.samefile(folder) or any(
        filecmp.cmp(file, saved.path, shallow=False)
        for file in snapshot_files.list_snapshots(folder)
    )


def _files_of_history(trainer: Trainer) -> list[Path]:
    """Return the files that sum up the whole run so far. Training writes them anew."""
    folder = Path(trainer.out)
    templates = [LAST_WEIGHTS, BEST_WEIGHTS, *output_templates(trainer)]
    if (folder / INFO).exists():
        templates += read_info(folder)["outputs"] or []
    files = [
        file
        for file in _existing(folder, templates)
        if file.name in (LAST_WEIGHTS, BEST_WEIGHTS) or not _is_archive(file, trainer)
    ]
    files += [folder / log.filename for log in extensions_of(trainer, LogReport)]
    files += [file for e in extensions_of(trainer, TensorBoard) for file in e.event_files(trainer)]
    return [file for file in files if file.is_file() and file.is_relative_to(folder)]


def _is_archive(file: Path, trainer: Trainer) -> bool:
    """Return whether the file is a snapshot or saved weights, and so belongs to one iteration."""
    templates = [e.filename for e in extensions_of(trainer, Snapshot)]
    named_so = any(fields_in(file.name, template) is not None for template in templates)
    return named_so or bool(snapshot_files.metadata_of(file))


def _snapshot_objects(
    trainer: Trainer, saved: Saved | None, steps_back: bool = False
) -> list[Path]:
    """Return the files of `snapshot_object` that are later than `saved`, or all if that is None."""
    folder, updater = Path(trainer.out), trainer.updater
    templates = [e.filename for e in extensions_of(trainer, SnapshotObject)]
    if (folder / INFO).exists():
        templates += read_info(folder)["outputs"] or [SnapshotObject.DEFAULT_NAME]
    found = []
    for template in set(templates) - {LAST_WEIGHTS, BEST_WEIGHTS}:
        for file in files_named(folder, template):
            if "weights_format" not in snapshot_files.metadata_of(file):
                continue
            fields = fields_in(file.name, template) or {}
            if saved is None:
                is_later = True
            elif fields:
                is_later = any(n > getattr(updater, field) for field, n in fields.items())
            else:  # Copying a folder changes its times, so an ordinary resume ignores them.
                is_later = steps_back and file.stat().st_mtime_ns > saved.path.stat().st_mtime_ns
            if is_later:
                found.append(file)
    return sorted(found)


def _outdated_best(trainer: Trainer) -> list[Path]:
    """Return `best.npz`, if it holds other weights than those that now count as the best."""
    path, keepers = Path(trainer.out, BEST_WEIGHTS), extensions_of(trainer, BestModel)
    if not keepers or not path.is_file():
        return []
    try:
        arrays = npz.read_npz(path)
    except UserError:
        return [path]
    is_current = any(
        keeper.weights.keys() == arrays.keys()
        and all(np.array_equal(array, arrays[key]) for key, array in keeper.weights.items())
        for keeper in keepers
    )
    return [] if is_current else [path]
