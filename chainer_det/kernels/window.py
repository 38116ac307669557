"""The geometry of a convolution or a pooling."""

from typing import NamedTuple, TypeAlias

from chainer.functions.connection.convolution_2d import Convolution2DFunction, Convolution2DGradW
from chainer.functions.connection.deconvolution_2d import Deconvolution2DFunction

from chainer_det.structures.boxes import Pair

ConvolutionNode: TypeAlias = Convolution2DFunction | Convolution2DGradW | Deconvolution2DFunction


class Window(NamedTuple):
    size: Pair
    stride: Pair
    pad: Pair
    dilate: Pair = (1, 1)

    def is_pointwise(self) -> bool:
        return (self.size, self.stride, self.pad) == ((1, 1), (1, 1), (0, 0))

    def flat(self) -> tuple[int, ...]:
        """The eight numbers in the order of the fields, as compiled kernels take them."""
        return tuple(int(number) for pair in self for number in pair)


def window_of(node: ConvolutionNode, filter_size: tuple[int, ...]) -> Window:
    height, width = filter_size
    return Window((height, width), (node.sy, node.sx), (node.ph, node.pw), (node.dy, node.dx))
