"""Makes multi-task SSD's examples, and computes its loss."""

from collections import deque
from typing import Literal, NamedTuple

import chainer
import chainer.functions as F
import numpy as np
from chainer import Variable

from chainer_det.config.kinds import Count, NonNegative, Share
from chainer_det.data.augment.scene import Scene
from chainer_det.data.masks.label_maps import checked_mask
from chainer_det.models.multitask.loss_weights import DynamicSplit, FixedSplit, LearnedWeights
from chainer_det.models.multitask.network import MultiTask, Outputs
from chainer_det.models.ssd.targets import Example, Matching, SSDEncoder
from chainer_det.models.ssd.train_chain import SSDTrainChain
from chainer_det.models.ssd.train_chain import Targets as BoxTargets
from chainer_det.models.train_chain import Normalisers, Term, Terms
from chainer_det.runtime.world import Communicator
from chainer_det.structures.boxes import Array, Size
from chainer_det.structures.samples import VOID
from chainer_det.tasks.boxes import BOXES
from chainer_det.tasks.class_masks import CLASS_MASKS


class Targets(NamedTuple):
    """Holds the targets of both tasks. Those of a task that is off are None."""

    boxes: BoxTargets | None
    masks: Array | None
    n_labelled: int  # The pixels that are not void.


class MaskEncoder(SSDEncoder):
    """Adds the mask, at the input's size, to SSD's targets. Padding is void."""

    def __init__(
        self, model: MultiTask, iou_thresh: float, random_interpolation: bool, matching: Matching
    ) -> None:
        super().__init__(model, iou_thresh, random_interpolation, matching)
        self.n_values = model.n_fg_class + 1

    def __call__(self, scene: Scene, rng: np.random.Generator) -> Example:
        sample, mask = self.render(scene, rng), np.full(self.frame, VOID, np.int16)
        if sample.class_mask is not None:  # A user's transform may have made it.
            own = checked_mask(sample.class_mask, sample.size, self.n_values)
            mask[: sample.size[0], : sample.size[1]] = own
        return sample.image, *self.encode(sample.instances.bbox, sample.instances.label), mask


class MultiTaskTrainChain(SSDTrainChain):
    """Adds the mean cross-entropy of the labelled pixels to `SSDTrainChain`'s loss.

    With `weighting: fixed` they count `2 * split` and `2 * (1 - split)` times. `dynamic` starts so,
    and every `period` updates moves weight to the task that improves more slowly. `learned` trains
    a weight for each. A model with one task has that task's loss alone.
    """

    def __init__(
        self,
        model: MultiTask,
        weighting: Literal["fixed", "dynamic", "learned"] = "fixed",
        split: Share = 0.5,
        period: Count = 100,
        alpha: NonNegative = 1,
        k: Count = 3,
        iou_thresh: Share = 0.5,
        random_interpolation: bool = True,
        matching: Matching = "iou",
        box_loss: Literal["smooth_l1", "giou"] = "smooth_l1",
        comm: Communicator | None = None,
    ) -> None:
        super().__init__(model, alpha, k, box_loss=box_loss, comm=comm)
        self.encoder = MaskEncoder(model, iou_thresh, random_interpolation, matching)
        with self.init_scope():
            if len(model.tasks) == 1:
                self.weights = None
            elif weighting == "learned":
                self.weights = LearnedWeights()
            elif weighting == "dynamic":
                self.weights = DynamicSplit(split, period)
            else:
                self.weights = FixedSplit(split)
        # The losses of the batch's parts so far. Replay would take a list for a setting that
        # changes.
        self._losses: deque[tuple[float, float]] = deque()

    def anchors(self, input_size: Size) -> Array | None:
        return super().anchors(input_size) if BOXES in self.model.tasks else None

    def known_normalisers(  # type: ignore[override]
        self, imgs: Array, offsets: Array, labels: Array, masks: Array
    ) -> Normalisers:
        of_boxes = super().known_normalisers(imgs, offsets, labels)
        return {**of_boxes, "loss/mask": _count_labelled(masks)}

    def targets(  # type: ignore[override]
        self, outputs: Outputs, imgs: Array, offsets: Array, labels: Array, masks: Array
    ) -> Targets:
        model = self.model
        boxes = super().targets(outputs, imgs, offsets, labels) if BOXES in model.tasks else None
        sent = self.device.send(masks.astype(np.int32)) if CLASS_MASKS in model.tasks else None
        return Targets(boxes, sent, _count_labelled(masks))

    def loss(self, outputs: Outputs, targets: Targets) -> Terms:  # type: ignore[override]
        terms = {} if targets.boxes is None else super().loss(outputs, targets.boxes)
        if targets.masks is not None:
            mean = F.softmax_cross_entropy(outputs.mask_logits, targets.masks, ignore_label=VOID)
            n_labelled = targets.n_labelled
            terms["loss/mask"] = Term(mean * n_labelled, n_labelled, optional=bool(terms))
        return terms

    def combine(self, means: dict[str, Variable]) -> Variable:
        mask_loss = means.get("loss/mask")
        if BOXES not in self.model.tasks:
            chainer.report(means, self)
            return mask_loss
        box_loss = super().combine(means)
        if self.weights is None:
            return box_loss
        loss = self.weights(box_loss, mask_loss)
        chainer.report({"loss/split": self.weights.split}, self)
        if isinstance(self.weights, DynamicSplit) and chainer.config.train:
            self._losses.append((_number(box_loss), _number(mask_loss)))
        return loss

    def finish_batch(self) -> None:
        if isinstance(self.weights, DynamicSplit) and self._losses:
            total = self.comm.allreduce_obj(np.mean(self._losses, axis=0))
            self.weights.observe(*(total / self.comm.size).tolist())
            self._losses.clear()


def _count_labelled(masks: Array) -> int:
    return int(np.count_nonzero(masks != VOID))


def _number(loss: Variable | None) -> float:
    return 0 if loss is None else float(loss.array)
