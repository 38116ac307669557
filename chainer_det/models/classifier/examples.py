"""Makes a classifier's examples: an image, and a target with a number for each class."""

from collections.abc import Sequence

import numpy as np

from chainer_det.data.augment.classification import LabelledScene
from chainer_det.data.augment.mixing import Mixing, MixUp
from chainer_det.data.augment.scene import Scene
from chainer_det.data.classification import as_sample, labelled_sample
from chainer_det.data.dataset import Dataset, DetectionDataset
from chainer_det.data.loading.pipeline import Pipeline, Transform, Until
from chainer_det.errors import UserError
from chainer_det.models.classifier.network import Classifier
from chainer_det.structures.boxes import Array, Size

Labelled = tuple[Array, Array]


class LabelEncoder:
    def __init__(self, model: Classifier) -> None:
        self.model = model

    def input_size(self, size: Size) -> Size:
        return self.model.size

    def __call__(self, scene: Scene, rng: np.random.Generator) -> Labelled:
        assert isinstance(scene, LabelledScene)
        sample = self.model.prepare(scene)
        assert sample.image_labels is not None
        return sample.image, sample.image_labels.astype(np.float32)


class LabelPipeline(Pipeline):
    """A user's dataset gives `(img, label)`, and a user's transform takes and returns that."""

    def __init__(
        self, dataset: Dataset, augment: Sequence[Transform | Until], encoder: LabelEncoder
    ) -> None:
        for step in (own.step if isinstance(own, Until) else own for own in augment):
            if isinstance(step, Mixing) and not isinstance(step, MixUp):
                name = type(step).__name__
                raise UserError(f"data.augment: {name} cannot mix a classifier's labels")
        super().__init__(dataset, augment, encoder)
        self._model = encoder.model

    def _through(
        self, steps: list[Transform], index: int, rng: np.random.Generator, iteration: int
    ) -> LabelledScene:
        example = super()._through(steps, index, rng, iteration)
        if isinstance(example, LabelledScene):
            return example
        model, where = self._model, f"{type(self.dataset).__name__}[{index}]"
        sample = as_sample(example, model.n_fg_class, model.multi_label, where)
        return LabelledScene(sample, iteration)

    def _load(self, index: int, iteration: int) -> object:
        if not isinstance(self.dataset, DetectionDataset):
            return self.dataset[index]
        return LabelledScene(labelled_sample(self.dataset, index), iteration)
