"""What a convolution does to each output while that is still in a register."""

import functools
from typing import NamedTuple

import numpy as np

from chainer_det.kernels.cpu.arrays import pad_channels, round_up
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
        ones, zeros = _neutral(n_channels)
        scale = ones if self.scale is None else pad_channels(self.scale, LANES)
        bias = zeros if self.bias is None else pad_channels(self.bias, LANES)
        residual = _NOTHING if self.residual is None else pad_channels(self.residual, LANES).ravel()
        return scale, bias, residual, self.relu


@functools.lru_cache(maxsize=256)
def _neutral(n_channels: int) -> tuple[Array, Array]:
    length = round_up(n_channels, LANES)
    return np.ones(length, np.float32), np.zeros(length, np.float32)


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
