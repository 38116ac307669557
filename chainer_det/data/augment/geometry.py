"""Augmentations that move pixels and boxes. Their distributions are ChainerCV's."""

from collections.abc import Sequence
from typing import Annotated

import numpy as np
from chainercv.utils import bbox_iou

from chainer_det.config.kinds import Count, Range, Share
from chainer_det.data.augment.scene import Augmentation, Scene

Ratio = Annotated[float, Range("1 or more", 1)]
Level = Annotated[float, Range("between 0 and 255", 0, 255)]
Scale = Annotated[float, Range("above 0 and at most 1", 0, 1, open_low=True)]

IMAGENET_MEAN = (123, 117, 104)


class RandomFlip(Augmentation):
    """Mirrors the image half of the time, along each chosen direction."""

    def __init__(self, x_random: bool = True, y_random: bool = False) -> None:
        self.axes = [axis for axis, wanted in enumerate((y_random, x_random)) if wanted]

    def apply(self, scene: Scene, rng: np.random.Generator) -> None:
        for axis in self.axes:
            if rng.random() < 0.5:
                scene.flip(axis)


class RandomExpand(Augmentation):
    """Puts the image somewhere on a larger canvas, so that objects become smaller."""

    def __init__(
        self,
        max_ratio: Ratio = 4,
        probability: Share = 0.5,
        fill: tuple[Level, Level, Level] = IMAGENET_MEAN,
    ) -> None:
        self.max_ratio, self.probability, self.fill = max_ratio, probability, fill

    def apply(self, scene: Scene, rng: np.random.Generator) -> None:
        if rng.random() < self.probability:
            ratio = rng.uniform(1, self.max_ratio)
            height, width = (int(length * ratio) for length in scene.size)
            top, left = rng.integers(np.subtract((height, width), scene.size) + 1).tolist()
            scene.pad((height, width), (top, left), self.fill)


class RandomIoUCrop(Augmentation):
    """SSD's crop.

    For each of `min_ious` it looks for a window that overlaps every box by that much. It then
    picks one of the windows found, or the whole image.
    """

    def __init__(
        self,
        min_scale: Scale = 0.3,
        max_scale: Scale = 1,
        max_aspect_ratio: Ratio = 2,
        min_ious: Sequence[Share] = (0.1, 0.3, 0.5, 0.7, 0.9, 0),
        max_trial: Count = 50,
    ) -> None:
        if min_scale > max_scale:
            raise ValueError("min_scale is above max_scale")
        self.scales, self.max_aspect_ratio = (min_scale, max_scale), max_aspect_ratio
        self.min_ious, self.max_trial = np.array(min_ious), max_trial

    def apply(self, scene: Scene, rng: np.random.Generator) -> None:
        if not len(scene.bbox):
            return
        windows = self._windows(scene.size, rng)
        ious = bbox_iou(windows.astype(np.float32), scene.bbox).min(axis=1)
        fits = ious.reshape(-1, self.max_trial) >= self.min_ious[:, None]
        found = [row * self.max_trial + fit.argmax() for row, fit in enumerate(fits) if fit.any()]
        choice = rng.integers(len(found) + 1)
        if choice < len(found):
            scene.crop(*windows[found[choice]].tolist())

    def _windows(self, size: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
        scale = rng.uniform(*self.scales, len(self.min_ious) * self.max_trial)
        widest = np.minimum(self.max_aspect_ratio, 1 / scale**2)
        stretch = np.sqrt(rng.uniform(1 / widest, widest))
        extent = (np.stack([scale / stretch, scale * stretch], axis=1) * size).astype(int).clip(1)
        corner = rng.integers((size - extent).clip(1))
        return np.hstack([corner, corner + extent])
