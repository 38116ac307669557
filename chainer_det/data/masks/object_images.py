"""Reads outlines from VOC's `SegmentationObject`, whose images have a value for each object."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import scipy  # It loads its parts only when they are used.

from chainer_det.data.annotations import Annotations
from chainer_det.data.formats.parsing.finding_files import ImageFolder
from chainer_det.data.masks.label_images import (
    VOID_COLOUR,
    VOID_VALUE,
    matching_files,
    read_label_image,
    require_size,
)
from chainer_det.data.validation.problems import ErrorList
from chainer_det.runtime.progress import progress
from chainer_det.structures.boxes import Array, paired_ious
from chainer_det.structures.outlines import Outlines, Segmentation
from chainer_det.structures.run_lengths import Patch

OBJECT_FOLDER = "SegmentationObject"
_LEAST_IOU = 0.3  # VOC's void border takes much of a small object's box.


def with_object_masks(table: Annotations, folder: Path) -> Annotations:
    """Gives each box the mask that fits it best, since tools number the masks in any order."""
    available = sorted({*table.available_fields, "outlines"})
    if "outlines" not in table.fields:
        return replace(table, available_fields=available)
    masks: dict[int, Segmentation] = {}
    errors, first = ErrorList(), np.searchsorted(table.image, np.arange(len(table.files) + 1))
    for image, name in enumerate(progress(matching_files(ImageFolder(folder), table), "Masks")):
        with errors.collecting():
            if name:
                file, rows = os.fsdecode(name), np.arange(first[image], first[image + 1])
                masks |= _matched(_objects_in(file, table, image), rows, table, file)
    errors.raise_any()
    order, fields = np.arange(len(table.bbox)), dict(table.fields)
    order[list(masks)] = len(order) + np.arange(len(masks))
    fields["outlines"] = Outlines.concat([fields["outlines"], Outlines.of(masks.values())])[order]
    if "corners" in fields and "corners" not in available:  # They will come from the masks.
        fields["corners"] = fields["corners"].blank(len(order))
    return replace(table, fields=fields, available_fields=available)


def _objects_in(file: str, table: Annotations, image: int) -> list[Patch]:
    """Returns the mask of each object in the file, in the coordinates of the boxes."""
    values, is_colour = read_label_image(file)
    if all(size := table.size(image)):
        require_size(file, values, size)
    void = VOID_COLOUR if is_colour else VOID_VALUE
    keys, shift = np.unique(values), table.first_pixel
    # In a mask of black and white, white is an object.
    is_object = (keys != 0) & ((keys != void) | (np.count_nonzero(keys) == 1))
    numbered = np.searchsorted(keys, values)
    return [
        Patch(y.start + shift, x.start + shift, numbered[y, x] == i)
        for i, (y, x) in enumerate(scipy.ndimage.find_objects(numbered + 1))
        if is_object[i]
    ]


def _matched(
    patches: list[Patch], rows: Array, table: Annotations, file: str
) -> dict[int, Segmentation]:
    bounds = np.reshape([patch.box for patch in patches], (-1, 1, 4))
    with np.errstate(invalid="ignore", divide="ignore"):  # The boxes are not yet cleaned.
        ious = np.nan_to_num(paired_ious(bounds, table.bbox[rows]))
    # Between equal boxes, VOC's own order decides.
    gains = ious + 1e-3 * np.eye(*ious.shape)
    pairs = zip(*scipy.optimize.linear_sum_assignment(gains, maximize=True))
    kept = {int(rows[j]): patches[i].run_lengths() for i, j in pairs if ious[i, j] >= _LEAST_IOU}
    table.problems.add("masks left out, as no box fits them", [file], len(patches) - len(kept))
    return dict(kept)
