"""Finds room on a picture for captions and for a legend."""

from collections.abc import Sequence

import numpy as np

from chainer_det.structures.boxes import Array, Size, box_areas, intersections

FEW_BOXES = 8  # Among more, a caption that is larger than its box is left out.
MAX_CAPTIONS = 100  # More boxes than this get none.


def place_captions(bbox: Array, sizes: Sequence[Size], picture: Size) -> dict[int, Array]:
    """Returns a rectangle for each caption that fits at its box without covering anything.

    `sizes` may end before `bbox`. Earlier boxes choose first. Where most captions find no room,
    all are left out.
    """
    placed: dict[int, Array] = {}
    for i, (box, (height, width)) in enumerate(zip(bbox, sizes)):
        share = height * width / box_areas(box).clip(1)
        if share > 1 and len(bbox) > FEW_BOXES:
            continue
        top, left, bottom, right = box
        rows = [top - height, bottom]
        if share < 0.2:  # Inside, it hides little of the object.
            rows += [top, bottom - height]
        columns = np.clip([left, right - width], 0, max(picture[1] - width, 0))
        spots = np.array([(y, x, y + height, x + width) for y in rows for x in columns])
        taken = np.vstack([np.delete(bbox, i, axis=0), *placed.values()])
        is_inside = (spots[:, 0] >= 0) & (spots[:, 2:] <= picture).all(axis=1)
        is_free = is_inside & ~intersections(spots[:, None], taken).any(axis=1)
        if is_free.any():
            placed[i] = spots[is_free.argmax()]
    return {} if len(bbox) > FEW_BOXES and len(placed) < len(sizes) / 2 else placed


def emptiest_spot(taken: Array, size: Size, picture: Size) -> Array:
    """Returns the rectangle of this size that covers least of `taken`, by preference a corner."""
    steps = np.linspace(0, 1, 17)
    shares = sorted(
        ((y, x) for y in steps for x in steps), key=lambda at: sum(min(s, 1 - s) for s in at)
    )
    room, spots, covered = np.subtract(picture, size).clip(0), [], []
    for share in shares:
        corner = (room * share).astype(int)
        spots.append(np.concatenate([corner, corner + size]))
        covered.append(intersections(spots[-1], taken).sum())
        if not covered[-1]:
            break
    return spots[np.argmin(covered)]
