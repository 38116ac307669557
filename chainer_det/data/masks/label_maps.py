"""Lets a ChainerCV-style dataset of `(img, label_map)` be scored as ours are."""

import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from chainer_det.data.dataset import Dataset, DetectionDataset
from chainer_det.errors import UserError
from chainer_det.structures.boxes import Array, Size
from chainer_det.structures.samples import VOID, Record

_N_UNNAMED = 255  # Classes of a dataset that names none. A value of 255 is usually meant as void.


def is_label_pair(example: object) -> bool:
    if not isinstance(example, tuple | list) or len(example) != 2:
        return False
    img, label_map = example
    is_plane = getattr(label_map, "ndim", None) == 2 and label_map.dtype.kind in "iub"
    return is_plane and getattr(img, "ndim", None) == 3 and img.shape[1:] == label_map.shape


def checked_mask(values: ArrayLike, size: Size, n_values: int) -> Array:
    """Checks a user's array, and returns it as a `Sample`'s class mask."""
    mask = np.asarray(values)
    if mask.shape != size or mask.dtype.kind not in "iub":
        raise UserError(
            f"the mask must hold integers in the image's shape {size}, "
            f"not {mask.dtype} in {mask.shape}"
        )
    if mask.min() < VOID or mask.max() >= n_values:
        raise UserError(
            f"the mask holds values from {mask.min()} to {mask.max()}, but the classes are "
            f"0 to {n_values - 1}, and -1 is void"
        )
    return mask.astype(np.int16)


class LabelMaps(DetectionDataset):
    """`names` has one for each value of the maps, from 0. There are no boxes."""

    has_masks = True

    def __init__(self, dataset: Dataset, names: Sequence[str]) -> None:
        self._dataset = dataset
        self._names = tuple(map(str, names or range(_N_UNNAMED)))
        self.label_names = self._names[1:]
        # A batch's images and maps are asked for one after the other, and must belong together.
        self._example = functools.lru_cache(maxsize=8)(self._read)

    def __len__(self) -> int:
        return len(self._dataset)

    @property
    def mask_names(self) -> tuple[str, ...]:
        return self._names

    def record(self, i: int) -> Record:
        bbox, label = np.zeros((0, 4), np.float32), np.zeros(0, np.int32)
        return Record.of_plain_boxes(i, self._example(i)[1].shape, bbox, label)

    def pixels(self, i: int) -> Array:
        """Keeps the dataset's own values and channels, on which the user's model was trained."""
        return self._example(i)[0].transpose(1, 2, 0)

    def mask(self, i: int) -> Array:
        return self._example(i)[1]

    def _read(self, i: int) -> tuple[Array, Array]:
        img, label_map = self._dataset[i]
        try:
            return img, checked_mask(label_map, img.shape[1:], len(self._names))
        except UserError as error:
            raise UserError(f"{type(self._dataset).__name__}[{i}]: {error}") from None


def with_masks(dataset: Dataset, names: Sequence[str] = ()) -> DetectionDataset | None:
    """`dataset` as one whose masks can be scored, or None if it has none.

    `names` are the run's classes. For `(img, label_map)` examples, they name the values from 0.
    """
    if isinstance(dataset, DetectionDataset):
        return dataset if dataset.has_masks else None
    if is_label_pair(dataset[0]):
        return LabelMaps(dataset, names or getattr(dataset, "label_names", ()))
    return None
