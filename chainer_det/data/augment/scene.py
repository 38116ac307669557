"""Notes the augmentations of a sample, and carries them out together at the end.

Cropping, padding and flipping only move numbers. `render` then resizes once, in uint8, and
recolours the small result, which is many times cheaper than doing each step at full size.
"""

import abc
from collections.abc import Callable, Sequence
from dataclasses import replace

import cv2
import numpy as np

from chainer_det.data.images import to_chw, to_pixels
from chainer_det.data.masks.label_maps import is_label_pair
from chainer_det.errors import UserError
from chainer_det.structures.affine import Affine
from chainer_det.structures.boxes import Array, Pair, Size
from chainer_det.structures.instances import Instances
from chainer_det.structures.samples import VOID, Sample

Recolour = Callable[[Array], Array]
# ChainerCV's `(img, bbox, label)`, and the mask if there is one; or its `(img, label_map)`.
Example = tuple[Array, ...]


class Scene:
    """A sample's image and mask lie at an offset on a canvas of `size`. Objects are on the canvas.

    `iteration` is the number of updates before the one that this scene is for.
    """

    size: Size
    instances: Instances
    _sample: Sample  # Its own `instances` are out of date.
    _offset: Array
    _flipped: list[bool]
    _fill: Array | None  # One pixel; None while the image covers the whole canvas.
    _recolours: list[Recolour]
    _is_label_pair = False  # Whether it came from `(img, label_map)`, and so goes back to that.

    def __init__(self, sample: Sample, iteration: int = 0) -> None:
        self.iteration = iteration
        self.replace_with(sample)

    @classmethod
    def of(cls, example: object, iteration: int = 0) -> "Scene":
        """Makes a scene from an `Example`, and returns a scene as it is."""
        if isinstance(example, Scene):
            return example
        if isinstance(example, tuple | list) and is_label_pair(example):
            scene = cls.of((example[0], (), (), example[1]), iteration)
            scene._is_label_pair = True
            return scene
        if not isinstance(example, tuple | list) or len(example) < 3:
            raise UserError(
                "a dataset or a transform must return (img, bbox, label), or (img, label_map)"
            )
        image = to_pixels(np.asarray(example[0]))
        bbox = np.asarray(example[1], np.float32).reshape(-1, 4)
        has_mask = len(example) > 3 and np.shape(example[3]) == image.shape[:2]
        mask = np.asarray(example[3], np.int16) if has_mask else None
        return cls(Sample.of(image, bbox, np.asarray(example[2], np.int32), mask), iteration)

    @property
    def bbox(self) -> Array:
        return self.instances.bbox

    def replace_with(self, sample: Sample) -> None:
        self._sample, self.instances, self.size = sample, sample.instances, sample.size
        self._offset, self._flipped = np.zeros(2, int), [False, False]
        self._fill, self._recolours = None, []

    def keep_boxes(self, keep: Array) -> None:
        self.instances = self.instances[keep]

    def recolour(self, change: Recolour) -> None:
        self._recolours.append(change)
        if self._fill is not None:
            self._fill = change(self._fill)

    def flip(self, axis: int) -> None:
        """Mirror top to bottom (axis 0) or left to right (axis 1)."""
        self._flipped[axis] = not self._flipped[axis]
        self._offset[axis] = self.size[axis] - self._offset[axis] - self._sample.size[axis]
        self.instances = self.instances.transformed(Affine.flip(axis, self.size))

    def transpose(self) -> None:
        """Swap rows and columns."""
        self._view(lambda plane: plane.swapaxes(0, 1))
        self.instances = self.instances.transformed(Affine.transpose())
        self.size, self._offset = (self.size[1], self.size[0]), self._offset[::-1].copy()
        self._flipped.reverse()

    def rotate(self, radians: float, fill: Sequence[float]) -> None:
        """Turns the canvas clockwise about its centre. Objects whose centre leaves it go."""
        sample, (height, width) = self.render(self.size), self.size
        # OpenCV counts from the centres of pixels, and puts x first.
        turn = Affine.rotation(radians, ((height - 1) / 2, (width - 1) / 2))
        matrix = turn.matrix[::-1, [1, 0, 2]]
        image = cv2.warpAffine(sample.image, matrix, (width, height), borderValue=tuple(fill))
        if (mask := sample.class_mask) is not None:
            nearest = cv2.INTER_NEAREST
            mask = cv2.warpAffine(mask, matrix, (width, height), flags=nearest, borderValue=VOID)
        objects = sample.instances.transformed(Affine.rotation(radians, (height / 2, width / 2)))
        self.replace_with(Sample(image, objects, mask, sample.image_labels))
        self.crop(0, 0, height, width)

    def pad(self, size: Size, offset: Pair, fill: Sequence[float]) -> None:
        """Put the canvas at `offset` on a larger one. The mask is void there."""
        if self._fill is not None:
            self.replace_with(replace(self.render(self.size), instances=self.instances))
        self._fill = np.array([[fill]], np.uint8)
        self._move(size, offset)

    def crop(self, top: int, left: int, bottom: int, right: int) -> None:
        """Crops the canvas. It drops the objects whose centre is cut off, and clips the others."""
        centres = (self.bbox[:, :2] + self.bbox[:, 2:]) / 2
        inside = ((centres >= (top, left)) & (centres < (bottom, right))).all(axis=1)
        self._move((bottom - top, right - left), (-top, -left))
        self.instances = self.instances[inside].clipped(self.size)
        visible = []
        for axis in (0, 1):
            length, offset = self._sample.size[axis], self._offset[axis]
            start, stop = (min(max(edge - offset, 0), length) for edge in (0, self.size[axis]))
            flipped = self._flipped[axis]
            visible.append(slice(length - stop, length - start) if flipped else slice(start, stop))
            self._offset[axis] += start
        self._view(lambda plane: plane[visible[0], visible[1]])

    def render(self, size: Size, interpolation: int = cv2.INTER_LINEAR) -> Sample:
        """Carries out the noted changes, and returns the canvas resized to `size`."""
        sample, scale = self._sample, np.divide(size, self.size)
        extent = np.array(sample.size)
        start = np.rint(self._offset * scale).astype(int)
        stop = np.rint((self._offset + extent) * scale).astype(int)
        affine = Affine.scale(scale)
        if (stop > start).all():
            # The pixels land on whole coordinates, and the boxes follow them there.
            scale = (stop - start) / extent
            affine = Affine.scale(scale, start - self._offset * scale)
        image = self._resized(sample.image, stop - start, interpolation)
        for change in self._recolours if image.size else ():
            image = change(image)
        if image.shape[:2] != size:
            assert self._fill is not None
            image = _on_canvas(image, start, size, self._fill[0, 0])
        mask = sample.class_mask
        if mask is not None:
            mask = self._resized(mask, stop - start, cv2.INTER_NEAREST_EXACT)
            mask = _on_canvas(mask, start, size, np.array(VOID, mask.dtype))
        instances = self.instances.transformed(affine).clipped(size)
        return Sample(image, instances, mask, sample.image_labels)

    def to_example(self) -> Example:
        sample = self.render(self.size)
        masks = () if sample.class_mask is None else (sample.class_mask.astype(np.int32),)
        boxes = () if self._is_label_pair else (sample.instances.bbox, sample.instances.label)
        return to_chw(sample.image), *boxes, *masks

    def _view(self, change: Callable[[Array], Array]) -> None:
        """Apply the same slicing to the image and the mask."""
        image, mask = self._sample.image, self._sample.class_mask
        mask = None if mask is None else change(mask)
        self._sample = replace(self._sample, image=change(image), class_mask=mask)

    def _move(self, size: Size, shift: Pair) -> None:
        self.size = size
        self._offset += shift
        self.instances = self.instances.transformed(Affine.shift(shift))

    def _resized(self, plane: Array, size: Array, interpolation: int) -> Array:
        if (size <= 0).any():
            return plane[:0, :0]
        plane = cv2.resize(plane, size[::-1].tolist(), interpolation=interpolation)
        for axis in (0, 1):
            if self._flipped[axis]:
                plane = cv2.flip(plane, axis)
        return plane


def _on_canvas(plane: Array, start: Array, size: Size, fill: Array) -> Array:
    # Whole rows at a time: a last axis of length 3 makes NumPy slow.
    canvas = np.tile(fill, size[1])[None].repeat(size[0], 0).reshape(*size, *fill.shape)
    canvas[start[0] :, start[1] :][: plane.shape[0], : plane.shape[1]] = plane
    return canvas


class Augmentation(abc.ABC):
    @abc.abstractmethod
    def apply(self, scene: Scene, rng: np.random.Generator) -> None:
        """Change `scene`, drawing from `rng` alone."""

    def __call__(self, example: Example) -> Example:
        """Acts as a ChainerCV transform, and draws from NumPy's global generator."""
        scene = Scene.of(example)
        self.apply(scene, np.random.default_rng(np.random.randint(1 << 31)))
        return scene.to_example()
