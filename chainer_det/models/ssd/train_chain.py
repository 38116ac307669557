"""SSD's loss."""

from collections.abc import Sequence
from typing import Any

import chainer
import chainer.functions as F
import numpy as np

from chainer_det.config.kinds import Count, NonNegative, Share
from chainer_det.models.inputs import stack_images
from chainer_det.models.ssd.targets import SSDEncoder
from chainer_det.runtime.world import Alone, Communicator


class SSDTrainChain(chainer.Chain):
    """ChainerCV's multibox loss: `k` hard negatives a positive, localisation weighted by `alpha`.

    Unlike there, an image without boxes teaches something too: it gives `k` negatives.
    """

    def __init__(
        self,
        model: Any,
        alpha: NonNegative = 1,
        k: Count = 3,
        iou_thresh: Share = 0.5,
        random_interpolation: bool = True,
        comm: Communicator = None,
    ) -> None:
        super().__init__()
        with self.init_scope():
            self.model = model
        self.alpha, self.k, self.comm = alpha, k, comm or Alone()
        self.encoder = SSDEncoder(model, iou_thresh, random_interpolation)

    def anchors(self, input_size: tuple[int, int]) -> np.ndarray:
        return self.encoder.anchors

    def converter(
        self, batch: Sequence[tuple[np.ndarray, ...]], device: Any = None
    ) -> tuple[Any, ...]:
        pixels, offsets, labels = zip(*batch)
        imgs = stack_images(pixels, self.model.mean, self.device)
        return imgs, self.device.send(np.stack(offsets)), self.device.send(np.stack(labels))

    def forward(self, imgs: Any, gt_mb_locs: Any, gt_mb_labels: Any) -> chainer.Variable:
        locs, confs = self.model(imgs)
        positive = gt_mb_labels > 0
        chosen = positive | _hard_negatives(confs.array, positive, self.k)
        # The mean over ranks, since gradients are averaged over them.
        n_positive = max(self.comm.allreduce_obj(int(positive.sum())), 1) / self.comm.size

        rows = positive.nonzero()
        loc_loss = F.sum(F.huber_loss(locs[rows], gt_mb_locs[rows], 1, "no")) / n_positive
        rows = chosen.nonzero()
        errors = F.softmax_cross_entropy(confs[rows], gt_mb_labels[rows], reduce="no")
        conf_loss = F.sum(errors) / n_positive
        loss = self.alpha * loc_loss + conf_loss
        chainer.report({"loss": loss, "loss/loc": loc_loss, "loss/conf": conf_loss}, self)
        return loss


def _hard_negatives(logits: Any, positive: Any, k: int) -> Any:
    """A mask of each image's background anchors that look least like background."""
    xp = chainer.backend.get_array_module(logits)
    by_class = xp.ascontiguousarray(logits.transpose(2, 0, 1))  # Reduces faster than a short axis.
    top = by_class.max(axis=0)
    loss = xp.log(xp.exp(by_class - top).sum(axis=0)) + top - by_class[0]
    order = xp.argsort(xp.where(positive, np.float32(1), -loss), axis=1)
    wanted = k * xp.maximum(positive.sum(axis=1), 1)
    hard = xp.zeros_like(positive)
    hard[xp.arange(len(order))[:, None], order] = xp.arange(order.shape[1]) < wanted[:, None]
    return hard
