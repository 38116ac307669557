"""Gives a run its best threshold while it trains, from the validation that it does anyway."""

from pathlib import Path

import chainer
from chainer.training import Trainer

from chainer_det.metrics.analysis import Analysis
from chainer_det.runs.thresholds import save_threshold
from chainer_det.training.evaluators.detection import DetectionEvaluator
from chainer_det.training.snapshots.saving import BestModel, copy_of_weights


class BestThreshold(chainer.training.Extension):
    """After each validation, so that both the last and the best weights get theirs."""

    priority = BestModel.priority + 1  # So that the files of weights carry it.

    def __init__(self, evaluator: DetectionEvaluator, model: chainer.Link) -> None:
        self._evaluator, self._model = evaluator, model

    def __call__(self, trainer: Trainer) -> None:
        boxes, self._evaluator.last_pass = self._evaluator.last_pass, None
        n_classes = len(self._evaluator.dataset.label_names)
        if boxes and (best := Analysis(*boxes.result(), n_classes).best_f1()) and best["f1"]:
            weights = copy_of_weights(trainer, self._model)
            save_threshold(Path(trainer.out), weights, best["threshold"])
