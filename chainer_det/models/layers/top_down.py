"""Defines the top-down path of a feature pyramid."""

import itertools
from collections.abc import Sequence

import chainer
import chainer.functions as F
import chainer.links as L


class TopDown(chainer.Chain):
    """Enlarges each map and adds it to the next finer one. Every output has `channels`."""

    def __init__(self, strides: Sequence[int], widths: Sequence[int], channels: int) -> None:
        super().__init__()
        if any(coarse != 2 * fine for fine, coarse in itertools.pairwise(strides)):
            raise ValueError(f"the strides of the backbone's maps must double, but are {strides}")
        init = chainer.initializers.GlorotNormal()
        with self.init_scope():
            self.inner = chainer.ChainList(
                *(L.Convolution2D(n, channels, 1, initialW=init) for n in widths)
            )
            self.outer = chainer.ChainList(
                *(L.Convolution2D(channels, channels, 3, pad=1, initialW=init) for _ in widths)
            )

    def merge(self, maps: Sequence[chainer.Variable]) -> list[chainer.Variable]:
        maps = [inner(h) for inner, h in zip(self.inner, maps)]
        for level in reversed(range(len(maps) - 1)):
            enlarged = F.unpooling_2d(maps[level + 1], 2, cover_all=False)
            height, width = maps[level].shape[2:]
            if enlarged.shape[2:] != (height, width):
                enlarged = enlarged[:, :, :height, :width]
            maps[level] += enlarged
        return [outer(h) for outer, h in zip(self.outer, maps)]
