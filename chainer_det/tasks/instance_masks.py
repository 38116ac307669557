"""Defines the task of finding the pixels of each object, with COCO's scores for it."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import cv2
import numpy as np
from PIL.Image import Image

from chainer_det.drawing.masks import tinted
from chainer_det.structures.boxes import Array, Size
from chainer_det.structures.instances import Instances
from chainer_det.structures.outlines import Outlines
from chainer_det.structures.run_lengths import Patch
from chainer_det.structures.samples import Prediction, Sample
from chainer_det.tasks.base import Output
from chainer_det.tasks.shapes import Areas, RegionTask

EXPORTED_SIDE = 64  # An export gives each mask on a grid of this many rows and columns in its box.
_SAME_SHARE = 0.85  # That grid misses the finest detail of a large mask.


class InstanceMasks(RegionTask):
    name, noun, prefix = "instance_masks", "instance masks", "mask"
    fields = ("outlines",)
    titles: ClassVar = {"mask_ap": "mask AP", "mask_ap50": "mask AP50"}
    onnx_outputs: ClassVar = {
        "instance_masks": Output(np.float32, ("detections", EXPORTED_SIDE, EXPORTED_SIDE))
    }

    def has_shape(self, shapes: Outlines) -> Array:
        return np.fromiter(map(shapes.has, range(len(shapes))), bool)

    def areas(self, true: Outlines, found: Outlines, size: Size) -> Areas:
        @functools.cache
        def labelled(row: int) -> tuple[Patch, int]:
            patch = true.patch(row, size)
            return patch, patch.area

        def measured(row: int, rows: Array) -> tuple[list[int], float, Sequence[int]]:
            own, (patches, areas) = found.patch(row, size), zip(*map(labelled, rows.tolist()))
            return list(map(own.common_area, patches)), own.area, areas

        return measured

    def traces(self, shapes: Outlines) -> list[list[Array]]:
        return list(map(shapes.polygons, range(len(shapes))))

    def draw(
        self, pixels: Array, shown: Sample | Prediction, label_names: Sequence[str], enlarge: bool
    ) -> Image:
        if (outlines := shown.instances.fields.get(self.field)) is not None:
            pixels = tinted(pixels, outlines, shown.instances)
        return super().draw(pixels, shown, label_names, enlarge)

    def arrays(self, found: Prediction) -> dict[str, Any]:
        """Returns nothing. A result draws `instance_masks` itself, at the size of its image."""
        return {}

    def exported_field(self, output: Array, bbox: Array) -> Outlines:
        extent = bbox[:, 2:] - bbox[:, :2]
        # A large mask is smoothed.
        grids = extent.clip(EXPORTED_SIDE, 4 * EXPORTED_SIDE).astype(int)
        masks = (cv2.resize(mask, grid[::-1]) >= 0.5 for mask, grid in zip(output, grids.tolist()))
        outlines = Outlines.of(Patch(0, 0, mask).run_lengths() for mask in masks)
        scales = np.eye(2) * (extent / grids)[:, None]
        return replace(outlines, matrix=np.concatenate([scales, bbox[:, :2, None]], axis=2))

    def is_repeated(self, ours: Instances, theirs: Array) -> bool:
        (top, left, bottom, right), size = ours.bbox[0], np.ceil(ours.bbox[0, 2:]).astype(int) + 1
        rows, columns = np.ogrid[round(top) : round(bottom), round(left) : round(right)]
        mask = np.zeros(size, bool)
        ours.fields[self.field].patch(0, tuple(size.tolist())).paint(mask, True)
        y = (rows + 0.5 - top) / (bottom - top) * EXPORTED_SIDE - 0.5
        x = (columns + 0.5 - left) / (right - left) * EXPORTED_SIDE - 0.5
        if not (y.size and x.size):  # The box holds no pixel's centre.
            return True
        places = (np.ascontiguousarray(own, np.float32) for own in np.broadcast_arrays(x, y))
        exported = cv2.remap(theirs, *places, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        return bool(np.mean(mask[rows, columns] == (exported >= 0.5)) >= _SAME_SHARE)
