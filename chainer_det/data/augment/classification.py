"""Augments a classifier's images, in a scene that carries their classes along."""

import math
from typing import cast

import numpy as np

from chainer_det.config.kinds import Positive
from chainer_det.data.augment.geometry import Scale
from chainer_det.data.augment.scene import Augmentation, Example, Scene
from chainer_det.data.images import to_chw
from chainer_det.structures.boxes import Array

_MAX_TRIALS = 10


class LabelledScene(Scene):
    """The scene of a sample with `image_labels`, which stay whatever is cut off."""

    is_cropped = False

    def crop(self, top: int, left: int, bottom: int, right: int) -> None:
        super().crop(top, left, bottom, right)
        self.is_cropped = True

    def to_example(self) -> Example:
        sample = self.render(self.size)
        return to_chw(sample.image), cast(Array, sample.image_labels)


class RandomResizedCrop(Augmentation):
    """Inception's crop: a random share of the area, from `min_ratio` to `max_ratio` times as wide
    as it is high. The model resizes it.
    """

    def __init__(
        self,
        min_area: Scale = 0.08,
        max_area: Scale = 1,
        min_ratio: Positive = 0.75,
        max_ratio: Positive = 1.333,
    ) -> None:
        if min_area > max_area or min_ratio > max_ratio:
            raise ValueError("a `min_` value is above its `max_` value")
        self.areas, self.ratios = (min_area, max_area), (min_ratio, max_ratio)

    def apply(self, scene: Scene, rng: np.random.Generator) -> None:
        height, width = scene.size
        for _ in range(_MAX_TRIALS):
            area = height * width * rng.uniform(*self.areas)
            ratio = math.exp(rng.uniform(*np.log(self.ratios)))
            size = (round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio)))
            if 0 < size[0] <= height and 0 < size[1] <= width:
                top, left = rng.integers(np.subtract(scene.size, size) + 1).tolist()
                return scene.crop(top, left, top + size[0], left + size[1])
        ratio = float(np.clip(width / height, *self.ratios))
        crop_centre(scene, min(height, width / ratio), min(width, height * ratio))


def crop_centre(scene: Scene, height: float, width: float) -> None:
    size = (max(round(height), 1), max(round(width), 1))
    top, left = (scene.size[0] - size[0]) // 2, (scene.size[1] - size[1]) // 2
    scene.crop(top, left, top + size[0], left + size[1])
