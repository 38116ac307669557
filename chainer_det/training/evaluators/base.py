"""Defines the base class of the built-in evaluators."""

import abc
from collections.abc import Sequence

import chainer
from chainer.training import Trainer

from chainer_det.data.dataset import Dataset, DetectionDataset
from chainer_det.data.tiles import Tiles
from chainer_det.models.detector_model import Predictor, predictor_of
from chainer_det.models.tiled import in_tiles
from chainer_det.training.update.averaging import averaged


class Evaluating(chainer.training.Extension, abc.ABC):
    """Reports `<name>/main/<score>` on every rank."""

    trigger = (1, "epoch")
    priority = chainer.training.PRIORITY_WRITER
    name = "validation"
    main_score: str
    # These leave out the scores by class, and are None if unknown.
    score_names: Sequence[str] | None = None
    dataset: Dataset

    @abc.abstractmethod
    def evaluate(self) -> dict[str, float]: ...

    def __call__(self, trainer: Trainer | None = None) -> dict[str, float]:
        with averaged(trainer):
            observation = {f"{self.name}/main/{k}": value for k, value in self.evaluate().items()}
        chainer.report(observation)
        return observation


def require_predictor(dataset: Dataset, model: chainer.Link, tiles: Tiles | None) -> Predictor:
    if not isinstance(dataset, DetectionDataset):
        raise ValueError("needs a dataset of (img, bbox, label)")
    if (predictor := predictor_of(model)) is None:
        raise ValueError(
            "needs a model with `predict(imgs) -> (bboxes, labels, scores)`, "
            "or `-> label_maps` for masks"
        )
    return in_tiles(predictor, tiles)
