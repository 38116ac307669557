"""Defines ResNets as timm and torchvision do, with the stride in the 3x3 convolution."""

import functools
import re
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Annotated

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np

from chainer_det.config.kinds import Range
from chainer_det.errors import UserError, listing
from chainer_det.kernels.fused import can_fuse, fused_layer
from chainer_det.kernels.replay import constant
from chainer_det.models.backbones.base import Backbone
from chainer_det.models.inputs import IMAGENET_MEAN, IMAGENET_STD
from chainer_det.models.layers.batch_norm import FixedStatisticsBatchNorm, set_trainable
from chainer_det.models.weights import timm
from chainer_det.models.weights.fitting import assign
from chainer_det.models.weights.npz import arrays_of
from chainer_det.structures.boxes import Array

Stages = Annotated[int, Range("between 0 and 5", 0, 5)]

_IN_DETR = "model.backbone.conv_encoder.model."
_NORM_NAMES = {
    "gamma": "weight",
    "beta": "bias",
    "avg_mean": "running_mean",
    "avg_var": "running_var",
}


class _ConvNorm(chainer.Chain):
    def __init__(self, n_in: int, n_out: int, ksize: int, stride: int, frozen_bn: bool) -> None:
        super().__init__()
        init = chainer.initializers.HeNormal(fan_option="fan_out")
        with self.init_scope():
            self.conv = L.Convolution2D(n_in, n_out, ksize, stride, ksize // 2, True, init)
            norm = FixedStatisticsBatchNorm if frozen_bn else L.BatchNormalization
            self.bn = norm(n_out, eps=1e-5)
        for param in self.bn.params():
            set_trainable(param, not frozen_bn)

    def forward(
        self,
        x: chainer.Variable,
        relu: bool = False,
        shortcut: chainer.Variable | None = None,
        filters: chainer.Variable | None = None,
    ) -> chainer.Variable:
        """`filters` stand in for the convolution's own."""
        conv, norm = self.conv, self.bn
        is_fixed = isinstance(norm, FixedStatisticsBatchNorm) or not chainer.config.train
        if is_fixed and can_fuse(x, conv, norm):
            return fused_layer(
                x, conv.W if filters is None else filters, conv, norm, shortcut, relu
            )
        h = (
            conv(x)
            if filters is None
            else F.convolution_2d(x, filters, None, conv.stride, conv.pad)
        )
        h = norm(h) if shortcut is None else norm(h) + shortcut
        return F.relu(h) if relu else h


class _Block(chainer.Chain):
    def __init__(
        self, n_in: int, width: int, stride: int, bottleneck: bool, frozen_bn: bool
    ) -> None:
        super().__init__()
        unit = functools.partial(_ConvNorm, frozen_bn=frozen_bn)
        self.n_out, self._bottleneck = 4 * width if bottleneck else width, bottleneck
        with self.init_scope():
            if bottleneck:
                self.conv1 = unit(n_in, width, 1, 1)
                self.conv2 = unit(width, width, 3, stride)
                self.conv3 = unit(width, self.n_out, 1, 1)
            else:
                self.conv1 = unit(n_in, width, 3, stride)
                self.conv2 = unit(width, width, 3, 1)
            changes_shape = stride > 1 or n_in != self.n_out
            self.downsample = unit(n_in, self.n_out, 1, stride) if changes_shape else None

    def forward(self, x: chainer.Variable) -> chainer.Variable:
        h, last = self.conv1(x, relu=True), self.conv2
        if self._bottleneck:
            h, last = self.conv2(h, relu=True), self.conv3
        return last(h, relu=True, shortcut=self.downsample(x) if self.downsample else x)


class _Stage(chainer.ChainList):
    """Runs its blocks in order. `chainer.Sequential` would misnumber three links or more."""

    def forward(self, x: chainer.Variable) -> chainer.Variable:
        for block in self:
            x = block(x)
        return x


class _ResNet(Backbone, chainer.Chain):
    depths: tuple[int, int, int, int]
    bottleneck = False
    strides, rounds_up = (4, 8, 16, 32), True

    def __init__(
        self, frozen_bn: bool = False, frozen_stages: Stages = 0, rescale_filters: bool = False
    ) -> None:
        super().__init__()
        self._rescales_filters = rescale_filters
        n_in = 64
        with self.init_scope():
            self.conv1 = _ConvNorm(3, n_in, 7, 2, frozen_bn or frozen_stages > 0)
            for number, depth in enumerate(self.depths, 1):
                layer = _Stage()
                for index in range(depth):
                    stride = 2 if index == 0 and number > 1 else 1
                    fixed = frozen_bn or number < frozen_stages
                    layer.append(_Block(n_in, 32 << number, stride, self.bottleneck, fixed))
                    n_in = layer[-1].n_out
                setattr(self, f"layer{number}", layer)
        stages = (self.conv1, self.layer1, self.layer2, self.layer3, self.layer4)
        self.widths = tuple(stage[-1].n_out for stage in stages[1:])
        for stage in stages[:frozen_stages]:
            for param in stage.params():
                set_trainable(param, False)

    def import_weights(self, source: str | Path) -> None:
        theirs, ours = timm.read_timm(source), arrays_of(self)
        in_detr = {k.removeprefix(_IN_DETR): a for k, a in theirs.items() if k.startswith(_IN_DETR)}
        theirs = in_detr or theirs
        names = {path: name for path in ours if (name := _timm_name(path))}
        unfit = [n for p, n in names.items() if n not in theirs or theirs[n].shape != ours[p].shape]
        # A deeper network of the same width has all that a shallower one needs, and more.
        unfit += [
            n for n in theirs if n.endswith("weight") and n[:3] != "fc." and n not in names.values()
        ]
        if unfit:
            raise UserError(f"{source} is not a {type(self).__name__}: see {listing(unfit)}")
        assign(self, {path: theirs[name] for path, name in names.items()})
        self._adopt_normalisation(*timm.read_normalisation(source))
        if self._rescales_filters:
            self._rescale_filters()

    def _adopt_normalisation(self, mean: Array, std: Array) -> None:
        """Fold another mean and deviation into the stem, so that saved weights need no record."""
        if not np.allclose([mean, std], [IMAGENET_MEAN, IMAGENET_STD]):
            filters = self.conv1.conv.W.array / std
            self.conv1.conv.W.array[...] = filters * IMAGENET_STD
            self.conv1.bn.avg_mean -= (filters * (IMAGENET_MEAN - mean)).sum(axis=(1, 2, 3))

    def _rescale_filters(self) -> None:
        """Give the filters the size that a new layer's have, without changing any output.

        timm's are up to ten times larger, so at a rate that suits the head they barely learn.
        """
        for unit in self.links():
            if isinstance(unit, _ConvNorm):
                W, norm = unit.conv.W.array, unit.bn
                factor = float(np.sqrt(2 / W[0].size) / W.std())
                W *= factor
                norm.avg_mean *= factor
                before = norm.avg_var + norm.eps
                norm.avg_var[...] = np.maximum(before * factor**2 - norm.eps, 0)
                # Where eps outweighs the new variance, gamma makes up for it.
                norm.gamma.array *= np.sqrt((norm.avg_var + norm.eps) / before) / factor

    def forward(self, x: chainer.Variable) -> list[chainer.Variable]:
        with _graph_if_needed(self.conv1, x):
            # Scaling the filters is cheaper than scaling the images.
            filters = self.conv1.conv.W * constant(self.xp.asarray(1 / IMAGENET_STD[None]))
            h = F.max_pooling_2d(
                self.conv1(x, relu=True, filters=filters), 3, 2, 1, cover_all=False
            )
        maps = []
        for layer in (self.layer1, self.layer2, self.layer3, self.layer4):
            with _graph_if_needed(layer, h):
                h = layer(h)
            maps.append(h)
        return maps


def _graph_if_needed(stage: chainer.Link, x: chainer.Variable) -> AbstractContextManager[None]:
    """Turn backprop off for a frozen stage, whose inputs Chainer would otherwise keep."""
    learns = any(v.requires_grad for v in (x, *stage.params()) if isinstance(v, chainer.Variable))
    return nullcontext() if learns else chainer.no_backprop_mode()


class ResNet18(_ResNet):
    """Returns maps at strides 4, 8, 16 and 32.

    `frozen_bn` keeps batch norm as pretrained, which suits small batches. The stem is the first of
    the `frozen_stages`. `rescale_filters` brings timm's large filters to the usual size on import,
    with the same outputs, so that one learning rate suits backbone and head.
    """

    depths = (2, 2, 2, 2)
    published_weights = {"imagenet": "timm/resnet18.a1_in1k"}


class ResNet34(_ResNet):
    """Takes the arguments of ResNet18."""

    depths = (3, 4, 6, 3)
    published_weights = {"imagenet": "timm/resnet34.a1_in1k"}


class ResNet50(_ResNet):
    """Takes the arguments of ResNet18.

    `pretrained: coco` is DETR's backbone, which was trained on COCO's boxes.
    """

    depths = (3, 4, 6, 3)
    bottleneck = True
    published_weights = {"imagenet": "timm/resnet50.a1_in1k", "coco": "facebook/detr-resnet-50"}


def _timm_name(path: str) -> str | None:
    """Return timm's name for the array at `path`, or None if timm has no such array."""
    *unit, kind, name = path.split("/")
    prefix = ".".join(unit)
    if kind == "conv":
        return prefix.replace("downsample", "downsample.0") + ".weight"
    prefix = re.sub(r"conv(\d)$", r"bn\1", prefix).replace("downsample", "downsample.1")
    return f"{prefix}.{_NORM_NAMES[name]}" if name in _NORM_NAMES else None
