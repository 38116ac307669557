"""Recognises YOLO exports, whose description names their classes and their splits."""

import contextlib
import logging
from pathlib import Path

from chainer_det.data.discovery.folders import (
    WHOLE,
    YOLO_DESCRIPTION,
    Export,
    Folder,
    head,
    split_in,
)
from chainer_det.data.formats.parsing.finding_files import fold
from chainer_det.data.formats.yolo_description import (
    CLASS_LISTS,
    DESCRIPTIONS,
    Description,
    all_images,
    class_list_in,
)
from chainer_det.data.formats.yolo_files import images_in, label_folders
from chainer_det.data.validation.problems import Problems
from chainer_det.errors import UserError

logger = logging.getLogger(__package__)


def yolo_exports_in(folder: Folder) -> list[Export]:
    if files := _yolo_descriptions(folder):
        return list(map(yolo_export, files))
    # Other formats come with lists of classes too.
    if has_yolo_labels(folder):
        with contextlib.suppress(UserError):
            return [yolo_export(folder.path)]
    return []


def _yolo_descriptions(folder: Folder) -> list[Path]:
    files = folder.files.get(YOLO_DESCRIPTION, [])
    usual = [file for name in DESCRIPTIONS for file in files if fold(file.name) == name]
    return usual[:1] or files


def has_yolo_labels(folder: Folder) -> bool:
    below = folder.named("labels", "images", "train", "val", "valid", "test")
    return "YOLO" in folder.files or any(sub.holds("YOLO") for sub in below)


def yolo_export(data: Path) -> Export:
    """Returns the splits that a description names, without those that have nothing to read."""
    description = Description(data)
    export: Export = {}
    seen = []
    if not any(_entries(description, key) for key in description.splits()):
        images = all_images(description.folder)
        if _is_labelled(images) and not Folder(images).split_folders():
            logger.warning(f"{description.path}: none of its paths is there, so {images} is read.")
            return {WHOLE: [{"type": "YOLO", "data": str(data), "images": str(images)}]}
    for key in description.splits():
        split = split_in(key) or key
        entries = _entries(description, key)
        # Roboflow lists all three splits, whether it exports them or not.
        if split != "train" and not entries:
            logger.warning(f"{description.path}: `{key}` is passed over, as its path is not there.")
        elif split != "train" and not any(_has_images(entry, description) for entry in entries):
            logger.warning(f"{description.path}: `{key}` is passed over, as it has no images.")
        elif split == "test" and not any(map(_is_labelled, entries)):
            logger.warning(f"{description.path}: `{key}` is passed over, as it has no labels.")
        elif entries not in seen:  # `val` is required, so people repeat `train` there.
            export.setdefault(split, [{"type": "YOLO", "data": str(data), "split": key}])
        seen.append(entries)
    if export.keys() <= {"train"}:
        return {WHOLE: [{"type": "YOLO", "data": str(data)}]}
    return export


def _entries(description: Description, key: str) -> list[Path]:
    try:
        return description.entries(key, Problems())
    except UserError:
        return []


def _has_images(entry: Path, description: Description) -> bool:
    if entry.is_dir():
        return bool(images_in(entry, description.path, Problems()))
    return bool((head(entry) or "").strip())


def _is_labelled(entry: Path) -> bool:
    """Returns whether a split has labels. A list of images counts as labelled."""
    places = [*label_folders(entry), *label_folders(entry.resolve())]
    return not entry.is_dir() or any(Folder(place).holds("YOLO") for place in places)


def part_of_yolo(path: Path) -> list[Export]:
    """Reads a split's folder or list, whose description lies further up."""
    for parent in path.parents[:2]:
        for file in Folder(parent).files.get(YOLO_DESCRIPTION, []):
            with contextlib.suppress(UserError):
                description = Description(file)
                for key in description.splits():
                    if _entries(description, key) in ([path], [path / "images"]):
                        return [{WHOLE: [{"type": "YOLO", "data": str(file), "split": key}]}]
    return []


def is_class_list(path: Path) -> bool:
    return path.suffix.lower() == ".names" or fold(path.name) in CLASS_LISTS


def yolo_description_in(folder: Path) -> Path | None:
    """Returns the file in this folder that names YOLO's classes."""
    return next(iter(_yolo_descriptions(Folder(folder))), None) or class_list_in(folder)
