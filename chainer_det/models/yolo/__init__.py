"""Defines YOLOv2 and YOLOv3, with Darknet's losses and weight files."""

from chainer_det.config.components import Entry
from chainer_det.config.kinds import Count
from chainer_det.models.auto import Auto
from chainer_det.models.family import Family
from chainer_det.models.yolo.auto import advise, fit_auto, largest_input_side, n_epochs
from chainer_det.models.yolo.export import onnx_graph
from chainer_det.models.yolo.network import CLASS_ROWS, Anchors, InputSize, YOLOv2, YOLOv3
from chainer_det.models.yolo.train_chain import YOLOv2TrainChain, YOLOv3TrainChain
from chainer_det.tasks.boxes import Boxes

_MAY_BE_AUTO = {
    "insize": InputSize | Auto,
    "anchors": Anchors | Auto,
    "max_detections": Count | Auto,
}

FAMILY = Family(
    name="YOLO",
    tasks=(Boxes,),
    models={"YOLOv2": Entry(YOLOv2, _MAY_BE_AUTO), "YOLOv3": Entry(YOLOv3, _MAY_BE_AUTO)},
    train_chains={
        "YOLOv2TrainChain": Entry(YOLOv2TrainChain),
        "YOLOv3TrainChain": Entry(YOLOv3TrainChain),
    },
    default_chains={YOLOv2: YOLOv2TrainChain, YOLOv3: YOLOv3TrainChain},
    class_rows=CLASS_ROWS,
    fit_auto=fit_auto,
    n_epochs=n_epochs,
    input_side=largest_input_side,
    advise=advise,
    onnx_graph=onnx_graph,
    smallest_model="{type: YOLOv3, backbone: {type: Tiny, width: 4}, insize: 64, channels: 4, "
    "depth: 1, anchors: [[12, 12], [20, 20], [32, 32]]}",
)
