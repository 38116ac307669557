"""Defines the base of the dataset writers, which names and stores the images for every format."""

import abc
import contextlib
import itertools
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from chainer_det.data import images
from chainer_det.data.fields import Keypoint
from chainer_det.data.formats.parsing.finding_files import fold
from chainer_det.data.frames import Location, public_name
from chainer_det.drawing.boxes import encode_picture
from chainer_det.errors import RunError, UserError
from chainer_det.inference.result import DetectionResult, further_fields
from chainer_det.inference.sinks.base import Sink
from chainer_det.outputs import Outputs
from chainer_det.structures.boxes import Array, Size
from chainer_det.structures.instances import Field
from chainer_det.structures.keypoints import UNLABELLED, VISIBLE, Keypoints
from chainer_det.structures.outlines import Outlines
from chainer_det.tasks.keypoints import SURE, KeypointTask
from chainer_det.tasks.shapes import ShapeTask

CLASS_LIST = "classes.txt"
_PORTABLE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp")
_MAX_STEM_BYTES = 200  # Leaves room for a number and a suffix.


class Shape(NamedTuple):
    """An object, in the values that a text file holds."""

    label: int  # Its position in the dataset's list of classes.
    name: str
    xyxy: list[float]
    score: float
    fields: dict[str, Any]  # Every further field of its `Instances`, but that of the task.
    outline: Outlines | None = None  # It has one row.
    corners: list[list[float]] | None = None  # Each is x, y.
    keypoints: list[Keypoint] | None = None

    def polygon(self) -> list[list[float]] | None:
        """Returns the points of the mask or the turned box as x, y, if it has either."""
        if self.outline is None:
            return self.corners
        left, top, right, bottom = self.xyxy
        box = [[left, top], [right, top], [right, bottom], [left, bottom]]
        return self.outline.one_polygon(0)[:, ::-1].round(3).tolist() or box


class Labelled(NamedTuple):
    """An image that is stored in the dataset, with its objects."""

    stem: str  # It is unique in the dataset.
    path: str  # It is relative to the dataset's folder.
    size: Size
    shapes: list[Shape]
    field_names: list[str]

    @property
    def name(self) -> str:
        return os.path.basename(self.path)


class DatasetWriter(Sink):
    """Writes the results as a dataset of `classes`. `claim_dataset` makes one."""

    annotations: str  # The folder that holds the annotations, or their one file.
    image_folder = "images"
    # Datumaro and supervision refuse a path or a link that leaves the folder.
    copies_images = True
    more_parts: tuple[str, ...] = ()
    holds_shapes = True

    def __init__(
        self,
        folder: Path,
        outputs: Outputs,
        media: Mapping[Location, str],
        classes: list[str],
        task: ShapeTask | None = None,
    ) -> None:
        self._folder, self._outputs, self._label_names = folder, outputs, classes
        self._task = task
        self._keypoints = task if isinstance(task, KeypointTask) else None
        self._labels = {name: label for label, name in enumerate(classes)}
        self._stems = _unique_stems(media)
        self._taken = set(map(fold, self._stems.values()))
        names = {self.annotations, self.image_folder, *self.more_parts, *self._descriptions(())}
        self.parts = [folder / name for name in sorted(names)]
        real_parts = [part.resolve() for part in self.parts]
        for file in (location for location in media if isinstance(location, Path)):
            places = (file.parent.resolve(), file.resolve())
            if any(place.is_relative_to(part) for place in places for part in real_parts):
                raise UserError(f"{file} lies where the dataset would go; choose another --out")

    @abc.abstractmethod
    def _write(self, image: Labelled) -> None: ...

    def _descriptions(self, label_names: Sequence[str]) -> dict[str, str]:
        """Returns the text of each file that describes the whole dataset, by the file's name."""
        return {CLASS_LIST: "".join(f"{name}\n" for name in label_names)}

    @contextlib.contextmanager
    def _opened(self) -> Iterator[None]:
        """Opens and completes the file of a format that has one for all images."""
        yield

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Replaces an earlier dataset at the end, unless nothing was added or a write failed."""
        self._is_empty = True
        self._failure: Exception | None = None
        try:
            for name, text in self._descriptions(self._label_names).items():
                self._write_file(name, text.encode())
            with self._opened():
                yield
                if self._failure:
                    raise self._failure
            if not self._is_empty:
                self._outputs.commit(self.parts)
        finally:
            self._outputs.discard()

    def add(self, result: DetectionResult) -> None:
        if result.source not in self._stems:
            return
        stem, is_frame = self._stems[result.source], result.time is not None
        if is_frame:
            stem = _free_stem(f"{stem}_{result.frame:06}", self._taken)
        corners, objects = result.xyxy.astype(float).round(3), result.instances
        fields = further_fields(objects.without(*self._task.fields) if self._task else objects)
        shapes = [
            Shape(self._labels[name], name, xyxy, score, {k: v[i] for k, v in fields.items()})
            for i, (name, xyxy, score) in enumerate(
                zip(result.names, corners.tolist(), result.scores.tolist())
            )
        ]
        if self._task and self.holds_shapes:
            column = objects.fields[self._task.field]
            shapes = [_with_shape(shape, column[[i]]) for i, shape in enumerate(shapes)]
        n_staged, (height, width) = len(self._outputs.staged), result.image.shape[:2]
        try:
            path = self._store(Path(result.source), stem, result.image, is_frame)
            self._write(Labelled(stem, path, (height, width), shapes, list(fields)))
        except BaseException as error:
            if isinstance(error, OSError | RunError):
                self._failure = error
            # Without its labels, the image would pass for one without objects.
            self._outputs.discard(n_staged)
            raise
        self._is_empty = False

    def _write_file(self, name: str, content: bytes) -> None:
        with self._outputs.stage(self._folder / name) as file:
            file.write(content)

    def _store(self, file: Path, stem: str, pixels: Array, is_frame: bool) -> str:
        """Puts the image into the dataset, and returns its path from the dataset's folder."""
        suffix = file.suffix.lower()
        if is_frame or suffix not in _PORTABLE_SUFFIXES or _has_rotation_tag(file):
            suffix = ".jpg" if is_frame or suffix in (".jpg", ".jpeg") else ".png"
            path = f"{self.image_folder}/{stem}{suffix}"
            self._write_file(path, encode_picture(Image.fromarray(pixels), suffix))
            return path
        path = os.path.relpath(file.parent.resolve() / file.name, self._folder.resolve())
        if self.copies_images or path != _plain(path):
            path = f"{self.image_folder}/{stem}{file.suffix}"
            with self._outputs.stage(self._folder / path) as copy, open(file, "rb") as original:
                shutil.copyfileobj(original, copy)
        return path


def _with_shape(shape: Shape, row: Field) -> Shape:
    if isinstance(row, Outlines):
        return shape._replace(outline=row)
    if not isinstance(row, Keypoints):
        return shape._replace(corners=row.tolist()[0])
    places = zip(row.points[0].astype(float).round(3).tolist(), row.visibility[0] >= SURE)
    points = [(x, y, VISIBLE) if is_sure else (0, 0, UNLABELLED) for (y, x), is_sure in places]
    return shape._replace(keypoints=points)


def _has_rotation_tag(file: Path) -> bool:
    """Returns whether EXIF turns the image. Only some tools obey that, so no boxes suit all."""
    with images.opened(file) as image:
        return images.orientation_of(image) in range(2, 9)


def _unique_stems(media: Mapping[Location, str]) -> dict[str, str]:
    """Returns a stem for each source, by its name. A file that is given twice gets only one."""
    once = {at.parent.resolve() / at.name if isinstance(at, Path) else at: at for at in media}
    stems: dict[str, str] = {}
    taken: set[str] = set()
    counters: dict[str, Iterator[int]] = {}
    for location in once.values():
        stem = _plain(Path(media[location]).stem).encode()[:_MAX_STEM_BYTES].decode(errors="ignore")
        stem = stem.lstrip(". #").rstrip() or "image"  # In VOC's lists, `#` starts a comment.
        numbers = counters.setdefault(fold(stem), itertools.count(2))
        stem = stems[public_name(location)] = _free_stem(stem, taken, numbers)
        taken.add(fold(stem))
    return stems


def _free_stem(stem: str, taken: set[str], numbers: Iterator[int] | None = None) -> str:
    candidate, numbers = stem, numbers or itertools.count(2)
    while fold(candidate) in taken:
        candidate = f"{stem}_{next(numbers)}"
    return candidate


def _plain(text: str) -> str:
    """Replaces what an annotation file cannot hold, and Windows' path separator."""
    return "".join(c if c.isprintable() and c != "\\" else "_" for c in text).strip()
