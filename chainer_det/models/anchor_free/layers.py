"""The anchor-free detector's pyramid and head."""

import math
from collections.abc import Sequence

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
from chainer import Variable

from chainer_det.models.layers.batch_norm import normalised_convolution
from chainer_det.structures.boxes import Array

_FIRST_SCORE = 0.01  # Of every class at the start, so that the background does not swamp the loss.


def _convolution(n_in: int, n_out: int, ksize: int, stride: int = 1) -> L.Convolution2D:
    init = chainer.initializers.HeNormal(0.5)
    return L.Convolution2D(n_in, n_out, ksize, stride, (ksize - 1) // 2, True, init)


def output_layer(n_in: int, bias: Array) -> L.Convolution2D:
    """Returns a layer that gives nearly `bias` at first."""
    init = chainer.initializers.Normal(0.01)
    return L.Convolution2D(n_in, len(bias), 1, initialW=init, initial_bias=bias)


class ConvNorm(chainer.Chain):
    def __init__(self, n_in: int, n_out: int, ksize: int, stride: int = 1) -> None:
        super().__init__()
        with self.init_scope():
            self.conv = _convolution(n_in, n_out, ksize, stride)
            self.bn = L.BatchNormalization(n_out)

    def forward(self, x: Variable, relu: bool = False) -> Variable:
        return normalised_convolution(x, self.conv, self.bn, relu)


class Pyramid(chainer.Chain):
    """Passes each map, enlarged, to the next finer one. Batch norm evens out their scales.

    `finer_width` is that of a map at half the finest level's stride, which then adds its detail.
    """

    def __init__(self, widths: Sequence[int], channels: int, finer_width: int | None) -> None:
        super().__init__()
        with self.init_scope():
            self.inner = chainer.ChainList(*(ConvNorm(n, channels, 1) for n in widths))
            self.outer = chainer.ChainList(*(ConvNorm(channels, channels, 3) for _ in widths))
            self.detail = ConvNorm(finer_width, channels, 2, 2) if finer_width else None

    def forward(self, maps: Sequence[Variable]) -> list[Variable]:
        """`maps` are all of the backbone's. The levels are the coarsest of them."""
        merged: list[Variable] = []
        first = len(maps) - len(self.inner)
        for level in reversed(range(len(self.inner))):
            h = self.inner[level](maps[first + level])
            if merged:
                h += F.unpooling_2d(merged[0], 2, cover_all=False)
            if level == 0 and self.detail:
                h += self.detail(maps[first - 1])
            merged.insert(0, self.outer[level](F.relu(h), relu=True))
        return merged


class Branch(chainer.Chain):
    """The levels share the filters, and each has its own batch norms."""

    def __init__(self, n_levels: int, channels: int, depth: int) -> None:
        super().__init__()
        norms = (L.BatchNormalization(channels) for _ in range(n_levels * depth))
        with self.init_scope():
            self.conv = chainer.ChainList(
                *(_convolution(channels, channels, 3) for _ in range(depth))
            )
            self.bn = chainer.ChainList(*norms)

    def forward(self, h: Variable, level: int) -> Variable:
        for layer, conv in enumerate(self.conv):
            h = normalised_convolution(h, conv, self.bn[level * len(self.conv) + layer], relu=True)
        return h


class Head(chainer.Chain):
    """With `shared`, the branch of the boxes serves the classes too."""

    def __init__(
        self, n_classes: int, n_levels: int, channels: int, depth: int, sides: Array, shared: bool
    ) -> None:
        """`sides` are the first outputs for a box."""
        super().__init__()
        prior = np.full(n_classes, math.log(_FIRST_SCORE / (1 - _FIRST_SCORE)), np.float32)
        with self.init_scope():
            self.class_branch = None if shared else Branch(n_levels, channels, depth)
            self.box_branch = Branch(n_levels, channels, depth)
            self.classes = output_layer(channels, prior)
            self.boxes = output_layer(channels, sides)

    def forward(self, h: Variable, level: int) -> tuple[Variable, Variable, Variable]:
        """Returns the logits of the classes, the outputs for the box, and the box's features."""
        features = self.box_branch(h, level)
        logits = self.classes(self.class_branch(h, level) if self.class_branch else features)
        return logits, self.boxes(features), features
