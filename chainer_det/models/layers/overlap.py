"""The generalised IoU of pairs of boxes (Rezatofighi et al., 2019), as one function of the graph.

Its derivative is written out. Built from Chainer's functions, it would be ninety of them a step.
"""

from collections.abc import Callable

import chainer
import numpy as np
from chainer import Variable

from chainer_det.structures.boxes import MAX_LOG_SCALE, Array

# Each box's IoU and generalised IoU, and the slopes of the latter for its two halves, as (2, N).
Overlaps = tuple[Array, Array, Array, Array]


def box_overlaps(predicted: Variable, wanted: Variable | Array) -> tuple[Variable, Variable]:
    """Returns the IoU, which passes no gradient, and the generalised IoU of (N, 4) corners."""
    return _Overlap(_of_corners).apply((predicted, wanted))


def offset_overlaps(predicted: Variable, wanted: Variable | Array) -> tuple[Variable, Variable]:
    """The same for centres and logarithms of sizes, in units of any anchor."""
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
    xp = chainer.backend.get_array_module(start)
    size, wanted_size = end - start, wanted_end - wanted_start
    inner = xp.minimum(end, wanted_end) - xp.maximum(start, wanted_start)
    shared, outer = xp.maximum(inner, np.float32(0)), size + wanted_size - inner
    common, hull = shared[0] * shared[1], outer[0] * outer[1]
    union = size[0] * size[1] + wanted_size[0] * wanted_size[1] - common
    iou, filled = common / union, union / hull
    # An area's slope along one axis is its extent along the other.
    by_union, by_outer = 1 / hull - iou / union, filled / hull * outer[::-1]
    by_size = by_union * size[::-1] - by_outer
    by_inner = (1 / union - by_union) * shared[::-1] * (inner > 0) + by_outer
    by_start = -(by_size + by_inner * (start >= wanted_start))
    return iou, iou - 1 + filled, by_start, by_size + by_inner * (end <= wanted_end)
