"""Computes SSD's loss."""

import functools
from collections.abc import Sequence
from typing import Literal, NamedTuple

import chainer
import chainer.functions as F
import numpy as np
from chainer import Variable
from chainercv.links.model import ssd

from chainer_det.config.kinds import Count, NonNegative, Share
from chainer_det.kernels.replay import computed, constant, replayed
from chainer_det.models.inputs import stack_images
from chainer_det.models.layers.overlap import offset_overlaps
from chainer_det.models.ssd.anchors import offset_scale
from chainer_det.models.ssd.targets import Example, Matching, SSDEncoder
from chainer_det.models.train_chain import Normalisers, Term, Terms, TrainChain
from chainer_det.runtime.world import Communicator
from chainer_det.structures.boxes import Array, Size

_MIN_ROWS = 32
_FILLER = -1  # The label of a padding row. Chainer's cross-entropy ignores it.


class Targets(NamedTuple):
    """Numbers the anchors through the batch. The lists are padded, so that their lengths repeat."""

    positives: Array
    offsets: Array  # The offsets of the positives.
    weight: Array  # 1 for each positive, and 0 for padding.
    chosen: Array  # The positives and then the hard negatives.
    labels: Array  # The labels of the chosen anchors.
    n_positives: int


class SSDTrainChain(TrainChain[Example]):
    """ChainerCV's multibox loss: `k` hard negatives a positive, localisation weighted by `alpha`.

    Unlike there, an image without boxes teaches something too: it gives `k` negatives.
    `matching: adaptive` replaces `iou_thresh` by a threshold for each box. With `box_loss: giou`,
    boxes learn from their overlap, and scores learn to predict it.
    """

    encoder: SSDEncoder

    def __init__(
        self,
        model: ssd.SSD,
        alpha: NonNegative = 1,
        k: Count = 3,
        iou_thresh: Share = 0.5,
        random_interpolation: bool = True,
        matching: Matching = "iou",
        box_loss: Literal["smooth_l1", "giou"] = "smooth_l1",
        comm: Communicator | None = None,
    ) -> None:
        super().__init__(model, SSDEncoder(model, iou_thresh, random_interpolation, matching), comm)
        self.alpha, self.k, self.box_loss = alpha, k, box_loss

    def anchors(self, input_size: Size) -> Array | None:
        return self.encoder.anchors

    def converter(self, batch: Sequence[Example], device: object = None) -> tuple[Array, ...]:
        """The truth stays on the host, where `targets` counts it without waiting for a GPU."""
        pixels, *truth = zip(*batch)
        imgs = stack_images(pixels, self.model.mean, self.device, self.encoder.frame)
        return imgs, *map(np.stack, truth)

    def known_normalisers(self, imgs: Array, offsets: Array, labels: Array) -> Normalisers:
        return dict.fromkeys(("loss/loc", "loss/conf"), int(np.count_nonzero(labels)))

    def targets(
        self, outputs: Sequence[Variable], imgs: Array, offsets: Array, labels: Array
    ) -> Targets:
        positive = labels > 0
        rows, ranks = np.flatnonzero(positive), _negative_ranks(positive, self.k)
        # There are at most `k` negatives for each positive, and for each image without one.
        length = max(1 << (len(rows) + len(labels)).bit_length(), _MIN_ROWS)
        classes = np.full((1 + self.k) * length, _FILLER, np.int32)
        classes[: len(rows)], classes[length : length + len(ranks)] = labels[positive], 0
        columns = (rows, offsets[positive], np.ones(len(rows), np.float32))
        positives, wanted, weight = self.device.send([_filled(c, length) for c in columns])
        ranked = _hardest_first(outputs[1].array, self.device.send(positive))
        negatives = ranked.ravel()[self.device.send(_filled(ranks, self.k * length))]
        chosen = self.xp.concatenate([positives, negatives])
        return Targets(positives, wanted, weight, chosen, self.device.send(classes), len(rows))

    def loss(self, outputs: Sequence[Variable], targets: Targets) -> Terms:
        sums = replayed(self._sums, *outputs[:2], *targets[:5])
        return {name: Term(total, targets.n_positives) for name, total in sums.items()}

    def _sums(self, locs: Variable, confs: Variable, *targets: Array) -> dict[str, Variable]:
        rows, wanted, weight, chosen, labels = targets
        predicted, logits = locs.reshape(-1, 4)[rows], confs.reshape(-1, confs.shape[2])[chosen]
        if self.box_loss == "giou":
            unit = constant(self.xp.asarray(np.tile(offset_scale(self.model), (len(rows), 1))))
            iou, giou = offset_overlaps(predicted * unit, chainer.as_variable(wanted) * unit)
            loc_errors = 1 - giou
            shares = functools.partial(_negated_shares, logits.shape[1])
            conf_errors = F.log_softmax(logits) * computed(shares, labels, iou.array)
        else:
            loc_errors = F.huber_loss(predicted, wanted, 1)
            conf_errors = F.softmax_cross_entropy(logits, labels, reduce="no")
        return {"loss/loc": F.sum(loc_errors * weight), "loss/conf": F.sum(conf_errors)}

    def combine(self, means: dict[str, Variable]) -> Variable:
        chainer.report(means, self)
        return self.alpha * means["loss/loc"] + means["loss/conf"]


def _filled(rows: Array, length: int) -> Array:
    filled = np.zeros((length, *rows.shape[1:]), rows.dtype)
    filled[: len(rows)] = rows
    return filled


def _negated_shares(n_classes: int, labels: Array, iou: Array) -> Array:
    """A positive's target is its class with the weight IoU, and the background otherwise."""
    xp = chainer.backend.get_array_module(labels)
    shares = xp.where(labels[:, None] == xp.arange(n_classes), np.float32(-1), np.float32(0))
    of_positives = shares[: len(iou)]
    of_positives *= iou[:, None]
    of_positives[:, 0] = (iou - 1) * (labels[: len(iou)] != _FILLER)
    return shares


def _negative_ranks(positive: Array, k: int) -> Array:
    """Returns the flat places of the hard negatives, in rows that have the hardest first."""
    n_anchors, n_positive = positive.shape[1], np.count_nonzero(positive, axis=1)
    wanted = np.minimum(k * np.maximum(n_positive, 1), n_anchors - n_positive)
    return np.flatnonzero(np.arange(n_anchors) < wanted[:, None])


def _hardest_first(logits: Array, positive: Array) -> Array:
    """Sorts each image's anchors, from the negative that looks least like background on."""
    xp = chainer.backend.get_array_module(logits)
    by_class = xp.ascontiguousarray(logits.transpose(2, 0, 1))  # Reduces faster than a short axis.
    top = by_class.max(axis=0)
    loss = xp.log(xp.exp(by_class - top).sum(axis=0)) + top - by_class[0]
    order = xp.argsort(xp.where(positive, np.float32(1), -loss), axis=1)
    return order + xp.arange(0, order.size, order.shape[1])[:, None]
