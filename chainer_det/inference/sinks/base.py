"""What all formats share: the folder, and how its annotations reach their images."""

import abc
import contextlib
import itertools
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from chainer_det.data import images
from chainer_det.data.formats.parsing.finding_files import fold
from chainer_det.drawing.boxes import encode_picture
from chainer_det.errors import RunError, UserError
from chainer_det.outputs import Outputs
from chainer_det.structures.boxes import Array, Size
from chainer_det.structures.instances import Instances

CLASS_LIST = "classes.txt"
_PORTABLE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp")
_MAX_STEM_BYTES = 200  # Leaves room for a number and a suffix.


class Box(NamedTuple):
    label: int
    name: str
    xyxy: list[float]
    score: float


class Labelled(NamedTuple):
    """An image as a format gets it."""

    stem: str  # Unique in the dataset.
    path: str  # From the dataset's folder.
    size: Size
    boxes: list[Box]

    @property
    def name(self) -> str:
        return os.path.basename(self.path)


class DatasetWriter(abc.ABC):
    """Claim its `parts` before the work, and call `add` inside `with writer.writing()`."""

    annotations: str  # The folder that holds them, or the file.
    image_folder = "images"
    # Datumaro and supervision refuse a path or a link that leaves the folder.
    copies_images = True
    more_parts: tuple[str, ...] = ()

    def __init__(self, folder: Path, outputs: Outputs, inputs: Iterable[Path]) -> None:
        self._folder, self._outputs = folder, outputs
        self._stems = _unique_stems(inputs)
        self._taken = set(map(fold, self._stems.values()))
        names = {self.annotations, self.image_folder, *self.more_parts, *self._descriptions(())}
        self.parts = [folder / name for name in sorted(names)]
        real_parts = [part.resolve() for part in self.parts]
        for file in self._stems:
            places = (file.parent.resolve(), file.resolve())
            if any(place.is_relative_to(part) for place in places for part in real_parts):
                raise UserError(f"{file} lies where the dataset would go; choose another --out")

    @abc.abstractmethod
    def _write(self, image: Labelled) -> None: ...

    def _descriptions(self, label_names: Sequence[str]) -> dict[str, str]:
        """The text of each file that describes the dataset as a whole, by its name."""
        return {CLASS_LIST: "".join(f"{name}\n" for name in label_names)}

    @contextlib.contextmanager
    def _opened(self) -> Iterator[None]:
        """For a format with one file for all images: opens that, and completes it."""
        yield

    @contextlib.contextmanager
    def writing(self, label_names: Sequence[str]) -> Iterator[None]:
        """Replaces an earlier dataset at the end, unless nothing was added or a write failed."""
        self._label_names, self._is_empty = label_names, True
        self._failure: Exception | None = None
        try:
            for name, text in self._descriptions(label_names).items():
                self._write_file(name, text.encode())
            with self._opened():
                yield
                if self._failure:
                    raise self._failure
            if not self._is_empty:
                self._outputs.commit(self.parts)
        finally:
            self._outputs.discard()

    def add(self, file: Path, pixels: Array, found: Instances, frame: int | None = None) -> None:
        if file not in self._stems:
            return
        stem = self._stems[file]
        if frame is not None:
            stem = _free_stem(f"{stem}_{frame:06}", self._taken)
        size = (pixels.shape[0], pixels.shape[1])
        found = found.clipped(size)
        corners = found.bbox[:, [1, 0, 3, 2]].astype(float).round(3).tolist()
        boxes = [
            Box(label, self._label_names[label], xyxy, round(score, 6))
            for label, xyxy, score in zip(found.label.tolist(), corners, found.score.tolist())
        ]
        n_staged = len(self._outputs.staged)
        try:
            path = self._store(file, stem, pixels, is_frame=frame is not None)
            self._write(Labelled(stem, path, size, boxes))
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


def _has_rotation_tag(file: Path) -> bool:
    """Some tools apply EXIF's rotation and others do not, so no boxes would fit in all."""
    with images.opened(file) as image:
        return images.orientation_of(image) in range(2, 9)


def _unique_stems(inputs: Iterable[Path]) -> dict[Path, str]:
    """A file that is given twice gets only one."""
    files = {file.parent.resolve() / file.name: file for file in inputs}.values()
    stems: dict[Path, str] = {}
    taken: set[str] = set()
    counters: dict[str, Iterator[int]] = {}
    for file in files:
        stem = _plain(file.stem).encode()[:_MAX_STEM_BYTES].decode(errors="ignore")
        stem = stem.lstrip(". #").rstrip() or "image"  # In VOC's lists, `#` starts a comment.
        numbers = counters.setdefault(fold(stem), itertools.count(2))
        stems[file] = _free_stem(stem, taken, numbers)
        taken.add(fold(stems[file]))
    return stems


def _free_stem(stem: str, taken: set[str], numbers: Iterator[int] | None = None) -> str:
    candidate, numbers = stem, numbers or itertools.count(2)
    while fold(candidate) in taken:
        candidate = f"{stem}_{next(numbers)}"
    return candidate


def _plain(text: str) -> str:
    """Without what an annotation file cannot hold, or a reader takes for Windows' separator."""
    return "".join(c if c.isprintable() and c != "\\" else "_" for c in text).strip()
