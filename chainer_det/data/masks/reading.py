"""The masks of an annotated dataset, wherever its `masks` option says they are."""

from pathlib import Path

import numpy as np

from chainer_det.data.annotations import Annotations
from chainer_det.data.masks.label_images import LabelImages, MaskClasses
from chainer_det.data.validation.problems import ErrorList, setting
from chainer_det.errors import UserError
from chainer_det.runtime.progress import progress
from chainer_det.structures.boxes import Array, Size

NO_MASK = "images without a mask, which teach and score boxes only"
OTHER_CLASSES = "masks that show none of their image's boxed classes; is `mask_classes` right?"


class Masks:
    """Their values follow the annotations' own labels."""

    def __init__(
        self, annotations: Annotations, source: bool | str | Path, classes: MaskClasses | None
    ) -> None:
        self._annotations, self._is_checked = annotations, False
        self._images = None
        if not isinstance(source, bool):
            self._images = LabelImages(source, annotations, classes)
        elif annotations.outlines is None:
            raise UserError(
                f"this format needs its folder of label images: {setting('masks', 'FOLDER')}"
            )
        elif classes is not None:
            raise UserError("mask_classes is for a folder of label images, not for outlines")

    def read(self, image: int) -> Array | None:
        if self._images:
            return self._images.mask(image, self._size(image))
        assert self._annotations.outlines
        try:
            return self._annotations.outlines.mask(image, self._size(image))
        except (ValueError, TypeError, OverflowError):
            self._inspect_outlines(image)  # Names the object.
            raise

    def check(self) -> None:
        """List all faulty masks in one error, and note the images that have none."""
        if self._is_checked:
            return
        table, errors, shows_objects = self._annotations, ErrorList(), False
        inspect = self._inspect_label_image if self._images else self._inspect_outlines
        for image in progress(range(len(table.files)), "Checking masks"):
            with errors.collecting():
                has_mask, has_objects = inspect(image)
                shows_objects |= has_objects
                table.problems.add(NO_MASK, [table.file(image)], int(not has_mask))
        errors.raise_any()
        if len(table.bbox) and not shows_objects:
            raise UserError(
                f"{self._images.folder}: the masks hold only background (0) and void (255). "
                + self._images.advice()
                if self._images
                else f"{table.sources[0]}: `masks` is on, but no object has a polygon or RLE"
            )
        self._is_checked = True

    def _inspect_label_image(self, image: int) -> tuple[bool, bool]:
        """Whether the image has a mask, and whether that shows an object."""
        table = self._annotations
        if (mask := self.read(image)) is None:
            return False, False
        boxed = table.label[slice(*np.searchsorted(table.image, [image, image + 1]))]
        if len(boxed) and not np.isin(mask, boxed + 1).any():
            table.problems.add(OTHER_CLASSES, [table.file(image)])
        return True, bool(mask.max() > 0)

    def _inspect_outlines(self, image: int) -> tuple[bool, bool]:
        """As `_inspect_label_image`, without drawing the mask."""
        table, size = self._annotations, self._size(image)
        assert table.outlines
        outlined = []
        for row in table.outlines.rows_of(image):
            try:
                outlined.append(table.outlines.runs(row, size) is not None)
            except (ValueError, TypeError, OverflowError) as error:
                source, line = table.sources[image], table.outlines.line[row]
                where = table.line_format.format(source=source, line=line)
                raise UserError(f"{where}: faulty segmentation: {error}") from error
        return any(outlined) or not outlined, any(outlined)

    def _size(self, image: int) -> Size:
        height, width = self._annotations.sizes[image].tolist()
        return height, width
