"""Lets a ChainerCV-style dataset of `(img, label_map)` be scored as ours are."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from chainer_det.data.dataset import Dataset, DetectionDataset, PairDataset
from chainer_det.errors import UserError
from chainer_det.structures.boxes import Array, Size
from chainer_det.structures.samples import VOID, Sample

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


class LabelMaps(PairDataset):
    """Wraps a user's dataset of `(img, label_map)`. `names` name the values of the maps, from 0."""

    has_masks = True

    def __init__(self, dataset: Dataset, names: Sequence[str]) -> None:
        super().__init__(dataset)
        self._names = tuple(map(str, names or range(_N_UNNAMED)))
        self.label_names = self._names[1:]

    @property
    def mask_names(self) -> tuple[str, ...]:
        return self._names

    def _convert(self, i: int, example: tuple[Array, Array]) -> Sample:
        """Keeps the image's own values and channels, on which the user's model was trained."""
        img, label_map = example
        try:
            mask = checked_mask(label_map, img.shape[1:], len(self._names))
        except UserError as error:
            raise UserError(f"{self._where(i)}: {error}") from None
        return Sample(img.transpose(1, 2, 0), class_mask=mask)


def with_masks(dataset: Dataset, names: Sequence[str] = ()) -> DetectionDataset | None:
    """Returns `dataset` as one whose masks can be scored, or None if it has none.

    `names` are the run's classes. For `(img, label_map)` examples, they name the values from 0.
    """
    if isinstance(dataset, DetectionDataset):
        return dataset if dataset.has_masks else None
    if is_label_pair(dataset[0]):
        return LabelMaps(dataset, names or getattr(dataset, "label_names", ()))
    return None
