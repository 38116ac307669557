"""SSD's loss."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Literal

import chainer
import chainer.functions as F
import numpy as np
from chainer import Variable
from chainer.backends.cuda import to_cpu
from chainercv.links.model import ssd

from chainer_det.boxes import MAX_LOG_SCALE, Array, Size
from chainer_det.config.kinds import Count, NonNegative, Share
from chainer_det.models.inputs import stack_images
from chainer_det.models.ssd.anchors import offset_scale
from chainer_det.models.ssd.targets import Matching, SSDEncoder, Targets
from chainer_det.models.train_chain import TrainChain
from chainer_det.runtime.world import Communicator


class SSDTrainChain(TrainChain[Targets]):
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
        self._normaliser: float | None = None
        # The converter's last labels on the device and on the host, which saves a wait for them.
        self._labels = (np.zeros(0), np.zeros(0))

    def anchors(self, input_size: Size) -> Array | None:
        return self.encoder.anchors

    @contextlib.contextmanager
    def whole_batch(self, batch: Sequence[Targets], n_parts: int) -> Iterator[None]:
        """Within the block, parts of `batch` are normalised as the whole would be."""
        n_positive = sum(int(np.count_nonzero(example[2])) for example in batch)
        self._normaliser = self._mean_over_ranks(n_positive) / n_parts
        try:
            yield
        finally:
            self._normaliser = None

    def converter(self, batch: Sequence[Targets], device: object = None) -> tuple[Array, ...]:
        pixels, *targets = zip(*batch)
        imgs = stack_images(pixels, self.model.mean, self.device, self.encoder.frame)
        columns = [np.stack(column) for column in targets]
        sent = [self.device.send(column) for column in columns]
        self._labels = (sent[1], columns[1])
        return imgs, *sent

    def forward(self, imgs: Array, gt_mb_locs: Array, gt_mb_labels: Array) -> Variable:
        locs, confs = self.model(imgs)
        loss = self.multibox_loss(locs, confs, gt_mb_locs, gt_mb_labels)
        chainer.report({"loss": loss}, self)
        return loss

    def multibox_loss(
        self, locs: Variable, confs: Variable, gt_mb_locs: Array, gt_mb_labels: Array
    ) -> Variable:
        sent, on_host = self._labels
        positive = (on_host if gt_mb_labels is sent else to_cpu(gt_mb_labels)) > 0
        rows = self.device.send(np.flatnonzero(positive))
        negatives = _hard_negatives(confs.array, gt_mb_labels > 0, positive.sum(axis=1), self.k)
        chosen = self.xp.sort(self.xp.concatenate([rows, negatives]))
        logits, labels = confs.reshape(positive.size, -1)[chosen], gt_mb_labels.ravel()[chosen]
        predicted, wanted = locs.reshape(-1, 4)[rows], gt_mb_locs.reshape(-1, 4)[rows]
        conf_errors = F.softmax_cross_entropy(logits, labels, reduce="no")
        if self.box_loss == "giou" and len(rows):
            unit = self.xp.asarray(offset_scale(self.model))
            iou, giou = _overlaps(predicted * unit, wanted * unit)
            # A positive's target is its class with the weight IoU, and the background otherwise.
            loc_errors, background_share = 1 - giou, self.xp.zeros(positive.size, np.float32)
            background_share[rows] = 1 - iou.array
            as_background = F.softmax_cross_entropy(logits, 0 * labels, reduce="no")
            conf_errors += (as_background - conf_errors) * background_share[chosen]
        else:
            loc_errors = F.huber_loss(predicted, wanted, 1, "no")
        normaliser = self._normaliser or self._mean_over_ranks(len(rows))
        loc_loss, conf_loss = F.sum(loc_errors) / normaliser, F.sum(conf_errors) / normaliser
        chainer.report({"loss/loc": loc_loss, "loss/conf": conf_loss}, self)
        return self.alpha * loc_loss + conf_loss

    def _mean_over_ranks(self, n_positive: int) -> float:
        """Positives a rank. The mean is needed because gradients are averaged over ranks."""
        return max(self.comm.allreduce_obj(n_positive), 1) / self.comm.size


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
