"""Checks and mends annotations, once, whatever format they came from."""

import os
import pickle
from dataclasses import replace
from typing import Literal

import numpy as np

from chainer_det.data.annotations import Annotations
from chainer_det.data.validation.problems import N_EXAMPLES, setting
from chainer_det.errors import UserError
from chainer_det.structures.affine import Affine
from chainer_det.structures.boxes import Array, box_areas, clip_boxes
from chainer_det.structures.instances import Field

Inverted = Literal["error", "swap", "drop"]
Repeated = Literal["keep", "drop"]

CLIPPED = "boxes clipped to the image"
EMPTY = "empty boxes dropped"
SIZE_ZERO = "images whose size is given as 0, and was read from the file"
CROWDS = "crowd regions, which are not trained on"
DIFFICULT = "boxes marked difficult, which only `use_difficult` trains on"
_ENOUGH_TO_TELL = 10  # So many boxes would hardly all fit a wrong reading.
_ODD = np.uint64(0x9E3779B97F4A7C15)  # Multiplying by it mixes the bits of a number.
_ROUNDING = 0.01  # In pixels.


def with_fields_in_pixels(annotations: Annotations) -> Annotations:
    """Converts the fields from the file's units, as `clean` does the boxes."""
    fields = dict(annotations.fields)
    for name, column in fields.items():
        if not isinstance(column, Field) or not len(column):
            continue
        if annotations.normalized:
            sizes, of_image = np.unique(annotations.sizes, axis=0, return_inverse=True)
            of_box = of_image[annotations.image]
            order = np.argsort(of_box, kind="stable")
            groups = np.split(order, np.searchsorted(of_box[order], np.arange(1, len(sizes))))
            parts = [column[rows].transformed(Affine.scale(s)) for rows, s in zip(groups, sizes)]
            fields[name] = column.concat(parts)[np.argsort(order)]
        elif annotations.first_pixel:
            fields[name] = column.transformed(Affine.shift([-annotations.first_pixel] * 2))
    return replace(annotations, fields=fields)


def clean(annotations: Annotations, inverted: Inverted, repeated: Repeated) -> Annotations:
    """Returns the boxes in float32 pixels, clipped and sorted by image. Sizes must be known."""
    _refuse(
        annotations,
        ~np.isfinite(annotations.bbox).all(axis=1),
        "a coordinate is not a finite number",
    )
    annotations = _settle_inverted(annotations, inverted)
    sizes = annotations.sizes[annotations.image]
    if annotations.normalized:
        bbox = annotations.bbox * np.tile(sizes, 2)
    else:
        _refuse_normalized(annotations)
        _refuse_corners_for_sizes(annotations, sizes)
        shift = annotations.first_pixel
        bbox = annotations.bbox - shift if shift else annotations.bbox  # A copy would take time.
    bbox = bbox.clip(-1e9, 1e9).astype(np.float32)

    clipped, has_area = clip_boxes(bbox, sizes)
    outside = ~has_area & (box_areas(bbox) > 0)
    if outside.sum() > len(bbox) / 2:
        _refuse(annotations, outside, "the box lies outside its image; were the images resized?")
    annotations.report(CLIPPED, has_area & (np.abs(clipped - bbox) > _ROUNDING).any(axis=1))
    annotations.report(EMPTY, ~has_area)
    area = np.where(np.isnan(annotations.area), box_areas(clipped), annotations.area)
    kept = np.flatnonzero(has_area)
    kept = kept[np.argsort(annotations.image[kept], kind="stable")]
    annotations = replace(annotations, bbox=clipped, area=area).only_boxes(kept)
    _report_repeated_images(annotations)
    annotations = _settle_repeated(annotations, repeated)
    annotations.report(CROWDS, annotations.crowd)
    annotations.report(DIFFICULT, annotations.difficult & ~annotations.crowd)
    return annotations


def _refuse(annotations: Annotations, boxes: Array, cause: str) -> None:
    numbers = np.flatnonzero(boxes)
    if len(numbers):
        top, left, bottom, right = annotations.bbox[numbers[0]]
        box = f"x {left:g} to {right:g}, y {top:g} to {bottom:g}"
        lines = [f"{annotations.where(numbers[0])}: {box}: {cause}"]
        if len(numbers) > 1:
            others = ", ".join(map(annotations.where, numbers[1 : 1 + N_EXAMPLES]))
            lines.append(f"The same holds for {len(numbers) - 1} more, such as {others}")
        raise UserError("\n".join(lines))


def _settle_inverted(annotations: Annotations, inverted: Inverted) -> Annotations:
    first, second = annotations.bbox[:, :2], annotations.bbox[:, 2:]
    wrong = (second[:, 0] < first[:, 0]) | (second[:, 1] < first[:, 1])
    if not wrong.any():
        return annotations
    if inverted == "error":
        advice = _advice_on_inverted(annotations, wrong)
        _refuse(annotations, wrong, f"the box ends before it starts. {advice}")
    if inverted == "drop":
        annotations.report("inverted boxes dropped", wrong)
        return annotations.only_boxes(~wrong)
    annotations.report("inverted boxes swapped", wrong)
    return replace(
        annotations, bbox=np.hstack([np.minimum(first, second), np.maximum(first, second)])
    )


def _advice_on_inverted(annotations: Annotations, wrong: Array) -> str:
    """Advises swapping the corners, unless the last two numbers are plainly a size."""
    first, last_two = annotations.bbox[:, :2], annotations.bbox[:, 2:]
    limit = 1.01 if annotations.normalized else annotations.sizes[annotations.image] + 2
    swap = (
        "If only the corners are swapped, set data.inverted_boxes=swap\n"
        "To leave such boxes out, set data.inverted_boxes=drop"
    )
    fit = (last_two > 0) & (first + last_two <= limit)
    if not annotations.corners_written or fit.all(axis=1).mean() < 0.95:
        return swap
    override = annotations.other_readings.get("sizes")
    mend = f"set {override}" if override else "add them to the first corner in the files"
    if len(wrong) >= _ENOUGH_TO_TELL and wrong.mean() >= 0.25:
        return f"The last two numbers look like a width and height instead of a corner, so {mend}"
    return f"If the last two numbers are a width and height instead of a corner, {mend}\n{swap}"


def _advice_on_shares(annotations: Annotations) -> str:
    shares, centre = map(annotations.other_readings.get, ("shares", "centre"))
    if not shares:
        return "Multiply them by the image's width and height in the files."
    if annotations.bbox.max() > 2.02:
        return "Other boxes are in pixels, so multiply these by the image's width and height."
    first, half = annotations.bbox[:, :2], (annotations.bbox[:, 2:] - annotations.bbox[:, :2]) / 2
    if not centre or (first - half < -0.01).any():
        return f"Set {shares}"
    if (annotations.bbox > 1.01).any():
        return f"They fit only if x and y are the box's centre, so set {centre}"
    return f"If x and y are the top left corner, set {shares}\nIf they are the centre, set {centre}"


def _refuse_normalized(annotations: Annotations) -> None:
    """Refuse fractional boxes within the first pixel, in images that have no larger box."""
    first, second = annotations.bbox[:, :2], annotations.bbox[:, 2:]
    if not (np.abs(first[:, 0]) + np.abs(second[:, 0] - first[:, 0]) <= 2.02).any():
        return
    tiny = ((np.abs(first) <= 1.01) & (np.abs(second - first) <= 1.01)).all(axis=1)
    suspect = tiny & (box_areas(annotations.bbox) > 0)
    if suspect.any():
        has_real_boxes = np.bincount(annotations.image[~tiny], minlength=len(annotations.files)) > 0
        _refuse(
            annotations,
            suspect & ~has_real_boxes[annotations.image] & (annotations.bbox % 1 != 0).any(axis=1),
            "these look like normalised numbers (shares of the image's size) where pixels belong. "
            + _advice_on_shares(annotations),
        )


def _refuse_corners_for_sizes(annotations: Annotations, sizes: Array) -> None:
    """Refuse a guessed `xywh` if many boxes leave the image, and as `xyxy` none would."""
    if not annotations.sizes_guessed or len(annotations.bbox) < 2:
        return
    first, last_two = annotations.bbox[:, :2], annotations.bbox[:, 2:] - annotations.bbox[:, :2]
    sound_as_corners = (first >= 0) & (last_two >= first) & (last_two <= sizes + 1)
    if not sound_as_corners.all():
        return
    overflowing = (annotations.bbox[:, 2:] > sizes + 2).any(axis=1)
    if overflowing.mean() >= 0.1:
        _refuse(
            annotations,
            overflowing,
            "the box leaves its image, and all boxes look like two corners instead of a corner, "
            f"width and height. If so, set {setting('box_format', 'xyxy')}\n"
            f"If not, set {setting('box_format', 'xywh')}",
        )


def _settle_repeated(annotations: Annotations, repeated: Repeated) -> Annotations:
    """Drops or keeps each box that repeats another's image, class, corners, flags and fields."""
    corners = np.ascontiguousarray(annotations.bbox).view(np.uint64)
    # Sorting one number for each box finds the few that need a closer look.
    digest = (corners[:, 0] * _ODD + corners[:, 1]) * _ODD + annotations.image.astype(np.uint64)
    in_order = np.sort(digest)
    suspects = np.flatnonzero(np.isin(digest, in_order[1:][in_order[1:] == in_order[:-1]]))
    columns = (annotations.image, annotations.label, annotations.difficult, annotations.crowd)
    keys = [column[suspects].tolist() for column in (*columns, *corners.T)]
    # Two objects that cross may share their upright box.
    keys += [
        [pickle.dumps(column[[i]]) for i in suspects] for column in annotations.fields.values()
    ]
    is_repeat, first = np.zeros(len(digest), bool), dict[object, int]()
    is_repeat[suspects] = [first.setdefault(key, i) != i for i, key in enumerate(zip(*keys))]
    if repeated == "keep":
        annotations.report("repeated boxes kept (see `repeated_boxes`)", is_repeat)
        return annotations
    annotations.report("repeated boxes dropped", is_repeat)
    return annotations.only_boxes(~is_repeat) if is_repeat.any() else annotations


def _report_repeated_images(annotations: Annotations) -> None:
    files, counts = np.unique(annotations.files, return_counts=True)
    repeated = files[counts > 1]
    examples = map(os.fsdecode, repeated[:N_EXAMPLES])
    annotations.problems.add("image files that several entries name", examples, len(repeated))
