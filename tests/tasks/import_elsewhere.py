"""Saves the shapes that Datumaro and supervision read in the folders `coco`, `yolo` and `labelme`.

This runs in `.venv-importers`, which does not have our package.
"""

import sys

import datumaro
import numpy as np
import supervision
from supervision.dataset.core import DetectionDataset, KeyPointsDataset

task, yolo = sys.argv[1], ("yolo/images", "yolo/labels", "yolo/data.yaml")
(item,) = datumaro.Dataset.import_from("coco", "coco")


def of_kind(kind):
    return [shape for shape in item.annotations if isinstance(shape, kind)]


def only(dataset):
    ((_, _, found),) = dataset
    return found


if task == "instance_masks":
    readings = {
        "coco": [shape.image for shape in of_kind(datumaro.Mask)],
        "yolo": only(DetectionDataset.from_yolo(*yolo, force_masks=True)).mask,
        "labelme": only(DetectionDataset.from_labelme("labelme/images", "labelme/images")).mask,
    }
elif task == "rotated_boxes":
    turned = only(DetectionDataset.from_yolo(*yolo, is_obb=True))
    readings = {
        "coco": [np.reshape(shape.points, (4, 2)) for shape in of_kind(datumaro.Polygon)],
        "yolo": turned.data[supervision.config.ORIENTED_BOX_COORDINATES],
    }
else:
    readings = {
        "coco": [np.reshape(shape.points, (-1, 2)) for shape in of_kind(datumaro.Points)],
        "yolo": only(KeyPointsDataset.from_yolo(*yolo)).xy,
    }
np.savez("elsewhere.npz", **readings)
