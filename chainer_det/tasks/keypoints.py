"""Defines the task of placing named points on each object, with COCO's scores for it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self, cast

import numpy as np

from chainer_det.config.kinds import Natural, Positive
from chainer_det.data.dataset import Dataset
from chainer_det.errors import UserError, listing
from chainer_det.metrics.shapes import Overlaps
from chainer_det.structures.boxes import Array
from chainer_det.structures.instances import Instances
from chainer_det.structures.keypoints import Keypoints
from chainer_det.structures.samples import Prediction, Record
from chainer_det.tasks.base import Output, Scores
from chainer_det.tasks.shapes import ShapeTask

SURE = 0.5  # A predicted point is drawn, and written as a label, from this confidence.
_MAX_SIGMA = 0.1  # About the largest of COCO's.
# How far the people who labelled COCO disagree, as a share of a person's size.
_OF_EACH_SIDE = {
    "eye": 0.025,
    "ear": 0.035,
    "shoulder": 0.079,
    "elbow": 0.072,
    "wrist": 0.062,
    "hip": 0.107,
    "knee": 0.087,
    "ankle": 0.089,
}
_COCO_SIGMAS = {"nose": 0.026} | {
    f"{side}_{part}": sigma for part, sigma in _OF_EACH_SIDE.items() for side in ("left", "right")
}


@dataclass(frozen=True)
class KeypointSettings:
    """A run takes `names` and `flip_idx` from its data, and saves them."""

    names: Sequence[str] | None = None
    flip_idx: Sequence[Natural] | None = None  # The point that each becomes in a mirror.
    sigmas: Sequence[Positive] | None = None  # The tolerance of each point in the scores.


class KeypointTask(ShapeTask):
    name, noun, prefix, limit = "keypoints", "keypoints", "keypoint", 20
    fields = ("keypoints",)
    titles: ClassVar = {"keypoint_ap": "keypoint AP", "keypoint_ap50": "keypoint AP50"}
    onnx_outputs: ClassVar = {"keypoints": Output(np.float32, ("detections", "points", 3))}

    def __init__(self, settings: KeypointSettings) -> None:
        if not (names := tuple(settings.names or ())):
            raise ValueError("task=keypoints needs `keypoints.names`, as the run's config has them")
        self.names, self.mirrored = names, tuple(settings.flip_idx or ()) or None
        self.sigmas = list(settings.sigmas or _usual_sigmas(names))
        if len(self.sigmas) != len(names):
            raise ValueError(
                f"keypoints.sigmas needs one value for each of {listing(names, 20)}, "
                f"but has {len(self.sigmas)}"
            )

    def check(self, dataset: Dataset, where: str) -> None:
        view = self.labelled(dataset)
        theirs = cast(Keypoints, view.fields[self.field]).names if view else ()
        if theirs and not {*theirs} & {*self.names}:
            raise UserError(
                f"{where}: its keypoints are {listing(theirs, 20)}, "
                f"but the model's are {listing(self.names, 20)}"
            )
        super().check(dataset, where)

    def has_shape(self, shapes: Keypoints) -> Array:
        return shapes.named(self.names).visibility.max(axis=1) > 0

    def overlaps(self, truth: Record, has_shape: Array, found: Instances) -> Overlaps:
        """Compares by COCO's object keypoint similarity."""
        true = truth.instances.fields[self.field].named(self.names)
        points = found.fields[self.field].points
        counts = (true.visibility > 0) | ~has_shape[:, None]
        # Without any point, an object stands for the whole of its box, tripled.
        start, end = truth.bbox[:, None, :2].astype(float), truth.bbox[:, None, 2:]
        low = np.where(has_shape[:, None, None], true.points, 2 * start - end)
        high = np.where(has_shape[:, None, None], true.points, 2 * end - start)
        spread = 8 * np.square(self.sigmas) * (truth.area[:, None].astype(float) + np.spacing(1))

        def similarities(row: int, rows: Array) -> Array:
            gaps = points[row] - points[row].clip(low[rows], high[rows])
            nearness = np.exp(-np.square(gaps).sum(axis=2) / spread[rows])
            return nearness.mean(axis=1, where=counts[rows])

        return similarities

    def settings(self) -> Scores:
        return {"sigmas": dict(zip(self.names, self.sigmas))}

    def traces(self, shapes: Keypoints) -> list[list[Array]]:
        rows = zip(shapes.points, shapes.visibility >= SURE)
        return [[point[None][: int(is_sure)] for point, is_sure in zip(*row)] for row in rows]

    def arrays(self, found: Prediction) -> dict[str, Any]:
        own = found.instances.fields[self.field]
        rows = np.concatenate([own.points[..., ::-1], own.visibility[..., None]], axis=2)
        return {"keypoints": rows, "keypoint_names": list(own.names)}

    def as_json(self) -> dict[str, Any]:
        return {"names": self.names, "flip_idx": self.mirrored, "sigmas": self.sigmas}

    @classmethod
    def from_json(cls, settings: Mapping[str, Any]) -> Self:
        return cls(KeypointSettings(**settings))

    def exported_field(self, output: Array, bbox: Array) -> Keypoints:
        return Keypoints(output[..., :2], output[..., 2], self.names, self.mirrored)

    def is_repeated(self, ours: Instances, theirs: Array) -> bool:
        own = ours.fields[self.field]
        is_near = np.abs(theirs[:, :2] - own.points[0]).max() < 2
        return bool(is_near and np.abs(theirs[:, 2] - own.visibility[0]).max() < 0.02)


def _usual_sigmas(names: Sequence[str]) -> list[float]:
    """Returns COCO's tolerances for its points, or 17 unnamed ones, and else equal tolerances."""
    if set(names) <= _COCO_SIGMAS.keys():
        return [_COCO_SIGMAS[name] for name in names]
    if list(names) == list(map(str, range(len(_COCO_SIGMAS)))):
        return list(_COCO_SIGMAS.values())
    return [min(1 / len(names), _MAX_SIGMA)] * len(names)
