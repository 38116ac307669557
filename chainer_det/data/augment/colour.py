"""Defines the augmentations that change colours."""

import functools

import cv2
import numpy as np
from chainercv.transforms import pca_lighting

from chainer_det.config.kinds import Natural, NonNegative
from chainer_det.data.augment.scene import Augmentation, Scene
from chainer_det.runtime.streams import seed_host_generators
from chainer_det.structures.boxes import Array

_LEVELS = np.arange(256)
_HUES = 180  # OpenCV's full circle for uint8.


class RandomDistort(Augmentation):
    """SSD's colour distortion. Each of its four changes happens half of the time."""

    def __init__(
        self,
        brightness_delta: NonNegative = 32,
        contrast_low: NonNegative = 0.5,
        contrast_high: NonNegative = 1.5,
        saturation_low: NonNegative = 0.5,
        saturation_high: NonNegative = 1.5,
        hue_delta: Natural = 18,
    ) -> None:
        if contrast_low > contrast_high or saturation_low > saturation_high:
            raise ValueError("a `_low` value is above its `_high` value")
        self.brightness_delta, self.hue_delta = brightness_delta, hue_delta
        self.contrast = (contrast_low, contrast_high)
        self.saturation = (saturation_low, saturation_high)

    def apply(self, scene: Scene, rng: np.random.Generator) -> None:
        brighten, stretch, saturate, turn, contrast_first = rng.random(5) < 0.5
        shift = rng.uniform(-self.brightness_delta, self.brightness_delta) if brighten else 0
        brightness = _table(_LEVELS + shift)
        contrast = _table(_LEVELS * (rng.uniform(*self.contrast) if stretch else 1))
        if not (saturate or turn):
            scene.recolour(functools.partial(_look_up, contrast[brightness]))
            return
        saturation = _table(_LEVELS * (rng.uniform(*self.saturation) if saturate else 1))
        hue = _LEVELS + (rng.integers(-self.hue_delta, self.hue_delta + 1) if turn else 0)
        in_hsv = np.stack([_table(hue % _HUES), saturation, _table(_LEVELS)], axis=1)[None]
        scene.recolour(
            functools.partial(_look_up, contrast[brightness] if contrast_first else brightness)
        )
        scene.recolour(functools.partial(look_up_in_hsv, in_hsv))
        if stretch and not contrast_first:
            scene.recolour(functools.partial(_look_up, contrast))


class PCALighting(Augmentation):
    """Shifts the colours along ImageNet's principal axes, as AlexNet's training did."""

    def __init__(self, sigma: NonNegative = 25.5) -> None:
        self.sigma = sigma

    def apply(self, scene: Scene, rng: np.random.Generator) -> None:
        seed_host_generators(rng)
        shift = pca_lighting(np.zeros((3, 1, 1)), self.sigma).ravel()
        table = _table(np.rint(_LEVELS[:, None] + shift))[None]
        scene.recolour(functools.partial(_look_up, table))


def _table(values: Array) -> Array:
    return values.clip(0, 255).astype(np.uint8)


def _look_up(table: Array, pixels: Array) -> Array:
    return cv2.LUT(pixels, table)


def look_up_in_hsv(table: Array, pixels: Array) -> Array:
    return cv2.cvtColor(cv2.LUT(cv2.cvtColor(pixels, cv2.COLOR_RGB2HSV), table), cv2.COLOR_HSV2RGB)
