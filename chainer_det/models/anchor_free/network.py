"""A one-stage detector that predicts class scores and a box at every cell of a feature pyramid."""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
from chainer import Variable
from chainer.backends.cuda import to_cpu

from chainer_det.config.kinds import Count, InSlot, NameOrPath, Positive, Share
from chainer_det.kernels.replay import constant
from chainer_det.models import decoding
from chainer_det.models.anchor_free.heads import Features, ShapeHead, head_for
from chainer_det.models.backbones.base import feature_maps, input_mean
from chainer_det.models.detector_model import DetectorModel, SelectionSettings
from chainer_det.models.inputs import resized, round_up, stack_images
from chainer_det.models.layers.batch_norm import normalised_convolution
from chainer_det.models.weights.layout import ClassRows, WeightLayout
from chainer_det.structures.affine import Affine
from chainer_det.structures.boxes import MAX_LOG_SCALE, Array, Size
from chainer_det.structures.samples import Prediction

CLASS_ROWS = (ClassRows(r"head/classes/[Wb]", n_leading=0),)
# In strides: how far the four sides of a box are from its cell when the outputs are 0.
DISTANCE_UNITS = np.array([-2, -2, 2, 2], np.float32)
_FIRST_SCORE = 0.01  # Of every class at the start, so that the background does not swamp the loss.


class AnchorFree(DetectorModel):
    """Predicts at each cell of a backbone's maps, from `min_stride` on, without anchors.

    An image keeps its shape. It is resized to the area of a square of side `insize`, but enlarged
    by `max_zoom` at most. Training sees squares of `window` pixels cut from that, which makes a
    step cheaper and leaves objects at their size. `channels` is the width of the pyramid and the
    head, and `depth` the number of layers in each of the head's two branches. With `vote_thresh`,
    the candidates that overlap a detection by that IoU refine its box. The config's `task` adds a
    head for the objects' shapes.
    """

    backbone_path = "backbone"
    weight_layout = WeightLayout(("backbone/",), CLASS_ROWS)
    max_detections: int
    shapes: ShapeHead | None

    def __init__(
        self,
        n_fg_class: Count,
        backbone: Annotated[chainer.Link, InSlot("backbone")],
        pretrained: NameOrPath | None = None,
        insize: Count = 512,
        max_zoom: Positive = 2,
        window: Count | None = None,
        min_stride: Count = 8,
        channels: Count = 96,
        depth: Count = 2,
        nms_thresh: Share = 0.5,
        vote_thresh: Share | None = 0.7,
        max_detections: Count = 300,
        task: str | None = None,
        keypoints: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self._first_map, self.strides, widths = feature_maps(backbone, min_stride)
        with self.init_scope():
            self.backbone = backbone
            self.pyramid = _Pyramid(widths, channels)
            self.head = _Head(n_fg_class, len(widths), channels, depth)
            if task in (None, "boxes"):
                self.shapes = None
            else:
                _, (stride, *_), (width, *_) = feature_maps(backbone, 1)
                branch = _Branch(len(widths), channels, depth)
                features = Features(branch, channels, self.strides[0], width, stride)
                self.shapes = head_for(str(task), features, keypoints or {})
                self.tasks += (self.shapes.task,)
        self.n_fg_class, self.mean = n_fg_class, input_mean(backbone)
        self.insize, self.max_zoom, self.max_detections = insize, max_zoom, max_detections
        self.nms_thresh, self.vote_thresh = nms_thresh, vote_thresh
        self.window = round_up((window or insize,) * 2, self.strides[-1])
        self.use_preset("visualize")
        if pretrained:
            self.load_pretrained(pretrained)

    @property
    def max_candidates(self) -> int:  # type: ignore[override]
        """For each class, before suppression. About ten cells report each object."""
        return max(10 * self.max_detections, 1000)

    def use_preset(self, preset: str) -> None:
        if preset not in ("visualize", "evaluate"):
            raise ValueError("preset must be visualize or evaluate")
        self.score_thresh = 0.4 if preset == "visualize" else self.lowest_score

    def set_input_size(self, size: int | Size) -> None:
        insize = size if isinstance(size, int) else round(math.sqrt(size[0] * size[1]))
        self.insize, self.max_zoom = insize, self.max_zoom * insize / self.insize

    def input_size(self, size: Size) -> Size:
        """What an image of this size is resized to."""
        zoom = min(self.insize / math.sqrt(size[0] * size[1]), self.max_zoom)
        return max(round(size[0] * zoom), 1), max(round(size[1] * zoom), 1)

    def maps(self, x: Variable) -> list[Variable]:
        """For each level, the logits of the classes and then the logarithms of four distances.

        The outputs of a head for shapes follow.
        """
        features = list(self.backbone(x))
        levels = self.pyramid(features[self._first_map :])
        return self.head(levels) + (self.shapes(levels, features[0]) if self.shapes else [])

    def forward(self, x: Variable) -> tuple[Variable, ...]:
        """Each cell's box and logits. The input's sides are multiples of the largest stride."""
        maps, n_maps = self.maps(x), 2 * len(self.strides)
        rows = [h.transpose(0, 2, 3, 1).reshape(len(h), -1, h.shape[1]) for h in maps[:n_maps]]
        logits, distances = F.concat(rows[0::2]), F.concat(rows[1::2])
        centres, strides = cells(x.shape[2:], self.strides)
        units = constant(self.device.send(strides[:, None] * DISTANCE_UNITS))
        extents = F.exp(F.clip(distances, -MAX_LOG_SCALE, MAX_LOG_SCALE)) * units
        return extents + constant(self.device.send(np.tile(centres, 2))), logits, *maps[n_maps:]

    def selection_of_boxes(self) -> SelectionSettings:
        return self.shapes.loosened(self.selection()) if self.shapes else self.selection()

    def detect(self, images: Iterable[Array]) -> list[Prediction]:
        """Images go through one at a time, so that none is padded to another's size."""
        return list(map(self._detect, images))

    def _detect(self, image: Array) -> Prediction:
        original = (image.shape[0], image.shape[1])
        size = self.input_size(original)
        padded = round_up(size, self.strides[-1])
        x = stack_images([resized(image, size)], self.mean, self.device, padded)
        with chainer.using_config("train", False), chainer.no_backprop_mode():
            bbox, logits, *of_shapes = (to_cpu(y.array[0]) for y in self(Variable(x)))
        scores, fields = decoding.sigmoid(logits), dict(zip(["code"], of_shapes))
        found = decoding.select_detections(bbox, scores, *self.selection_of_boxes(), **fields)
        found = found.transformed(Affine.scale(np.divide(original, size))).clipped(original)
        if self.shapes:
            codes, zoom = found.fields["code"], np.divide(size, original)
            shapes = self.shapes.decode(found.bbox, codes, original, zoom, *of_shapes[1:])
            found = found.without("code").replace(**{self.shapes.task.field: shapes})
            found = self.shapes.distinct(found, self.selection())
        return Prediction(found)


@functools.lru_cache(maxsize=16)
def cells(size: Size, strides: tuple[int, ...]) -> tuple[Array, Array]:
    """The centre (y, x) and the stride of every cell, level by level."""
    grids = [np.indices((size[0] // s, size[1] // s)).reshape(2, -1).T for s in strides]
    stride = np.repeat(strides, [len(grid) for grid in grids]).astype(np.float32)
    return (np.vstack(grids).astype(np.float32) + 0.5) * stride[:, None], stride


def _convolution(n_in: int, n_out: int, ksize: int) -> L.Convolution2D:
    init = chainer.initializers.HeNormal(0.5)
    return L.Convolution2D(n_in, n_out, ksize, pad=ksize // 2, nobias=True, initialW=init)


class _ConvNorm(chainer.Chain):
    def __init__(self, n_in: int, n_out: int, ksize: int) -> None:
        super().__init__()
        with self.init_scope():
            self.conv, self.bn = _convolution(n_in, n_out, ksize), L.BatchNormalization(n_out)

    def forward(self, x: Variable, relu: bool = False) -> Variable:
        return normalised_convolution(x, self.conv, self.bn, relu)


class _Pyramid(chainer.Chain):
    """Passes each map, enlarged, to the next finer one. Batch norm evens out their scales."""

    def __init__(self, widths: Sequence[int], channels: int) -> None:
        super().__init__()
        with self.init_scope():
            self.inner = chainer.ChainList(*(_ConvNorm(n, channels, 1) for n in widths))
            self.outer = chainer.ChainList(*(_ConvNorm(channels, channels, 3) for _ in widths))

    def forward(self, maps: Sequence[Variable]) -> list[Variable]:
        merged: list[Variable] = []
        for level in reversed(range(len(maps))):
            h = self.inner[level](maps[level])
            if merged:
                h += F.unpooling_2d(merged[0], 2, cover_all=False)
            merged.insert(0, self.outer[level](F.relu(h), relu=True))
        return merged


class _Branch(chainer.Chain):
    """The levels share the filters, and each has its own batch norms."""

    def __init__(self, n_levels: int, channels: int, depth: int) -> None:
        super().__init__()
        norms = (L.BatchNormalization(channels) for _ in range(n_levels * depth))
        with self.init_scope():
            self.conv = chainer.ChainList(
                *(_convolution(channels, channels, 3) for _ in range(depth))
            )
            self.bn = chainer.ChainList(*norms)

    def forward(self, h: Variable, level: int) -> Variable:
        for layer, conv in enumerate(self.conv):
            h = normalised_convolution(h, conv, self.bn[level * len(self.conv) + layer], relu=True)
        return h


class _Head(chainer.Chain):
    def __init__(self, n_classes: int, n_levels: int, channels: int, depth: int) -> None:
        super().__init__()
        init, prior = chainer.initializers.Normal(0.01), math.log(_FIRST_SCORE / (1 - _FIRST_SCORE))
        with self.init_scope():
            self.class_branch = _Branch(n_levels, channels, depth)
            self.box_branch = _Branch(n_levels, channels, depth)
            self.classes = L.Convolution2D(
                channels, n_classes, 1, initialW=init, initial_bias=prior
            )
            self.boxes = L.Convolution2D(channels, 4, 1, initialW=init)

    def forward(self, maps: Sequence[Variable]) -> list[Variable]:
        outputs = []
        for level, h in enumerate(maps):
            outputs.append(self.classes(self.class_branch(h, level)))
            outputs.append(self.boxes(self.box_branch(h, level)))
        return outputs
