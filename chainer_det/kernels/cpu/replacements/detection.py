"""RoI pooling, RoI align and non-maximum suppression."""

from types import NotImplementedType

import chainer
import numpy as np
from chainer.functions.pooling.roi_pooling_2d import ROIPooling2D

from chainer_det.kernels.cpu import boxes
from chainer_det.kernels.cpu.arrays import is_cpu_float32
from chainer_det.kernels.cpu.replacements.supported import Inputs, Outputs
from chainer_det.kernels.cpu.roi_functions import RoIAlign, RoIMaxPool
from chainer_det.structures.boxes import Array


def roi_max_pool(node: ROIPooling2D, inputs: Inputs) -> Outputs:
    return RoIMaxPool.forward_cpu(node, inputs) if is_cpu_float32(*inputs) else NotImplemented


def roi_max_pool_backward(
    node: ROIPooling2D, indexes: tuple[int, ...], grad_outputs: tuple[chainer.Variable, ...]
) -> tuple[chainer.Variable, ...] | NotImplementedType:
    if not is_cpu_float32(grad_outputs[0].array):
        return NotImplemented
    return RoIMaxPool.backward(node, indexes, grad_outputs)


roi_align, roi_align_backward = RoIAlign.forward_cpu, RoIAlign.backward_cpu


def non_maximum_suppression(
    bbox: Array, thresh: float, score: Array | None = None, limit: int | None = None
) -> Array | NotImplementedType:
    if bbox.dtype not in (np.float32, np.float64) or not len(bbox):
        return NotImplemented
    if score is None:
        return boxes.suppress(bbox, thresh, limit)
    order = score.argsort()[::-1]
    return order[boxes.suppress(bbox[order], thresh, limit)].astype(np.int32)
