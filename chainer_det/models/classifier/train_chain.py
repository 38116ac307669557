"""Computes the classifier's loss."""

from collections.abc import Sequence
from types import SimpleNamespace

import chainer
import chainer.functions as F
import numpy as np
from chainer import Variable

from chainer_det.config.kinds import Share
from chainer_det.data.dataset import Dataset
from chainer_det.data.loading.pipeline import Pipeline, Transform, Until
from chainer_det.data.tiles import Tiles
from chainer_det.errors import UserError
from chainer_det.models.classifier.examples import LabelEncoder, Labelled, LabelPipeline
from chainer_det.models.classifier.network import Classifier
from chainer_det.models.inputs import stack_images
from chainer_det.models.train_chain import Normalisers, Term, Terms, TrainChain
from chainer_det.runtime.world import Communicator
from chainer_det.structures.boxes import Array


class ClassifierTrainChain(TrainChain[Labelled]):
    """Computes softmax cross-entropy or, for multiple labels, the mean of each class's binary one.

    `label_smoothing` is the share of a target that is spread evenly over the possible answers.
    """

    def __init__(
        self, model: Classifier, label_smoothing: Share = 0, comm: Communicator | None = None
    ) -> None:
        if not isinstance(model, Classifier):
            raise ValueError(f"needs the model Classifier, not {type(model).__name__}")
        super().__init__(model, LabelEncoder(model), comm)
        self.label_smoothing = label_smoothing
        self._latest = SimpleNamespace(y=None)  # Setting an attribute would void the recordings.

    @property
    def y(self) -> Array | None:
        """The last logits, for evaluators, under the name that Chainer's Classifier uses."""
        return self._latest.y

    def pipeline(
        self, dataset: Dataset, augment: Sequence[Transform | Until], tiles: Tiles | None
    ) -> Pipeline:
        if tiles:
            raise UserError("tiles: a classifier sees whole images; set tiles=null")
        return LabelPipeline(dataset, augment, LabelEncoder(self.model))

    def converter(self, batch: Sequence[Labelled], device: object = None) -> tuple[object, ...]:
        images, targets = zip(*batch)
        x = stack_images(images, self.model.mean, self.device)
        return x, self.device.send(np.stack(targets))

    def known_normalisers(self, imgs: Array, truth: Array) -> Normalisers:
        return {"loss": len(imgs)}

    def targets(self, logits: Variable, imgs: Array, truth: Array) -> Array:
        self._latest.y = y = logits.array
        if self.model.multi_label:
            scores = _overlap(y > 0, truth >= 0.5)
        else:
            scores = {"accuracy": (y.argmax(axis=1) == truth.argmax(axis=1)).mean()}
        chainer.report(scores, self)
        n_answers = 2 if self.model.multi_label else truth.shape[1]
        return truth * (1 - self.label_smoothing) + self.label_smoothing / n_answers

    def loss(self, logits: Variable, targets: Array) -> Terms:
        if self.model.multi_label:
            total = F.sum(F.softplus(logits) - logits * targets) / targets.shape[1]
        else:
            total = -F.sum(F.log_softmax(logits) * targets)
        return {"loss": Term(total, len(targets))}

    def combine(self, means: dict[str, Variable]) -> Variable:
        return means["loss"]


def _overlap(predicted: Array, true: Array) -> dict[str, Array]:
    """Returns means over the images, which do not depend on how a batch is divided.

    An image that has no class and gets none has a precision and a recall of 1.
    """
    xp = chainer.backend.get_array_module(true)
    n_pred, n_pos = predicted.sum(axis=1), true.sum(axis=1)
    n_right = (predicted & true).sum(axis=1) + (n_pred + n_pos == 0)
    return {
        "precision": (n_right / xp.maximum(n_pred, 1)).mean(),
        "recall": (n_right / xp.maximum(n_pos, 1)).mean(),
        "n_pred": n_pred.mean(),
        "n_pos": n_pos.mean(),
    }
