"""Runs any predictor on overlapping tiles and on the whole image, and merges what it finds.

An object smaller than the overlap lies whole in some tile, so its pieces in other tiles are
dropped. A larger one comes from the whole image or, failing that, is joined from its pieces.
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from chainer_det.data.tiles import Tiles
from chainer_det.kernels.cpu.boxes import suppress
from chainer_det.models.decoding import NEIGHBOURS_IOU, with_one_class_each, without_rotated_repeats
from chainer_det.models.detector_model import (
    DetectorModel,
    Predictor,
    thresholds_of,
    with_threshold,
)
from chainer_det.structures.affine import Affine
from chainer_det.structures.boxes import Array, Size, box_areas, intersections, paired_ious
from chainer_det.structures.instances import Instances
from chainer_det.structures.samples import Prediction

_BATCH_SIZE = 4
# A box is cut if it ends within this share of a tile's side from an inner edge.
_EDGE_MARGIN = 0.004
_SAME_OBJECT_IOU = 0.5
_COVERED_SHARE = 0.7  # A piece belongs to an object whose box covers this share of its area.
_MAX_PIECES = 1000


class TiledPredictor:
    def __init__(self, predictor: Predictor, tiles: Tiles) -> None:
        self._predictor, self._tiles = predictor, tiles

    def detect(self, images: Iterable[Array]) -> list[Prediction]:
        threshold, lowest = thresholds_of(self._predictor)
        # Detections below the threshold have a say in the boxes of those above it.
        needed = _least_with_a_say(threshold, lowest)
        if needed == threshold:
            return [self._detect(image, self._predictor, lowest) for image in images]
        predictor = with_threshold(self._predictor, needed)
        results = (self._detect(image, predictor, lowest) for image in images)
        return [replace(r, instances=r.instances[r.instances.score >= threshold]) for r in results]

    def _detect(self, image: Array, predictor: Predictor, lowest: float) -> Prediction:
        size = (image.shape[0], image.shape[1])
        windows, (overall,) = self._tiles.windows(size), predictor.detect([image])
        if len(windows) == 1:
            return overall
        bbox = overall.instances.bbox
        large = (bbox[:, 2:] - bbox[:, :2]).max(axis=1) > self._tiles.shared
        whole, pieces, sources = [overall.instances[large]], [], []
        mask = None if overall.class_mask is None else np.empty_like(overall.class_mask)
        for start in range(0, len(windows), _BATCH_SIZE):
            batch = windows[start : start + _BATCH_SIZE]
            tiles = (image[top:bottom, left:right] for top, left, bottom, right in batch)
            for window, in_tile in zip(batch, predictor.detect(tiles)):
                if mask is not None and in_tile.class_mask is not None:
                    self._paste(mask, in_tile.class_mask, window)
                found = in_tile.instances.transformed(Affine.shift(window[:2]))
                cut, seen_by_neighbour = self._cuts(found.bbox, window, size)
                whole.append(found[~cut])
                pieces.append(found[cut & ~seen_by_neighbour])
                sources += [window] * len(pieces[-1])
        objects = _suppressed(Instances.concat(whole))
        joined = _joined(Instances.concat(pieces), np.reshape(sources, (-1, 4)), objects, lowest)
        objects = _suppressed(Instances.concat([objects, joined]))
        if isinstance(predictor, DetectorModel):
            objects = with_one_class_each(objects, predictor.sharing_labels)
        return replace(overall, instances=objects, class_mask=mask)

    def _cuts(self, bbox: Array, window: Array, size: Size) -> tuple[Array, Array]:
        """Returns which boxes end at an inner edge, and which the next tile sees more of."""
        margin = max(_EDGE_MARGIN * self._tiles.size, 1)
        inner = np.concatenate([window[:2] > 0, window[2:] < size])
        at_edge = ((bbox - window) * [1, 1, -1, -1] < margin) & inner
        short = np.tile(bbox[:, 2:] - bbox[:, :2], 2) < self._tiles.shared - 2 * margin
        return at_edge.any(axis=1), (at_edge & short).any(axis=1)

    def _paste(self, mask: Array, part: Array, window: Array) -> None:
        """Tiles come row by row, and each takes over from the middle of its overlap."""
        top, left, bottom, right = window
        skip_y, skip_x = (window[:2] > 0) * (self._tiles.shared // 2)
        mask[top + skip_y : bottom, left + skip_x : right] = part[skip_y:, skip_x:]


def _suppressed(found: Instances) -> Instances:
    found = found.by_score()
    keep, is_rotated = np.zeros(len(found), bool), "corners" in found.fields
    thresh = NEIGHBOURS_IOU if is_rotated else _SAME_OBJECT_IOU
    for label in np.unique(found.label):
        rows = np.flatnonzero(found.label == label)
        keep[rows[suppress(found.bbox[rows].astype(np.float32), thresh)]] = True
    return without_rotated_repeats(found[keep], _SAME_OBJECT_IOU) if is_rotated else found[keep]


def _least_with_a_say(score: float, lowest: float) -> float:
    """Returns the least score of the detections that can extend or replace a piece of `score`."""
    return max(score / 2, min(score, lowest))


def _joined(pieces: Instances, windows: Array, objects: Instances, lowest: float) -> Instances:
    """Returns the objects that were found only in pieces. `windows` holds each piece's tile."""
    order = np.argsort(-pieces.score, kind="stable")[:_MAX_PIECES]
    pieces, windows = pieces[order], windows[order]
    free, joined = np.ones(len(pieces), bool), [pieces[:0]]
    for i, (box, label, score) in enumerate(zip(pieces.bbox, pieces.label, pieces.score)):
        if not free[i]:
            continue
        least = _least_with_a_say(score, lowest)
        rivals = objects.bbox[(objects.label == label) & (objects.score >= least)]
        if (intersections(rivals, box) >= _COVERED_SHARE * box_areas(box)).any():
            continue
        group, free[i] = [i], False
        for member in group:  # Grows, so that an object may span any number of tiles.
            others = np.flatnonzero(free & (pieces.label == label) & (pieces.score >= least))
            matching = others[_agree(pieces.bbox, windows, member, others)]
            free[matching] = False
            group += matching.tolist()
        joined.append(pieces[group].merged())
    return Instances.concat(joined)


def _agree(bbox: Array, windows: Array, piece: int, others: Array) -> Array:
    """Returns whether the boxes are the same within the part of the image that both tiles see."""
    start = np.tile(np.maximum(windows[others, :2], windows[piece, :2]), 2)
    end = np.tile(np.minimum(windows[others, 2:], windows[piece, 2:]), 2)
    with np.errstate(invalid="ignore"):  # Tiles with nothing in common give NaN, and so False.
        ious = paired_ious(bbox[others].clip(start, end), bbox[piece].clip(start, end))
    return ious >= _SAME_OBJECT_IOU


def in_tiles(predictor: Predictor, tiles: Tiles | None) -> Predictor:
    return TiledPredictor(predictor, tiles) if tiles else predictor
