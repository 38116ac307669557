"""An image and its boxes, with augmentations noted but not yet carried out.

Cropping, padding and flipping only move numbers. `render` then resizes once, in uint8, and
recolours the small result, which is many times cheaper than doing each step at full size.
"""

import abc
from collections.abc import Callable, Sequence
from typing import Any

import cv2
import numpy as np

from chainer_det.data.dataset import Example, clip_boxes
from chainer_det.data.images import to_chw, to_pixels
from chainer_det.errors import UserError

Array = np.ndarray
Size = tuple[int, int]
Recolour = Callable[[Array], Array]


class Scene:
    """`pixels` (HWC uint8) lie at `offset` on a canvas of `size`. Boxes are on the canvas."""

    size: Size
    bbox: Array
    label: Array
    _pixels: Array
    _offset: Array
    _flipped: list[bool]
    _fill: Array | None  # One pixel; None while the canvas shows nothing else than `_pixels`.
    _recolours: list[Recolour]

    def __init__(self, pixels: Array, bbox: Array, label: Array) -> None:
        self.replace_with(pixels, bbox, label)

    @classmethod
    def of(cls, sample: Any) -> "Scene":
        """From a scene, or from ChainerCV's `(img, bbox, label)`."""
        if isinstance(sample, Scene):
            return sample
        if not isinstance(sample, tuple | list) or len(sample) < 3:
            raise UserError("a dataset or a transform must return (img, bbox, label)")
        bbox = np.asarray(sample[1], np.float32).reshape(-1, 4)
        return cls(to_pixels(np.asarray(sample[0])), bbox, np.asarray(sample[2], np.int32))

    def recolour(self, change: Recolour) -> None:
        self._recolours.append(change)
        if self._fill is not None:
            self._fill = change(self._fill)

    def flip(self, axis: int) -> None:
        """Mirror top to bottom (axis 0) or left to right (axis 1)."""
        self._flipped[axis] = not self._flipped[axis]
        self._offset[axis] = self.size[axis] - self._offset[axis] - self._pixels.shape[axis]
        self.bbox = self.bbox.copy()
        self.bbox[:, [axis, axis + 2]] = self.size[axis] - self.bbox[:, [axis + 2, axis]]

    def transpose(self) -> None:
        """Swap rows and columns."""
        self._pixels, self._offset = self._pixels.transpose(1, 0, 2), self._offset[::-1].copy()
        self._flipped.reverse()
        self.size, self.bbox = (self.size[1], self.size[0]), self.bbox[:, [1, 0, 3, 2]]

    def replace_with(self, pixels: Array, bbox: Array, label: Array) -> None:
        self.size = (pixels.shape[0], pixels.shape[1])
        self.bbox, self.label = bbox, label
        self._start_from(pixels)

    def pad(self, size: Size, offset: Size, fill: Sequence[float]) -> None:
        """Put the canvas at `offset` on a larger one."""
        if self._fill is not None:
            self._start_from(self.render(self.size)[0])
        self._fill = np.array([[fill]], np.uint8)
        self._move(size, offset)

    def crop(self, top: int, left: int, bottom: int, right: int) -> None:
        """Boxes whose centre is cut off go; the rest are clipped."""
        centres = (self.bbox[:, :2] + self.bbox[:, 2:]) / 2
        inside = ((centres >= (top, left)) & (centres < (bottom, right))).all(axis=1)
        self._move((bottom - top, right - left), (-top, -left))
        bbox, has_area = clip_boxes(self.bbox, self.size)
        self.bbox, self.label = bbox[inside & has_area], self.label[inside & has_area]
        visible = []
        for axis in (0, 1):
            length, offset = self._pixels.shape[axis], self._offset[axis]
            start, stop = (min(max(edge - offset, 0), length) for edge in (0, self.size[axis]))
            flipped = self._flipped[axis]
            visible.append(slice(length - stop, length - start) if flipped else slice(start, stop))
            self._offset[axis] += start
        self._pixels = self._pixels[visible[0], visible[1]]

    def render(self, size: Size, interpolation: int = cv2.INTER_LINEAR) -> Example:
        """The canvas at `size` as HWC uint8, with its boxes and labels."""
        scale, extent = np.divide(size, self.size), np.array(self._pixels.shape[:2])
        start = np.rint(self._offset * scale).astype(int)
        stop = np.rint((self._offset + extent) * scale).astype(int)
        bbox = self.bbox * np.tile(scale, 2)
        if (stop > start).all():
            pixels = self._paint((stop - start).tolist(), interpolation)
            # The pixels landed on whole coordinates, and the boxes follow them there.
            bbox = (self.bbox - np.tile(self._offset, 2)) * np.tile((stop - start) / extent, 2)
            bbox += np.tile(start, 2)
        else:
            pixels, start = np.empty((0, 0, 3), np.uint8), 0 * start
        if pixels.shape[:2] != size:
            assert self._fill is not None
            canvas = np.tile(self._fill[0, 0], size[1])[None].repeat(size[0], 0).reshape(*size, 3)
            canvas[start[0] :, start[1] :][: pixels.shape[0], : pixels.shape[1]] = pixels
            pixels = canvas
        bbox, has_area = clip_boxes(bbox.astype(np.float32), size)
        return pixels, bbox[has_area], self.label[has_area]

    def to_example(self) -> Example:
        pixels, bbox, label = self.render(self.size)
        return to_chw(pixels), bbox, label

    def _start_from(self, pixels: Array) -> None:
        self._pixels = pixels
        self._offset = np.zeros(2, int)
        self._flipped = [False, False]
        self._fill = None
        self._recolours = []

    def _move(self, size: Size, shift: Size) -> None:
        self.size = size
        self._offset += shift
        self.bbox = self.bbox + np.tile(shift, 2).astype(np.float32)

    def _paint(self, size: list[int], interpolation: int) -> Array:
        pixels = cv2.resize(self._pixels, size[::-1], interpolation=interpolation)
        for axis in (0, 1):
            if self._flipped[axis]:
                pixels = cv2.flip(pixels, axis)
        for change in self._recolours:
            pixels = change(pixels)
        return pixels


class Augmentation(abc.ABC):
    @abc.abstractmethod
    def apply(self, scene: Scene, rng: np.random.Generator) -> None:
        """Change `scene`, drawing from `rng` alone."""

    def __call__(self, example: Example) -> Example:
        """For use as a ChainerCV transform, drawing from NumPy's global generator."""
        scene = Scene.of(example)
        self.apply(scene, np.random.default_rng(np.random.randint(1 << 31)))
        return scene.to_example()
