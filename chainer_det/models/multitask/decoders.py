"""Defines multi-task SSD's decoders, and the heads that give each pixel its class logits."""

from collections.abc import Sequence

import chainer
import chainer.functions as F
import chainer.links as L
from chainer import Variable

from chainer_det.models.multitask.bilinear import resize
from chainer_det.structures.boxes import Size

# The kernel, stride and padding of a transposed convolution. Where its output is smaller than the
# next map, it is resized. That stands in for a 1x1 kernel of stride 2, which would leave holes.
Enlargement = tuple[int, int, int]
Maps = Sequence[Variable]  # Finest first.


def conv3x3(n_in: int, n_out: int) -> L.Convolution2D:
    return L.Convolution2D(n_in, n_out, 3, pad=1)


class _Step(chainer.Chain):
    """Enlarges a map, and adds it to the next finer one."""

    def __init__(
        self, widths: tuple[int, int, int], enlargement: Enlargement, refines: bool
    ) -> None:
        super().__init__()
        n_in, n_between, n_out = widths
        with self.init_scope():
            self.enlarge = L.Deconvolution2D(n_in, n_between, *enlargement)
            self.widen = conv3x3(n_between, n_out)
            self.refine = conv3x3(n_out, n_out) if refines else None

    def forward(self, coarse: Variable, fine: Variable) -> Variable:
        h = resize(F.relu(self.enlarge(coarse)), fine.shape[2:])
        h = F.relu(self.widen(h)) + fine
        return self.refine(h) if self.refine else h


class _Attention(chainer.Chain):
    def __init__(self, width: int) -> None:
        super().__init__()
        with self.init_scope():
            self.join, self.gate = conv3x3(2 * width, width), conv3x3(width, width)

    def forward(self, segmentation: Variable, detection: Variable) -> Variable:
        return F.sigmoid(self.gate(self.join(F.concat([segmentation, detection]))))


class Decoders(chainer.Chain):
    """Has one top-down path for each of `tasks`, which attention may join.

    `widths` are those of the maps, finest first. `enlargements` start at the coarsest map.
    `between` is the width of an enlarged map, by default that of the map it is added to.
    """

    def __init__(
        self,
        tasks: Sequence[str],
        widths: Sequence[int],
        enlargements: Sequence[Enlargement],
        between: int | None,
        attention: bool,
    ) -> None:
        super().__init__()
        self._tasks, coarse_first = tasks, widths[::-1]
        steps = list(zip(coarse_first, coarse_first[1:], enlargements))
        with self.init_scope():
            for task in tasks:
                path = (_Step((a, between or b, b), how, attention) for a, b, how in steps)
                setattr(self, task, chainer.ChainList(*path))
            attended = coarse_first[1:-1] if attention else ()
            self.attention = chainer.ChainList(*map(_Attention, attended))

    def forward(self, maps: Maps) -> dict[str, list[Variable]]:
        """Return the maps that each task's head reads."""
        decoded = {task: [maps[-1]] for task in self._tasks}
        latest = dict.fromkeys(self._tasks, maps[-1])
        for step, fine in enumerate(maps[-2::-1]):
            for task in self._tasks:
                latest[task] = self[task][step](latest[task], fine)
                decoded[task].insert(0, latest[task])
            if step < len(self.attention):
                gain = 1 + self.attention[step](**latest)
                latest = {task: h * gain for task, h in latest.items()}
        return decoded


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
