"""Checks and mends annotations, once, whatever format they came from."""

from dataclasses import replace
from typing import Literal

import numpy as np

from chainer_det.data.annotations import Annotations
from chainer_det.data.dataset import box_areas, clip_boxes
from chainer_det.data.findings import N_EXAMPLES
from chainer_det.data.images import probe
from chainer_det.data.names import merge_spellings
from chainer_det.errors import UserError
from chainer_det.runtime.progress import progress

Array = np.ndarray
Inverted = Literal["error", "swap", "drop"]

CLIPPED = "boxes clipped to the image"
EMPTY = "empty boxes dropped"
SKIPPED = "missing or unreadable images skipped"
_ROUNDING = 0.01  # In pixels.


def check_images(notes: Annotations, exif: bool, skip_bad: bool) -> Annotations:
    """Fill in unknown sizes. Bad files and sizes that disagree are all listed in one error."""
    sizes, readable = notes.sizes.copy(), np.ones(len(notes.files), bool)
    bad, resized = [], []
    for index in progress(range(len(sizes)), "Checking images"):
        try:
            size, turned = probe(notes.file(index), exif)
        except UserError as error:
            bad.append(str(error))
            readable[index] = False
            continue
        stated = tuple(sizes[index].tolist())
        if all(stated) and stated != size:
            cause = "was it resized or turned after labelling?"
            if turned and stated == size[::-1]:
                cause = "it was labelled without its EXIF rotation, so set `exif: ignore`"
            resized.append(
                f"{notes.sources[index]}: gives the size {stated[1]}x{stated[0]}, but "
                f"{notes.file(index)} is {size[1]}x{size[0]}; {cause}"
            )
        sizes[index] = size
    if bad and not readable.any():
        more = [f"... and {len(bad) - 20} more"] if len(bad) > 20 else []
        raise UserError(
            "\n".join(["no image can be read; is the image folder right?", *bad[:20], *more])
        )
    if bad and not skip_bad:
        title = f"{len(bad)} image(s) cannot be read; mend them, or set `skip_bad_images: true`:"
        raise UserError("\n".join([title, *bad, *resized]))
    if resized:
        raise UserError("\n".join(resized))
    notes.findings.add(SKIPPED, bad[:N_EXAMPLES], len(bad))
    notes = replace(notes, sizes=sizes)
    return notes.only_images(readable) if bad else notes


def clean(notes: Annotations, inverted: Inverted) -> Annotations:
    """Boxes in float32 pixels, inside their image and sorted by it. Sizes must be known."""
    _refuse(notes, ~np.isfinite(notes.bbox).all(axis=1), "a coordinate is not a finite number")
    notes = _settle_inverted(notes, inverted)
    sizes = notes.sizes[notes.image]
    if notes.normalized:
        bbox = notes.bbox * np.tile(sizes, 2)
    else:
        _refuse_normalized(notes)
        _refuse_corners_for_sizes(notes, sizes)
        bbox = notes.bbox - notes.first_pixel if notes.first_pixel else notes.bbox
    bbox = bbox.clip(-1e9, 1e9).astype(np.float32)

    clipped, has_area = clip_boxes(bbox, sizes)
    outside = ~has_area & (box_areas(bbox) > 0)
    if outside.sum() > len(bbox) / 2:
        _refuse(notes, outside, "the box lies outside its image; were the images resized?")
    notes.note(CLIPPED, has_area & (np.abs(clipped - bbox) > _ROUNDING).any(axis=1))
    notes.note(EMPTY, ~has_area)
    area = np.where(np.isnan(notes.area), box_areas(clipped), notes.area)
    kept = np.flatnonzero(has_area)
    kept = kept[np.argsort(notes.image[kept], kind="stable")]
    return _merge_names(replace(notes, bbox=clipped, area=area).only_boxes(kept))


def _refuse(notes: Annotations, boxes: Array, cause: str) -> None:
    numbers = np.flatnonzero(boxes)
    if len(numbers):
        top, left, bottom, right = notes.bbox[numbers[0]]
        lines = [
            f"{notes.where(numbers[0])}: x {left:g} to {right:g}, y {top:g} to {bottom:g}: {cause}"
        ]
        if len(numbers) > 1:
            others = ", ".join(map(notes.where, numbers[1 : 1 + N_EXAMPLES]))
            lines.append(f"The same holds for {len(numbers) - 1} more, such as {others}")
        raise UserError("\n".join(lines))


def _settle_inverted(notes: Annotations, inverted: Inverted) -> Annotations:
    first, second = notes.bbox[:, :2], notes.bbox[:, 2:]
    wrong = (second[:, 0] < first[:, 0]) | (second[:, 1] < first[:, 1])
    if not wrong.any():
        return notes
    if inverted == "error":
        _refuse(
            notes,
            wrong,
            "the box ends before it starts. Are the last two numbers a width and height instead of "
            "a corner? If only the corners are swapped, set `inverted_boxes: swap` or `drop`.",
        )
    if inverted == "drop":
        notes.note("inverted boxes dropped", wrong)
        return notes.only_boxes(~wrong)
    notes.note("inverted boxes swapped", wrong)
    return replace(notes, bbox=np.hstack([np.minimum(first, second), np.maximum(first, second)]))


def _refuse_normalized(notes: Annotations) -> None:
    """One speck in a corner may be real; an image that has nothing else is not."""
    tiny = (np.abs(notes.bbox) <= 1.01).all(axis=1)
    suspect = tiny & (box_areas(notes.bbox) > 0)
    if suspect.any():
        has_real_boxes = np.bincount(notes.image[~tiny], minlength=len(notes.files)) > 0
        _refuse(
            notes,
            suspect & ~has_real_boxes[notes.image] & (notes.bbox % 1 != 0).any(axis=1),
            "these look like normalised numbers (shares of the image's size) where pixels belong",
        )


def _refuse_corners_for_sizes(notes: Annotations, sizes: Array) -> None:
    """Read as corners every box would be sound, while read as sizes many leave the image."""
    if not notes.sizes_guessed or len(notes.bbox) < 2:
        return
    first, last_two = notes.bbox[:, :2], notes.bbox[:, 2:] - notes.bbox[:, :2]
    sound_as_corners = (first >= 0) & (last_two >= first) & (last_two <= sizes + 1)
    overflowing = (notes.bbox[:, 2:] > sizes + 2).any(axis=1)
    if sound_as_corners.all() and overflowing.mean() >= 0.1:
        _refuse(
            notes,
            overflowing,
            "the box leaves its image, and all boxes look like two corners instead of a corner, "
            "width and height. Set `box_format: xyxy` if so, and `box_format: xywh` if not.",
        )


def _merge_names(notes: Annotations) -> Annotations:
    """A merged class keeps its first spelling, and the id that most of its boxes had."""
    names, mapping = merge_spellings(notes.label_names, notes.findings)
    counts = np.bincount(notes.label, minlength=len(mapping))
    commonest = {mapping[old]: old for old in np.argsort(-counts, kind="stable")[::-1]}
    chosen = [commonest[new] for new in range(len(names))]
    ids = notes.category_ids and [notes.category_ids[old] for old in chosen]
    label = np.array(mapping, np.int32)[notes.label]
    return replace(notes, label=label, label_names=names, category_ids=ids)
