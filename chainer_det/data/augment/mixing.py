"""Defines the augmentations that make one example out of several."""

import abc
import itertools
from collections.abc import Callable

import cv2
import numpy as np

from chainer_det.config.kinds import Positive, Share
from chainer_det.data.augment.geometry import IMAGENET_MEAN, Scale, reframe
from chainer_det.data.augment.scene import Scene
from chainer_det.structures.affine import Affine
from chainer_det.structures.boxes import Array
from chainer_det.structures.instances import Instances
from chainer_det.structures.samples import VOID, Sample

Draw = Callable[[], Scene]


class Mixing(abc.ABC):
    probability: float

    @abc.abstractmethod
    def mix(self, scene: Scene, draw: Draw, rng: np.random.Generator) -> None:
        """Change `scene`. `draw` gives another example, augmented up to this step."""


class MixUp(Mixing):
    """Blends in another image with a weight from Beta(alpha, alpha), and keeps all their boxes."""

    def __init__(self, alpha: Positive = 32, probability: Share = 0.5) -> None:
        self.alpha, self.probability = alpha, probability

    def mix(self, scene: Scene, draw: Draw, rng: np.random.Generator) -> None:
        own, other = scene.render(scene.size), draw().render(scene.size)
        weight = rng.beta(self.alpha, self.alpha)
        blend = cv2.addWeighted(own.image, weight, other.image, 1 - weight, 0)
        instances = Instances.concat([own.instances, other.instances])
        labels = None
        if own.image_labels is not None and other.image_labels is not None:
            labels = weight * own.image_labels + (1 - weight) * other.image_labels
        scene.replace_with(Sample(blend, instances, _blended_mask(own, other), labels))


class Mosaic(Mixing):
    """Fills the image's four corners with parts of four images, shrunk by `min_scale` at most."""

    def __init__(self, min_scale: Scale = 0.5, probability: Share = 1) -> None:
        self.min_scale, self.probability = min_scale, probability

    def mix(self, scene: Scene, draw: Draw, rng: np.random.Generator) -> None:
        size = np.maximum(scene.size, 2)
        centre = (size * rng.uniform(0.3, 0.7, 2)).astype(int).clip(1)
        canvas, mask, placed = np.empty((*size, 3), np.uint8), None, []
        halves = [((0, middle), (middle, end)) for middle, end in zip(centre, size)]
        parts = (scene, draw(), draw(), draw())
        for part, ((top, bottom), (left, right)) in zip(parts, itertools.product(*halves)):
            tile = (int(bottom - top), int(right - left))
            # One factor for both sides, so that objects keep their shape.
            fit = np.sqrt(np.prod(size) / np.prod(part.size))
            scale = max(fit * rng.uniform(self.min_scale, 1), *np.divide(tile, part.size))
            height, width = (max(int(length / scale), 1) for length in tile)
            reframe(part, (height, width), IMAGENET_MEAN, rng)
            sample = part.render(tile)
            canvas[top:bottom, left:right] = sample.image
            if sample.class_mask is not None:
                mask = np.full(size, VOID, np.int16) if mask is None else mask
                mask[top:bottom, left:right] = sample.class_mask
            placed.append(sample.instances.transformed(Affine.shift((top, left))))
        scene.replace_with(Sample(canvas, Instances.concat(placed), mask))


def _blended_mask(own: Sample, other: Sample) -> Array | None:
    """Joins two masks. An object covers background, and two different classes give void."""
    first, second = own.class_mask, other.class_mask
    if first is None or second is None:
        return None if first is second else np.full(own.size, VOID, np.int16)
    agree = (first == second) | (second == 0)
    return np.where(agree, first, np.where(first == 0, second, VOID))
