"""Holds what a detector found in one image or frame."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, Self, overload

import numpy as np
from PIL import Image

from chainer_det.data.frames import Frame
from chainer_det.drawing.boxes import encode_picture
from chainer_det.errors import UserError, suggest
from chainer_det.structures.boxes import Array, Size
from chainer_det.structures.instances import Index, Instances
from chainer_det.structures.outlines import Outlines
from chainer_det.structures.run_lengths import Patch
from chainer_det.structures.samples import Prediction
from chainer_det.tasks.base import Task, draw
from chainer_det.tasks.boxes import BOXES

Classes = str | Iterable[str] | None  # One name, several, or None for all.

_MAX_SHOWN_SIDE = 1280  # A notebook stores each picture that it shows.


class ObjectMasks:
    """Acts as an (N, H, W) array of bool, but draws an object's mask only when it is asked for."""

    def __init__(self, outlines: Outlines, size: Size) -> None:
        self._outlines, self._size, self.shape = outlines, size, (len(outlines), *size)

    def __len__(self) -> int:
        return len(self._outlines)

    def __getitem__(self, index: int | Index) -> "Array | ObjectMasks":
        if np.ndim(rows := np.arange(len(self))[index]):
            return ObjectMasks(self._outlines[rows], self._size)
        mask = np.zeros(self._size, bool)
        self.patch(int(rows)).paint(mask, True)
        return mask

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        masks = np.zeros(self.shape, dtype or bool)
        for row, mask in enumerate(masks):
            self.patch(row).paint(mask, True)
        return masks

    def patch(self, row: int) -> Patch:
        """Returns only an object's part of the image: `top`, `left` and `pixels`."""
        return self._outlines.patch(row, self._size)


class DetectionResult:
    """The objects in an image, or a classifier's classes for it, best first.

    A number as an index gives one object, and a slice, a mask or a list gives another result.
    """

    xyxy: Array  # (N, 4): left, top, right, bottom. A classifier gives no rows.
    labels: Array
    scores: Array
    mask: Array | None = None  # (H, W): 0 for the background, and else a label plus 1.
    instance_masks: ObjectMasks | None = None
    corners: Array | None = None  # (N, 4, 2): x and y of each rotated box, clockwise.
    keypoints: Array | None = None  # (N, K, 3): x, y and confidence, for `keypoint_names`.

    def __init__(
        self,
        frame: Frame,
        prediction: Prediction,
        label_names: Sequence[str],
        threshold: float,
        tasks: Sequence[Task] = (BOXES,),
    ) -> None:
        self.image, self.source, self.frame, self.time = self._origin = frame
        self.prediction, self.instances, self.tasks = prediction, prediction.instances, tasks
        self.label_names, self.threshold = label_names, threshold
        for task in dict.fromkeys([BOXES, *tasks]):
            vars(self).update(task.arrays(prediction))
        if (outlines := self.instances.fields.get("outlines")) is not None:
            self.instance_masks = ObjectMasks(outlines, (self.image.shape[0], self.image.shape[1]))
        self.names = [label_names[label] for label in self.labels]
        self.track_ids: Array | None = self.instances.fields.get("track_id")

    def __len__(self) -> int:
        return len(self.labels)

    def __iter__(self) -> Iterator[SimpleNamespace]:
        columns = self._columns()
        return (SimpleNamespace(**dict(zip(columns, row))) for row in zip(*columns.values()))

    @overload
    def __getitem__(self, index: int) -> SimpleNamespace: ...

    @overload
    def __getitem__(self, index: Index) -> Self: ...

    def __getitem__(self, index: int | Index) -> SimpleNamespace | Self:
        if isinstance(index, bool | str):  # `result.names == "car"` compares a list, to False.
            raise UserError("to select by class, use `result.filter(classes=...)`")
        rows = np.arange(len(self))[index]
        if not np.ndim(rows):
            return next(iter(self[rows[None]]))
        if (scores := self.prediction.image_labels) is None:
            return self.replace(instances=self.instances[rows])
        is_kept = np.isin(np.arange(len(scores)), self.labels[rows])
        return self.replace(image_labels=np.where(is_kept, scores, np.float32(np.nan)))

    def __repr__(self) -> str:
        counts = ", ".join(f"{n} {name}" for name, n in Counter(self.names).most_common())
        return f"<DetectionResult: {counts or 'no objects'}; threshold {self.threshold:.3g}>"

    def replace(self, threshold: float | None = None, **parts: Any) -> Self:
        """Returns a copy with another threshold, or with other parts of its `Prediction`."""
        lowest = self.threshold if threshold is None else threshold
        found = replace(self.prediction, **parts)
        return type(self)(self._origin, found, self.label_names, lowest, self.tasks)

    def filter(self, classes: Classes = None, threshold: float = 0) -> Self:
        """Keeps what has one of the class names `classes`, and a score of `threshold` or more."""
        wanted = class_choice(classes, self.label_names)
        mask = self.mask
        if mask is not None and classes is not None:
            mask = mask * ~np.isin(mask, np.flatnonzero(~wanted) + 1)
        kept = self[wanted[self.labels] & (self.scores >= threshold)]
        return kept.replace(max(threshold, self.threshold), class_mask=mask)

    def to_rows(self) -> list[dict[str, Any]]:
        """Returns a flat dict for each object, as `pandas.DataFrame` and `csv` take them."""
        origin: dict[str, Any] = {"source": self.source, "frame": self.frame, "time": self.time}
        rows = [{k: v for k, v in origin.items() if v is not None} | vars(one) for one in self]
        for row in rows:
            row.update(zip(("left", "top", "right", "bottom"), row.pop("xyxy", ())))
        return rows

    def to_supervision(self) -> Any:
        """Returns a `supervision.Detections`. That package must be installed."""
        from supervision import Detections

        if len(self.xyxy) != len(self):
            raise UserError("supervision's Detections need boxes, and a classifier gives none")
        further = self.instances.without("score", "track_id").fields
        data: dict[str, Any] = {k: v for k, v in further.items() if isinstance(v, np.ndarray)}
        data["class_name"] = np.array(self.names, str)
        if self.corners is not None:
            data["xyxyxyxy"] = self.corners
        masks = None if self.instance_masks is None else np.asarray(self.instance_masks)
        return Detections(self.xyxy, masks, self.scores, self.labels, self.track_ids, data)

    def draw(self) -> Image.Image:
        """Returns the image at its own size, with what was found drawn on it."""
        return draw(self.tasks, self.image, self.prediction, self.label_names)

    def _columns(self) -> dict[str, list[Any]]:
        usual = {"name": self.names, "label": self.labels.tolist(), "score": self.scores.tolist()}
        boxes = {"xyxy": self.xyxy.tolist()} if len(self.xyxy) else {}
        return usual | boxes | further_fields(self.instances)

    def _repr_png_(self) -> bytes:
        picture = self.draw()
        picture.thumbnail((_MAX_SHOWN_SIDE, _MAX_SHOWN_SIDE))
        return encode_picture(picture, ".png")


def further_fields(instances: Instances) -> dict[str, list[Any]]:
    """Returns every field but the score, with one JSON value for each object."""
    return {name: column.tolist() for name, column in instances.without("score").fields.items()}


def class_choice(classes: Classes, label_names: Sequence[str]) -> Array:
    """Returns whether each of `label_names` is among `classes`."""
    if classes is None:
        return np.ones(len(label_names), bool)
    wanted = [classes] if isinstance(classes, str) else list(classes)
    for name in wanted:
        if name not in label_names:
            raise UserError(f"the model has no class {name!r}{suggest(name, label_names)}")
    return np.array([name in wanted for name in label_names])
