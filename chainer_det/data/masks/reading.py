"""Reads a dataset's class masks: 0 is the background, and any other value a label plus 1."""

import abc
import itertools
from collections.abc import Iterable

import numpy as np

from chainer_det.data.annotations import Annotations
from chainer_det.data.validation.problems import ErrorList
from chainer_det.errors import UserError
from chainer_det.runtime.progress import progress
from chainer_det.structures.boxes import Array, box_areas
from chainer_det.structures.outlines import Outlines
from chainer_det.structures.samples import VOID

NO_MASK = "images without a mask, which teach and score boxes only"


class Masks(abc.ABC):
    """A source of class masks. `label_images.py` has the one that reads them from files."""

    def __init__(self, annotations: Annotations) -> None:
        """The boxes must be sorted by image."""
        self._table, self._is_checked = annotations, False

    @abc.abstractmethod
    def read(self, image: int) -> Array | None: ...

    @abc.abstractmethod
    def _inspect(self, image: int) -> tuple[bool, bool]:
        """Returns whether the image has a mask, and whether that shows an object."""

    @abc.abstractmethod
    def _why_empty(self) -> str:
        """Returns the message for a dataset in which no mask shows an object."""

    def check(self) -> None:
        """Lists all faulty masks in one error, and notes the images that have none."""
        if self._is_checked:
            return
        table, errors, shows_objects = self._table, ErrorList(), False
        for image in progress(range(len(table.files)), "Checking masks"):
            with errors.collecting():
                has_mask, has_objects = self._inspect(image)
                shows_objects |= has_objects
                table.problems.add(NO_MASK, [table.file(image)], int(not has_mask))
        errors.raise_any()
        if len(table.bbox) and not shows_objects:
            raise UserError(self._why_empty())
        self._is_checked = True

    def _rows(self, image: int) -> range:
        return range(*np.searchsorted(self._table.image, np.array([image, image + 1], np.int32)))


class MasksFromOutlines(Masks):
    """Draws masks from outlines. Small objects cover large ones, and a plain box is void.

    It takes the boxes before they are cleaned, since an outline is good even if its box is not.
    """

    def __init__(self, annotations: Annotations) -> None:
        order = np.lexsort((-box_areas(annotations.bbox), annotations.image))
        super().__init__(annotations.only_boxes(order))

    def read(self, image: int) -> Array | None:
        """Returns None if the image has objects, and none of them has an outline."""
        table, size = self._table, self._table.size(image)
        outlines, rows = table.fields["outlines"], self._rows(image)
        if not self._is_checked:
            self._inspect(image)
        bbox = table.bbox[rows] * (np.tile(size, 2) if table.normalized else 1)
        is_outlined = np.array([outlines.has(row) for row in rows], bool)
        if rows and not is_outlined.any():
            return None
        mask = np.zeros(size, np.int16)
        for box in np.rint(bbox[~is_outlined]).clip(0, np.tile(size, 2)).astype(int):
            mask[box[0] : box[2], box[1] : box[3]] = VOID
        outlines, areas = outlines[rows][is_outlined], box_areas(bbox[is_outlined])
        values = table.label[rows][is_outlined] + 1
        order = np.arange(len(values))
        if shapes := table.mask_shapes.get(table.sources[image]):
            others = Outlines.of_json([text.encode() for _, text in shapes])
            outlines = Outlines.concat([outlines, others])
            values = np.append(values, [value for value, _ in shapes])
            order = np.argsort(-np.append(areas, box_areas(others.bounds())), kind="stable")
        for value, group in itertools.groupby(order.tolist(), values.__getitem__):
            outlines.patch(group, size).paint(mask, value)
        return mask

    def _inspect(self, image: int) -> tuple[bool, bool]:
        rows = self._rows(image)
        has_objects = check_outlines(self._table, rows)
        return has_objects or not rows, has_objects

    def _why_empty(self) -> str:
        return f"{self._table.sources[0]}: `masks` is on, but no object has a polygon or RLE"


def check_outlines(table: Annotations, rows: Iterable[int]) -> bool:
    """Returns whether any of these boxes has an outline, and lists the faulty ones in an error."""
    errors, has_any = ErrorList(), False
    for row in rows:
        try:
            has_any |= table.fields["outlines"].check(row, table.size(table.image[row]))
        except (ValueError, OverflowError) as error:
            errors.messages.append(f"{table.where(row)}: faulty segmentation: {error}")
    errors.raise_any()
    return has_any
