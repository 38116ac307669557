"""Computes Faster R-CNN's four losses, for batches of any size.

Each loss is a mean over an image's sample, and then over the images, as in ChainerCV. Targets
are chosen on the host. The head runs within `loss`, since the targets decide its RoIs.
"""

import abc
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import chainer
import chainer.functions as F
import numpy as np
from chainer import Variable
from chainer.backends.cuda import to_cpu
from chainercv.links.model import faster_rcnn, fpn
from chainercv.links.model.faster_rcnn.region_proposal_network import _enumerate_shifted_anchor

from chainer_det.config.kinds import Count, Positive
from chainer_det.models.faster_rcnn.proposals import by_level, host_anchors, propose
from chainer_det.models.faster_rcnn.targets import (
    Example,
    FasterRCNNEncoder,
    Selection,
    sample_anchors,
    sample_proposals,
)
from chainer_det.models.inputs import round_up, stack_images
from chainer_det.models.train_chain import Converter, Normalisers, Term, Terms, TrainChain
from chainer_det.runtime.world import Communicator, all_gather
from chainer_det.structures.boxes import Array, Size, clip_boxes

_TERMS = ("rpn_loc_loss", "rpn_cls_loss", "roi_loc_loss", "roi_cls_loss")


class _Truth(NamedTuple):
    bbox: Array
    label: Array
    size: Size
    rng: np.random.Generator


class _Rows(NamedTuple):
    """Holds the sampled anchors or RoIs of all images of a batch."""

    image: Array
    index_in_image: Array
    label: Array
    offsets: Array
    weight: Array


class _Targets(NamedTuple):
    n_images: int
    anchors: _Rows
    head_inputs: tuple[object, ...]  # The sampled RoIs, as the head takes them.
    rois: _Rows
    rpn_outputs: tuple[Variable, ...] = ()  # Offsets and logits, if `outputs` could not give them.


_PyramidOutputs = tuple[Sequence[Variable], ...]  # For each level: its map, offsets and logits.


class _TwoStageChain(TrainChain[Example]):
    def converter(
        self, batch: Sequence[Example], device: object = None, padded: Size | None = None
    ) -> tuple[object, ...]:
        pixels, bboxes, labels, scales, seeds = zip(*batch)
        sizes = [image.shape[:2] for image in pixels]
        padded = padded or self._common_size(batch)
        mean = (self.model if hasattr(self.model, "mean") else self.model.extractor).mean
        return stack_images(pixels, mean, self.device, padded), bboxes, labels, scales, sizes, seeds

    def converter_for_parts(self, batch: Sequence[Example]) -> Converter:
        return functools.partial(self.converter, padded=self._common_size(batch))

    def known_normalisers(self, imgs: Array, *truth: object) -> Normalisers:
        return dict.fromkeys(_TERMS, len(imgs))

    def targets(
        self,
        outputs: Any,
        imgs: Array,
        bboxes: Sequence[Array],
        labels: Sequence[Array],
        scales: Sequence[float] | None = None,
        sizes: Sequence[Size] | None = None,
        seeds: Sequence[int] | None = None,
    ) -> _Targets:
        """`imgs` is a mean-subtracted batch; `sizes` are the images' own before padding."""
        truths = []
        for i in range(len(imgs)):
            size = imgs.shape[2:] if sizes is None else sizes[i]
            bbox, has_area = clip_boxes(to_cpu(bboxes[i]).astype(np.float32), size)
            rng = np.random.default_rng(np.random.randint(1 << 31) if seeds is None else seeds[i])
            truths.append(_Truth(bbox[has_area], to_cpu(labels[i])[has_area], size, rng))
        scales = [1.0] * len(imgs) if scales is None else scales
        return self._sample(outputs, imgs.shape[2:], truths, list(scales))

    def loss(self, outputs: Any, targets: _Targets) -> Terms:
        sums = self._losses(outputs, targets)
        return {name: Term(total, targets.n_images) for name, total in zip(_TERMS, sums)}

    @abc.abstractmethod
    def _sample(
        self, outputs: Any, size: Size, truths: list[_Truth], scales: list[float]
    ) -> _Targets:
        """Samples the anchors and the proposals for an input of this size."""

    @abc.abstractmethod
    def _losses(self, outputs: Any, targets: _Targets) -> list[Variable]:
        """Returns `_TERMS`, each summed over the images."""

    def _common_size(self, batch: Sequence[Example]) -> Size:
        """Returns the size that holds every image of the batch on all ranks."""
        everyone = all_gather(self.comm, [example[0].shape[:2] for example in batch])
        height, width = np.max([size for part in everyone for size in part], axis=0).tolist()
        return round_up((height, width), getattr(self.model, "stride", 1))

    def _join(self, samples: list[Selection]) -> _Rows:
        counts = [len(sample.chosen) for sample in samples]
        weights = (1 / np.maximum(counts, 1)).astype(np.float32)
        image = np.repeat(np.arange(len(samples), dtype=np.int32), counts)
        columns = (image, *map(np.concatenate, zip(*samples)), weights[image])
        return _Rows(*columns)

    def _sent(self, rows: _Rows) -> _Rows:
        return _Rows(*map(self.device.send, rows))

    def _sample_rois(
        self, proposals: list[Array], truths: list[_Truth], n_sample: int
    ) -> tuple[Array, _Rows]:
        """Samples RoIs from the proposals and the true boxes, which give the first positives."""
        chosen, samples = [], []
        for rois, truth in zip(proposals, truths):
            candidates = np.vstack([rois, truth.bbox])
            samples.append(
                sample_proposals(candidates, truth.bbox, truth.label, n_sample, truth.rng)
            )
            chosen.append(candidates[samples[-1].chosen])
        return np.vstack(chosen), self._join(samples)

    def _box_loss(self, predicted: Variable, rows: _Rows, sigma: float) -> Variable:
        """Returns the smooth L1 loss of the positives."""
        beta = 1 / sigma**2
        errors = F.huber_loss(predicted, rows.offsets, beta, "sum_along_second_axis") / beta
        return F.sum(errors * (rows.weight * (rows.label > 0)))

    def _head_losses(
        self, outputs: tuple[Variable, Variable], rows: _Rows, sigma: float
    ) -> list[Variable]:
        locs, logits = outputs
        if not len(logits):
            return [Variable(self.xp.zeros((), np.float32))] * 2
        own_class = locs.reshape(len(logits), -1, 4)[self.xp.arange(len(logits)), rows.label]
        errors = F.softmax_cross_entropy(logits, rows.label, reduce="no")
        return [self._box_loss(own_class, rows, sigma), F.sum(errors * rows.weight)]


class FasterRCNNTrainChain(_TwoStageChain):
    """Trains FasterRCNNVGG16, and other subclasses of ChainerCV's single-map Faster R-CNN."""

    def __init__(
        self,
        model: faster_rcnn.FasterRCNN,
        rpn_sigma: Positive = 3,
        roi_sigma: Positive = 1,
        n_anchors: Count = 256,
        n_rois: Count = 128,
        comm: Communicator | None = None,
    ) -> None:
        super().__init__(model, FasterRCNNEncoder(model.min_size, model.max_size), comm)
        self.rpn_sigma, self.roi_sigma = rpn_sigma, roi_sigma
        self.n_anchors, self.n_rois = n_anchors, n_rois

    def anchors(self, input_size: Size) -> Array:
        stride = self.model.rpn.feat_stride
        grid = (-(-length // stride) for length in input_size)
        return _enumerate_shifted_anchor(self.model.rpn.anchor_base, stride, *grid)

    def outputs(self, imgs: Array) -> Variable:
        """ChainerCV's RPN makes its proposals as it runs, so it runs with the targets."""
        return self.model.extractor(imgs)

    def _sample(
        self, features: Variable, size: Size, truths: list[_Truth], scales: list[float]
    ) -> _Targets:
        model = self.model
        locs, logits, rois, roi_indices, anchors = model.rpn(features, size, scales)
        anchors, samples = to_cpu(anchors), []
        for truth in truths:
            inside = (anchors[:, :2] >= 0).all(axis=1) & (anchors[:, 2:] <= truth.size).all(axis=1)
            samples.append(
                sample_anchors(anchors, inside, truth.bbox, self.n_anchors, 0.5, truth.rng)
            )
        anchor_rows = self._sent(self._join(samples))

        rois, roi_indices = to_cpu(rois), to_cpu(roi_indices)
        proposals = [rois[roi_indices == i] for i in range(len(truths))]
        rois, rows = self._sample_rois(proposals, truths, self.n_rois)
        mean, std = (
            np.array(v, np.float32) for v in (model.loc_normalize_mean, model.loc_normalize_std)
        )
        rows = self._sent(rows._replace(offsets=(rows.offsets - mean) / std))
        head_inputs = (self.device.send(rois), rows.image)
        return _Targets(len(truths), anchor_rows, head_inputs, rows, (locs, logits))

    def _losses(self, features: Variable, targets: _Targets) -> list[Variable]:
        rows = targets.anchors
        locs, logits = (y[rows.image, rows.index_in_image] for y in targets.rpn_outputs)
        errors = F.softmax_cross_entropy(logits, rows.label, reduce="no")
        rpn_losses = [self._box_loss(locs, rows, self.rpn_sigma), F.sum(errors * rows.weight)]
        outputs = self.model.head(features, *targets.head_inputs)
        return rpn_losses + self._head_losses(outputs, targets.rois, self.roi_sigma)


class FPNTrainChain(_TwoStageChain):
    """Trains the Faster R-CNN models that have a feature pyramid."""

    def __init__(
        self,
        model: fpn.FasterRCNN,
        n_anchors: Count = 256,
        n_rois: Count = 512,
        comm: Communicator | None = None,
    ) -> None:
        super().__init__(model, FasterRCNNEncoder(model._min_size, model._max_size), comm)
        self.n_anchors, self.n_rois = n_anchors, n_rois

    def anchors(self, input_size: Size) -> Array:
        padded = np.array(round_up(input_size, self.model.stride))
        grids = [np.ceil(padded * scale).astype(int) for scale in self.model.extractor.scales]
        return np.vstack(host_anchors(self.model.rpn, tuple(map(tuple, grids))))

    def outputs(self, imgs: Array) -> _PyramidOutputs:
        model = self.model
        # ChainerCV's models keep their ImageNet statistics.
        learning = chainer.config.train and getattr(model, "trains_extractor_statistics", False)
        with chainer.using_config("train", learning):
            maps = model.extractor(imgs)
        return maps, *model.rpn(maps)

    def _sample(
        self, outputs: _PyramidOutputs, size: Size, truths: list[_Truth], scales: list[float]
    ) -> _Targets:
        model, (maps, locs, logits) = self.model, outputs
        levels = host_anchors(model.rpn, tuple(h.shape[2:] for h in maps))
        anchors, samples = np.vstack(levels), []
        for truth in truths:
            inside = np.all((anchors[:, :2] >= 0) & (anchors[:, 2:] < truth.size), axis=1)
            samples.append(
                sample_anchors(anchors, inside, truth.bbox, self.n_anchors, 0.25, truth.rng)
            )
        anchor_rows = self._sent(self._join(samples))

        proposals = propose(model.rpn, locs, logits, levels, size)
        rois, rows = self._sample_rois(proposals, truths, self.n_rois)
        # The head takes its RoIs, and returns its results, level by level.
        numbers, send = by_level(model.bbox_head, rois), self.device.send
        head_inputs = ([send(rois[n]) for n in numbers], [send(rows.image[n]) for n in numbers])
        rows = _Rows(*(column[np.concatenate(numbers)] for column in rows))
        unit = np.repeat(model.bbox_head.std, 2).astype(np.float32)
        rows = self._sent(rows._replace(offsets=rows.offsets / unit))
        return _Targets(len(truths), anchor_rows, head_inputs, rows)

    def _losses(self, outputs: _PyramidOutputs, targets: _Targets) -> list[Variable]:
        rows = targets.anchors
        locs, logits = (F.concat(y)[rows.image, rows.index_in_image] for y in outputs[1:])
        errors = F.sigmoid_cross_entropy(logits, rows.label, reduce="no")
        rpn_losses = [self._box_loss(locs, rows, 3), F.sum(errors * rows.weight)]
        head_outputs = self.model.bbox_head(outputs[0], *targets.head_inputs)
        return rpn_losses + self._head_losses(head_outputs, targets.rois, 1)
