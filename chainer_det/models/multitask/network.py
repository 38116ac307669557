"""Defines the multi-task SSD networks: two on VGG16, and a light one for any backbone."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, NamedTuple, TypedDict, Unpack

import chainer
import cv2
import numpy as np
from chainer import Variable
from chainer.backends.cuda import to_cpu

from chainer_det.config.kinds import Count, InSlot, NameOrPath, Positive, Share
from chainer_det.models.backbones.base import feature_maps
from chainer_det.models.multitask.decoders import Decoders, Enlargement, NarrowDecoder, ScoreSum
from chainer_det.models.ssd import network as ssd
from chainer_det.models.weights.layout import ClassRows
from chainer_det.structures.boxes import Array, Size
from chainer_det.structures.samples import Prediction
from chainer_det.tasks.boxes import BOXES
from chainer_det.tasks.class_masks import CLASS_MASKS


class _ClassPairs(ClassRows):
    """Names the filters from classes to classes, whose second axis follows the classes too."""

    def merge(
        self, ours: Array, theirs: Array, n_ours: int, n_theirs: int, labels: Mapping[int, int]
    ) -> Array | None:
        if theirs.shape != (n_theirs + 1, n_theirs + 1, *ours.shape[2:]):
            return None
        target, source = ([0, *(label + 1 for label in side)] for side in (labels, labels.values()))
        merged = ours.copy()
        merged[np.ix_(target, target)] = theirs[np.ix_(source, source)]
        return merged


CLASS_ROWS = (
    *ssd.CLASS_ROWS,
    ClassRows(r"mask_head/(scores(/\d+)?/[Wb]|finish/b)"),
    _ClassPairs(r"mask_head/(enlarge/\d+|finish)/W"),
)


class Outputs(NamedTuple):
    """Holds the network's outputs. Those of a task that is off are None."""

    offsets: Variable | None
    logits: Variable | None
    mask_logits: Variable | None  # (N, classes with the background, height, width).


class MultiTask(ssd.SSDPrediction):
    """`predict` gives the boxes, and `detect` the masks as well."""

    def _choose_tasks(self, detection: bool, segmentation: bool) -> None:
        if not (detection or segmentation):
            raise ValueError("detection and segmentation are both off")
        self.tasks = (BOXES,) * detection + (CLASS_MASKS,) * segmentation
        self.weight_layout = replace(self.weight_layout, class_rows=CLASS_ROWS)
        if not detection:
            del self.multibox.loc, self.multibox.conf

    def _outputs(
        self, box_maps: Sequence[Variable], mask_maps: Sequence[Variable], size: Size
    ) -> Outputs:
        offsets, logits = self.multibox(box_maps) if BOXES in self.tasks else (None, None)
        masks = self.mask_head(mask_maps, size) if CLASS_MASKS in self.tasks else None
        return Outputs(offsets, logits, masks)

    def _decode(
        self, outputs: Sequence[Variable], sizes: Sequence[tuple[Size, Size]]
    ) -> list[Prediction]:
        if CLASS_MASKS not in self.tasks:
            return super()._decode(outputs[:2], sizes)
        masks = [
            _likeliest(to_cpu(logits)[:, :height, :width], size)
            for logits, (size, (height, width)) in zip(outputs[2].array, sizes)
        ]
        if BOXES not in self.tasks:
            return [Prediction(class_mask=mask) for mask in masks]
        boxes = super()._decode(outputs[:2], sizes)
        return [replace(found, class_mask=mask) for found, mask in zip(boxes, masks)]


def _likeliest(logits: Array, size: Size) -> Array:
    """Returns each pixel's class at `size`, and holds only one class at a time at that size."""
    mask, best = np.zeros(size, np.int16), np.full(size, -np.inf, np.float32)
    for value, plane in enumerate(logits):
        plane = cv2.resize(np.ascontiguousarray(plane, np.float32), size[::-1])
        mask[plane > best] = value
        np.maximum(best, plane, out=best)
    return mask


class _OnVGG16(MultiTask):
    _enlargements: tuple[Enlargement, ...]
    _enlarged_width: int | None
    _score_enlargements: tuple[Enlargement, ...]

    def __init__(
        self,
        n_fg_class: Count,
        pretrained: NameOrPath | None = None,
        detection: bool = True,
        segmentation: bool = True,
        attention: bool = False,
    ) -> None:
        if attention and not (detection and segmentation):
            raise ValueError("attention needs both detection and segmentation")
        super().__init__(n_fg_class)
        widths = [layer.W.shape[1] for layer in self.multibox.loc]
        self._choose_tasks(detection, segmentation)
        wanted = {"detection": detection, "segmentation": segmentation}
        tasks = [task for task, is_on in wanted.items() if is_on]
        with self.init_scope():
            self.decoders = Decoders(
                tasks, widths, self._enlargements, self._enlarged_width, attention
            )
            if segmentation:
                self.mask_head = ScoreSum(n_fg_class + 1, widths, self._score_enlargements)
        if pretrained:
            self.load_pretrained(pretrained)

    def forward(self, x: Variable) -> Outputs:
        maps = self.decoders(self.extractor(x))
        return self._outputs(maps.get("detection"), maps.get("segmentation"), x.shape[2:])


class MultiTaskSSD300(_OnVGG16, ssd.SSD300):
    """SSD300 with a top-down decoder for each task. `attention` lets the two inform each other."""

    _enlargements = ((3, 1, 0), (3, 1, 0), (4, 2, 1), (3, 2, 1), (4, 2, 1))
    _enlarged_width = 256
    _score_enlargements = ((3, 1, 0), (3, 1, 0), (2, 2, 0), (1, 1, 0), (2, 2, 0))


class MultiTaskSSD512(_OnVGG16, ssd.SSD512):
    """SSD512 with a top-down decoder for each task. `attention` lets the two inform each other."""

    _enlargements = ((2, 2, 0), (3, 1, 0), (2, 2, 0), (1, 1, 0), (2, 2, 0), (2, 2, 0))
    _enlarged_width = None
    _score_enlargements = ((2, 2, 0),) * 6


class _SSDOptions(TypedDict, total=False):
    min_stride: Count
    extra_channels: Count
    sizes: Sequence[Positive] | None
    aspect_ratios: Sequence[Positive]
    anchor_size: Positive | None
    pyramid_channels: Count | None
    nms_thresh: Share
    vote_thresh: Share | None
    keep_aspect: bool
    max_detections: Count


class MultiTaskSSD(MultiTask, ssd.SSD):
    """`SSD`, with all its settings, and a mask head that is `mask_channels` wide.

    That head reads the backbone's maps from a stride of 4 on.
    """

    def __init__(
        self,
        n_fg_class: Count,
        backbone: Annotated[chainer.Link, InSlot("backbone")],
        pretrained: NameOrPath | None = None,
        insize: Count | tuple[Count, Count] = 300,
        detection: bool = True,
        segmentation: bool = True,
        mask_channels: Count = 32,
        **options: Unpack[_SSDOptions],
    ) -> None:
        super().__init__(n_fg_class, backbone, pretrained, insize, **options)
        self._choose_tasks(detection, segmentation)
        if not detection:
            del self.extractor.pyramid, self.extractor.extra
            with self.extractor.init_scope():
                self.extractor.pyramid, self.extractor.extra = None, chainer.ChainList()
        if segmentation:
            self._first_mask_map, _, widths = feature_maps(backbone, 4, ssd.frame_of(self)[0])
            with self.init_scope():
                self.mask_head = NarrowDecoder(n_fg_class + 1, widths, mask_channels)

    def forward(self, x: Variable) -> Outputs:
        maps = list(self.extractor.base(x))
        mask_maps = maps[self._first_mask_map :] if CLASS_MASKS in self.tasks else []
        return self._outputs(self.extractor.on_top_of(maps), mask_maps, x.shape[2:])
