"""Defines Faster R-CNN on a feature pyramid: ChainerCV's two models, and one for any backbone."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
from chainercv.links import ResNet50, ResNet101
from chainercv.links.model import fpn

from chainer_det.config.kinds import Count, InSlot, NameOrPath
from chainer_det.errors import UserError
from chainer_det.kernels.cpu.roi_functions import RoIAlign
from chainer_det.models.backbones.base import feature_maps, input_mean
from chainer_det.models.faster_rcnn.prediction import CLASS_ROWS, TwoStagePrediction
from chainer_det.models.inputs import run_on_zeros
from chainer_det.models.layers.top_down import TopDown
from chainer_det.models.weights import pretrained as sources
from chainer_det.models.weights import timm
from chainer_det.models.weights.layout import WeightLayout
from chainer_det.structures.boxes import Array


class _Pyramidal(TwoStagePrediction, fpn.FasterRCNN):
    bbox_head: fpn.BboxHead
    nms_thresh = 0.5
    weight_layout = WeightLayout(("extractor/base/",), CLASS_ROWS)

    def _complete(self, pretrained: str | Path | None) -> None:
        """Shape the lazy layers, and load the weights."""
        self.min_size, self.max_size = self._min_size, self._max_size
        self.mean = self.extractor.mean
        maps = run_on_zeros(self.extractor, 1, 3, 2 * self.stride, 2 * self.stride)
        rois = self.bbox_head.distribute(
            np.array([[0, 0, 8, 8]], np.float32), np.zeros(1, np.int32)
        )
        with chainer.no_backprop_mode():
            self.rpn(maps)
            self.bbox_head(maps, *rois)
        if pretrained:
            self.load_pretrained(pretrained)

    def detection_limit(self) -> int | None:
        return self.max_detections or self.rpn._test_nms_limit_post

    def score_proposals(self, x: chainer.Variable, scale: float) -> tuple[Array, Array, Array]:
        maps, rois, roi_indices = self(x)
        rois, roi_indices = self.bbox_head.distribute(rois, roi_indices)
        locs, logits = self.bbox_head(maps, rois, roi_indices)
        unit = self.xp.asarray(np.repeat(self.bbox_head.std, 2))
        return self.xp.vstack(rois), locs.array * unit, logits.array


class _OnChainerCVResNet(_Pyramidal):
    _imagenet: dict[str, dict[str, object]]

    def __init__(
        self,
        n_fg_class: Count,
        pretrained: NameOrPath | None = None,
        min_size: Count = 800,
        max_size: Count = 1333,
    ) -> None:
        super().__init__(n_fg_class, min_size=min_size, max_size=max_size)
        del self.bbox_head
        with self.init_scope():
            self.bbox_head = _CompiledHead(n_fg_class + 1, self.extractor.scales)
        self.published_urls = sources.urls_of(self._models, self._imagenet)
        self._complete(pretrained)

    def check_pretrained(self, source: str | Path) -> None:
        if timm.is_timm(source):
            raise UserError(
                f"pretrained: timm's ResNet weights have the shapes of {type(self).__name__}'s, "
                "but were trained with the stride in another layer. Use ChainerCV's `imagenet` "
                "weights, or the model {type: FasterRCNN, backbone: {type: ResNet50}}, which "
                "takes timm's."
            )
        super().check_pretrained(source)


class FasterRCNNFPNResNet50(_OnChainerCVResNet, fpn.FasterRCNNFPNResNet50):
    """ChainerCV's model. `pretrained` is imagenet, coco or a file of ChainerCV's."""

    _imagenet = ResNet50._models["he"][50]


class FasterRCNNFPNResNet101(_OnChainerCVResNet, fpn.FasterRCNNFPNResNet101):
    """ChainerCV's model. `pretrained` is imagenet, coco or a file of ChainerCV's."""

    _imagenet = ResNet101._models["he"][101]


class FasterRCNN(_Pyramidal):
    """Builds a pyramid on a backbone's maps from `min_stride` on, and adds one coarser level.

    Anchors have the side `anchor_size` on the finest level, and double on each next one.
    `n_proposals` go to the head in prediction, and twice as many in training. With
    `max_detections`, prediction takes at least two proposals for each.
    """

    backbone_path = "extractor.base"
    trains_extractor_statistics = True

    def __init__(
        self,
        n_fg_class: Count,
        backbone: Annotated[chainer.Link, InSlot("backbone")],
        pretrained: NameOrPath | None = None,
        min_size: Count = 800,
        max_size: Count = 1333,
        min_stride: Count = 4,
        channels: Count = 256,
        hidden: Count = 1024,
        anchor_size: Count = 32,
        n_proposals: Count = 1000,
        max_detections: Count | None = None,
    ) -> None:
        self.max_detections = max_detections
        extractor = _Pyramid(backbone, min_stride, channels)
        scales = extractor.scales
        rpn, head = fpn.RPN(scales), _CompiledHead(n_fg_class + 1, scales)
        rpn.conv.out_channels = channels
        rpn.conv.b.initialize(channels)
        rpn._anchor_size = anchor_size
        rpn._test_nms_limit_pre = rpn._test_nms_limit_post = max(
            n_proposals, 2 * (max_detections or 0)
        )
        rpn._train_nms_limit_pre = rpn._train_nms_limit_post = 2 * n_proposals
        # As in the FPN paper, a box of 224 pixels is pooled from the map of stride 16.
        head._canonical_level = round(np.log2(16 * scales[0]))
        del head.fc1, head.fc2
        with head.init_scope():
            head.fc1, head.fc2 = L.Linear(hidden), L.Linear(hidden)
        super().__init__(
            extractor, rpn, head, None, ["bboxes", "labels", "scores"], min_size, max_size
        )
        self.stride = round(1 / scales[-2])
        self._complete(pretrained)


class _Pyramid(TopDown):
    def __init__(self, backbone: chainer.Link, min_stride: int, channels: int) -> None:
        first, strides, widths = feature_maps(backbone, min_stride)
        super().__init__(strides, widths, channels)
        self._first_map, self.mean = first, input_mean(backbone)
        self.scales = tuple(1 / stride for stride in (*strides, 2 * strides[-1]))
        with self.init_scope():
            self.base = backbone

    def forward(self, x: chainer.Variable) -> list[chainer.Variable]:
        maps = self.merge(self.base(x)[self._first_map :])
        return [*maps, F.max_pooling_2d(maps[-1], 1, stride=2, cover_all=False)]


class _CompiledHead(fpn.BboxHead):
    def forward(
        self, hs: Sequence[chainer.Variable], rois: Sequence[Array], roi_indices: Sequence[Array]
    ) -> tuple[chainer.Variable, chainer.Variable]:
        pooled = [
            RoIAlign(self._roi_size, scale, self._roi_sample_ratio)(h, roi, index)
            for h, roi, index, scale in zip(hs, rois, roi_indices, self._scales)
            if len(roi)
        ]
        if not pooled:
            return super().forward(hs, rois, roi_indices)
        h = F.relu(self.fc2(F.relu(self.fc1(F.concat(pooled, axis=0)))))
        return self.loc(h).reshape(len(h), -1, 4), self.conf(h)
