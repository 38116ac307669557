"""SSD's loss."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import chainer
import chainer.functions as F
import numpy as np
from chainer import Variable
from chainercv.links.model import ssd

from chainer_det.config.kinds import Count, NonNegative, Share
from chainer_det.models.inputs import stack_images
from chainer_det.models.ssd.anchors import offset_scale
from chainer_det.models.ssd.targets import Example, Matching, SSDEncoder
from chainer_det.models.train_chain import Normalisers, Term, Terms, TrainChain
from chainer_det.runtime.world import Communicator
from chainer_det.structures.boxes import MAX_LOG_SCALE, Array, Size


class Targets(NamedTuple):
    """Anchors are counted through the batch."""

    positives: Array
    offsets: Array  # Of the positives.
    chosen: Array  # The positives and the hard negatives.
    labels: Array  # Of the chosen anchors.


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
        rows, wanted, sent = self.device.send((np.flatnonzero(positive), offsets[positive], labels))
        negatives = _hard_negatives(outputs[1].array, sent > 0, positive.sum(axis=1), self.k)
        chosen = self.xp.sort(self.xp.concatenate([rows, negatives]))
        return Targets(rows, wanted, chosen, sent.ravel()[chosen])

    def loss(self, outputs: Sequence[Variable], targets: Targets) -> Terms:
        (locs, confs), (rows, wanted, chosen, labels) = outputs[:2], targets
        n_anchors = confs.shape[0] * confs.shape[1]
        predicted, logits = locs.reshape(-1, 4)[rows], confs.reshape(n_anchors, -1)[chosen]
        conf_errors = F.softmax_cross_entropy(logits, labels, reduce="no")
        if self.box_loss == "giou" and len(rows):
            unit = self.xp.asarray(offset_scale(self.model))
            iou, giou = _overlaps(predicted * unit, wanted * unit)
            # A positive's target is its class with the weight IoU, and the background otherwise.
            loc_errors, background_share = 1 - giou, self.xp.zeros(n_anchors, np.float32)
            background_share[rows] = 1 - iou.array
            as_background = F.softmax_cross_entropy(logits, 0 * labels, reduce="no")
            conf_errors += (as_background - conf_errors) * background_share[chosen]
        else:
            loc_errors = F.huber_loss(predicted, wanted, 1, "no")
        return {
            "loss/loc": Term(F.sum(loc_errors), len(rows)),
            "loss/conf": Term(F.sum(conf_errors), len(rows)),
        }

    def combine(self, means: dict[str, Variable]) -> Variable:
        chainer.report(means, self)
        return self.alpha * means["loss/loc"] + means["loss/conf"]


def _overlaps(predicted: Variable, wanted: Array) -> tuple[Variable, Variable]:
    """IoU and generalised IoU of boxes given as offsets. Neither depends on the anchor."""

    def area(extent: Variable) -> Variable:
        return extent[:, 0] * extent[:, 1]

    size = F.exp(F.clip(predicted[:, 2:], -2 * MAX_LOG_SCALE, MAX_LOG_SCALE))
    wanted_size = F.exp(wanted[:, 2:])
    start, wanted_start = predicted[:, :2] - size / 2, wanted[:, :2] - wanted_size / 2
    inner = F.minimum(start + size, wanted_start + wanted_size) - F.maximum(start, wanted_start)
    common, hull = area(F.relu(inner)), area(size + wanted_size - inner)
    union = area(size) + area(wanted_size) - common
    iou = common / union
    return iou, iou - 1 + union / hull


def _hard_negatives(logits: Array, positive: Array, n_positive: Array, k: int) -> Array:
    """The flat positions of each image's background anchors that look least like background.

    `n_positive` is on the host, so the result's length is known without waiting for a GPU.
    """
    xp = chainer.backend.get_array_module(logits)
    by_class = xp.ascontiguousarray(logits.transpose(2, 0, 1))  # Reduces faster than a short axis.
    top = by_class.max(axis=0)
    loss = xp.log(xp.exp(by_class - top).sum(axis=0)) + top - by_class[0]
    order = xp.argsort(xp.where(positive, np.float32(1), -loss), axis=1)
    n_anchors = order.shape[1]
    wanted = np.minimum(k * np.maximum(n_positive, 1), n_anchors - n_positive)
    ranks = xp.asarray(np.flatnonzero(np.arange(n_anchors) < wanted[:, None]))
    return order.ravel()[ranks] + ranks // n_anchors * n_anchors
