"""Defines Darknet's augmentations for detection. Its flip is `RandomFlip`."""

import functools
from typing import Annotated

import numpy as np

from chainer_det.config.kinds import Range, Share
from chainer_det.data.augment.colour import look_up_in_hsv
from chainer_det.data.augment.geometry import Ratio, reframe
from chainer_det.data.augment.scene import Augmentation, Scene

Jitter = Annotated[float, Range("between 0 and 0.9", 0, 0.9)]

GREY = (127.5, 127.5, 127.5)


class DarknetJitter(Augmentation):
    """Stretches each side by up to `jitter`, and puts the result somewhere on a grey square."""

    def __init__(self, jitter: Jitter = 0.3) -> None:
        self.jitter = jitter

    def apply(self, scene: Scene, rng: np.random.Generator) -> None:
        stretch = 1 + rng.uniform(-self.jitter, self.jitter, 2)
        height, width = np.rint(scene.size * stretch).clip(1).astype(int).tolist()
        scene.replace_with(scene.render((height, width)))
        side = max(height, width)
        reframe(scene, (side, side), np.rint(GREY).tolist(), rng)


class DarknetDistort(Augmentation):
    """Turns the hue by up to `hue` of a circle, and scales saturation and value.

    Each is multiplied or divided by a factor from 1 to `saturation`, or to `exposure`.
    """

    def __init__(self, hue: Share = 0.1, saturation: Ratio = 1.5, exposure: Ratio = 1.5) -> None:
        self.hue, self.largest_factors = hue, (saturation, exposure)

    def apply(self, scene: Scene, rng: np.random.Generator) -> None:
        levels = np.arange(256)
        hue = (levels + round(180 * rng.uniform(-self.hue, self.hue))) % 180
        factors = rng.uniform(1, self.largest_factors) ** rng.choice([-1, 1], 2)
        scaled = np.rint(levels[:, None] * factors).clip(0, 255)
        table = np.column_stack([hue, scaled]).astype(np.uint8)[None]
        scene.recolour(functools.partial(look_up_in_hsv, table))
