"""What all formats share: the folder, and how its annotations reach their images."""

import abc
import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from chainer_det.boxes import Array, Size
from chainer_det.data import images
from chainer_det.data.formats.parsing.finding_files import fold
from chainer_det.drawing.boxes import encode_picture
from chainer_det.errors import UserError
from chainer_det.outputs import Outputs
from chainer_det.samples import Detections

CLASS_LIST = "classes.txt"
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


class DatasetWriter(abc.ABC):
    """Claims its files when it is made. Call `add` inside `with writer.writing()`."""

    annotations: str  # The file or the folder that holds them.
    image_folder = "frames"  # For links, and for images that have no file of their own.
    uses_links = False  # Or else relative paths, to reach the original images.

    def __init__(self, folder: Path, outputs: Outputs, inputs: Iterable[Path]) -> None:
        self._folder, self._outputs = folder, outputs
        self._stems = _unique_stems(inputs)
        self._taken = set(map(fold, self._stems.values()))
        self._parts = [folder / self.annotations, folder / self.image_folder]
        for file in self._stems:
            if any(file.parent.resolve().is_relative_to(part.resolve()) for part in self._parts):
                raise UserError(f"{file} lies where the dataset would go; choose another --out")
        for part in (*self._parts, *map(folder.joinpath, self._descriptions(()))):
            outputs.claim_all(part)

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
    def writing(self, label_names: Sequence[str], rule: images.ImageRule) -> Iterator[None]:
        """An earlier dataset in the folder is removed when the first image is added."""
        self._label_names, self._rule, self._is_started = label_names, rule, False
        self._failure: Exception | None = None
        with contextlib.ExitStack() as self._open_files:
            yield
            if self._failure:  # The file for all images may end in half a line, so it is dropped.
                raise self._failure

    def add(self, file: Path, pixels: Array, found: Detections, frame: int | None = None) -> None:
        if file not in self._stems:
            return
        if not self._is_started:
            self._start()
        stem = self._stems[file]
        if frame is not None:
            stem = _free_stem(f"{stem}_{frame:06}", self._taken)
        path, is_stored = self._image_path(file, stem, pixels, is_frame=frame is not None)
        corners = found.bbox[:, [1, 0, 3, 2]].astype(float).round(3).tolist()
        boxes = [
            Box(label, self._label_names[label], xyxy, round(score, 6))
            for label, xyxy, score in zip(found.label.tolist(), corners, found.score.tolist())
        ]
        try:
            self._write(Labelled(stem, path, (pixels.shape[0], pixels.shape[1]), boxes))
        except BaseException as error:
            if isinstance(error, OSError):
                self._failure = error
            if is_stored:  # Without its labels, it would pass for an image without objects.
                (self._folder / path).unlink()
            raise

    def _start(self) -> None:
        self._is_started = True
        for part in self._parts:
            self._outputs.remove_all_own(part)
        for name, text in self._descriptions(self._label_names).items():
            self._outputs.write(self._folder / name, text.encode())
        self._open_files.enter_context(self._opened())

    def _write_annotation(self, name: str, content: bytes) -> None:
        self._outputs.write_one_of_many(self._folder / self.annotations / name, content)

    def _image_path(self, file: Path, stem: str, pixels: Array, is_frame: bool) -> tuple[str, bool]:
        """The path for the annotation, and whether a file or a link was made for it."""
        if is_frame or _is_read_sideways(file, self._rule):
            suffix = ".png" if file.suffix.lower() == ".png" else ".jpg"
            path = f"{self.image_folder}/{stem}{suffix}"
            content = encode_picture(Image.fromarray(pixels), suffix)
            self._outputs.write_one_of_many(self._folder / path, content)
            return path, True
        original = file.parent.resolve() / file.name
        path = os.path.relpath(original, self._folder.resolve())
        if not self.uses_links and path == _plain(path):
            return path, False
        suffix = file.suffix if images.is_image_name(stem + file.suffix) else ".jpg"
        path = f"{self.image_folder}/{stem}{suffix}"
        self._outputs.link(self._folder / path, original)
        return path, True


def _is_read_sideways(file: Path, rule: images.ImageRule) -> bool:
    """Whether the run ignores an EXIF rotation that other readers would apply to the original."""
    with images.opened(file) as image:
        return images.orientation_of(image) in range(2, 9) and not images.is_turned_by(image, rule)


def _unique_stems(inputs: Iterable[Path]) -> dict[Path, str]:
    """A file that is given twice gets only one."""
    files = {file.parent.resolve() / file.name: file for file in inputs}.values()
    stems: dict[Path, str] = {}
    taken: set[str] = set()
    counters: dict[str, Iterator[int]] = {}
    for file in files:
        stem = _plain(file.stem).encode()[:_MAX_STEM_BYTES].decode(errors="ignore")
        stem = stem.lstrip(". ") or "image"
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
