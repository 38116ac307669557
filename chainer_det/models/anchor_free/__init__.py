"""A one-stage detector without anchors, whose cells are matched to boxes by what they predict."""

import functools

from chainer_det.config.components import Entry
from chainer_det.config.kinds import Count
from chainer_det.models.advice import advise
from chainer_det.models.anchor_free import heads
from chainer_det.models.anchor_free.auto import fit_auto, largest_input_side, n_epochs
from chainer_det.models.anchor_free.export import onnx_graph
from chainer_det.models.anchor_free.network import CLASS_ROWS, AnchorFree, ClassPairs
from chainer_det.models.anchor_free.train_chain import AnchorFreeTrainChain
from chainer_det.models.auto import Auto
from chainer_det.models.family import Family
from chainer_det.tasks.boxes import Boxes
from chainer_det.tasks.keypoints import KeypointSettings

_MAY_BE_AUTO = dict.fromkeys(("insize", "window", "min_stride", "max_detections"), Count | Auto)
_KINDS = _MAY_BE_AUTO | {
    "refine": bool | Auto,
    "one_class_per_box": bool | ClassPairs | Auto,
    "keypoints": KeypointSettings | None,
}

FAMILY = Family(
    name="anchor-free",
    tasks=(Boxes, *heads.TASKS),
    models={"AnchorFree": Entry(AnchorFree, _KINDS)},
    train_chains={"AnchorFreeTrainChain": Entry(AnchorFreeTrainChain)},
    default_chains={AnchorFree: AnchorFreeTrainChain},
    class_rows=CLASS_ROWS,
    fit_auto=fit_auto,
    n_epochs=n_epochs,
    input_side=largest_input_side,
    advise=functools.partial(advise, "insize"),
    onnx_graph=onnx_graph,
    smallest_model="{type: AnchorFree, backbone: {type: Tiny, width: 4}, insize: 64, channels: 8, "
    "depth: 1, refine: true, one_class_per_box: true}",
)
