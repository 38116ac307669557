"""Defines the task of turning each object's box to fit it. The exact overlap scores it."""

from typing import Any, ClassVar

import numpy as np

from chainer_det.data.dataset import Dataset
from chainer_det.structures.boxes import Array, Size
from chainer_det.structures.corners import Corners, common_areas, signed_area
from chainer_det.structures.instances import Instances
from chainer_det.structures.samples import Prediction
from chainer_det.tasks.base import Output
from chainer_det.tasks.shapes import Areas, RegionTask


class RotatedBoxes(RegionTask):
    name, noun, prefix = "rotated_boxes", "rotated boxes", "rotated"
    fields = ("corners",)
    titles: ClassVar = {"rotated_ap": "rotated AP", "rotated_ap50": "rotated AP50"}
    onnx_outputs: ClassVar = {"corners": Output(np.float32, ("detections", 4, 2))}

    def check(self, dataset: Dataset, where: str) -> None:
        """Some readers give any box its corners, but upright boxes alone teach no angle."""
        view = self.labelled(dataset)
        if view and where == "data.train" and not view.available_fields & {"corners", "outlines"}:
            raise self.missing(where)
        super().check(dataset, where)

    def has_shape(self, shapes: Corners) -> Array:
        return shapes.is_known

    def areas(self, true: Corners, found: Corners, size: Size) -> Areas:
        polygons = true.points.astype(float)
        true_areas = np.abs(list(map(signed_area, polygons)))

        def measured(row: int, rows: Array) -> tuple[Array, float, Array]:
            own = found.points[row].astype(float)
            return common_areas(own, polygons[rows]), abs(signed_area(own)), true_areas[rows]

        return measured

    def traces(self, shapes: Corners) -> list[list[Array]]:
        return [[points] * bool(known) for points, known in zip(shapes.points, shapes.is_known)]

    def arrays(self, found: Prediction) -> dict[str, Any]:
        return {"corners": found.instances.fields[self.field].points[..., ::-1].copy()}

    def exported_field(self, output: Array, bbox: Array) -> Corners:
        return Corners(output)

    def is_repeated(self, ours: Instances, theirs: Array) -> bool:
        """The same box may start at any of its corners."""
        gaps = np.abs(ours.fields[self.field].points[0, :, None] - theirs).max(axis=2)
        return bool(gaps.min(axis=1).max() < 2)
