"""Finds the images of a YOLO split, and the label file of each."""

import glob
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from chainer_det.data.formats.parsing.finding_files import (
    ImageFolder,
    child,
    files_under,
    fold,
    read_lines,
)
from chainer_det.data.formats.yolo_description import (
    CLASS_LISTS,
    SPLITS,
    Description,
)
from chainer_det.data.images import SUFFIXES, has_common_suffix, is_image_name
from chainer_det.data.validation.problems import Problems
from chainer_det.errors import UserError, listing


def label_files(data: str, split: str, images: str | None) -> dict[str, str]:
    """Returns the label files that `YOLO` reads with these arguments, each with its image."""
    description = Description(Path(data))
    entries = entries_of(description, split, images, Problems())
    listed = images_in_all(entries, description.path, Problems())
    labels = LabelFiles(listed)
    return {file: image for image in listed if (file := labels.find(image))}


def entries_of(
    description: Description, split: str, images: str | Path | None, problems: Problems
) -> list[Path]:
    """Returns the folders and lists to read: `images`, or else the split's."""
    if images:
        return [Path(images).expanduser().absolute()]
    return description.entries(split, problems)


def label_folders(folder: Path) -> list[Path]:
    """Returns the folders that may hold the labels of these images, the likeliest first."""
    for parent in (folder, *folder.parents):
        if fold(parent.name) in ("images", "jpegimages"):
            labels = child(parent.parent, "labels") or parent.parent / "labels"
            return [labels / folder.relative_to(parent), folder]
    return [folder, child(folder, "labels") or folder / "labels"]


class LabelFiles:
    """Finds each image's label file. Letter case counts only where it tells two files apart."""

    def __init__(self, images: Sequence[str]) -> None:
        self.used: set[str] = set()
        self._image_stems = {os.path.splitext(image)[0] for image in images}
        self._folders: dict[str, dict[str, list[str]]] = {}

    def candidates(self) -> list[str]:
        """Returns every file that `find` could return."""
        folders = sorted({os.path.dirname(stem) for stem in self._image_stems})
        return [f for folder in folders for group in self._by_stem(folder).values() for f in group]

    def find(self, image: str) -> str | None:
        folder, stem = os.path.split(os.path.splitext(image)[0])
        alike = self._by_stem(folder).get(fold(stem), [])
        found = [file for file in alike if _stem(file) == stem] or [
            file for file in alike if f"{folder}/{_stem(file)}" not in self._image_stems
        ]
        if len(found) > 1:
            raise UserError(f"{image}: its labels could be in any of {listing(found)}")
        self.used.update(found)
        return found[0] if found else None

    def unused(self) -> list[str]:
        groups = (group for folder in self._folders.values() for group in folder.values())
        files = {file for group in groups for file in group} - self.used
        skipped = (*CLASS_LISTS, "readme", *(f"{split}.txt" for split in SPLITS))
        others = (file for file in files if not fold(os.path.basename(file)).startswith(skipped))
        return sorted(file for file in others if not is_image_list(Path(file)))

    def _by_stem(self, folder: str) -> dict[str, list[str]]:
        if folder not in self._folders:
            # Ultralytics follows a linked image folder, and looks beside its target.
            files = _text_files(label_folders(Path(folder))) or _text_files(
                label_folders(Path(folder).resolve())
            )
            self._folders[folder] = defaultdict(list)
            for file in files:
                self._folders[folder][fold(_stem(file))].append(file)
        return self._folders[folder]


def is_image_list(path: Path) -> bool:
    """Returns whether the first line of a text file names an image."""
    try:
        return any(is_image_name(text) for _, text in read_lines(path)[:1])
    except UserError:
        return False


def _stem(label_file: str) -> str:
    return label_file[label_file.rfind("/") + 1 : -len(".txt")]


def _text_files(folders: list[Path]) -> list[str]:
    """Returns, for each stem, the file in the first folder that has one."""
    places = (str(place) for place in reversed(folders))
    files = (f"{p}/{name}" for p in places for name in glob.glob("*.[tT][xX][tT]", root_dir=p))
    return list({_stem(file): file for file in files}.values())


def images_in_all(entries: list[Path], description: Path, problems: Problems) -> list[str]:
    return list(dict.fromkeys(f for e in entries for f in images_in(e, description, problems)))


def images_in(entry: Path, description: Path, problems: Problems) -> list[str]:
    """Returns the images in a folder, or those that a list file names."""
    if entry.is_dir():
        files = [os.path.join(entry, name) for name in files_under(entry, SUFFIXES)]
    else:
        folder = ImageFolder(description.parent)
        files, parent = [], str(entry.parent)
        for _, text in read_lines(entry):
            file = os.path.normpath(os.path.join(parent, text))
            if not os.path.isfile(file):
                file = folder.resolve(text)
                if os.path.isfile(file) and not os.path.isfile(description.parent / text):
                    kind = "missing images replaced by others whose path ends alike"
                    problems.add(kind, [f"{text} by {file}"])
            files.append(file)
    return files


def without_strays(files: list[str], labels: LabelFiles, problems: Problems) -> list[str]:
    """Drops each file of a rare format that has no labels, or has a JPEG or PNG twin."""
    common = {os.path.splitext(file)[0] for file in files if has_common_suffix(file)}
    kept = []
    for file in files:
        is_rare = file.lower().endswith(SUFFIXES) and not has_common_suffix(file)
        if is_rare and (os.path.splitext(file)[0] in common or not labels.find(file)):
            problems.add(
                "files of rare image formats left out, having no labels of their own", [file]
            )
        else:
            kept.append(file)
    return kept


def unique_ids(files: list[str]) -> list[str]:
    """Returns each file's stem, or where stems repeat, its path below their shared folder."""
    by_stem = defaultdict(list)
    for file in files:
        by_stem[Path(file).stem].append(file)
    ids = {}
    for stem, group in by_stem.items():
        if len(group) == 1:
            ids[group[0]] = stem
            continue
        shared = os.path.commonpath(group)
        paths = [os.path.relpath(file, shared) for file in group]
        stems = [os.path.splitext(path)[0] for path in paths]
        ids.update(zip(group, stems if len(set(stems)) == len(stems) else paths))
    return [ids[file] for file in files]
