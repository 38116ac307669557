"""Writes COCO's format: one JSON file for all images."""

import contextlib
import itertools
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

import cv2
import msgspec
import numpy as np

from chainer_det.inference.sinks.dataset import DatasetWriter, Labelled, Shape
from chainer_det.structures.boxes import Size


class COCOWriter(DatasetWriter):
    """Images have the ids of `detections.json`. Categories count from 1, as CVAT needs."""

    annotations = "annotations"

    def _descriptions(self, label_names: Sequence[str]) -> dict[str, str]:
        return {}

    @contextlib.contextmanager
    def _opened(self) -> Iterator[None]:
        self._n_images = self._n_boxes = 0
        points = {"keypoints": self._keypoints.names, "skeleton": []} if self._keypoints else {}
        categories = [
            {"id": id, "name": name, "supercategory": "", **points}
            for id, name in enumerate(self._label_names, 1)
        ]
        # Datumaro takes the task and the subset from this name, and skips points under any other.
        file = f"{'person_keypoints' if self._keypoints else 'instances'}_default.json"
        # The boxes wait on the disk until the list of images is complete.
        with (
            self._outputs.stage(self._folder / self.annotations / file) as self._file,
            tempfile.TemporaryFile(dir=self._folder) as self._boxes,
        ):
            self._file.write(b'{"info": {}, "licenses": [],\n"images": [')
            yield
            self._file.write(b'\n],\n"categories": %b,\n' % msgspec.json.encode(categories))
            self._file.write(b'"annotations": [')
            self._boxes.seek(0)
            shutil.copyfileobj(self._boxes, self._file)
            self._file.write(b"\n]}\n")

    def _write(self, image: Labelled) -> None:
        id, (height, width) = self._n_images, image.size
        entry = {"id": id, "file_name": image.name, "width": width, "height": height}
        self._file.write(_line(entry, self._n_images))
        self._n_images += 1
        for shape in image.shapes:
            left, top, right, bottom = shape.xyxy
            annotation = {
                "id": self._n_boxes + 1,
                "image_id": id,
                "category_id": shape.label + 1,
                "bbox": [left, top, round(right - left, 3), round(bottom - top, 3)],
                "area": round((right - left) * (bottom - top), 3),
                "iscrowd": 0,
                "segmentation": [],
            } | ({"attributes": shape.fields} if shape.fields else {})
            annotation |= _shape_keys(shape, image.size)
            self._boxes.write(_line(annotation, self._n_boxes))
            self._n_boxes += 1


def _shape_keys(shape: Shape, size: Size) -> dict[str, Any]:
    """Returns the keys of a mask, a turned box or keypoints. A turned box becomes a polygon."""
    if shape.outline is not None:
        patch = shape.outline.patch(0, size)
        return {"segmentation": patch.for_coco(size), "area": patch.area}
    if shape.corners:
        area = round(cv2.contourArea(np.array(shape.corners, np.float32)), 3)
        return {"segmentation": [list(itertools.chain(*shape.corners))], "area": area}
    if shape.keypoints:
        n_labelled = sum(visibility > 0 for _, _, visibility in shape.keypoints)
        return {"keypoints": list(itertools.chain(*shape.keypoints)), "num_keypoints": n_labelled}
    return {}


def _line(entry: object, position: int) -> bytes:
    return (b",\n" if position else b"\n") + msgspec.json.encode(entry)
