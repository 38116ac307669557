"""SSD networks: ChainerCV's two on VGG16, and one for any backbone and input size."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
from chainer.backends.cuda import to_cpu
from chainercv.links.model import ssd

from chainer_det.config.kinds import Count, InSlot, NameOrPath, Positive, Share
from chainer_det.data.dataset import clip_boxes
from chainer_det.models import boxes
from chainer_det.models.inputs import IMAGENET_MEAN, feature_maps, resized, stack_images, trace
from chainer_det.models.ssd.targets import default_boxes, offset_scale
from chainer_det.models.top_down import TopDown
from chainer_det.models.weights import pretrained as sources
from chainer_det.models.weights import timm
from chainer_det.models.weights.npz import Arrays

Array = np.ndarray


class SSDPrediction(ssd.SSD):
    """ChainerCV's prediction, without its overflow at large logits."""

    mean: Array
    max_candidates: int | None = None  # For each class, before suppression.
    max_detections: int | None = None
    vote_thresh: float | None = None
    clips_boxes = False
    # The anchors stay on the host, where boxes are decoded.
    to_cpu, to_gpu = chainer.Chain.to_cpu, chainer.Chain.to_gpu

    def predict(self, imgs: Sequence[Array]) -> tuple[list[Array], list[Array], list[Array]]:
        results: tuple[list[Array], list[Array], list[Array]] = ([], [], [])
        if not len(imgs):
            return results
        square = (self.insize, self.insize)
        x = stack_images([resized(img, square) for img in imgs], self.mean, self.device)
        with chainer.using_config("train", False), chainer.no_backprop_mode():
            offsets, logits = (to_cpu(y.array) for y in self(chainer.as_variable(x)))
        decoded = boxes.decode(default_boxes(self).astype(np.float32), offsets * offset_scale(self))
        for img, bbox, logit in zip(imgs, decoded, logits):
            bbox, label, score = boxes.select_detections(
                bbox,
                logit,
                self.score_thresh,
                self.nms_thresh,
                self.max_candidates,
                self.max_detections,
                self.vote_thresh,
            )
            bbox = bbox * np.tile(np.divide(img.shape[1:], square), 2).astype(np.float32)
            if self.clips_boxes:
                bbox, has_area = clip_boxes(bbox, img.shape[1:])
                bbox, label, score = bbox[has_area], label[has_area], score[has_area]
            for result, values in zip(results, (bbox, label, score)):
                result.append(values)
        return results


class _OnVGG16(SSDPrediction):
    def __init__(self, n_fg_class: Count, pretrained: NameOrPath | None = None) -> None:
        super().__init__(n_fg_class=n_fg_class)
        self.mean = self.mean.astype(np.float32)  # Integers would make the input float64.
        trace(self, 1, 3, self.insize, self.insize)
        if pretrained:
            self.load_pretrained(pretrained)

    def check_pretrained(self, source: str | Path) -> None:
        sources.require_source(source, list(self._models))

    def load_pretrained(self, source: str | Path, label_names: Sequence[str] | None = None) -> None:
        self.check_pretrained(source)
        trunk = tuple(f"extractor/conv{stage}_" for stage in range(1, 6))
        urls = sources.urls_of(self._models)
        sources.load_chainercv_model(self, source, urls, trunk, self._from_timm, label_names)

    def _from_timm(self, source: str | Path) -> Arrays:
        layers = timm.read_vgg16(source, self.mean)
        # As in the SSD paper: every fourth unit, and every third tap of fc6.
        (fc6, fc6_bias), (fc7, fc7_bias) = layers.pop("fc6"), layers.pop("fc7")
        layers["conv6"] = fc6[::4, :, ::3, ::3], fc6_bias[::4]
        layers["conv7"] = fc7[::4, ::4], fc7_bias[::4]
        return {f"extractor/{n}/{k}": a for n, pair in layers.items() for k, a in zip("Wb", pair)}


class SSD300(_OnVGG16, ssd.SSD300):
    """ChainerCV's SSD300. `pretrained`: imagenet, voc0712, timm's VGG16 or a file."""


class SSD512(_OnVGG16, ssd.SSD512):
    """ChainerCV's SSD512. `pretrained`: imagenet, voc0712, timm's VGG16 or a file."""


class SSD(SSDPrediction):
    """SSD on a backbone's maps from `min_stride` on, and on added ones down to a 2x2 grid.

    `sizes` are the anchors' sides as shares of `insize`: one for each map, and one beyond.
    Without them, `anchor_size` is the side in pixels on the finest map, doubled on each next one.
    `pyramid_channels` adds a feature pyramid of that width. With `vote_thresh`, the candidates that
    overlap a detection by that IoU refine its box.
    """

    max_candidates = 1000
    max_detections = 300
    clips_boxes = True

    def __init__(
        self,
        n_fg_class: Count,
        backbone: Annotated[Any, InSlot("backbone")],
        pretrained: NameOrPath | None = None,
        insize: Count = 300,
        min_stride: Count = 8,
        extra_channels: Count = 256,
        sizes: Sequence[Positive] | None = None,
        aspect_ratios: Sequence[Positive] = (2,),
        anchor_size: Positive | None = None,
        pyramid_channels: Count | None = None,
        nms_thresh: Share = 0.45,
        vote_thresh: Share | None = None,
    ) -> None:
        self._nms_thresh, self.vote_thresh = nms_thresh, vote_thresh
        extractor = _Extractor(backbone, insize, min_stride, extra_channels, pyramid_channels)
        n_maps = len(extractor.grids)
        if sizes is None and anchor_size:
            sizes = [min(anchor_size * 2**level / insize, 1.05) for level in range(n_maps + 1)]
        elif sizes is None:
            sizes = [0.1, *np.linspace(0.2, 1.05, n_maps)]
        if len(sizes) != n_maps + 1:
            raise ValueError(
                f"sizes needs {n_maps + 1} values: the model has {n_maps} feature maps"
            )
        multibox = ssd.Multibox(
            n_fg_class + 1, [tuple(aspect_ratios)] * n_maps, chainer.initializers.Normal(0.01)
        )
        steps = [insize / grid for grid in extractor.grids]
        sides = [insize * size for size in sizes]
        super().__init__(extractor, multibox, steps, sides, mean=IMAGENET_MEAN)
        trace(self, 1, 3, insize, insize)
        if pretrained:
            self.load_pretrained(pretrained)

    def use_preset(self, preset: str) -> None:
        super().use_preset(preset)
        self.nms_thresh = self._nms_thresh

    def check_pretrained(self, source: str | Path) -> None:
        sources.require_backbone_source(self.extractor.base, source)

    def load_pretrained(self, source: str | Path, label_names: Sequence[str] | None = None) -> None:
        self.check_pretrained(source)
        sources.load_backbone(self.extractor.base, source)


class _Extractor(chainer.Chain):
    def __init__(
        self,
        backbone: Any,
        insize: int,
        min_stride: int,
        channels: int,
        pyramid_channels: int | None,
    ) -> None:
        super().__init__()
        indices, strides, widths = zip(*feature_maps(backbone, insize, min_stride))
        self.insize, self._first_map = insize, indices[0]
        with self.init_scope():
            self.base = backbone
            self.pyramid = TopDown(strides, widths, pyramid_channels) if pyramid_channels else None
            self.extra = chainer.ChainList()
        self.grids = [h.shape[2] for h in trace(self, 1, 3, insize, insize)]
        init = chainer.initializers.HeNormal()
        while self.grids[-1] > 2:
            narrow = L.Convolution2D(max(channels // 2, 1), 1, initialW=init)
            halve = L.Convolution2D(channels, 3, stride=2, pad=1, initialW=init)
            self.extra.append(chainer.Sequential(narrow, F.relu, halve, F.relu))
            self.grids.append((self.grids[-1] + 1) // 2)

    def forward(self, x: chainer.Variable) -> list[chainer.Variable]:
        maps = list(self.base(x))[self._first_map :]
        if self.pyramid:
            maps = [F.relu(h) for h in self.pyramid.merge(maps)]
        for layer in self.extra:
            maps.append(layer(maps[-1]))
        return maps
