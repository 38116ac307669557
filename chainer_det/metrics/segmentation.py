"""ChainerCV's scores of class masks, from pixel counts that are added up image by image."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from chainer_det.errors import UserError
from chainer_det.metrics.evaluation import Evaluation, ImageResult
from chainer_det.metrics.voc import mean_of_known
from chainer_det.structures.boxes import Array

_PIXELS_AT_ONCE = 1 << 22  # `bincount` copies its input as int64.


@dataclass(frozen=True)
class MaskScores:
    """Each array has one entry for each value of a mask. A score of nothing is NaN."""

    pixels: Array  # How many are labelled as the class.
    iou: Array
    class_accuracy: Array
    miou: float
    pixel_accuracy: float
    mean_class_accuracy: float

    @property
    def summary(self) -> dict[str, float]:
        keys = ("miou", "pixel_accuracy", "mean_class_accuracy")
        return {key: getattr(self, key) for key in keys}


class MaskEvaluation(Evaluation[MaskScores | None]):
    """Usually `MaskEvaluation(len(dataset.mask_names), dataset.mask)`.

    Void pixels and images without a true mask are left out. The result is None if no image had
    both a true and a predicted mask.
    """

    def __init__(self, n_classes: int, true_mask: Callable[[int], Array | None]) -> None:
        self._n_classes, self._true_mask = n_classes, true_mask
        self.reset()

    def __getstate__(self) -> dict[str, Array]:
        return {"_counts": self._counts}  # The dataset does not travel between ranks.

    def reset(self) -> None:
        # For each class, the pixels that are labelled, predicted, and both.
        self._counts = np.zeros((3, self._n_classes), np.int64)

    def add(self, batch: Sequence[ImageResult]) -> None:
        for position, truth, found in batch:
            if found.class_mask is None or (labelled := self._true_mask(position)) is None:
                continue
            if found.class_mask.shape != labelled.shape:
                raise UserError(
                    f"image {truth.id}: the predicted mask has the shape {found.class_mask.shape}, "
                    f"but the true one {labelled.shape}"
                )
            self._count(labelled.ravel(), found.class_mask.ravel())

    def _count(self, labelled: Array, predicted: Array) -> None:
        for start in range(0, len(labelled), _PIXELS_AT_ONCE):
            true, guess = (values[start:][:_PIXELS_AT_ONCE] for values in (labelled, predicted))
            true, guess = true[true >= 0], guess[true >= 0]
            # A predicted value that the data has no class for is simply a miss.
            is_class = (guess >= 0) & (guess < self._n_classes)
            for counts, values in zip(self._counts, (true, guess[is_class], true[true == guess])):
                counts += np.bincount(values, minlength=self._n_classes)

    def merge(self, other: Self) -> None:
        self._counts += other._counts

    def result(self) -> MaskScores | None:
        labelled, predicted, both = self._counts
        if not labelled.any():
            return None
        with np.errstate(invalid="ignore"):
            iou, accuracy = both / (labelled + predicted - both), both / labelled
        return MaskScores(
            pixels=labelled.copy(),
            iou=iou,
            class_accuracy=accuracy,
            miou=mean_of_known(iou),
            pixel_accuracy=float(both.sum() / labelled.sum()),
            mean_class_accuracy=mean_of_known(accuracy),
        )
