"""Scores `data.test` once, when a run ends."""

import copy

import chainer
from chainer.training import Trainer

from chainer_det.data.dataset import Dataset
from chainer_det.models.weights.fitting import assign
from chainer_det.runtime.world import Communicator, from_main
from chainer_det.training.access import extensions_of
from chainer_det.training.evaluators.base import Evaluating
from chainer_det.training.snapshots.saving import BestModel, copy_of_weights
from chainer_det.training.timing.stopping import is_last
from chainer_det.training.update.averaging import averaged


class FinalTest(chainer.training.Extension):
    """Scores the best weights, or else the last, as `evaluator` scores the validation data."""

    priority = BestModel.priority - 10

    def __init__(
        self, evaluator: Evaluating, dataset: Dataset, model: chainer.Link, comm: Communicator
    ) -> None:
        self._evaluator, self.dataset, self._model, self._comm = evaluator, dataset, model, comm

    def __call__(self, trainer: Trainer) -> None:
        if not is_last(trainer):
            return
        best = next((e.weights for e in extensions_of(trainer, BestModel)), None)
        best, own = from_main(self._comm, best), copy_of_weights(None, self._model)
        evaluator = copy.copy(self._evaluator)
        evaluator.name, evaluator.dataset = self.name, self.dataset
        trainer.stop_trigger.unscheduled.add(self.name)
        with averaged(trainer):
            assign(self._model, best or {})
            evaluator()
        assign(self._model, own)
