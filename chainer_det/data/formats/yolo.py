"""Reads YOLO's text files, one for each image, whose coordinates are shares of its size."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Unpack

from chainer_det.config.kinds import InputPath
from chainer_det.data.annotated import AnnotatedImages, Options, fields_to_read
from chainer_det.data.annotations import AnnotationList, Annotations
from chainer_det.data.fields import Keypoint
from chainer_det.data.formats.parsing.finding_files import (
    read_lines,
)
from chainer_det.data.formats.parsing.geometry import XYXY, around_centre, around_points
from chainer_det.data.formats.parsing.numbers import number
from chainer_det.data.formats.yolo_description import (
    HOLD_OUT,
    VALIDATION,
    ClassLists,
    Description,
    KeypointShape,
)
from chainer_det.data.formats.yolo_files import (
    LabelFiles,
    entries_of,
    images_in_all,
    label_folders,
    unique_ids,
    without_strays,
)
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
        entries = entries_of(description, split, images, problems)
        listed = images_in_all(entries, path, problems)
        if not listed:
            hint = f"; {HOLD_OUT}" if split.lower() in VALIDATION else ""
            raise UserError(f"{listing(entries)}: holds no image{hint}")
        labels = LabelFiles(listed)
        candidates = labels.candidates()
        folders = map(Path, sorted({os.path.dirname(file) for file in candidates}))
        names, numbering = _number_classes(description, folders, class_lists)
        gathered = AnnotationList(names, fields_to_read(options))
        gathered.problems, keypoints = problems, None
        if description.has_keypoints and "keypoints" in gathered.fields.wanted:
            keypoints = description.keypoints()
            gathered.fields.name_keypoints(keypoints.names, keypoints.mirrored)

        def read() -> Annotations:
            files = without_strays(listed, labels, problems)
            rows = _LabelRows(gathered, numbering, description.has_keypoints, keypoints)
            for file, id in zip(progress(files, "Reading"), unique_ids(files)):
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
        self._has_other_polygons = False  # Whether any lacks the four corners of a turned box.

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
        """Returns the annotations. Without any polygon, rows of seven values are tracked boxes."""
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
    """Reads the points. One without a visibility is labelled unless it is negative or at 0, 0."""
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
