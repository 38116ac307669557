"""Defines ChainerCV's two SSDs on VGG16, and one for any backbone and input size."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
from chainer.backends.cuda import to_cpu
from chainercv.links.model import ssd

from chainer_det.config.kinds import Count, InSlot, NameOrPath, Positive, Share
from chainer_det.models import decoding
from chainer_det.models.backbones.base import feature_maps, input_mean, map_sizes
from chainer_det.models.detector_model import DetectorModel
from chainer_det.models.inputs import fit_inside, resized, run_on_zeros, stack_images
from chainer_det.models.layers.top_down import TopDown
from chainer_det.models.ssd.anchors import (
    Level,
    default_boxes,
    levels_of,
    offset_scale,
    place_anchors,
)
from chainer_det.models.weights import pretrained as sources
from chainer_det.models.weights import timm
from chainer_det.models.weights.layout import ClassRows, WeightLayout
from chainer_det.models.weights.npz import Arrays
from chainer_det.structures.affine import Affine
from chainer_det.structures.boxes import Array, Size
from chainer_det.structures.samples import Prediction

CLASS_ROWS = (ClassRows(r"multibox/conf/\d+/[Wb]", per_anchor=True),)


class SSDPrediction(DetectorModel, ssd.SSD):
    """Predicts as ChainerCV's SSD does, but does not overflow at large logits."""

    sure_score, nms_thresh = 0.6, 0.45  # These are ChainerCV's presets.
    clips_boxes = False
    keep_aspect = False
    # The anchors stay on the host, where boxes are decoded.
    to_cpu, to_gpu = chainer.Chain.to_cpu, chainer.Chain.to_gpu

    def set_input_size(self, size: int | Size) -> None:
        """The anchors keep their sizes in pixels. One number is the new longer side."""
        old = frame_of(self)
        frame = fit_inside(old, (size, size)) if isinstance(size, int) else size
        levels, maps = [], run_on_zeros(self.extractor, 1, 3, *frame)
        for (grid, step, shapes), h in zip(levels_of(self), maps):
            stretch = np.divide(frame, old) * grid / h.shape[2:]
            levels.append(Level(h.shape[2:], step * stretch, shapes))
        place_anchors(self, levels)
        self.extractor.insize = frame[0] if frame[0] == frame[1] else frame

    def detect(self, images: Iterable[Array]) -> list[Prediction]:
        frame = frame_of(self)

        def prepare(image: Array) -> tuple[Size, Array]:
            size = (image.shape[0], image.shape[1])
            return size, resized(image, fit_inside(size, frame) if self.keep_aspect else frame)

        inputs = list(map(prepare, images))
        if not inputs:
            return []
        x = stack_images([pixels for _, pixels in inputs], self.mean, self.device, frame)
        with chainer.using_config("train", False), chainer.no_backprop_mode():
            outputs = self(chainer.as_variable(x))
        return self._decode(outputs, [(size, pixels.shape[:2]) for size, pixels in inputs])

    def _decode(
        self, outputs: Sequence[chainer.Variable], sizes: Sequence[tuple[Size, Size]]
    ) -> list[Prediction]:
        """Decode a batch. `sizes` has each image's own size, and its size within the input."""
        offsets, logits = (to_cpu(y.array) for y in outputs)
        anchors = default_boxes(self).astype(np.float32)
        decoded, results = decoding.decode(anchors, offsets * offset_scale(self)), []
        for (size, at_input), bbox, logit in zip(sizes, decoded, logits):
            found = decoding.select_detections(
                bbox, decoding.class_scores(logit), *self.selection()
            )
            found = found.transformed(Affine.scale(np.divide(size, at_input)))
            results.append(Prediction(found.clipped(size) if self.clips_boxes else found))
        return results


def frame_of(model: ssd.SSD) -> Size:
    """Return the height and width of the network's input."""
    height, width = np.broadcast_to(model.insize, 2).tolist()
    return height, width


class _OnVGG16(SSDPrediction):
    weight_layout = WeightLayout(tuple(f"extractor/conv{n}_" for n in range(1, 6)), CLASS_ROWS)

    def __init__(self, n_fg_class: Count, pretrained: NameOrPath | None = None) -> None:
        super().__init__(n_fg_class=n_fg_class)
        self.mean = self.mean.astype(np.float32)  # Integers would make the input float64.
        self.multibox(run_on_zeros(self.extractor, 1, 3, *frame_of(self)))
        self.published_urls = sources.urls_of(self._models)
        if pretrained:
            self.load_pretrained(pretrained)

    def from_timm(self, source: str | Path) -> Arrays:
        layers = timm.read_vgg16(source, self.mean)
        # As in the SSD paper, keep every fourth unit, and every third tap of fc6.
        (fc6, fc6_bias), (fc7, fc7_bias) = layers.pop("fc6"), layers.pop("fc7")
        layers["conv6"] = fc6[::4, :, ::3, ::3], fc6_bias[::4]
        layers["conv7"] = fc7[::4, ::4], fc7_bias[::4]
        return {f"extractor/{n}/{k}": a for n, pair in layers.items() for k, a in zip("Wb", pair)}


class SSD300(_OnVGG16, ssd.SSD300):
    """ChainerCV's SSD300. `pretrained` is imagenet, voc0712, timm's VGG16 or a file."""


class SSD512(_OnVGG16, ssd.SSD512):
    """ChainerCV's SSD512. `pretrained` is imagenet, voc0712, timm's VGG16 or a file."""


class SSD(SSDPrediction):
    """Predicts from a backbone's maps from `min_stride` on, and from added ones down to 2x2.

    `insize` is a side, or a height and a width. An image is stretched to it or, with `keep_aspect`,
    fitted inside and padded.
    `sizes` are the anchors' sides as shares of `insize`: one for each map, and one beyond.
    Without them, `anchor_size` is the side in pixels on the finest map, doubled on each next one.
    `pyramid_channels` adds a feature pyramid of that width. With `vote_thresh`, the candidates that
    overlap a detection by that IoU refine its box.
    """

    backbone_path = "extractor.base"
    clips_boxes = True
    weight_layout = WeightLayout(("extractor/base/",), CLASS_ROWS)

    def __init__(
        self,
        n_fg_class: Count,
        backbone: Annotated[chainer.Link, InSlot("backbone")],
        pretrained: NameOrPath | None = None,
        insize: Count | tuple[Count, Count] = 300,
        min_stride: Count = 8,
        extra_channels: Count = 256,
        sizes: Sequence[Positive] | None = None,
        aspect_ratios: Sequence[Positive] = (2,),
        anchor_size: Positive | None = None,
        pyramid_channels: Count | None = None,
        nms_thresh: Share = 0.45,
        vote_thresh: Share | None = None,
        keep_aspect: bool = False,
        max_detections: Count = 300,
    ) -> None:
        self.keep_aspect, self.max_detections = keep_aspect, max_detections
        self.max_candidates = max(1000, 10 * max_detections // 3)
        frame = (insize, insize) if isinstance(insize, int) else (insize[0], insize[1])
        side = math.sqrt(frame[0] * frame[1])
        self.nms_thresh, self.vote_thresh = nms_thresh, vote_thresh
        extractor = _Extractor(backbone, frame, min_stride, extra_channels, pyramid_channels)
        grids, n_maps = extractor.grids, len(extractor.grids)
        if sizes is None and anchor_size:
            sizes = [min(anchor_size * 2**level / side, 1.05) for level in range(n_maps + 1)]
        elif sizes is None:
            sizes = [0.1, *np.linspace(0.2, 1.05, n_maps)]
        if len(sizes) != n_maps + 1:
            raise ValueError(
                f"sizes needs {n_maps + 1} values: the model has {n_maps} feature maps"
            )
        multibox = ssd.Multibox(
            n_fg_class + 1, [tuple(aspect_ratios)] * n_maps, chainer.initializers.Normal(0.01)
        )
        # ChainerCV makes one cell's anchors for each map, which are then spread over its grid.
        extractor.grids, sides = [1] * n_maps, [side * size for size in sizes]
        super().__init__(extractor, multibox, [1] * n_maps, sides, mean=input_mean(backbone))
        cells = zip(grids, levels_of(self))
        place_anchors(
            self, [Level(grid, np.divide(frame, grid), cell.shapes) for grid, cell in cells]
        )
        self.multibox(extractor.shape_extra_layers())
        if pretrained:
            self.load_pretrained(pretrained)


class _Extractor(chainer.Chain):
    def __init__(
        self,
        backbone: chainer.Link,
        frame: Size,
        min_stride: int,
        channels: int,
        pyramid_channels: int | None,
    ) -> None:
        super().__init__()
        self._first_map, strides, widths = feature_maps(backbone, min_stride, frame[0])
        self.insize = frame[0] if frame[0] == frame[1] else frame
        with self.init_scope():
            self.base = backbone
            self.pyramid = TopDown(strides, widths, pyramid_channels) if pyramid_channels else None
            self.extra = chainer.ChainList()
        self._widths = [pyramid_channels or width for width in widths]
        # These are pairs, whereas ChainerCV's square networks have single numbers.
        self.grids: Any = map_sizes(backbone, frame)[self._first_map :]
        init = chainer.initializers.HeNormal()
        while max(self.grids[-1]) > 2:
            narrow = L.Convolution2D(max(channels // 2, 1), 1, initialW=init)
            halve = L.Convolution2D(channels, 3, stride=2, pad=1, initialW=init)
            self.extra.append(chainer.Sequential(narrow, F.relu, halve, F.relu))
            height, width = self.grids[-1]
            self.grids.append(((height + 1) // 2, (width + 1) // 2))

    def shape_extra_layers(self) -> list[Array]:
        """Return a map of one cell for each level, which is enough to shape lazy parameters."""
        maps = [self.xp.zeros((1, width, 1, 1), np.float32) for width in self._widths]
        for layer in self.extra:
            maps.append(layer(maps[-1]).array)
        return maps

    def forward(self, x: chainer.Variable) -> list[chainer.Variable]:
        return self.on_top_of(self.base(x))

    def on_top_of(self, backbone_maps: Iterable[chainer.Variable]) -> list[chainer.Variable]:
        maps = list(backbone_maps)[self._first_map :]
        if self.pyramid:
            maps = [F.relu(h) for h in self.pyramid.merge(maps)]
        for layer in self.extra:
            maps.append(layer(maps[-1]))
        return maps
