"""Defines the Single Shot MultiBox Detector."""

import functools
from collections.abc import Sequence

from chainercv.links.model import ssd

from chainer_det.config.components import Entry
from chainer_det.config.kinds import Count, Positive
from chainer_det.models.advice import advise
from chainer_det.models.auto import Auto
from chainer_det.models.family import Family
from chainer_det.models.ssd.auto import fit_auto, largest_input_side, n_epochs
from chainer_det.models.ssd.export import onnx_graph
from chainer_det.models.ssd.network import CLASS_ROWS, SSD, SSD300, SSD512
from chainer_det.models.ssd.train_chain import SSDTrainChain
from chainer_det.tasks.boxes import Boxes

MAY_BE_AUTO = {
    **dict.fromkeys(("min_stride", "max_detections"), Count | Auto),
    "insize": Count | tuple[Count, Count] | Auto,
    "anchor_size": Positive | Auto,
    "aspect_ratios": Sequence[Positive] | Auto,
}

FAMILY = Family(
    name="SSD",
    tasks=(Boxes,),
    models={"SSD": Entry(SSD, MAY_BE_AUTO), "SSD300": Entry(SSD300), "SSD512": Entry(SSD512)},
    train_chains={"SSDTrainChain": Entry(SSDTrainChain)},
    default_chains={ssd.SSD: SSDTrainChain},
    class_rows=CLASS_ROWS,
    fit_auto=fit_auto,
    n_epochs=n_epochs,
    input_side=largest_input_side,
    advise=functools.partial(advise, "insize"),
    onnx_graph=onnx_graph,
    smallest_model="{type: SSD, backbone: {type: Tiny, width: 4}, insize: 64, extra_channels: 8}",
)
