"""2-D convolution of NHWC arrays with Chainer's OIHW filters, and both its gradients."""

from chainer_det.kernels.cpu import direct, direct_gradient, winograd
from chainer_det.kernels.cpu.finishing import Finish
from chainer_det.kernels.window import Window
from chainer_det.structures.boxes import Array, Pair


def convolve(x: Array, W: Array, finish: Finish, window: Window, out_size: Pair) -> Array:
    if _suits_winograd(window, len(x), out_size, x.shape[3]):
        return winograd.convolve(x, W, finish, window.pad, window.dilate[0], out_size)
    return direct.convolve(x, W, finish, window, out_size)


def input_gradient(gy: Array, W: Array, window: Window, in_size: Pair) -> Array:
    if _suits_winograd(window, len(gy), in_size, W.shape[1]):
        return winograd.input_gradient(gy, W, window.pad, window.dilate[0], in_size)
    return direct.input_gradient(gy, W, window, in_size)


def weight_gradient(x: Array, gy: Array, window: Window) -> Array:
    if _suits_winograd(window, len(x), (gy.shape[1], gy.shape[2]), x.shape[3]):
        return winograd.weight_gradient(x, gy, window.pad, window.dilate[0])
    return direct_gradient.weight_gradient(x, gy, window)


def _suits_winograd(window: Window, n_images: int, out_size: Pair, in_channels: int) -> bool:
    dilation = window.dilate[0]
    fits = (window.size, window.stride, window.dilate) == ((3, 3), (1, 1), (dilation, dilation))
    return fits and winograd.pays_off(n_images, out_size, in_channels, dilation)
