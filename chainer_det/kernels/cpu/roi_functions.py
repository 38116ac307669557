"""Chainer's two RoI functions with compiled CPU code.

The built-in models use these even under `kernels: stock`, because Chainer's CPU versions are
Python loops that take minutes a step.
"""

import chainer
import numpy as np
from chainer.functions.pooling import roi_average_align_2d, roi_pooling_2d

from chainer_det.kernels.cpu import roi
from chainer_det.kernels.cpu.arrays import to_nchw, to_nhwc
from chainer_det.structures.boxes import Array


class RoIMaxPool(roi_pooling_2d.ROIPooling2D):
    def forward_cpu(self, inputs: tuple[Array, ...]) -> tuple[Array]:
        x, rois = inputs
        self.retain_inputs((1,))
        self._bottom_data_shape = x.shape
        y, self.argmax_data = roi.max_pool(
            _as_float32_nhwc(x), rois, (self.outh, self.outw), self.spatial_scale
        )
        return (y.astype(x.dtype, copy=False),)

    def backward(
        self, indexes: tuple[int, ...], grad_outputs: tuple[chainer.Variable, ...]
    ) -> tuple[chainer.Variable, ...]:
        return _RoIMaxPoolGrad(
            self.outh, self.outw, self.spatial_scale, self._bottom_data_shape, self.argmax_data
        ).apply((*self.get_retained_inputs(), *grad_outputs))


class _RoIMaxPoolGrad(roi_pooling_2d.ROIPooling2DGrad):
    def forward_cpu(self, inputs: tuple[Array, ...]) -> tuple[Array, None]:
        rois, gy = inputs
        gx = roi.max_pool_gradient(
            gy.astype(np.float32, copy=False), rois, self.argmax_data, _nhwc_shape(self)
        )
        return to_nchw(gx).astype(gy.dtype, copy=False), None


class RoIAlign(roi_average_align_2d.ROIAverageAlign2D):
    def forward_cpu(self, inputs: tuple[Array, ...]) -> tuple[Array]:
        x, rois, images = inputs
        self.retain_inputs((1, 2))
        self._bottom_data_shape = x.shape
        size = (self.outh, self.outw)
        return (
            roi.align(to_nhwc(x), rois, images, size, self.spatial_scale, _sampling_ratio(self)),
        )

    def backward_cpu(
        self, inputs: tuple[Array, ...], grad_outputs: tuple[Array, ...]
    ) -> tuple[Array, None, None]:
        _, rois, images = inputs
        gx = roi.align_gradient(
            grad_outputs[0],
            rois,
            images,
            _nhwc_shape(self),
            self.spatial_scale,
            _sampling_ratio(self),
        )
        return to_nchw(gx), None, None


def _as_float32_nhwc(x: np.ndarray) -> np.ndarray:
    return to_nhwc(x.astype(np.float32, copy=False))


def _nhwc_shape(function: chainer.FunctionNode) -> tuple[int, ...]:
    n, depth, height, width = function._bottom_data_shape
    return n, height, width, depth


def _sampling_ratio(function: RoIAlign) -> tuple[int, int]:
    along_y, along_x = function.sampling_ratio
    return int(along_y or 0), int(along_x or 0)
