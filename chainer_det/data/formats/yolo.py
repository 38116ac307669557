"""YOLO: one text file an image, described by Ultralytics' `data.yaml` or Darknet's `obj.data`."""

import os
from pathlib import Path
from typing import Any, Unpack

from chainer_det.config.kinds import InputPath
from chainer_det.config.tree import origin_of
from chainer_det.config.yaml_text import parse_file
from chainer_det.data.annotated import AnnotatedImages, Options
from chainer_det.data.annotations import AnnotationList
from chainer_det.data.findings import Mistakes
from chainer_det.data.formats.finding_files import (
    ImageFolder,
    child,
    files_under,
    fold,
    path_parts,
    read_lines,
)
from chainer_det.data.formats.numbers import number
from chainer_det.data.images import SUFFIXES
from chainer_det.errors import UserError, suggest
from chainer_det.runtime.progress import progress

_VALIDATION = ("val", "valid", "validation")
_SPLITS = ("train", *_VALIDATION, "test")
_NOT_LABELS = ("classes.txt", "labels.txt")


class YOLO(AnnotatedImages):
    """A YOLO dataset. `data` is its `data.yaml` or `obj.data`, or the folder that holds one."""

    def __init__(self, data: InputPath, split: str = "train", **options: Unpack[Options]) -> None:
        path = _find_description(Path(data).expanduser().absolute())
        settings = _read_settings(path)
        names = _class_names(path, settings)
        files = [
            file for entry in _entries(path, settings, split) for file in _images_in(entry, path)
        ]

        notes, mistakes, labels = AnnotationList(names), Mistakes(), _LabelFiles()
        for file in progress(list(dict.fromkeys(files)), "Reading"):
            label_file = labels.find(file)
            image = notes.add_image(file, Path(file).stem, label_file or file)
            if label_file:
                with mistakes.collecting():
                    _add_rows(notes, image, label_file, len(names), "kpt_shape" in settings)
            else:
                notes.findings.add("images without a label file, taken as empty", [file])
        mistakes.raise_any()
        if not labels.used and files and os.path.exists(files[0]):
            raise UserError(
                f"{path}: no image of {split!r} has a label file; "
                f"expected {labels.places(files[0])[0] / Path(files[0]).stem}.txt"
            )
        orphans = (
            labels.unused() if all(e.is_dir() for e in _entries(path, settings, split)) else []
        )
        if orphans and not options.get("skip_bad_images"):
            title = "these label files have no image; add them, or set `skip_bad_images: true`:"
            raise UserError("\n".join([title, *orphans]))
        notes.findings.add("label files without an image skipped", orphans, len(orphans))
        annotations = notes.finish()
        annotations.normalized = True
        super().__init__(annotations, **options)


class _LabelFiles:
    """Label files lie under `labels` where the image lies under `images`, or beside the image."""

    def __init__(self) -> None:
        self.used: set[Path] = set()
        self._folders: dict[Path, dict[str, Path]] = {}

    def places(self, image: str) -> list[Path]:
        folder = Path(image).parent
        for parent in (folder, *folder.parents):
            if fold(parent.name) in ("images", "jpegimages"):
                labels = child(parent.parent, "labels") or parent.parent / "labels"
                return [labels / folder.relative_to(parent), folder]
        return [folder, folder / "labels"]

    def find(self, image: str) -> Path | None:
        folder = Path(image).parent
        if folder not in self._folders:
            self._folders[folder] = {
                fold(file.stem): file
                for place in reversed(self.places(image))
                for file in place.glob("[!.]*.[tT][xX][tT]")
            }
        found = self._folders[folder].get(fold(Path(image).stem))
        self.used.update([found] if found else [])
        return found

    def unused(self) -> list[str]:
        files = {file for folder in self._folders.values() for file in folder.values()} - self.used
        skipped = (*_NOT_LABELS, "readme", *(f"{split}.txt" for split in _SPLITS))
        return sorted(str(file) for file in files if not fold(file.name).startswith(skipped))


def _find_description(path: Path) -> Path:
    if not path.is_dir():
        return path
    found = child(path, "data.yaml", "data.yml", "dataset.yaml", "obj.data")
    if found is None:
        raise UserError(f"{path}: holds no data.yaml or obj.data")
    return found


def _read_settings(path: Path) -> dict[str, Any]:
    if path.suffix.lower() == ".data":
        pairs = (text.partition("=") for _, text in read_lines(path) if text[0] not in "#;")
        return {key.strip().lower(): value.strip() for key, _, value in pairs}
    settings = parse_file(path)
    if not isinstance(settings, dict):
        raise UserError(f"{path}: expected the keys `names`, `train` and `val`")
    return {key.lower(): value for key, value in settings.items()}


def _class_names(path: Path, settings: dict[str, Any]) -> list[str]:
    written = settings.get("names")
    if isinstance(written, str):
        names = [text for _, text in read_lines(_locate(written, path))]
    elif isinstance(written, list | dict) and written:
        keys: list[Any] = list(range(len(written)))
        if isinstance(written, dict):
            keys = list(map(str, keys))
            if set(keys) != set(written):
                raise UserError(f"{path}: `names` must be numbered 0 to {len(keys) - 1}")
        # As typed, since a class may well be called 1.10 or None.
        names = [origin_of(written, key).text or written[key] for key in keys]
        if not all(isinstance(name, str) and name.strip() for name in names):
            raise UserError(f"{path}: each entry of `names` must be a name")
    else:
        raise UserError(f"{path}: `names` must list the classes")
    count = settings.get("nc", settings.get("classes", len(names)))
    if str(count) != str(len(names)):
        raise UserError(f"{path}: gives {count} as the number of classes, but names {len(names)}")
    return names


def _entries(path: Path, settings: dict[str, Any], split: str) -> list[Path]:
    keys = (split, *_VALIDATION) if split in _VALIDATION else (split,)
    written = next((settings[key] for key in keys if settings.get(key)), None)
    if written is None:
        known = (key for key in _SPLITS if settings.get(key))
        raise UserError(f"{path}: has no split {split!r}{suggest(split, known)}")
    base = str(settings.get("path") or "")
    entries = written if isinstance(written, list) else [written]
    return [_locate(str(entry), path, base) for entry in entries]


def _locate(text: str, description: Path, base: str = "") -> Path:
    """A path as written, or else its longest ending that exists beside the description.

    Exports are moved after they are written, and Roboflow's `../` never was right.
    """
    here, parts = description.parent, path_parts(text)
    written = text.strip().replace("\\", "/")
    inner = [part for part in parts if part != ".."]
    tries = [here / base.replace("\\", "/") / written, here / written]
    if not os.path.isabs(written):
        tries.insert(0 if not base else 1, here.joinpath(*inner))
    # A bare `images` would fit any split, so it is no match for `valid/images`.
    shortest = 2 if len(inner) > 1 and fold(inner[-1]) == "images" else 1
    tries += [here.joinpath(*inner[start:]) for start in range(len(inner) - shortest + 1)]
    for path in tries:
        if path.exists():
            return path.resolve() if ".." in path.parts else path
    raise UserError(f"{description}: {text} is not there, nor is any ending of it in {here}")


def _images_in(entry: Path, description: Path) -> list[str]:
    if entry.is_dir():
        files = [os.path.join(entry, name) for name in files_under(entry, SUFFIXES)]
    else:
        folder = ImageFolder(description.parent)
        files = []
        for _, text in read_lines(entry):
            beside = os.path.normpath(entry.parent / text)
            files.append(beside if os.path.isfile(beside) else folder.resolve(text))
    if not files:
        raise UserError(f"{entry}: holds no image")
    return files


def _add_rows(
    notes: AnnotationList, image: int, path: Path, n_classes: int, has_keypoints: bool
) -> None:
    for line, text in read_lines(path):
        if text.startswith("#"):
            continue
        where, fields = f"{path}:{line}", text.split()
        if has_keypoints:  # They follow the box, and would pass for a polygon's corners.
            fields = fields[:5]
        if len(fields) != 5 and (len(fields) < 7 or len(fields) % 2 == 0):
            raise UserError(
                f"{where}: expected `class x_centre y_centre width height` or a class and a "
                f"polygon, separated by spaces, but the line has {len(fields)} value(s)"
            )
        label = number(fields[0], where, "the class")
        if not label.is_integer() or not 0 <= label < n_classes:
            raise UserError(
                f"{where}: the class is {fields[0]}, but `names` has 0 to {n_classes - 1}"
            )
        values = [number(field, where, "a coordinate") for field in fields[1:]]
        if max(values) >= 2:
            raise UserError(
                f"{where}: {max(values):g} looks like pixels, but YOLO's coordinates are shares of "
                "the image's size, from 0 to 1"
            )
        if len(values) == 4:
            x, y, width, height = values
            corners = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
        else:
            xs, ys = values[0::2], values[1::2]
            corners = (min(xs), min(ys), max(xs), max(ys))
        notes.add_box(image, corners, int(label), line)
