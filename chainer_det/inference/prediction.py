"""Runs a detector over image files."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from chainer_det.data.dataset import clip_boxes
from chainer_det.data.formats.finding_files import files_under
from chainer_det.data.images import SUFFIXES, read_pixels, to_chw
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
        for name in files_under(path, SUFFIXES) if path.is_dir() else [path.name]:
            image = path / name if path.is_dir() else path
            if not (
                path.is_dir()
                and image.resolve().is_relative_to(out.resolve())
                and out.resolve().is_relative_to(path.resolve())
            ):
                images[image] = out / name
    if not images:
        raise UserError(f"no image in {', '.join(map(str, inputs))}")
    taken = {os.path.realpath(image) for image in images}
    for image, picture in images.items():
        suffix = ".png" if picture.suffix.lower() == ".png" else ".jpg"
        stem, number = picture.stem, 1
        picture = picture.with_suffix(suffix)
        while os.path.realpath(picture) in taken:
            number += 1
            picture = picture.with_name(f"{stem}_{number}{suffix}")
        taken.add(os.path.realpath(picture))
        images[image] = picture
    return images


def predict_files(
    detector: Detector, pictures: dict[Path, Path], threshold: float
) -> tuple[list[dict[str, Any]], int]:
    """Draw each image's picture. Returns the result rows and the number of unreadable images."""
    files, rows, n_unreadable = list(pictures), [], 0
    for start in progress(range(0, len(files), BATCH_SIZE), "Detecting"):
        batch = {}
        for number in range(start, min(start + BATCH_SIZE, len(files))):
            try:
                batch[number] = read_pixels(files[number])
            except UserError as error:
                logger.warning(f"Skipped {error}")
                n_unreadable += 1
        found = zip(*detector.predict(list(map(to_chw, batch.values())))) if batch else ()
        for (number, pixels), (bbox, label, score) in zip(batch.items(), found):
            bbox, has_area = clip_boxes(bbox, pixels.shape[:2])
            keep = has_area & (score >= threshold)
            bbox, label, score = bbox[keep], label[keep], score[keep]
            names = detector.label_names
            picture = draw_boxes(pixels, bbox, label, names, score, enlarge=False)
            save_picture(picture, pictures[files[number]])
            rows += result_rows(
                number, str(files[number]), (bbox, label, score), names, detector.category_ids
            )
    return rows, n_unreadable
