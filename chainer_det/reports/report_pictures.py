"""Makes the report's photos. Only one image is held at full size at a time."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import cv2
import numpy as np

from chainer_det.data.dataset import DetectionDataset
from chainer_det.drawing.embedded import photo
from chainer_det.drawing.placing import MAX_CAPTIONS, place_captions
from chainer_det.metrics.analysis import Miss, Suspect
from chainer_det.structures.boxes import Array, Size
from chainer_det.structures.instances import Instances
from chainer_det.structures.samples import Prediction, Sample
from chainer_det.tasks.base import Task
from chainer_det.tasks.boxes import BoxResults
from chainer_det.tasks.shapes import ShapeTask

N_WORST, N_CROPS = 12, 24
N_MISSED_CLASSES, N_MISSED_IN_A_ROW = 10, 6
MAX_BOXES_DRAWN = 400  # An image shows at most this many boxes of each outcome.
MAX_LINES_DRAWN = 150  # A shape is drawn with at most this many lines.
# The longest side and the most bytes of a photo, which bound the size of the page.
WORST_LIMITS, EXAMPLE_LIMITS, CROP_LIMITS = (6000, 1_000_000), (640, 100_000), (320, 20_000)
OPEN_SIDE = 900  # A smaller image opens enlarged to this.
FONT_SIZE = 12  # Captions have this size on the screen.

Outcome = Literal["found", "false alarm", "missed", "detected", "labelled"]


class Box(NamedTuple):
    corners: list[float]  # y_min, x_min, y_max, x_max.
    outcome: Outcome
    caption: str
    path: str = ""  # Its shape, in SVG's notation.


class Picture(NamedTuple):
    """Boxes and captions are in the pixels of `size`, whatever the photo was reduced to."""

    file: str
    note: str
    address: str
    size: Size
    boxes: list[Box]
    captions: Mapping[int, Array]  # The place of each caption that fits, by its box's position.

    @property
    def name(self) -> str:
        return os.path.basename(self.file)

    @property
    def zoom(self) -> float:
        return _zoom(self.size)


def worst_images(scored: BoxResults, task: ShapeTask | None = None) -> list[Picture]:
    """Returns the images with the most misses and false alarms, and the shapes of `task`."""
    outcomes = (scored.analysis.mistakes(i, scored.threshold) for i in range(len(scored.dataset)))
    counts = np.array([len(own.missed) + len(own.false_alarms) for own in outcomes])
    worst = np.argsort(-counts, kind="stable")[: min(N_WORST, np.count_nonzero(counts))]
    return [_with_mistakes(scored, i, task) for i in worst.tolist()]


def _paths(objects: Instances, task: ShapeTask | None) -> list[str]:
    """Returns each object's shape as an SVG path, without corners that a screen would not show."""
    if task is None:
        return [""] * len(objects)
    paths = []
    for lines, box in zip(task.traces(objects.fields[task.field]), objects.bbox):
        tolerance = max(0.5, float(np.max(box[2:] - box[:2])) / 200)
        kept = (
            cv2.approxPolyDP(line.astype(np.float32), tolerance, True)[:, 0]
            if len(line) > 4
            else line
            for line in sorted(filter(len, lines), key=len)[-MAX_LINES_DRAWN:]
        )
        paths.append("".join(f"M{' '.join(f'{x:.1f},{y:.1f}' for y, x in own)}z" for own in kept))
    return paths


def _with_mistakes(scored: BoxResults, i: int, task: ShapeTask | None) -> Picture:
    names, truth, found = scored.dataset.label_names, scored.truths[i], scored.detections[i]
    missed, false_alarms, hits = scored.analysis.mistakes(i, scored.threshold)

    def detected(chosen: Array, outcome: Outcome) -> list[Box]:
        best = found[chosen].best(MAX_BOXES_DRAWN)
        rows = zip(best.bbox.tolist(), best.label, best.score, _paths(best, task))
        return [Box(box, outcome, f"{names[n]} {score:.2f}", path) for box, n, score, path in rows]

    lost = truth.instances[missed[:MAX_BOXES_DRAWN]]
    shown = zip(lost.bbox.tolist(), lost.label, _paths(lost, task))
    boxes = [Box(box, "missed", names[label], path) for box, label, path in shown]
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


class _Crop(NamedTuple):
    """A square to cut out around the first of `boxes`, which are in the whole image's pixels."""

    image: int
    boxes: list[Box]
    note: str


class MissedClass(NamedTuple):
    name: str
    n_missed: int
    n_objects: int
    pictures: list[Picture]


def missed_objects(scored: BoxResults, misses: Sequence[Miss]) -> list[MissedClass]:
    """Returns crops for the classes with the most misses, spread from the smallest object up."""
    by_class = defaultdict(list)
    for miss in sorted(misses, key=lambda miss: scored.truths[miss.image].area[miss.true_box]):
        by_class[int(scored.truths[miss.image].label[miss.true_box])].append(miss)
    labels = sorted(by_class, key=lambda label: (-len(by_class[label]), label))[:N_MISSED_CLASSES]
    most = N_MISSED_IN_A_ROW * (2 if 2 * len(labels) <= N_MISSED_CLASSES else 1)
    gallery = []
    for label in labels:
        own = by_class[label]
        chosen = np.linspace(0, len(own) - 1, min(len(own), most)).round().astype(int)
        pictures = _cut_out(scored, [_around_miss(scored, own[i]) for i in chosen])
        name, n_objects = scored.dataset.label_names[label], int(scored.analysis.n_boxes[label])
        gallery.append(MissedClass(name, len(own), n_objects, pictures))
    return gallery


def _around_miss(scored: BoxResults, miss: Miss) -> _Crop:
    names, truth, found = (
        scored.dataset.label_names,
        scored.truths[miss.image],
        scored.detections[miss.image],
    )
    boxes = [Box(truth.bbox[miss.true_box].tolist(), "missed", names[truth.label[miss.true_box]])]
    if miss.detection is None:
        return _Crop(miss.image, boxes, "no box fits it")
    name, score = names[found.label[miss.detection]], found.score[miss.detection]
    boxes.append(Box(found.bbox[miss.detection].tolist(), "detected", name))
    if miss.cause == "other class":
        return _Crop(miss.image, boxes, f"taken for {name} {score:.2f}")
    # Rounding up could make the score read as the threshold.
    return _Crop(miss.image, boxes, f"scored only {np.floor(100 * score + 1e-4) / 100:.2f}")


def label_error_crops(scored: BoxResults) -> list[Picture]:
    return _cut_out(scored, [_around_suspect(scored, s) for s in scored.suspects[:N_CROPS]])


def _around_suspect(scored: BoxResults, suspect: Suspect) -> _Crop:
    names, truth = scored.dataset.label_names, scored.truths[suspect.image]
    found = scored.detections[suspect.image]
    name = names[found.label[suspect.detection]]
    boxes = [Box(found.bbox[suspect.detection].tolist(), "detected", name)]
    boxes += [Box(box, "labelled", names[i]) for box, i in zip(truth.bbox.tolist(), truth.label)]
    label = "not labelled"
    if suspect.true_box is not None:
        label = f"labelled {names[truth.label[suspect.true_box]]}"
    return _Crop(suspect.image, boxes, f"{name} {suspect.score:.2f}, {label}")


def _cut_out(scored: BoxResults, crops: Sequence[_Crop]) -> list[Picture]:
    """Returns the pictures of `crops`, and decodes each of their images once."""
    pictures: dict[int, Picture] = {}
    for image in {crop.image for crop in crops}:
        pixels, name = scored.dataset.pixels(image), scored.truths[image].name
        pictures |= {i: _cut(c, pixels, name) for i, c in enumerate(crops) if c.image == image}
    return [pictures[i] for i in range(len(crops))]


def _cut(crop: _Crop, pixels: Array, file: str) -> Picture:
    bbox = np.array([box.corners for box in crop.boxes])
    low, high = bbox[0, :2], bbox[0, 2:]
    sides = np.minimum(max(48, 2 * np.max(high - low)), pixels.shape[:2]).astype(int)
    start = ((low + high - sides) / 2).clip(0, pixels.shape[:2] - sides).astype(int)
    end = start + sides
    near = np.flatnonzero(((bbox[:, :2] < end) & (bbox[:, 2:] > start)).all(axis=1))
    shifted = (bbox - np.tile(start, 2)).tolist()
    boxes = [crop.boxes[i]._replace(corners=shifted[i]) for i in near[:MAX_BOXES_DRAWN]]
    address = photo(pixels[start[0] : end[0], start[1] : end[1]], *CROP_LIMITS)
    return Picture(file, crop.note, address, (sides[0], sides[1]), boxes, {})


def examples(
    task: Task, dataset: DetectionDataset, found: Mapping[int, Prediction], has_labels: bool
) -> list[Picture]:
    """Draws each image with its labels, if the data has any, and then with the prediction."""
    pictures = []
    for i, prediction in found.items():
        sample, name = task.sample(dataset, i), dataset.record(i).name
        pixels = sample.image if prediction.class_mask is None else _in_grey(sample.image)
        both: dict[str, Sample | Prediction] = {"labelled": sample} if has_labels else {}
        for note, shown in (both | {"predicted": prediction}).items():
            drawn = task.draw(pixels, shown, dataset.label_names, enlarge=True)
            address = photo(np.asarray(drawn), *EXAMPLE_LIMITS)
            pictures.append(Picture(name, note, address, (drawn.height, drawn.width), [], {}))
    return pictures


def _in_grey(pixels: Array) -> Array:
    """Removes the colour, which a mask then adds. A user's data may have any range or channels."""
    values = pixels.mean(axis=2, dtype=np.float32)
    grey = cv2.normalize(values, values, 0, 255, cv2.NORM_MINMAX).astype(np.uint8)
    return cv2.cvtColor(grey, cv2.COLOR_GRAY2RGB)


def _zoom(size: Size) -> float:
    return max(1, OPEN_SIDE / max(size))
