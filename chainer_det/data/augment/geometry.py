"""Defines the augmentations that move pixels and boxes. SSD's follow ChainerCV's distributions."""

from collections.abc import Sequence
from typing import Annotated

import numpy as np
from chainercv.utils import bbox_iou

from chainer_det.config.kinds import Count, Natural, Positive, Range, Share
from chainer_det.data.augment.scene import Augmentation, Scene
from chainer_det.structures.boxes import Size

Ratio = Annotated[float, Range("1 or more", 1)]
Level = Annotated[float, Range("between 0 and 255", 0, 255)]
Scale = Annotated[float, Range("above 0 and at most 1", 0, 1, open_low=True)]

IMAGENET_MEAN = (123, 117, 104)
_SHARE_NEAR_OBJECT = 0.7


class RandomFlip(Augmentation):
    """Mirrors the image half of the time, along each chosen direction.

    It does nothing to keypoints whose left and right pairs are unknown.
    """

    def __init__(self, x_random: bool = True, y_random: bool = False) -> None:
        self.axes = [axis for axis, wanted in enumerate((y_random, x_random)) if wanted]

    def apply(self, scene: Scene, rng: np.random.Generator) -> None:
        for axis in self.axes:
            if rng.random() < 0.5 and scene.instances.can_mirror:
                scene.flip(axis)


class RandomRotate90(Augmentation):
    """Turns the image by 0, 90, 180 or 270 degrees, each as likely."""

    def apply(self, scene: Scene, rng: np.random.Generator) -> None:
        for _ in range(rng.integers(4)):
            scene.transpose()
            scene.flip(0)


class RandomRotate(Augmentation):
    """Turns the image about its centre, by up to `max_degrees` either way.

    An outline or a rotated box gives its object a tight box again. Any other box grows.
    With `needs_corners`, only images whose objects all have rotated boxes are turned.
    """

    def __init__(
        self,
        max_degrees: Annotated[float, Range("between 0 and 180", 0, 180)] = 180,
        probability: Share = 1,
        fill: tuple[Level, Level, Level] = IMAGENET_MEAN,
        needs_corners: bool = False,
    ) -> None:
        self.max_degrees, self.probability, self.fill = max_degrees, probability, fill
        self.needs_corners = needs_corners

    def apply(self, scene: Scene, rng: np.random.Generator) -> None:
        corners = scene.instances.fields.get("corners")
        if self.needs_corners and (corners is None or not corners.is_known.all()):
            return
        if rng.random() < self.probability:
            scene.rotate(np.radians(rng.uniform(-self.max_degrees, self.max_degrees)), self.fill)


class ScaleJitter(Augmentation):
    """Zooms in or out, around a random point. Objects grow by `min_scale` to `max_scale`."""

    def __init__(
        self,
        min_scale: Positive = 0.5,
        max_scale: Positive = 2,
        fill: tuple[Level, Level, Level] = IMAGENET_MEAN,
    ) -> None:
        if min_scale > max_scale:
            raise ValueError("min_scale is above max_scale")
        self.scales, self.fill = (min_scale, max_scale), fill

    def apply(self, scene: Scene, rng: np.random.Generator) -> None:
        scale = np.exp(rng.uniform(*np.log(self.scales)))
        height, width = (max(round(length / scale), 1) for length in scene.size)
        reframe(scene, (height, width), self.fill, rng)


class PadAndCrop(Augmentation):
    """Adds `pad` pixels on each side, and cuts out a random window of `size` (height, width).

    The window is by default as large as the image. A smaller image is padded to fill it.
    """

    def __init__(
        self,
        pad: Natural = 32,
        size: tuple[Count, Count] | None = None,
        fill: tuple[Level, Level, Level] = IMAGENET_MEAN,
    ) -> None:
        self.pad, self.size, self.fill = pad, size, fill

    def apply(self, scene: Scene, rng: np.random.Generator) -> None:
        (height, width), pad = scene.size, self.pad
        scene.pad((height + 2 * pad, width + 2 * pad), (pad, pad), self.fill)
        reframe(scene, self.size or (height, width), self.fill, rng)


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

    def _windows(self, size: Size, rng: np.random.Generator) -> np.ndarray:
        scale = rng.uniform(*self.scales, len(self.min_ious) * self.max_trial)
        widest = np.minimum(self.max_aspect_ratio, 1 / scale**2)
        stretch = np.sqrt(rng.uniform(1 / widest, widest))
        extent = (np.stack([scale / stretch, scale * stretch], axis=1) * size).astype(int).clip(1)
        corner = rng.integers((size - extent).clip(1))
        return np.hstack([corner, corner + extent])


def reframe(scene: Scene, size: Size, fill: Sequence[float], rng: np.random.Generator) -> None:
    """Pad and crop the canvas to `size`, at a random place."""
    height, width = np.maximum(scene.size, size).tolist()
    if (height, width) != scene.size:
        top, left = rng.integers(np.subtract((height, width), scene.size) + 1).tolist()
        scene.pad((height, width), (top, left), fill)
    top, left = rng.integers(np.subtract(scene.size, size) + 1).tolist()
    scene.crop(top, left, top + size[0], left + size[1])


def crop_near_object(scene: Scene, size: Size, rng: np.random.Generator) -> None:
    """Cut out a window that fits the canvas. Most hold a random box; the rest lie anywhere."""
    low, high = np.zeros(2), np.subtract(scene.size, size)
    if len(scene.bbox) and rng.random() < _SHARE_NEAR_OBJECT:
        box = scene.bbox[rng.integers(len(scene.bbox))]
        low, high = np.sort([box[2:] - size, box[:2]], axis=0).clip(low, high)
    top, left = np.rint(rng.uniform(low, high)).astype(int).tolist()
    scene.crop(top, left, top + size[0], left + size[1])
