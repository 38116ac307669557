"""Reads a YOLO dataset's classes and the paths of its splits from the file that describes it."""

import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import msgspec

from chainer_det.config.tree import origin_of
from chainer_det.config.yaml_text import parse_file
from chainer_det.data.formats.parsing.finding_files import (
    Listing,
    child,
    fold,
    path_parts,
    read_lines,
)
from chainer_det.data.images import SUFFIXES
from chainer_det.data.names import name_key
from chainer_det.data.validation.problems import Problems, setting
from chainer_det.errors import UserError, listing, suggest
from chainer_det.structures.keypoints import are_pairs

VALIDATION = ("val", "valid", "validation")
SPLITS = ("train", *VALIDATION, "test")
DESCRIPTIONS = ("data.yaml", "data.yml", "dataset.yaml", "obj.data")
HOLD_OUT = "to set a part of the training data aside, set 'data.valid={type: Holdout}'"
CLASS_LISTS = ("classes.txt", "labels.txt", "_darknet.labels")
MAX_UNNAMED_CLASSES = 100_000

ClassLists = Literal["auto", "folder", "description"]


_KptShape = tuple[Annotated[int, msgspec.Meta(ge=1, le=10_000)], Literal[2, 3]]


class KeypointShape(NamedTuple):
    names: list[str]
    n_values: int  # Of a point: x and y, and perhaps its visibility.
    mirrored: list[int] | None


class _Located(NamedTuple):
    path: Path
    is_substitute: bool  # Whether the written path is missing, and this one only ends alike.


class Description:
    """Reads Ultralytics' `data.yaml`, Darknet's `obj.data`, or a plain list of classes."""

    def __init__(self, data: Path, beside_first: bool = False) -> None:
        self.path = _find_description(data) if data.is_dir() else data
        self._beside_first = beside_first
        self.is_class_list = self.path.suffix.lower() in (".txt", ".names", ".labels")
        if self.is_class_list:
            self.folder = data if data.is_dir() else _root_of_class_list(data)
            self._settings = {"names": str(self.path), **_splits_in(self.folder)}
        else:
            self.folder = self.path.parent
            self._settings = _read_settings(self.path)
            if not self.splits():
                self._settings |= _splits_in(self.folder)
        self.has_keypoints = "kpt_shape" in self._settings

    def class_names(self) -> list[str]:
        written = self._settings.get("names")
        count = self._settings.get("nc", self._settings.get("classes"))
        if isinstance(written, str):
            names = [text for _, text in read_lines(self._require(written, "").path)]
        elif isinstance(written, list | dict) and written:
            names = self._listed_names(written)
        elif not written and str(count).isdecimal() and int(str(count)) <= MAX_UNNAMED_CLASSES:
            names = [f"class_{i}" for i in range(int(str(count)))]  # As Ultralytics names them.
        else:
            names = []
        if not names:
            cause = "is empty" if written == str(self.path) else "`names` must list the classes"
            raise UserError(f"{self.path}: {cause}")
        if count is not None and str(count) != str(len(names)):
            raise UserError(
                f"{self.path}: gives {count} as the number of classes, but names {len(names)}"
            )
        return names

    def keypoints(self) -> KeypointShape:
        """Reads `kpt_shape`, `kpt_names` and `flip_idx`. Points without names get numbers."""
        try:
            count, n_values = msgspec.convert(self._settings["kpt_shape"], _KptShape)
            order = msgspec.convert(self._settings.get("flip_idx") or None, list[int] | None)
        except msgspec.ValidationError as error:
            raise UserError(
                f"{self.path}: `kpt_shape` must be [points, 2 or 3], and `flip_idx` a list of "
                f"their numbers: {error}"
            ) from error
        if order and (len(order) != count or not are_pairs(order)):
            raise UserError(
                f"{self.path}: `flip_idx` must list the numbers 0 to {count - 1}, "
                "with each left point and its right one swapped"
            )
        named = self._settings.get("kpt_names")  # By class. They count if all classes agree.
        lists = list(named.values()) if isinstance(named, dict) else [named]
        names = list(map(str, lists[0])) if lists and isinstance(lists[0], list) else []
        if any(own != lists[0] for own in lists) or not len(set(names)) == len(names) == count:
            names = list(map(str, range(count)))
        return KeypointShape(names, n_values, order)

    def names_in(self, folder: Path, rule: ClassLists) -> list[str] | None:
        """Returns the classes of a folder of label files, if it has a list of its own."""
        own = None if rule == "description" else self._nearest_list(folder)
        names = [text for _, text in read_lines(own)] if own else []
        if not names or self.is_class_list or rule == "folder":
            return names or None
        for number, (name, described) in enumerate(zip(names, self.class_names())):
            if name_key(name) != name_key(described):
                raise UserError(
                    f"{own} calls class {number} {name!r}, but {self.path} calls it {described!r}."
                    f"\nIf the first is right, set {setting('class_lists', 'folder')}"
                    f"\nIf the second is right, set {setting('class_lists', 'description')}"
                )
        return None

    def _nearest_list(self, folder: Path) -> Path | None:
        for place in (folder, *folder.parents):
            is_home = place == self.path.parent and (self.is_class_list or place != folder)
            if is_home or not (place == folder or place.is_relative_to(self.folder)):
                return None
            if own := class_list_in(place):
                return own
        return None

    def splits(self) -> list[str]:
        return [key for key in SPLITS if self._settings.get(key)]

    def entries(self, split: str, problems: Problems) -> list[Path]:
        """Returns the split's image folders and list files."""
        keys = (split.lower(), *VALIDATION) if split.lower() in VALIDATION else (split.lower(),)
        key = next((key for key in keys if self._settings.get(key)), None)
        if key is None:
            known = self.splits()
            hint = f"; {HOLD_OUT}" if known == ["train"] else ""
            raise UserError(f"{self.path}: has no split {split!r}{hint or suggest(split, known)}")
        base, paths = str(self._settings.get("path") or ""), []
        for text in self._written(key):
            path, is_substitute = self._require(text, base)
            if is_substitute:
                if not self._beside_first:
                    self._refuse_if_taken(text, path, base)
                written = os.path.join(base, text)
                problems.add(
                    "missing paths replaced by others that end alike", [f"{written} by {path}"]
                )
            paths.append(path)
        return paths

    def _listed_names(self, written: list[object] | dict[str, object]) -> list[str]:
        # As typed, since a class may well be called 1.10 or None.
        if isinstance(written, list):
            names = [origin_of(written, i).text or name for i, name in enumerate(written)]
        else:
            keys = list(map(str, range(len(written))))
            if set(keys) != set(written):
                raise UserError(f"{self.path}: `names` must be numbered 0 to {len(keys) - 1}")
            names = [origin_of(written, key).text or written[key] for key in keys]
        if not all(isinstance(name, str) and name.strip() for name in names):
            raise UserError(f"{self.path}: each entry of `names` must be a name")
        return list(map(str, names))

    def _written(self, key: str) -> list[str]:
        value = self._settings.get(key) or []
        return list(map(str, value if isinstance(value, list) else [value]))

    def _refuse_if_taken(self, text: str, substitute: Path, base: str) -> None:
        for key in SPLITS:
            for other in self._written(key):
                found = path_parts(other) != path_parts(text) and self._locate(other, base)
                if found and found.path.resolve().is_relative_to(substitute.resolve()):
                    raise UserError(
                        f"{self.path}: {text} is not there. {substitute} ends alike, but holds "
                        f"the images of `{key}: {other}`; correct the path"
                    )

    def _require(self, text: str, base: str) -> _Located:
        found = self._locate(text, base)
        if found is None:
            raise UserError(
                f"{self.path}: {text} is not there, nor is any ending of it in {self.folder}"
            )
        return found

    def _locate(self, text: str, base: str) -> _Located | None:
        """Finds a path where Ultralytics looks, or else its longest ending beside the file."""
        written = text.strip().replace("\\", "/")
        roots = list(self._roots(base.replace("\\", "/")))
        # Ultralytics drops a leading `../` that leads nowhere, as Roboflow's does.
        spellings = (written, written.removeprefix("../"))
        proper = [root / spelling for root in roots for spelling in spellings]
        inner = [part for part in path_parts(text) if part != ".."]
        beside = [self.folder.joinpath(*inner), self.folder / written]
        # A bare `images` would fit any split, so it is no match for `valid/images`.
        shortest = 2 if len(inner) > 1 and fold(inner[-1]) == "images" else 1
        starts = range(len(inner) - shortest + 1)
        endings = [self.folder.joinpath(*inner[start:]) for start in starts]
        if os.path.isabs(written):
            tries = [*proper, *endings]
        elif self._beside_first:
            tries = [*(proper[:1] if base else ()), *beside, *endings, *proper]
        else:
            tries = [*proper, *beside, *endings]
        for find in (_existing, _existing_in_any_case):
            for path in tries:
                if found := find(path):
                    is_proper = any(p.exists() and p.samefile(found) for p in proper)
                    return _Located(_without_dots(found), not is_proper)
        return None

    def _roots(self, base: str) -> Iterator[Path]:
        """Yields the folders that `path` may mean. Ultralytics also tries `datasets`."""
        yield self.folder / base
        if self.path.is_symlink():
            yield self.path.resolve().parent / base
        if path_parts(base):
            for folder in (Path.cwd(), self.folder.parent):
                yield from (folder / base, folder / "datasets" / base)
            yield self.folder / "datasets" / base


def _existing(path: Path) -> Path | None:
    return path if os.path.exists(path) else None


def _existing_in_any_case(path: Path) -> Path | None:
    start: Path | None = Path(path.anchor)
    found = functools.reduce(lambda at, part: at and child(at, part), path.parts[1:], start)
    return found and _existing(found)


def _without_dots(path: Path) -> Path:
    """Removes `..`, but keeps links where it can, since labels may lie beside a link."""
    short = Path(os.path.normpath(path))
    return short if short.exists() and short.samefile(path) else path.resolve()


def _find_description(folder: Path) -> Path:
    top = Listing(folder)
    if found := top.child(*DESCRIPTIONS):
        return found
    inner = (top.child(name) for name in ("labels", "images", *SPLITS))
    for place in (folder, *filter(None, inner)):
        present = top if place == folder else Listing(place)
        lists = present.with_suffix(".names")
        if len(lists) > 1:
            raise UserError(f"{place}: the classes could be in any of {listing(lists)}; name one")
        if found := (lists[0] if lists else present.child(*CLASS_LISTS)):
            return found
    raise UserError(
        f"{folder}: holds no data.yaml, obj.data, classes.txt or .names file; "
        "if its description has another name, give that file in place of the folder"
    )


def class_list_in(folder: Path) -> Path | None:
    """Returns the folder's own list of classes. `labels.txt` beside `labels.jpg` is none."""
    present = Listing(folder)
    for file in (*present.with_suffix(".names"), *filter(None, map(present.child, CLASS_LISTS))):
        if not present.child(*(file.stem + suffix for suffix in SUFFIXES)):
            return file
    return None


def _root_of_class_list(path: Path) -> Path:
    return path.parent.parent if fold(path.parent.name) == "labels" else path.parent


def _splits_in(folder: Path) -> dict[str, object]:
    """Returns the lists or folders named after splits. Without any, all images are `train`."""
    top = Listing(folder)
    images = top.child("images")
    inner = images and Listing(images)
    splits: dict[str, object] = {}
    for name in SPLITS:
        found = top.child(f"{name}.txt") or (inner and inner.child(name))
        if found := found or top.child(name):
            splits[name] = str(child(found, "images") or found)
    return splits or {"train": str(all_images(folder))}


def all_images(folder: Path) -> Path:
    return child(folder, "images") or folder


def _read_settings(path: Path) -> dict[str, object]:
    if path.suffix.lower() == ".data":
        pairs = (text.partition("=") for _, text in read_lines(path) if text[0] not in "#;")
        return {key.strip().lower(): value.strip() for key, _, value in pairs}
    settings = parse_file(path)
    if not isinstance(settings, dict):
        raise UserError(f"{path}: expected the keys `names`, `train` and `val`")
    return {key.lower(): value for key, value in settings.items()}
