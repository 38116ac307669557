"""Defines SSD with a second head, which gives each pixel a class."""

import dataclasses
import math

from chainer_det.config.components import Entry
from chainer_det.models import ssd
from chainer_det.models.auto import Settings
from chainer_det.models.multitask.export import onnx_graph
from chainer_det.models.multitask.network import (
    CLASS_ROWS,
    MultiTask,
    MultiTaskSSD,
    MultiTaskSSD300,
    MultiTaskSSD512,
)
from chainer_det.models.multitask.train_chain import MultiTaskTrainChain
from chainer_det.tasks.boxes import Boxes
from chainer_det.tasks.class_masks import ClassMasks

_USUAL_SIDE = 384


def n_epochs(settings: Settings, n_images: int) -> int:
    """Return the length for `stop: auto`. A run sees about as many pixels at any input size."""
    cost = max(ssd.largest_input_side(settings) / _USUAL_SIDE, 1) ** 2
    return max(round(160 / cost / math.sqrt(n_images)), 4)


FAMILY = dataclasses.replace(
    ssd.FAMILY,
    name="multi-task SSD",
    tasks=(Boxes, ClassMasks),
    models={
        "MultiTaskSSD": Entry(MultiTaskSSD, ssd.MAY_BE_AUTO),
        "MultiTaskSSD300": Entry(MultiTaskSSD300),
        "MultiTaskSSD512": Entry(MultiTaskSSD512),
    },
    train_chains={"MultiTaskTrainChain": Entry(MultiTaskTrainChain)},
    default_chains={MultiTask: MultiTaskTrainChain},
    class_rows=CLASS_ROWS,
    n_epochs=n_epochs,
    onnx_graph=onnx_graph,
    smallest_model="{type: MultiTaskSSD, backbone: {type: Tiny, width: 4}, insize: 64, "
    "extra_channels: 8, mask_channels: 4}",
)
