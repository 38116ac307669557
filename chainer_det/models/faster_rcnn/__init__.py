"""Defines Faster R-CNN, on one feature map (VGG16) or on a pyramid."""

import functools

from chainercv.links.model import faster_rcnn, fpn

from chainer_det.config.components import Entry
from chainer_det.config.kinds import Count
from chainer_det.models.advice import advise
from chainer_det.models.auto import Auto
from chainer_det.models.family import Family
from chainer_det.models.faster_rcnn import pyramid, vgg
from chainer_det.models.faster_rcnn.auto import fit_auto, largest_input_side, n_epochs
from chainer_det.models.faster_rcnn.export import onnx_graph
from chainer_det.models.faster_rcnn.prediction import CLASS_ROWS
from chainer_det.models.faster_rcnn.train_chain import FasterRCNNTrainChain, FPNTrainChain
from chainer_det.tasks.boxes import Boxes

_MAY_BE_AUTO = dict.fromkeys(
    ("min_size", "max_size", "min_stride", "anchor_size", "max_detections"), Count | Auto
)

FAMILY = Family(
    name="Faster R-CNN",
    tasks=(Boxes,),
    models={
        "FasterRCNN": Entry(pyramid.FasterRCNN, _MAY_BE_AUTO),
        "FasterRCNNVGG16": Entry(vgg.FasterRCNNVGG16),
        "FasterRCNNFPNResNet50": Entry(pyramid.FasterRCNNFPNResNet50),
        "FasterRCNNFPNResNet101": Entry(pyramid.FasterRCNNFPNResNet101),
    },
    train_chains={
        "FasterRCNNTrainChain": Entry(FasterRCNNTrainChain),
        "FPNTrainChain": Entry(FPNTrainChain),
    },
    default_chains={faster_rcnn.FasterRCNN: FasterRCNNTrainChain, fpn.FasterRCNN: FPNTrainChain},
    class_rows=CLASS_ROWS,
    fit_auto=fit_auto,
    n_epochs=n_epochs,
    input_side=largest_input_side,
    advise=functools.partial(advise, "min_size"),
    onnx_graph=onnx_graph,
    smallest_model="{type: FasterRCNN, backbone: {type: Tiny, width: 4}, min_size: 64, "
    "max_size: 96, min_stride: 8, channels: 8, hidden: 16, anchor_size: 16, n_proposals: 20}",
)
