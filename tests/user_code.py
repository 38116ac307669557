"""What a user might write. Tests copy this file beside their configs."""

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
from chainercv.links.model import ssd

from chainer_det.data import Shapes
from chainer_det.models.backbones.tiny import Tiny
from chainer_det.models.ssd.network import SSD


class Points(chainer.dataset.DatasetMixin):
    def __init__(self, n=24, seed=0, noisy=False):
        assert isinstance(noisy, bool)
        self.x = np.random.default_rng(seed).normal(size=(n, 4)).astype("f")

    def __len__(self):
        return len(self.x)

    def get_example(self, i):
        return self.x[i], np.int32(self.x[i, 0] > 0)


class MLP(chainer.Chain):
    def __init__(self, n_units=8, dropout=0.0, comm=None):
        super().__init__()
        self.dropout, self.n_ranks = dropout, comm and comm.size
        with self.init_scope():
            self.hidden, self.out = L.Linear(n_units), L.Linear(2)

    def __call__(self, x):
        return self.out(F.dropout(F.relu(self.hidden(x)), self.dropout))


def doubled(batch, device):
    x, t = chainer.dataset.concat_examples(batch, device)
    return np.hstack([x, x]), t


def iteration_squared(trainer):
    return trainer.updater.iteration**2


class PlainUpdater(chainer.training.StandardUpdater):
    def update_core(self):
        optimizer = self.get_optimizer("main")
        optimizer.update(optimizer.target, *self.converter(self.get_iterator("main").next()))


def create_updater(iterator, optimizer, devices):
    return PlainUpdater(iterator, optimizer, device=devices["main"])


def create_evaluator(iterator, target, devices):
    return chainer.training.extensions.Evaluator(iterator, target, device=devices["main"])


class Counter(chainer.training.Extension):
    priority = chainer.training.PRIORITY_WRITER

    def __init__(self, step):
        self.step, self.total = step, 0

    def __call__(self, trainer):
        self.total += self.step
        chainer.report({"total": self.total})

    def serialize(self, serializer):
        self.total = serializer("total", self.total)


class Pictures(chainer.dataset.DatasetMixin):
    """With `encoded`, as an old script's dataset does its own transform."""

    def __init__(self, split, length, encoded=False):
        self.shapes = Shapes(split, length, 64)
        self.coder = encoded and detector().coder

    def __len__(self):
        return len(self.shapes)

    def get_example(self, i):
        img, bbox, label = self.shapes[i]
        return (img - 120, *self.coder.encode(bbox, label)) if self.coder else (img, bbox, label)


def detector():
    return SSD(5, Tiny(4), insize=64, extra_channels=8)


class MultiboxLoss(chainer.Chain):
    def __init__(self, net, k):
        super().__init__()
        self.k = k
        with self.init_scope():
            self.predictor = net

    def __call__(self, x, locs, labels):
        loss = sum(ssd.multibox_loss(*self.predictor(x), locs, labels, self.k))
        chainer.report({"loss": loss}, self)
        return loss


class Yolo(MultiboxLoss):
    """Has the interface of Yolo_v2_chainer's models."""

    def __init__(self, architecture, pretrained_model=None):
        assert pretrained_model == {"path": None, "download": None}
        super().__init__(detector(), architecture["k"])
        self.dim, self.anchors = [64], self.predictor.coder

    def predict(self, imgs):
        return self.predictor.predict(imgs)


class Transform:
    def __init__(self, threshold, dim, anchors, max_target, batchsize):
        assert (threshold, dim, max_target, batchsize) == (0.5, [64], 30, 4)
        self.coder = anchors

    def __call__(self, example):
        return example[0] - 120, *self.coder.encode(*example[1:])


class OddBackbone(Tiny):
    def forward(self, x):
        return [F.sin(h) for h in super().forward(x)]


class BareBackbone(Tiny):
    def forward(self, x):
        return super().forward(x * float(1 + abs(chainer.as_array(x)).mean()))
