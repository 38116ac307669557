"""What a convolution does to each output while that is still in a register."""

from typing import NamedTuple

import numpy as np

from chainer_det.kernels.cpu.arrays import pad_channels
from chainer_det.kernels.cpu.jit import Pointer, inline, pointer
from chainer_det.kernels.cpu.simd import LANES, Vector, load, rectified, store
from chainer_det.structures.boxes import Array

_NOTHING = np.zeros(0, np.float32)
Terms = tuple[Array, Array, Array, bool]  # A `Finish`, as kernels take it.


class Finish(NamedTuple):
    """`y * scale + bias + residual`, and then perhaps ReLU. `residual` is NHWC."""

    scale: Array | None = None
    bias: Array | None = None
    residual: Array | None = None
    relu: bool = False

    def terms(self, n_channels: int) -> Terms:
        """Padded to whole vectors, as the output is."""
        scale = np.ones(n_channels, np.float32) if self.scale is None else self.scale
        bias = np.zeros(n_channels, np.float32) if self.bias is None else self.bias
        residual = _NOTHING if self.residual is None else pad_channels(self.residual, LANES).ravel()
        return pad_channels(scale, LANES), pad_channels(bias, LANES), residual, self.relu


@inline
def open_terms(terms: Terms) -> tuple[Pointer, Pointer, Pointer, bool, bool]:
    """Arrays would be reference-counted at every call of `store_finished`."""
    return pointer(terms[0]), pointer(terms[1]), pointer(terms[2]), len(terms[2]) > 0, terms[3]


@inline
def store_finished(
    y: Pointer,
    pixel: int,
    channel: int,
    value: Vector,
    terms: tuple[Pointer, Pointer, Pointer, bool, bool],
) -> None:
    """`pixel` is the position of the pixel's first channel."""
    scale, bias, residual, adds, rectifies = terms
    value = value * load(scale, channel) + load(bias, channel)
    if adds:
        value = value + load(residual, pixel + channel)
    store(y, pixel + channel, rectified(value) if rectifies else value)
