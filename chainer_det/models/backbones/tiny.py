"""Defines a backbone that is small enough to train from scratch in minutes."""

import chainer
from chainercv.links import Conv2DBNActiv

from chainer_det.config.kinds import Count
from chainer_det.models.backbones.base import Backbone


class Tiny(Backbone, chainer.ChainList):
    """Has eight convolutions, and returns maps at strides 4, 8, 16 and 32."""

    strides = (4, 8, 16, 32)

    def __init__(self, width: Count = 16) -> None:
        super().__init__()
        self.widths = (2 * width, 4 * width, 8 * width, 8 * width)
        channels = 3
        for factor, strides in ((2, (2, 2)), (4, (2, 1)), (8, (2, 1)), (8, (2, 1))):
            stage = chainer.Sequential()
            for stride in strides:
                wider = width if channels == 3 else width * factor
                init = chainer.initializers.HeNormal()
                stage.append(Conv2DBNActiv(channels, wider, 3, stride, 1, initialW=init))
                channels = wider
            self.append(stage)

    def forward(self, x: chainer.Variable) -> list[chainer.Variable]:
        maps = []
        for stage in self:
            x = stage(x)
            maps.append(x)
        return maps
