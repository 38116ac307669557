"""Defines the task of giving a whole image one class, or any number of classes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from PIL.Image import Image

from chainer_det.data.classification import LabelledImages, image_labels, labelled_sample
from chainer_det.data.dataset import Dataset, DetectionDataset
from chainer_det.drawing.boxes import draw_classes
from chainer_det.errors import UserError, listing
from chainer_det.runtime.progress import progress
from chainer_det.structures.boxes import Array
from chainer_det.structures.samples import Prediction, Sample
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

Measured = tuple[Array, Array]  # The numbers of an image's true classes and of its predicted ones.


@dataclass(frozen=True)
class ImageLabels(Task):
    multi_label: bool = False

    name = "image_labels"
    member = "image_labels"
    titles: ClassVar = {"accuracy": "accuracy"}
    onnx_outputs: ClassVar = {
        "labels": Output(np.int32, ("classes",)),
        "scores": Output(np.float32, ("classes",)),
    }

    def labelled(
        self, dataset: Dataset, label_names: Sequence[str] = ()
    ) -> DetectionDataset | None:
        if isinstance(dataset, DetectionDataset):
            return dataset
        example = dataset[0]
        if isinstance(example, tuple | list) and len(example) == 2 and np.ndim(example[0]) == 3:
            return LabelledImages(dataset, label_names, self.multi_label)
        return None

    def check(self, dataset: Dataset, where: str) -> None:
        if self.multi_label or not isinstance(dataset, DetectionDataset):
            return
        if unfit := [i for i in range(len(dataset)) if image_labels(dataset, i).sum() != 1]:
            names = listing((dataset.record(i).name for i in unfit), 3)
            raise UserError(
                f"{where}: {len(unfit)} images have several classes or none: {names}. "
                "Leave those images out, or set model.multi_label=true"
            )

    def sample(self, dataset: DetectionDataset, i: int) -> Sample:
        return labelled_sample(dataset, i)

    def describe(self, dataset: DetectionDataset) -> Scores:
        indices = progress(range(len(dataset)), "Counting classes")
        classes = [self._chosen(image_labels(dataset, i)) for i in indices]
        counts = np.bincount(np.concatenate(classes), minlength=len(dataset.label_names))
        return {"image_labels": dict(zip(dataset.label_names, counts.tolist()))}

    def explain(self, counts: Scores, split: str) -> list[str | Table]:
        classes = counts["image_labels"]
        lines: list[str | Table] = ["of these classes:"]
        lines.append(share_table(list(classes.items()), counts["images"]))
        if absent := [name for name, count in classes.items() if not count]:
            lines.append(f"warning: no images of {', '.join(absent)}")
        return lines

    def measure(self, dataset: DetectionDataset, i: int, found: Prediction) -> Measured:
        assert found.image_labels is not None
        return self._chosen(image_labels(dataset, i)), self._chosen(found.image_labels)

    def _chosen(self, shares: Array) -> Array:
        """Returns the likeliest class or, with `multi_label`, those that reach one half."""
        return (
            np.flatnonzero(shares >= 0.5) if self.multi_label else shares.argmax(0, keepdims=True)
        )

    def results(self, dataset: DetectionDataset, measured: Sequence[Measured]) -> Results:
        return LabelResults(measured, dataset.label_names, self.multi_label)

    def table(self, scores: Scores) -> Table:
        headings = {"images": "images", "precision": "precision", "recall": "recall", "f1": "F1"}
        return score_table("class", headings, scores["label_classes"])

    def draw(
        self, pixels: Array, shown: Sample | Prediction, label_names: Sequence[str], enlarge: bool
    ) -> Image:
        labels, scores = Prediction(image_labels=shown.image_labels).labels_and_scores()
        return draw_classes(pixels, labels[scores > 0], label_names, scores[scores > 0], enlarge)

    def arrays(self, found: Prediction) -> dict[str, Any]:
        return dict(zip(("labels", "scores"), found.labels_and_scores()))

    def columns(self, found: Prediction) -> dict[str, list[Any]]:
        labels, scores = found.labels_and_scores()
        return {"label": labels.tolist(), "score": scores.astype(float).round(6).tolist()}

    def exported(
        self, found: Prediction, outputs: Mapping[str, Array], n_classes: int
    ) -> Prediction:
        scores = np.full(n_classes, np.nan, np.float32)
        scores[outputs["labels"]] = outputs["scores"]
        return replace(found, image_labels=scores)

    def agreement(self, ours: Sequence[Prediction], theirs: Sequence[Mapping[str, Array]]) -> float:
        # Most of many classes have a score near 0 on both sides, so the worst class decides.
        gaps = [
            np.abs(out["scores"][np.argsort(out["labels"])] - found.image_labels).max()
            for found, out in zip(ours, theirs)
        ]
        return float(np.mean(np.less(gaps, 0.02)))


class LabelResults(Results):
    def __init__(
        self, measured: Sequence[Measured], names: Sequence[str], multi_label: bool
    ) -> None:
        self._measured, self._names, self._multi_label = measured, names, multi_label

    def confusion(self) -> Array:
        """With several classes in an image, a missed class is not paired with a false one."""
        counts = np.zeros((len(self._names) + self._multi_label,) * 2, int)
        for true, predicted in self._measured:
            if self._multi_label:
                hits = np.intersect1d(true, predicted)
                counts[hits, hits] += 1
                counts[np.setdiff1d(true, hits), -1] += 1
                counts[-1, np.setdiff1d(predicted, hits)] += 1
            else:
                counts[true, predicted] += 1
        return counts

    def scores(self) -> Scores:
        counts = self.confusion()
        hits, n_true, n_predicted = counts.diagonal(), counts.sum(axis=1), counts.sum(axis=0)
        with np.errstate(invalid="ignore"):
            precision, recall, f1 = (
                hits / n_predicted,
                hits / n_true,
                2 * hits / (n_true + n_predicted),
            )
        return {
            "accuracy": float(np.mean([np.array_equal(*pair) for pair in self._measured])),
            "label_classes": {
                name: {"images": int(n_true[i])}
                | numbers(precision=precision[i], recall=recall[i], f1=f1[i])
                for i, name in enumerate(self._names)
            },
        }
