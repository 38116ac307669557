"""YOLO: one text file an image, with coordinates as shares of the image's size."""

import glob
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Unpack

from chainer_det.config.kinds import InputPath
from chainer_det.data.annotated import AnnotatedImages, Options, fields_to_read
from chainer_det.data.annotations import AnnotationList, Annotations
from chainer_det.data.fields import Keypoint
from chainer_det.data.formats.parsing.finding_files import (
    ImageFolder,
    child,
    files_under,
    fold,
    read_lines,
)
from chainer_det.data.formats.parsing.geometry import XYXY, around_centre, around_points
from chainer_det.data.formats.parsing.numbers import number
from chainer_det.data.formats.yolo_description import (
    CLASS_LISTS,
    HOLD_OUT,
    SPLITS,
    VALIDATION,
    ClassLists,
    Description,
    KeypointShape,
)
from chainer_det.data.images import SUFFIXES, has_common_suffix, is_image_name
from chainer_det.data.names import Placeholders
from chainer_det.data.scan_cache import remembered
from chainer_det.data.validation.problems import ErrorList, Problems
from chainer_det.errors import UserError, listing
from chainer_det.runtime.progress import progress
from chainer_det.structures.keypoints import HIDDEN, UNLABELLED, VISIBLE

_ORPHANS = "these label files have no image; add them, or set data.skip_bad_images=true"


class YOLO(AnnotatedImages):
    """A YOLO dataset.

    `data` is its `data.yaml`, `obj.data`, `classes.txt` or `.names` file, or the folder of one.
    `images` is a folder or a list of images to read in place of a split.
    `class_lists` says whose numbers count where a folder of labels has its own list of classes.
    With `beside_first`, images are looked for beside that file before where Ultralytics looks.
    """

    def __init__(
        self,
        data: InputPath,
        split: str = "train",
        images: InputPath | None = None,
        class_lists: ClassLists = "auto",
        placeholders: Placeholders = "drop",
        beside_first: bool = False,
        **options: Unpack[Options],
    ) -> None:
        description = Description(Path(data).expanduser().absolute(), beside_first)
        path = description.path
        problems, errors = Problems(), ErrorList()
        entries = _entries(description, split, images, problems)
        listed = _images_in_all(entries, path, problems)
        if not listed:
            hint = f"; {HOLD_OUT}" if split.lower() in VALIDATION else ""
            raise UserError(f"{listing(entries)}: holds no image{hint}")
        labels = _LabelFiles(listed)
        candidates = labels.candidates()
        folders = map(Path, sorted({os.path.dirname(file) for file in candidates}))
        names, numbering = _number_classes(description, folders, class_lists)
        gathered = AnnotationList(names, fields_to_read(options))
        gathered.problems, keypoints = problems, None
        if description.has_keypoints and "keypoints" in gathered.fields.wanted:
            keypoints = description.keypoints()
            gathered.fields.name_keypoints(keypoints.names, keypoints.mirrored)

        def read() -> Annotations:
            files = _without_strays(listed, labels, problems)
            rows = _LabelRows(gathered, numbering, description.has_keypoints, keypoints)
            for file, id in zip(progress(files, "Reading"), _unique_ids(files)):
                with errors.collecting():
                    label_file = labels.find(file)
                    image = gathered.add_image(file, id, label_file or file)
                    if label_file:
                        rows.add(image, label_file)
                    else:
                        problems.add("images without a label file, taken as empty", [file])
            errors.raise_any()
            if not labels.used and os.path.exists(first := Path(listed[0])):
                raise UserError(
                    f"{path}: no image of {str(images or split)!r} has a label file; "
                    f"expected {label_folders(first.parent)[0] / first.stem}.txt"
                )
            orphans = labels.unused() if all(entry.is_dir() for entry in entries) else []
            if orphans and not options.get("skip_bad_images"):
                raise UserError("\n".join([_ORPHANS, *orphans]))
            problems.add("label files without an image skipped", orphans, len(orphans))
            return rows.finish()

        pose = description.has_keypoints, keypoints
        settings = (listed, entries, names, numbering, pose, options, problems)
        annotations = remembered(("YOLO", path, split, images), candidates, settings, read)
        if placeholders == "drop":
            annotations = annotations.without_placeholders()
        super().__init__(annotations, **options)


def label_files(data: str, split: str, images: str | None) -> dict[str, str]:
    """Returns the label files that `YOLO` reads with these arguments, each with its image."""
    description = Description(Path(data))
    entries = _entries(description, split, images, Problems())
    listed = _images_in_all(entries, description.path, Problems())
    labels = _LabelFiles(listed)
    return {file: image for image in listed if (file := labels.find(image))}


def _entries(
    description: Description, split: str, images: str | Path | None, problems: Problems
) -> list[Path]:
    return (
        [Path(images).expanduser().absolute()] if images else description.entries(split, problems)
    )


def _number_classes(
    description: Description, folders: Iterable[Path], rule: ClassLists
) -> tuple[list[str], dict[str, list[int]]]:
    """Returns all classes, and for each folder of labels what its numbers stand for."""
    names, numbering = description.class_names(), {}
    described = list(range(len(names)))
    for folder in folders:
        own = description.names_in(folder, rule)
        names += [name for name in dict.fromkeys(own or ()) if name not in names]
        numbering[str(folder)] = list(map(names.index, own)) if own else described
    return names, numbering


def label_folders(folder: Path) -> list[Path]:
    """Returns the folders that may hold the labels of these images, the likeliest first."""
    for parent in (folder, *folder.parents):
        if fold(parent.name) in ("images", "jpegimages"):
            labels = child(parent.parent, "labels") or parent.parent / "labels"
            return [labels / folder.relative_to(parent), folder]
    return [folder, child(folder, "labels") or folder / "labels"]


class _LabelFiles:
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


def _images_in_all(entries: list[Path], description: Path, problems: Problems) -> list[str]:
    return list(dict.fromkeys(f for e in entries for f in images_in(e, description, problems)))


def images_in(entry: Path, description: Path, problems: Problems) -> list[str]:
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


def _without_strays(files: list[str], labels: _LabelFiles, problems: Problems) -> list[str]:
    """A file of a rare format counts only if it has labels that no JPEG or PNG twin takes."""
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


def _unique_ids(files: list[str]) -> list[str]:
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


class _MaybeTracked(NamedTuple):
    """A row that is a triangle, or a box with a confidence and a track id."""

    box: int
    corners: XYXY
    track_id: float
    where: str


class _LabelRows:
    """Reads the rows of label files into `gathered`."""

    def __init__(
        self,
        gathered: AnnotationList,
        numbering: Mapping[str, list[int]],
        has_keypoints: bool,
        keypoints: KeypointShape | None,
    ) -> None:
        self._gathered, self._numbering, self._has_keypoints = gathered, numbering, has_keypoints
        self._maybe_tracked: list[_MaybeTracked] = []
        self._has_polygons, self._keypoints = False, keypoints
        self._has_other_polygons = False  # Than those of four corners, which are turned boxes.

    def add(self, image: int, path: str) -> None:
        labels = self._numbering[os.path.dirname(path)]
        for line, text in read_lines(Path(path)):
            if not text.startswith("#"):
                where, fields = f"{path}:{line}", text.split()
                # Keypoints follow the box, and would pass for a polygon's corners.
                shape = fields[1:5] if self._has_keypoints else fields[1:]
                values = self._values(shape, where)
                box = around_centre(*values) if len(values) == 4 else around_points(values)
                row = self._gathered.add_box(image, box, _label(fields[0], labels, where), line)
                if len(values) > 4:
                    self._gathered.fields.add_outline(row, [values])
                if len(values) == 8:
                    self._gathered.fields.add_corners(row, values)
                if self._keypoints and fields[5:]:
                    points = _keypoints(fields[5:], self._keypoints, where)
                    self._gathered.fields.add_keypoints(row, points)

    def finish(self) -> Annotations:
        """Rows of seven values are a tracker's boxes if the dataset has no other polygon."""
        annotations = self._gathered.finish()
        annotations.normalized = True
        if self._has_keypoints:
            annotations.available_fields = ["keypoints"]
        elif self._has_other_polygons or not self._has_polygons:
            annotations.available_fields = ["outlines"] if self._has_polygons else []
        for box, (left, top, right, bottom), track_id, where in self._maybe_tracked:
            if self._has_polygons:
                _require_shares([track_id], where)
            else:
                annotations.bbox[box] = top, left, bottom, right
                kind = "rows read as a box with a confidence and a track id, not as a triangle"
                annotations.problems.add(kind, [where])
        if "outlines" in annotations.fields and self._maybe_tracked and not self._has_polygons:
            where = self._maybe_tracked[0].where
            raise UserError(f"{where}: polygons are needed, but these rows look like tracked boxes")
        return annotations

    def _values(self, fields: list[str], where: str) -> list[float]:
        """Returns the four numbers of a box, or the corners of a polygon."""
        if len(fields) < 4 or len(fields) % 2:
            hint = "; is the last a confidence, a track id or an angle?" if len(fields) > 4 else ""
            raise UserError(
                f"{where}: expected `class x_centre y_centre width height` or a class and a "
                f"polygon, separated by spaces, but the line has {len(fields) + 1} value(s){hint}"
            )
        values = [number(field, where, "a coordinate") for field in fields]
        if len(values) == 6 and fields[5].isdecimal():
            _require_shares(values[:5], where)
            box = around_centre(*values[:4])
            self._maybe_tracked.append(_MaybeTracked(self._gathered.n_boxes, box, values[5], where))
            self._has_other_polygons = True
            return values
        _require_shares(values, where)
        self._has_polygons |= len(values) > 4
        self._has_other_polygons |= len(values) not in (4, 8)
        return values


def _keypoints(fields: list[str], shape: KeypointShape, where: str) -> dict[str, Keypoint]:
    """Without a visibility, a point counts as labelled unless it is negative or at 0, 0."""
    if len(fields) != len(shape.names) * shape.n_values:
        raise UserError(
            f"{where}: `kpt_shape` asks for {len(shape.names)} points of {shape.n_values} values "
            f"after the box, but the line has {len(fields)} values there"
        )
    values, points = [number(field, where, "a keypoint") for field in fields], {}
    for i, name in enumerate(shape.names):
        x, y, *written = values[i * shape.n_values : (i + 1) * shape.n_values]
        visibility = written[0] if written else VISIBLE * (min(x, y) >= 0 and max(x, y) > 0)
        if visibility not in (UNLABELLED, HIDDEN, VISIBLE):
            raise UserError(f"{where}: a keypoint's visibility is 0, 1 or 2, not {visibility:g}")
        if visibility:
            _require_shares([x, y], where)
        points[name] = x, y, int(visibility)
    return points


def _label(text: str, labels: list[int], where: str) -> int:
    label = number(text, where, "the class")
    if not label.is_integer() or not 0 <= label < len(labels):
        raise UserError(f"{where}: the class is {text}, but `names` has 0 to {len(labels) - 1}")
    return labels[int(label)]


def _require_shares(values: Sequence[float], where: str) -> None:
    if max(values) >= 2:
        hint = ". Keypoints need `kpt_shape` in data.yaml" if max(values) == 2 else ""
        raise UserError(
            f"{where}: {max(values):g} looks like pixels, but YOLO's coordinates are shares of "
            f"the image's size, from 0 to 1{hint}"
        )
