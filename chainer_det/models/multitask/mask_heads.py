"""From feature maps, finest first, to a logit for each class at each pixel of the input."""

from collections.abc import Sequence

import chainer
import chainer.functions as F
import chainer.links as L
from chainer import Variable

from chainer_det.models.multitask.bilinear import resize
from chainer_det.models.multitask.decoders import Enlargement, Maps, conv3x3
from chainer_det.structures.boxes import Size


class ScoreSum(chainer.Chain):
    """Scores the classes on each map, and adds the scores up from coarse to fine."""

    def __init__(
        self, n_classes: int, widths: Sequence[int], enlargements: Sequence[Enlargement]
    ) -> None:
        super().__init__()
        enlarge = (L.Deconvolution2D(n_classes, n_classes, *e, nobias=True) for e in enlargements)
        with self.init_scope():
            self.scores = chainer.ChainList(*(conv3x3(width, n_classes) for width in widths))
            self.enlarge = chainer.ChainList(*enlarge)
            self.finish = conv3x3(n_classes, n_classes)

    def forward(self, maps: Maps, size: Size) -> Variable:
        total, *finer = [F.relu(score(h)) for score, h in zip(self.scores, maps)][::-1]
        for enlarge, scores in zip(self.enlarge, finer):
            total = resize(enlarge(total), scores.shape[2:]) + scores
        return self.finish(resize(total, size))


class NarrowDecoder(chainer.Chain):
    """Merges the maps from coarse to fine in a few `channels`, and scores the finest result."""

    def __init__(self, n_classes: int, widths: Sequence[int], channels: int) -> None:
        super().__init__()
        narrow = (L.Convolution2D(width, channels, 1) for width in widths)
        init = chainer.initializers.Normal(0.01)
        with self.init_scope():
            self.narrow = chainer.ChainList(*narrow)
            self.merge = chainer.ChainList(*(conv3x3(channels, channels) for _ in widths))
            self.scores = L.Convolution2D(channels, n_classes, 3, pad=1, initialW=init)

    def forward(self, maps: Maps, size: Size) -> Variable:
        merged = None
        for level in reversed(range(len(maps))):
            h = self.narrow[level](maps[level])
            if merged is not None:
                h += resize(merged, h.shape[2:])
            merged = F.relu(self.merge[level](F.relu(h)))
        return resize(self.scores(merged), size)
