"""Offers the datasets. Each has `label_names`, and yields ChainerCV's `(img, bbox, label)`."""

from chainer_det.data.formats.coco import COCO
from chainer_det.data.formats.cvat import CVAT
from chainer_det.data.formats.deepfashion import DeepFashion
from chainer_det.data.formats.dota import DOTA
from chainer_det.data.formats.epic_kitchens import EpicKitchens
from chainer_det.data.formats.labelme import LabelMe
from chainer_det.data.formats.table import CSV
from chainer_det.data.formats.voc import VOC
from chainer_det.data.formats.yolo import YOLO
from chainer_det.data.images import read_image
from chainer_det.data.shapes import Shapes
from chainer_det.structures.samples import Record

__all__ = [
    "COCO",
    "CSV",
    "CVAT",
    "DOTA",
    "VOC",
    "YOLO",
    "DeepFashion",
    "EpicKitchens",
    "LabelMe",
    "Record",
    "Shapes",
    "read_image",
]
