"""Scores a classifier or a regressor with scikit-learn."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Annotated, Literal

import chainer
import chainer.functions as F
import numpy as np
from chainer.backends.cuda import to_cpu

from chainer_det.config.kinds import Count, Function, InSlot
from chainer_det.data.dataset import Dataset
from chainer_det.data.loading.pipeline import Transform
from chainer_det.errors import UserError, import_extra
from chainer_det.models.detector_model import tasks_of
from chainer_det.runtime.world import Communicator
from chainer_det.structures.boxes import Array
from chainer_det.tasks.image_labels import ImageLabels
from chainer_det.tasks.scoring import BATCH_SIZE
from chainer_det.training.evaluators.validation_loss import Evaluator

Score = Literal["accuracy", "top_k", "f1", "roc_auc", "pr_auc", "mae", "rmse", "mape"]
Average = Literal["macro", "micro", "weighted"]

_ERRORS = {
    "mae": "mean_absolute_error",
    "rmse": "root_mean_squared_error",
    "mape": "mean_absolute_percentage_error",
}
_TOP_K_NEEDS = "top_k needs one class for each example, out of several"


class ScoreEvaluator(Evaluator):
    """Adds `scores` over all examples to `Evaluator`'s values. The first picks the best weights.

    The targets are the last array of a batch. The model's outputs are logits, or for `mae`, `rmse`
    and `mape` the values themselves. `k` is that of `top_k`, and `average` joins the classes' `f1`,
    `roc_auc` and `pr_auc`.
    """

    def __init__(
        self,
        dataset: Dataset,
        train_chain: chainer.Link,
        model: chainer.Link,
        scores: Sequence[Score] = ("accuracy",),
        k: Count = 5,
        average: Average = "macro",
        valid_batch_size: Count = BATCH_SIZE,
        comm: Communicator | None = None,
        converter: Function | None = None,
        augment: Sequence[Annotated[Transform, InSlot("augmentation")]] = (),
    ) -> None:
        super().__init__(dataset, train_chain, valid_batch_size, comm, converter, augment)
        self._metrics = import_extra("sklearn.metrics", "classify")
        if not scores:
            raise ValueError("`scores` is empty")
        # For a user's model, the targets tell whether an example can have several classes.
        self._task = next((t for t in tasks_of(model) if isinstance(t, ImageLabels)), None)
        if self._task and self._task.multi_label and "top_k" in scores:
            raise ValueError(_TOP_K_NEEDS)
        self._model, self.main_score = model, scores[0]
        self._scores, self._k, self._average = scores, k, average

    def _keep(self, inputs: object) -> tuple[Array, ...]:
        arrays = tuple(inputs.values()) if isinstance(inputs, dict) else inputs
        if not isinstance(arrays, tuple) or len(arrays) < 2:
            raise UserError(f"{self.name}: scores need examples of the form (input, target)")
        outputs = getattr(self._chain, "y", None)
        outputs = self._model(*arrays[:-1]) if outputs is None else outputs
        kept = [chainer.as_array(outputs), chainer.as_array(arrays[-1])]
        if not all(isinstance(array, chainer.get_array_types()) for array in kept):
            raise UserError(f"{self.name}: scores need one array of outputs and one of targets")
        return tuple(to_cpu(array).reshape(len(array), -1).copy() for array in kept)

    def _score(self, kept: list[tuple[Array, ...]]) -> dict[str, float]:
        outputs, targets = map(np.concatenate, zip(*kept))
        if not np.isfinite(outputs).all():
            return dict.fromkeys(self._scores, math.nan)
        try:
            return {name: float(self._one(name, outputs, targets)) for name in self._scores}
        except ValueError as error:
            raise UserError(
                f"{self.name}: cannot score outputs of the shape {outputs.shape} against targets "
                f"of the shape {targets.shape}: {error}"
            ) from error

    def _one(self, name: Score, outputs: Array, targets: Array) -> float:
        metrics = self._metrics
        if name in _ERRORS:
            if self._task:
                outputs = (F.sigmoid if self._task.multi_label else F.softmax)(outputs).array
            return getattr(metrics, _ERRORS[name])(targets, outputs)
        true, predicted, probability, multi_label = self._decisions(outputs, targets)
        if name == "accuracy":
            return metrics.accuracy_score(true, predicted)
        if name == "top_k":
            if multi_label:
                raise ValueError(_TOP_K_NEEDS)
            n_classes = true.shape[1]
            if self._k == 1 or self._k >= n_classes:  # scikit-learn treats two classes apart.
                return metrics.accuracy_score(true, predicted) if self._k == 1 else 1
            return metrics.top_k_accuracy_score(
                true.argmax(axis=1), probability, k=self._k, labels=range(n_classes)
            )
        occurs = true.sum(axis=0) > 0
        if name == "f1":
            f1 = functools.partial(metrics.f1_score, zero_division=0)
            return self._over_classes(f1, true, predicted, occurs | predicted.any(axis=0))
        if name == "pr_auc":
            return self._over_classes(metrics.average_precision_score, true, probability, occurs)
        defined = occurs & ~true.all(axis=0)
        return self._over_classes(metrics.roc_auc_score, true, probability, defined)

    def _decisions(self, logits: Array, targets: Array) -> tuple[Array, Array, Array, bool]:
        """Returns the truth, the decision and its probability, for each example and class.

        The fourth value says whether an example can have several classes.
        """
        classes = np.arange(logits.shape[1])
        if targets.shape[1] == 1 and targets.dtype.kind in "iu":
            labelled = targets[:, 0] != -1  # Chainer's losses ignore these too.
            logits, targets = logits[labelled], targets[labelled]
            if len(classes) > 1 and np.isin(targets, classes).all():
                targets = targets == classes
        if targets.shape != logits.shape or targets.min() < 0 or targets.max() > 1:
            raise ValueError("a target must be a class's number, or from 0 to 1 for each class")
        is_single = len(classes) > 1 and np.allclose(targets.sum(axis=1), 1, atol=0.01)
        logits = logits.astype(np.float64)  # In float32, sure answers would all tie at 1.
        if self._task.multi_label if self._task else not is_single:
            return targets >= 0.5, logits > 0, F.sigmoid(logits).array, True
        true, predicted = (a.argmax(axis=1)[:, None] == classes for a in (targets, logits))
        return true, predicted, F.softmax(logits).array, False

    def _over_classes(
        self, score: Callable[[Array, Array], float], true: Array, found: Array, defined: Array
    ) -> float:
        """Averages `score` over the classes for which it is `defined` on this data."""
        if not (defined.any() and true.any()):
            return math.nan
        if self._average == "micro":
            return score(true.ravel(), found.ravel())
        true, found = true[:, defined], found[:, defined]
        weights = true.sum(axis=0) if self._average == "weighted" else None
        return float(np.average(list(map(score, true.T, found.T)), weights=weights))
