"""A one-stage detector that predicts class scores and a box at every cell of a feature pyramid."""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, NamedTuple

import chainer
import chainer.functions as F
import numpy as np
from chainer import Variable
from chainer.backends.cuda import to_cpu

from chainer_det.config.kinds import Count, InSlot, NameOrPath, Positive, Share
from chainer_det.errors import listing
from chainer_det.kernels.replay import constant
from chainer_det.models import decoding
from chainer_det.models.anchor_free.bins import Bins
from chainer_det.models.anchor_free.heads import Features, ShapeHead, head_for
from chainer_det.models.anchor_free.layers import Branch, Head, Pyramid
from chainer_det.models.anchor_free.refiner import Refiner
from chainer_det.models.backbones.base import feature_maps, input_mean
from chainer_det.models.detector_model import DetectorModel, SelectionSettings
from chainer_det.models.inputs import resized, round_up, stack_images
from chainer_det.models.weights.layout import ClassRows, WeightLayout
from chainer_det.structures.affine import Affine
from chainer_det.structures.boxes import MAX_LOG_SCALE, Array, Size
from chainer_det.structures.samples import Prediction

CLASS_ROWS = (ClassRows(r"head/classes/[Wb]", n_leading=0),)
# In strides: how far the four sides of a box are from its cell when the outputs are 0.
DISTANCE_UNITS = np.array([-2, -2, 2, 2], np.float32)
DISTANCES = Bins(-2, 2.5, 14)  # Their logarithms, in those units.

ClassPairs = Sequence[Sequence[str]]


class Outputs(NamedTuple):
    bbox: Variable  # (B, cells, 4)
    logits: Variable  # (B, cells, classes)
    sides: Variable | None  # (B * cells, 4, bins): the log probabilities of the `DISTANCES`.
    reduced: Variable | None  # The map that the refiner samples.
    of_shapes: list[Variable]


class AnchorFree(DetectorModel):
    """Predicts at each cell of a backbone's maps, from `min_stride` on, without anchors.

    An image keeps its shape. It is resized to the area of a square of side `insize`, but enlarged
    by `max_zoom` at most. Training sees squares of `window` pixels cut from that, which makes a
    step cheaper and leaves objects at their size. `channels` is the width of the pyramid and the
    head, and `depth` the number of layers in each of the head's two branches. With `vote_thresh`,
    the candidates that overlap a detection by that IoU refine its box. The config's `task` adds a
    head for the objects' shapes.

    `refine` gives tighter boxes in the same time: a second stage corrects them, their sides are
    learned as distributions, and one branch serves both classes and boxes.
    `one_class_per_box` keeps only the surest of nearly equal boxes. In place of true, it may list
    the pairs of classes that are exempt.
    """

    backbone_path = "backbone"
    weight_layout = WeightLayout(("backbone/",), CLASS_ROWS)
    sure_score = 0.4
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
        refine: bool = False,
        one_class_per_box: bool | ClassPairs = False,
        label_names: Sequence[str] = (),
    ) -> None:
        super().__init__()
        _, self.strides, widths = feature_maps(backbone, min_stride)
        _, all_strides, all_widths = feature_maps(backbone, 1)
        finer_width = dict(zip(all_strides, all_widths)).get(self.strides[0] // 2)
        sides = np.tile(-(DISTANCES.values**2) / 2, 4) if refine else np.zeros(4, np.float32)
        with self.init_scope():
            self.backbone = backbone
            self.pyramid = Pyramid(widths, channels, finer_width if refine else None)
            self.head = Head(n_fg_class, len(widths), channels, depth, sides, shared=refine)
            self.refiner = Refiner(channels, self.strides[0]) if refine else None
            if task in (None, "boxes"):
                self.shapes = None
            else:
                branch, stride = Branch(len(widths), channels, depth), self.strides[0]
                features = Features(branch, channels, stride, all_widths[0], all_strides[0])
                self.shapes = head_for(str(task), features, keypoints or {})
                self.tasks += (self.shapes.task,)
        self.n_fg_class, self.mean = n_fg_class, input_mean(backbone)
        self.insize, self.max_zoom, self.max_detections = insize, max_zoom, max_detections
        self.nms_thresh, self.vote_thresh = nms_thresh, vote_thresh
        if one_class_per_box is not False:
            exempt = () if one_class_per_box is True else one_class_per_box
            self.sharing_labels = [_labels_of(pair, label_names) for pair in exempt]
        self.window = round_up((window or insize,) * 2, self.strides[-1])
        self.use_preset("visualize")
        if pretrained:
            self.load_pretrained(pretrained)

    @property
    def max_candidates(self) -> int:  # type: ignore[override]
        """For each class, before suppression. About ten cells report each object."""
        return max(10 * self.max_detections, 1000)

    def set_input_size(self, size: int | Size) -> None:
        insize = size if isinstance(size, int) else round(math.sqrt(size[0] * size[1]))
        self.insize, self.max_zoom = insize, self.max_zoom * insize / self.insize

    def input_size(self, size: Size) -> Size:
        """What an image of this size is resized to."""
        zoom = min(self.insize / math.sqrt(size[0] * size[1]), self.max_zoom)
        return max(round(size[0] * zoom), 1), max(round(size[1] * zoom), 1)

    def maps(self, x: Variable) -> list[Variable]:
        """For each level, the logits of the classes and then the outputs for the box's sides.

        The refiner's map follows, and then the outputs of a head for shapes.
        """
        features = list(self.backbone(x))
        levels = self.pyramid(features)
        outputs = [self.head(h, level) for level, h in enumerate(levels)]
        maps = [h for logits, sides, _ in outputs for h in (logits, sides)]
        maps += [self.refiner.reduce(outputs[0][2])] if self.refiner else []
        return maps + (self.shapes(levels, features[0]) if self.shapes else [])

    def forward(self, x: Variable) -> Outputs:
        """The input's sides are multiples of the largest stride."""
        maps, n_maps = self.maps(x), 2 * len(self.strides)
        rows = [h.transpose(0, 2, 3, 1).reshape(len(h), -1, h.shape[1]) for h in maps[:n_maps]]
        logits, distances, sides, reduced = F.concat(rows[0::2]), F.concat(rows[1::2]), None, None
        if self.refiner:
            (distances, sides), reduced = DISTANCES.read(distances), maps.pop(n_maps)
            distances = distances.reshape(len(x), -1, 4)
        else:
            distances = F.clip(distances, -MAX_LOG_SCALE, MAX_LOG_SCALE)
        centres, strides = cells(x.shape[2:], self.strides)
        extents = F.exp(distances) * constant(self.device.send(strides[:, None] * DISTANCE_UNITS))
        bbox = extents + constant(self.device.send(np.tile(centres, 2)))
        return Outputs(bbox, logits, sides, reduced, maps[n_maps:])

    @property
    def n_refined(self) -> int:
        """The refiner corrects the boxes of this many cells, the surest ones."""
        return 2 * self.max_detections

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
            outputs = self(Variable(x))
            bbox, logits, *of_shapes = (
                to_cpu(y.array[0]) for y in (*outputs[:2], *outputs.of_shapes)
            )
            if self.refiner:
                surest = np.argsort(-logits.max(axis=1), kind="stable")[: self.n_refined]
                start = self.device.send(bbox[surest])
                pooled = self.refiner.pool(outputs.reduced, start)
                bbox[surest] = to_cpu(self.refiner(pooled, Variable(start))[0].array)
        scores, fields = decoding.sigmoid(logits), dict(zip(["code"], of_shapes))
        found = decoding.select_detections(bbox, scores, *self.selection_of_boxes(), **fields)
        found = found.transformed(Affine.scale(np.divide(original, size))).clipped(original)
        if self.shapes:
            codes, zoom = found.fields["code"], np.divide(size, original)
            shapes = self.shapes.decode(found.bbox, codes, original, zoom, *of_shapes[1:])
            found = found.without("code").replace(**{self.shapes.task.field: shapes})
            found = self.shapes.distinct(found, self.selection())
        return Prediction(decoding.with_one_class_each(found, self.sharing_labels))


def _labels_of(pair: Sequence[str], label_names: Sequence[str]) -> tuple[int, int]:
    if len(pair) != 2 or not set(pair) <= set(label_names):
        raise ValueError(
            f"one_class_per_box: [{listing(pair)}] must be two of {listing(label_names, 20)}"
        )
    return label_names.index(pair[0]), label_names.index(pair[1])


@functools.lru_cache(maxsize=16)
def cells(size: Size, strides: tuple[int, ...]) -> tuple[Array, Array]:
    """The centre (y, x) and the stride of every cell, level by level."""
    grids = [np.indices((size[0] // s, size[1] // s)).reshape(2, -1).T for s in strides]
    stride = np.repeat(strides, [len(grid) for grid in grids]).astype(np.float32)
    return (np.vstack(grids).astype(np.float32) + 0.5) * stride[:, None], stride
