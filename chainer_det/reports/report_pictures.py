"""The report's photos. Each image is decoded, reduced and let go before the next."""

import os
from collections.abc import Mapping
from typing import Literal, NamedTuple

import cv2
import numpy as np

from chainer_det.data.dataset import DetectionDataset
from chainer_det.drawing.embedded import photo
from chainer_det.drawing.masks import overlay
from chainer_det.drawing.placing import MAX_CAPTIONS, place_captions
from chainer_det.metrics.analysis import Suspect
from chainer_det.reports.scores import ScoredBoxes
from chainer_det.structures.boxes import Array, Size

N_WORST, N_CROPS = 12, 24
MAX_BOXES_DRAWN = 400  # Of each outcome, in one image.
# The longest side and the most bytes of a photo, which bound the size of the page.
WORST_LIMITS, MASK_LIMITS, CROP_LIMITS = (6000, 1_000_000), (640, 100_000), (320, 40_000)
OPEN_SIDE = 900  # A smaller image opens enlarged to this.
FONT_SIZE = 12  # Of captions, on the screen.

Outcome = Literal["found", "false alarm", "missed", "detected", "labelled"]


class Box(NamedTuple):
    corners: list[float]  # y_min, x_min, y_max, x_max.
    outcome: Outcome
    caption: str


class Picture(NamedTuple):
    """Boxes and captions are in the pixels of `size`, whatever the photo was reduced to."""

    file: str
    note: str
    address: str
    size: Size
    boxes: list[Box]
    captions: Mapping[int, Array]  # Where those that fit go, by box.

    @property
    def name(self) -> str:
        return os.path.basename(self.file)

    @property
    def zoom(self) -> float:
        return _zoom(self.size)


def worst_images(scored: ScoredBoxes) -> list[Picture]:
    """The images with the most misses and false alarms."""
    outcomes = (scored.analysis.mistakes(i, scored.threshold) for i in range(len(scored.dataset)))
    counts = np.array([len(own.missed) + len(own.false_alarms) for own in outcomes])
    worst = np.argsort(-counts, kind="stable")[: min(N_WORST, np.count_nonzero(counts))]
    return [_with_mistakes(scored, i) for i in worst.tolist()]


def _with_mistakes(scored: ScoredBoxes, i: int) -> Picture:
    names, truth, found = scored.dataset.label_names, scored.dataset.record(i), scored.detections[i]
    missed, false_alarms, hits = scored.analysis.mistakes(i, scored.threshold)

    def detected(chosen: Array, outcome: Outcome) -> list[Box]:
        best = found[chosen].best(MAX_BOXES_DRAWN)
        rows = zip(best.bbox.tolist(), best.label, best.score)
        return [Box(box, outcome, f"{names[label]} {score:.2f}") for box, label, score in rows]

    boxes = [
        Box(truth.bbox[j].tolist(), "missed", names[truth.label[j]])
        for j in missed[:MAX_BOXES_DRAWN]
    ]
    boxes += detected(false_alarms, "false alarm")
    pixels = scored.dataset.pixels(i)
    size = pixels.shape[0], pixels.shape[1]
    font_size = FONT_SIZE / _zoom(size)
    # The page stretches each caption to the width given here.
    sizes = [(round(1.2 * font_size), round(0.6 * font_size * len(b.caption))) for b in boxes]
    boxes += detected(hits, "found")
    captions = place_captions(np.array([box.corners for box in boxes]), sizes[:MAX_CAPTIONS], size)
    note = f"{len(missed)} missed, {len(false_alarms)} false, {len(hits)} found"
    return Picture(truth.name, note, photo(pixels, *WORST_LIMITS), size, boxes, captions)


def label_error_crops(scored: ScoredBoxes) -> list[Picture]:
    suspects = scored.suspects[:N_CROPS]
    crops: dict[Suspect, Picture] = {}
    for image in {suspect.image for suspect in suspects}:
        pixels = scored.dataset.pixels(image)
        crops |= {s: _crop(scored, s, pixels) for s in suspects if s.image == image}
    return [crops[suspect] for suspect in suspects]


def _crop(scored: ScoredBoxes, suspect: Suspect, pixels: Array) -> Picture:
    """A square around the detection, with every label that reaches into it."""
    names, truth = scored.dataset.label_names, scored.dataset.record(suspect.image)
    found = scored.detections[suspect.image]
    box, name = found.bbox[suspect.detection], names[found.label[suspect.detection]]
    sides = np.minimum(max(48, 2 * np.max(box[2:] - box[:2])), pixels.shape[:2]).astype(int)
    start = ((box[:2] + box[2:] - sides) / 2).clip(0, pixels.shape[:2] - sides).astype(int)
    end, shift = start + sides, np.tile(start, 2)
    is_near = ((truth.bbox[:, :2] < end) & (truth.bbox[:, 2:] > start)).all(axis=1)
    boxes = [Box((box - shift).tolist(), "detected", name)]
    for j in np.flatnonzero(is_near)[:MAX_BOXES_DRAWN]:
        boxes.append(Box((truth.bbox[j] - shift).tolist(), "labelled", names[truth.label[j]]))
    note = f"{name} {suspect.score:.2f}, not labelled"
    if suspect.true_box is not None:
        note = f"{name} {suspect.score:.2f}, labelled {names[truth.label[suspect.true_box]]}"
    address = photo(pixels[start[0] : end[0], start[1] : end[1]], *CROP_LIMITS)
    return Picture(truth.name, note, address, (sides[0], sides[1]), boxes, {})


def mask_pictures(dataset: DetectionDataset, masks: Mapping[int, Array]) -> list[Picture]:
    """Each image with its true mask, if it has one, and then with the predicted one."""
    pictures = []
    for i, predicted in sorted(masks.items()):
        pixels, name = _in_grey(dataset.pixels(i)), dataset.record(i).name
        for note, mask in (("labelled", dataset.mask(i)), ("predicted", predicted)):
            if mask is not None:
                address = photo(overlay(pixels, mask), *MASK_LIMITS)
                pictures.append(Picture(name, note, address, (len(mask), mask.shape[1]), [], {}))
    return pictures


def _in_grey(pixels: Array) -> Array:
    """So that all colour is the mask's. A user's data may have any range and any channels."""
    values = pixels.mean(axis=2, dtype=np.float32)
    grey = cv2.normalize(values, values, 0, 255, cv2.NORM_MINMAX).astype(np.uint8)
    return cv2.cvtColor(grey, cv2.COLOR_GRAY2RGB)


def _zoom(size: Size) -> float:
    return max(1, OPEN_SIDE / max(size))
