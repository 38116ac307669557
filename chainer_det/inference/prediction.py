"""Runs a detector over image and video files."""

import contextlib
import itertools
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL.Image import Image

from chainer_det.data.dataset import clip_boxes
from chainer_det.data.formats.finding_files import files_under
from chainer_det.data.images import SUFFIXES, read_pixels, to_chw
from chainer_det.data.video import VIDEO_SUFFIXES, Video, is_video
from chainer_det.drawing.boxes import draw_boxes, save_picture
from chainer_det.errors import UserError
from chainer_det.inference.detector import Detector
from chainer_det.inference.results import result_rows
from chainer_det.runtime.progress import progress
from chainer_det.training.evaluators import BATCH_SIZE

logger = logging.getLogger(__name__)


def plan_pictures(inputs: Sequence[Path], out: Path) -> dict[Path, Path]:
    """Each image, and a place in `out` for its picture that is no input's and no other's."""
    images: dict[Path, Path] = {}
    for path in inputs:
        if not path.exists():
            raise UserError(f"{path}: no such file or folder")
        if (path if path.is_dir() else path.parent).resolve() == out.resolve():
            raise UserError(f"--out {out} holds the images themselves; choose another folder")
        for name in files_under(path, SUFFIXES + VIDEO_SUFFIXES) if path.is_dir() else [path.name]:
            image = path / name if path.is_dir() else path
            if not (
                path.is_dir()
                and image.resolve().is_relative_to(out.resolve())
                and out.resolve().is_relative_to(path.resolve())
            ):
                images[image] = out / name
    if not images:
        raise UserError(f"no image or video in {', '.join(map(str, inputs))}")
    taken = {os.path.realpath(image) for image in images}
    for image, picture in images.items():
        suffix = (
            ".png" if picture.suffix.lower() == ".png" else ".mp4" if is_video(image) else ".jpg"
        )
        stem, number = picture.stem, 1
        picture = picture.with_suffix(suffix)
        while os.path.realpath(picture) in taken:
            number += 1
            picture = picture.with_name(f"{stem}_{number}{suffix}")
        taken.add(os.path.realpath(picture))
        images[image] = picture
    return images


class Prediction:
    """Draws pictures, and gathers result rows. Each image and each frame gets the next id."""

    def __init__(self, detector: Detector, threshold: float) -> None:
        self._detector, self._threshold = detector, threshold
        self.rows: list[dict[str, Any]] = []
        self.n_images = self.n_unreadable = 0

    def run(self, targets: dict[Path, Path]) -> None:
        images = [file for file in targets if not is_video(file)]
        for batch in _batches(self._readable(progress(images, "Detecting"))):
            files, pixels = zip(*batch)
            for file, picture in zip(
                files, self._detect(pixels, [{"file_name": str(f)} for f in files])
            ):
                save_picture(picture, targets[file])
        for file in filter(is_video, targets):
            with self._skipping():
                self._video(file, targets[file])

    def _readable(self, files: Iterable[Path]) -> Iterator[tuple[Path, np.ndarray]]:
        for file in files:
            with self._skipping():
                yield file, read_pixels(file)

    def _video(self, file: Path, target: Path) -> None:
        with Video(file) as video, video.writer(target) as write:
            for batch in _batches(enumerate(progress(video, file.name))):
                numbers, frames = zip(*batch)
                notes = [{"file_name": str(file), "frame": number} for number in numbers]
                for picture in self._detect(frames, notes):
                    write(np.asarray(picture))

    def _detect(self, images: Sequence[np.ndarray], notes: list[dict[str, Any]]) -> list[Image]:
        names, ids, pictures = self._detector.label_names, self._detector.category_ids, []
        found = zip(*self._detector.predict(list(map(to_chw, images))))
        for pixels, note, (bbox, label, score) in zip(images, notes, found):
            bbox, has_area = clip_boxes(np.asarray(bbox).reshape(-1, 4), pixels.shape[:2])
            keep = has_area & (score >= self._threshold)
            bbox, label, score = bbox[keep], label[keep], score[keep]
            pictures.append(draw_boxes(pixels, bbox, label, names, score, enlarge=False))
            rows = result_rows(self.n_images, None, (bbox, label, score), names, ids)
            self.rows += [row | note for row in rows]
            self.n_images += 1
        return pictures

    @contextlib.contextmanager
    def _skipping(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            logger.warning(f"Skipped {error}")
            self.n_unreadable += 1


def _batches(items: Iterable[Any]) -> Iterator[list[Any]]:
    rest = iter(items)
    return iter(lambda: list(itertools.islice(rest, BATCH_SIZE)), [])
