"""Finds where a detector is right and wrong, at an IoU of 0.5."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from chainer_det.kernels.cpu.boxes import suppress
from chainer_det.metrics.matching import NO_BOX, Boxes, match, nearest
from chainer_det.structures.boxes import Array
from chainer_det.structures.instances import Instances
from chainer_det.structures.samples import Record
from chainer_det.structures.threshold import Threshold

MATCH_IOU = 0.5
APART_IOU = 0.3  # Boxes that overlap less are taken for different objects.
MIN_BOXES = 10  # A class with fewer keeps the common threshold, since its own would be chance.
FALSE_ALARM, IGNORED = NO_BOX, -2  # Ignored: on a difficult box or in a crowd.


class PrecisionRecall(NamedTuple):
    """Precision and recall with each distinct score as the threshold, from the highest down."""

    threshold: Array
    precision: Array
    recall: Array

    @property
    def f1(self) -> Array:
        return 2 * self.precision * self.recall / np.maximum(self.precision + self.recall, 1e-12)


class ImageOutcome(NamedTuple):
    """`missed` indexes an image's true boxes, and the other two its detections."""

    missed: Array
    false_alarms: Array
    hits: Array


class Suspect(NamedTuple):
    """A confident detection that suggests a wrong or missing label."""

    score: float
    image: int
    detection: int
    true_box: int | None  # The box of another class that it lies on, if any.


class Miss(NamedTuple):
    """A true box that no detection of its class finds at some threshold."""

    image: int
    true_box: int
    # A sure detection of another class is on it; or else one of its own under the threshold is.
    cause: Literal["other class", "low score", "no box"]
    detection: int | None


class Analysis:
    """Matches all detections once, and answers questions about any threshold from that."""

    def __init__(
        self, truths: Sequence[Record], detections: Sequence[Instances], n_classes: int
    ) -> None:
        self._n_classes = n_classes
        self._true, self._found = Boxes.of(truths), Boxes.of(detections)
        self._label = self._found.label
        self._score = np.concatenate([found.score for found in detections])
        self._crowd = np.concatenate([truth.crowd for truth in truths])
        self._scored = np.concatenate([truth.is_scored for truth in truths])
        # Where each image's boxes and detections begin.
        self._true_starts = np.searchsorted(self._true.image, np.arange(len(truths) + 1))
        self._starts = np.searchsorted(self._found.image, np.arange(len(truths) + 1))
        self._order, flagged = np.argsort(-self._score, kind="stable"), ~self._scored
        (boxes,) = match(
            self._found, self._true, self._order, [MATCH_IOU], flagged, flagged, self._crowd
        )
        # Each detection's true box, FALSE_ALARM or IGNORED.
        self._outcome = np.where(np.append(flagged, False)[boxes], IGNORED, boxes)
        self.n_boxes = np.bincount(self._true.label[self._scored], minlength=n_classes)

    def curve(self, label: int | None = None) -> PrecisionRecall:
        """Returns the curve of one class, or of all classes together."""
        chosen = (self._outcome != IGNORED) & (label is None or self._label == label)
        order = np.argsort(-self._score[chosen], kind="stable")
        score, n_hits = self._score[chosen][order], np.cumsum(self._outcome[chosen][order] >= 0)
        ends = np.flatnonzero(np.diff(score, append=-np.inf))
        n_boxes = self.n_boxes.sum() if label is None else self.n_boxes[label]
        return PrecisionRecall(
            score[ends], n_hits[ends] / (ends + 1), n_hits[ends] / max(n_boxes, 1)
        )

    def best_f1(self) -> dict[str, float] | None:
        curve = self.curve()
        if not len(curve.threshold):
            return None
        best = curve.f1.argmax()
        return {"f1": float(curve.f1[best])} | {
            k: float(v[best]) for k, v in curve._asdict().items()
        }

    def best_threshold(self) -> Threshold | None:
        """Returns the threshold with the best F1 for each class, and the one for all together."""
        if not (common := self.best_f1()):
            return None
        own = [common["threshold"]] * self._n_classes
        for label in np.flatnonzero(self.n_boxes >= MIN_BOXES) if self._n_classes > 1 else ():
            if (curve := self.curve(int(label))).f1.any():
                # Any value down to the next score is as good here, and the middle is the safest.
                own[label] = float(curve.threshold[curve.f1.argmax() :][:2].mean())
        return Threshold(
            common["threshold"], tuple(own) if set(own) != {common["threshold"]} else ()
        )

    def precision_and_recall(self, label: int, threshold: Threshold) -> tuple[float, float]:
        """Scores a class. Its precision is NaN without detections, and its recall without boxes."""
        outcome = self._outcome[(self._label == label) & self._reach(threshold)]
        n_hits = np.sum(outcome >= 0)
        with np.errstate(invalid="ignore"):
            return n_hits / np.sum(outcome != IGNORED), n_hits / self.n_boxes[label]

    def suspects(self, threshold: Threshold) -> list[Suspect]:
        """Returns the likely label errors, surest first, without duplicates and loose boxes."""
        rows = self._false_alarms(threshold)
        own, other = nearest(self._found.only(rows), self._true, np.ones_like(self._scored))
        # How sure the model is of each true box's own class. The extra entry is for NO_BOX.
        agreement = np.append(np.where(self._crowd, np.inf, -np.inf), np.inf)
        agreement[self._outcome[self._outcome >= 0]] = self._score[self._outcome >= 0]
        mislabelled = (other.iou >= MATCH_IOU) & (other.iou > own.iou)
        mislabelled &= self._score[rows] > agreement[other.box]
        chosen = np.flatnonzero(mislabelled | (np.maximum(own.iou, other.iou) < APART_IOU))
        suspects = []
        for image, places in _by_image(chosen, self._found.image[rows[chosen]]):
            bbox = self._found.bbox[rows[places]].astype(np.float32)
            for i in places[suppress(bbox, APART_IOU)]:
                box = int(other.box[i] - self._true_starts[image]) if mislabelled[i] else None
                detection = int(rows[i] - self._starts[image])
                suspects.append(Suspect(float(self._score[rows[i]]), image, detection, box))
        return sorted(suspects, key=lambda suspect: -suspect.score)

    def mistakes(self, image: int, threshold: Threshold) -> ImageOutcome:
        rows = slice(*self._starts[image : image + 2])
        first, end = self._true_starts[image : image + 2]
        matches, sure = self._outcome[rows], self._score[rows] >= threshold.of(self._label[rows])
        return ImageOutcome(
            np.setdiff1d(np.flatnonzero(self._scored[first:end]), matches[sure] - first),
            np.flatnonzero(sure & (matches == FALSE_ALARM)),
            np.flatnonzero(sure & (matches >= 0)),
        )

    def confusion(self, threshold: Threshold) -> Array:
        """Counts true classes (rows) against detected ones. The last of each is the background."""
        counts, background = np.zeros((self._n_classes + 1,) * 2, int), self._n_classes
        hits = self._label[(self._outcome >= 0) & self._reach(threshold)]
        np.add.at(counts, (hits, hits), 1)
        missed, false_alarms, lies_on = self._mistaken(threshold)
        true_label = np.append(self._true.label, background)
        np.add.at(counts, (true_label[lies_on], self._label[false_alarms]), 1)
        np.add.at(counts[:, background], true_label[np.setdiff1d(missed, lies_on)], 1)
        return counts

    def misses(self, threshold: Threshold) -> list[Miss]:
        """Returns the true boxes that lie off the diagonal of `confusion(threshold)`."""
        missed, false_alarms, lies_on = self._mistaken(threshold)
        confused = dict(zip(lies_on.tolist(), false_alarms.tolist()))
        unsure = np.flatnonzero((self._outcome >= 0) & ~self._reach(threshold))
        faint = dict(zip(self._outcome[unsure].tolist(), unsure.tolist()))
        misses = []
        for box, image in zip(missed.tolist(), self._true.image[missed].tolist()):
            own, first = box - int(self._true_starts[image]), int(self._starts[image])
            if box in confused:
                misses.append(Miss(image, own, "other class", confused[box] - first))
            elif box in faint:
                misses.append(Miss(image, own, "low score", faint[box] - first))
            else:
                misses.append(Miss(image, own, "no box", None))
        return misses

    def _reach(self, threshold: Threshold) -> Array:
        return self._score >= threshold.of(self._label)

    def _mistaken(self, threshold: Threshold) -> tuple[Array, Array, Array]:
        """Returns the missed boxes, the false alarms, and the missed box that each alarm is on."""
        hits = self._outcome[(self._outcome >= 0) & self._reach(threshold)]
        missed = np.setdiff1d(np.flatnonzero(self._scored), hits)
        false_alarms = self._false_alarms(threshold)
        # They are matched again, whatever their class.
        left = self._found.only(false_alarms), self._true.only(missed)
        found, true = (boxes._replace(label=np.zeros_like(boxes.label)) for boxes in left)
        order, no = np.arange(len(false_alarms)), np.zeros(len(missed), bool)
        (boxes,) = match(found, true, order, [MATCH_IOU], no, no, no)
        return missed, false_alarms, np.append(missed, NO_BOX)[boxes]

    def _false_alarms(self, threshold: Threshold) -> Array:
        """Returns the rows of the false detections that reach `threshold`, surest first."""
        chosen = (self._outcome == FALSE_ALARM) & self._reach(threshold)
        return self._order[chosen[self._order]]


def _by_image(rows: Array, images: Array) -> Iterator[tuple[int, Array]]:
    """Divides `rows` by their `images`, and keeps their order within each."""
    order = np.argsort(images, kind="stable")
    distinct, starts = np.unique(images[order], return_index=True)
    return zip(distinct.tolist(), np.split(rows[order], starts[1:]))
