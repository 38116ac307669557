"""Defines the task of giving each pixel a class, with ChainerCV's scores for it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from chainer_det.data.dataset import Dataset, DetectionDataset
from chainer_det.data.masks.label_maps import with_masks
from chainer_det.drawing.masks import overlay
from chainer_det.errors import UserError
from chainer_det.metrics.precision import mean_of_known
from chainer_det.runtime.progress import progress
from chainer_det.structures.boxes import Array
from chainer_det.structures.samples import VOID, Prediction, Sample
from chainer_det.tasks.base import (
    Output,
    Results,
    Scores,
    Table,
    Task,
    numbers,
    score_table,
    share_table,
)
from chainer_det.tasks.boxes import Boxes

_PIXELS_AT_ONCE = 1 << 22  # `bincount` copies its input as int64.


@dataclass(frozen=True)
class ClassMasks(Task):
    name = "class_masks"
    member = "class_mask"
    titles: ClassVar = {"miou": "mIoU"}
    # The export of a model that only segments has the outputs of boxes too, with no rows.
    onnx_outputs: ClassVar = Boxes.onnx_outputs | {"mask": Output(np.int32, ("height", "width"))}

    def labelled(
        self, dataset: Dataset, label_names: Sequence[str] = ()
    ) -> DetectionDataset | None:
        return with_masks(dataset, label_names)

    def describe(self, dataset: DetectionDataset) -> Scores:
        counts, n_images = np.zeros(1 + len(dataset.mask_names), np.int64), 0
        for i in progress(range(len(dataset)), "Counting pixels"):
            if (mask := dataset.mask(i)) is not None:
                counts += np.bincount(mask.ravel() - VOID, minlength=len(counts))
                n_images += 1
        n_void, *n_pixels = counts.tolist()
        # Classes that have only a number are listed only if they occur.
        named = zip(dataset.mask_names, n_pixels)
        pixels = {name: count for name, count in named if count or not name.isdecimal()}
        return {"masks": {"images": n_images, "pixels": pixels, "void_pixels": n_void}}

    def explain(self, counts: Scores, split: str) -> list[str | Table]:
        masks = counts["masks"]
        pixels = [*masks["pixels"].items(), ("(void)", masks["void_pixels"])]
        return [f"with {masks['images']} masks, of these pixels:", share_table(pixels)]

    def measure(self, dataset: DetectionDataset, i: int, found: Prediction) -> Array | int:
        """Counts the pixels of each class that are labelled, predicted, and both."""
        if found.class_mask is None or (labelled := dataset.mask(i)) is None:
            return 0
        if found.class_mask.shape != labelled.shape:
            raise UserError(
                f"image {dataset.record(i).id}: the predicted mask has the shape "
                f"{found.class_mask.shape}, but the true one {labelled.shape}"
            )
        return _count(labelled.ravel(), found.class_mask.ravel(), len(dataset.mask_names))

    def results(self, dataset: DetectionDataset, measured: Sequence[Array | int]) -> Results | None:
        counts = np.asarray(sum(measured))
        return MaskResults(counts, dataset.mask_names) if counts.any() else None

    def table(self, scores: Scores) -> Table:
        n_pixels = sum(own["pixels"] for own in scores["mask_classes"].values())
        last_rows = {
            "mean of classes (mIoU)": {
                "iou": scores["miou"],
                "accuracy": scores["mean_class_accuracy"],
            },
            "all pixels": {"pixels": n_pixels, "accuracy": scores["pixel_accuracy"]},
        }
        headings = {"pixels": "pixels", "iou": "IoU", "accuracy": "accuracy"}
        return score_table("mask class", headings, scores["mask_classes"], last_rows)

    def draw(
        self, pixels: Array, shown: Sample | Prediction, label_names: Sequence[str], enlarge: bool
    ) -> Image.Image:
        return Image.fromarray(overlay(pixels, shown.class_mask))

    def arrays(self, found: Prediction) -> dict[str, Any]:
        return {"mask": found.class_mask}

    def exported(
        self, found: Prediction, outputs: Mapping[str, Array], n_classes: int
    ) -> Prediction:
        return replace(found, class_mask=outputs["mask"].astype(np.int16))

    def agreement(self, ours: Sequence[Prediction], theirs: Sequence[Mapping[str, Array]]) -> float:
        return min(np.mean(out["mask"] == found.class_mask) for found, out in zip(ours, theirs))


CLASS_MASKS = ClassMasks()


class MaskResults(Results):
    """A class that is neither labelled nor predicted is left out of every score."""

    def __init__(self, counts: Array, names: Sequence[str]) -> None:
        labelled, predicted, both = counts
        with np.errstate(invalid="ignore"):
            iou, accuracy = both / (labelled + predicted - both), both / labelled
        self._summary = {
            "miou": mean_of_known(iou),
            "pixel_accuracy": float(both.sum() / labelled.sum()),
            "mean_class_accuracy": mean_of_known(accuracy),
        }
        self._classes = {
            name: {"pixels": int(labelled[i])} | numbers(iou=iou[i], accuracy=accuracy[i])
            for i, name in enumerate(names)
            if not math.isnan(iou[i])
        }

    def scores(self) -> Scores:
        return {**self._summary, "mask_classes": self._classes}

    def logged(self) -> dict[str, float]:
        return self._summary | {
            f"{prefix}/{name}": value
            for key, prefix in (("iou", "iou"), ("accuracy", "class_accuracy"))
            for name, own in self._classes.items()
            if (value := own[key]) is not None
        }


def _count(labelled: Array, predicted: Array, n_classes: int) -> Array:
    counts = np.zeros((3, n_classes), np.int64)
    for start in range(0, len(labelled), _PIXELS_AT_ONCE):
        true, guess = (values[start:][:_PIXELS_AT_ONCE] for values in (labelled, predicted))
        true, guess = true[true != VOID], guess[true != VOID]
        # A predicted value that the data has no class for is simply a miss.
        is_class = (guess >= 0) & (guess < n_classes)
        for row, values in zip(counts, (true, guess[is_class], true[true == guess])):
            row += np.bincount(values, minlength=n_classes)
    return counts
