"""Adapts ChainerCV's Faster R-CNN on VGG16."""

from collections.abc import Sequence
from pathlib import Path

import chainer
import chainer.functions as F
import numpy as np
from chainercv.links import VGG16
from chainercv.links.model import faster_rcnn

from chainer_det.config.kinds import Count, NameOrPath, Positive
from chainer_det.kernels.cpu.roi_functions import RoIMaxPool
from chainer_det.models.faster_rcnn.prediction import CLASS_ROWS, TwoStagePrediction
from chainer_det.models.inputs import run_on_zeros
from chainer_det.models.weights import pretrained as sources
from chainer_det.models.weights import timm
from chainer_det.models.weights.layout import WeightLayout
from chainer_det.models.weights.npz import Arrays
from chainer_det.structures.boxes import Array

_MEAN = np.array([122.7717, 115.9465, 102.9801], np.float32)[:, None, None]


class FasterRCNNVGG16(TwoStagePrediction, faster_rcnn.FasterRCNNVGG16):
    """ChainerCV's model. `pretrained` is imagenet, voc07, voc0712, timm's VGG16 or a file."""

    stride, nms_thresh = 1, 0.3
    weight_layout = WeightLayout(("extractor/", "head/fc"), CLASS_ROWS)

    def __init__(
        self,
        n_fg_class: Count,
        pretrained: NameOrPath | None = None,
        min_size: Count = 600,
        max_size: Count = 1000,
        ratios: Sequence[Positive] = (0.5, 1, 2),
        anchor_scales: Sequence[Positive] = (8, 16, 32),
    ) -> None:
        # ChainerCV's initial deviation of 0.01 lets the signal die out in 13 layers.
        init, normal = chainer.initializers.LeCunUniform(), chainer.initializers.Normal
        extractor = VGG16(initialW=init)
        extractor.pick = "conv5_3"
        extractor.remove_unused()
        rpn = faster_rcnn.RegionProposalNetwork(
            512, 512, ratios, anchor_scales, self.feat_stride, normal(0.01)
        )
        head = _CompiledHead(
            n_fg_class + 1, 7, 1 / self.feat_stride, init, normal(0.001), normal(0.01)
        )
        # This skips ChainerCV's constructor for VGG16, which would build a head of its own.
        faster_rcnn.FasterRCNN.__init__(self, extractor, rpn, head, _MEAN, min_size, max_size)
        run_on_zeros(self.extractor, 1, 3, 16, 16)
        self.published_urls = sources.urls_of(self._models, VGG16._models)
        if pretrained:
            self.load_pretrained(pretrained)

    def detection_limit(self) -> int | None:
        return self.rpn.proposal_layer.n_test_post_nms

    def score_proposals(self, x: chainer.Variable, scale: float) -> tuple[Array, Array, Array]:
        locs, logits, rois, _ = self(x, [scale])
        std, mean = (self.xp.asarray(v) for v in (self.loc_normalize_std, self.loc_normalize_mean))
        return rois, locs.array.reshape(len(rois), self.n_class, 4) * std + mean, logits.array

    def from_timm(self, source: str | Path) -> Arrays:
        arrays = {}
        for name, (filters, bias) in timm.read_vgg16(source, self.mean).items():
            hidden = name.startswith("fc")
            path = f"head/{name}" if hidden else f"extractor/{name}/conv"
            arrays[f"{path}/W"] = filters.reshape(len(filters), -1) if hidden else filters
            arrays[f"{path}/b"] = bias
        return arrays


class _CompiledHead(faster_rcnn.VGG16RoIHead):
    def forward(
        self, x: chainer.Variable, rois: Array, roi_indices: Array
    ) -> tuple[chainer.Variable, chainer.Variable]:
        if not len(rois):
            widths = (4 * self.n_class, self.n_class)
            locs, logits = (chainer.Variable(self.xp.empty((0, n), np.float32)) for n in widths)
            return locs, logits
        table = self.xp.hstack([roi_indices[:, None].astype(np.float32), rois[:, [1, 0, 3, 2]]])
        (pooled,) = RoIMaxPool(self.roi_size, self.roi_size, self.spatial_scale).apply((x, table))
        h = F.relu(self.fc7(F.relu(self.fc6(pooled))))
        return self.cls_loc(h), self.score(h)
