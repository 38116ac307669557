"""A classifier's examples: an image, and a target with a number for each class."""

from collections.abc import Sequence

import chainer
import numpy as np

from chainer_det.data.augment.classification import LabelledScene, LabelMixUp
from chainer_det.data.augment.mixing import Mixing, MixUp
from chainer_det.data.augment.scene import Scene
from chainer_det.data.classification import as_target, classes_in
from chainer_det.data.dataset import Dataset, DetectionDataset
from chainer_det.data.images import to_pixels
from chainer_det.data.loading.pipeline import Pipeline, Transform, Until
from chainer_det.data.tiles import Tiles
from chainer_det.errors import UserError
from chainer_det.models.classifier.network import Classifier, scene_of
from chainer_det.models.train_chain import encoder_of
from chainer_det.structures.boxes import Array, Size

Labelled = tuple[Array, Array]


class LabelEncoder:
    def __init__(self, model: Classifier) -> None:
        self.model = model

    def input_size(self, size: Size) -> Size:
        return self.model.size

    def __call__(self, scene: Scene, rng: np.random.Generator) -> Labelled:
        assert isinstance(scene, LabelledScene)
        return self.model.prepare(scene), scene.target.astype(np.float32)


class LabelPipeline(Pipeline):
    """A user's dataset gives `(img, label)`, and a user's transform takes and returns that."""

    def __init__(
        self, dataset: Dataset, augment: Sequence[Transform | Until], encoder: LabelEncoder
    ) -> None:
        steps = [
            Until(_for_labels(step.step), step.end)
            if isinstance(step, Until)
            else _for_labels(step)
            for step in augment
        ]
        super().__init__(dataset, steps, encoder)
        self._model = encoder.model

    def _through(
        self, steps: list[Transform], index: int, rng: np.random.Generator, iteration: int
    ) -> LabelledScene:
        example = super()._through(steps, index, rng, iteration)
        if isinstance(example, LabelledScene):
            return example
        try:
            if not isinstance(example, tuple | list) or len(example) != 2:
                raise UserError("a classifier's dataset and transforms must return (img, label)")
            target = as_target(example[1], self._model.n_fg_class, self._model.multi_label)
            return scene_of(to_pixels(np.asarray(example[0])), target, iteration)
        except UserError as error:
            raise UserError(f"{type(self.dataset).__name__}[{index}]: {error}") from None

    def _load(self, index: int, iteration: int) -> object:
        if not isinstance(self.dataset, DetectionDataset):
            return self.dataset[index]
        target = np.zeros(self._model.n_fg_class, np.float32)
        target[classes_in(self.dataset, index)] = 1
        return LabelledScene(self.dataset.sample(index), target, iteration)


def pipeline_for(
    chain: chainer.Link, dataset: Dataset, augment: Sequence[Transform | Until], tiles: Tiles | None
) -> Pipeline:
    """The pipeline that makes the examples of any train chain."""
    encoder = encoder_of(chain)
    if not isinstance(encoder, LabelEncoder):
        return Pipeline(dataset, augment, encoder, tiles)
    if tiles:
        raise UserError("tiles: a classifier sees whole images; set tiles=null")
    return LabelPipeline(dataset, augment, encoder)


def _for_labels(step: Transform) -> Transform:
    if isinstance(step, MixUp):
        return LabelMixUp(step.alpha, step.probability)
    if isinstance(step, Mixing):
        raise UserError(f"data.augment: {type(step).__name__} cannot mix a classifier's labels")
    return step
