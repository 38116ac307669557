"""Computes the generalised IoU of pairs of boxes (Rezatofighi et al., 2019) in one graph node.

Its derivative is written out. Built from Chainer's functions, it would be ninety of them a step.
"""

from collections.abc import Callable

import chainer
import numpy as np
from chainer import Variable
from chainer.backends import cuda

from chainer_det.structures.boxes import MAX_LOG_SCALE, Array

# Each box's IoU and generalised IoU, and the slopes of the latter for its two halves, as (2, N).
Overlaps = tuple[Array, Array, Array, Array]


def box_overlaps(predicted: Variable, wanted: Variable | Array) -> tuple[Variable, Variable]:
    """Returns the IoU, which passes no gradient, and the generalised IoU of (N, 4) corners."""
    return _Overlap(_of_corners).apply((predicted, wanted))


def offset_overlaps(predicted: Variable, wanted: Variable | Array) -> tuple[Variable, Variable]:
    """Does the same for boxes given as centres and logarithms of sizes, in units of any anchor."""
    return _Overlap(_of_offsets).apply((predicted, wanted))


class _Overlap(chainer.FunctionNode):
    def __init__(self, measure: Callable[[Array, Array], Overlaps]) -> None:
        self._measure = measure

    def forward(self, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        xp = chainer.backend.get_array_module(*inputs)
        # A last axis of length 2 makes NumPy slow.
        iou, giou, *slopes = self._measure(*(xp.ascontiguousarray(rows.T) for rows in inputs))
        self._slopes = xp.concatenate(slopes)
        return iou, giou

    def backward(
        self, indexes: tuple[int, ...], grads: tuple[Variable | None, Variable | None]
    ) -> tuple[Variable | None, None]:
        if chainer.config.enable_backprop:
            raise NotImplementedError("the generalised IoU has no second derivative here")
        return None if grads[1] is None else Variable((self._slopes * grads[1].array).T), None


def _of_corners(box: Array, wanted: Array) -> Overlaps:
    return _overlaps(box[:2], box[2:], wanted[:2], wanted[2:])


def _of_offsets(box: Array, wanted: Array) -> Overlaps:
    xp, centre, log_size = chainer.backend.get_array_module(box), box[:2], box[2:]
    clipped = log_size.clip(-2 * MAX_LOG_SCALE, 2 * MAX_LOG_SCALE)
    half, wanted_centre, wanted_half = xp.exp(clipped) / 2, wanted[:2], xp.exp(wanted[2:]) / 2
    iou, giou, by_start, by_end = _overlaps(
        centre - half, centre + half, wanted_centre - wanted_half, wanted_centre + wanted_half
    )
    return iou, giou, by_start + by_end, (by_end - by_start) * half * (clipped == log_size)


def _overlaps(start: Array, end: Array, wanted_start: Array, wanted_end: Array) -> Overlaps:
    if not isinstance(start, np.ndarray):
        return _overlaps_on_gpu(start, end, wanted_start, wanted_end)
    size, wanted_size = end - start, wanted_end - wanted_start
    inner = np.minimum(end, wanted_end) - np.maximum(start, wanted_start)
    shared, outer = np.maximum(inner, 0), size + wanted_size - inner
    common, hull = shared[0] * shared[1], outer[0] * outer[1]
    union = size[0] * size[1] + wanted_size[0] * wanted_size[1] - common
    iou, filled = common / union, union / hull
    # An area's slope along one axis is its extent along the other.
    by_union, by_outer = 1 / hull - iou / union, filled / hull * outer[::-1]
    by_size = by_union * size[::-1] - by_outer
    by_inner = (1 / union - by_union) * shared[::-1] * (inner > 0) + by_outer
    by_start = -(by_size + by_inner * (start >= wanted_start))
    return iou, iou - 1 + filled, by_start, by_size + by_inner * (end <= wanted_end)


def _overlaps_on_gpu(*corners: Array) -> Overlaps:
    """Does the same in one launch. Each thread has one axis of a box, and also reads the other."""
    iou, giou, by_start, by_end = cuda.elementwise(
        "T start, T end, T wanted_start, T wanted_end, T start2, T end2, T wanted_start2, "
        "T wanted_end2",
        "T iou, T giou, T by_start, T by_end",
        """const T size = end - start, wanted_size = wanted_end - wanted_start;
        const T size2 = end2 - start2, wanted_size2 = wanted_end2 - wanted_start2;
        const T inner = min(end, wanted_end) - max(start, wanted_start);
        const T inner2 = min(end2, wanted_end2) - max(start2, wanted_start2);
        const T shared2 = max(inner2, T(0)), outer2 = size2 + wanted_size2 - inner2;
        const T common = max(inner, T(0)) * shared2, hull = (size + wanted_size - inner) * outer2;
        const T both = size * size2 + wanted_size * wanted_size2 - common, filled = both / hull;
        iou = common / both, giou = iou - 1 + filled;
        const T by_union = 1 / hull - iou / both, by_outer = filled / hull * outer2;
        const T by_size = by_union * size2 - by_outer;
        const T by_inner = (1 / both - by_union) * shared2 * (inner > 0) + by_outer;
        by_start = -(by_size + by_inner * (start >= wanted_start));
        by_end = by_size + by_inner * (end <= wanted_end)""",
        "box_overlaps",
    )(*corners, *(corner[::-1] for corner in corners))
    return iou[0], giou[0], by_start, by_end
