"""The choice between cuDNN and im2col, and the splitting, with NumPy standing in for both."""

import chainer
import numpy as np
import pytest
from chainer.functions.connection import convolution_2d, deconvolution_2d

from chainer_det.kernels.cpu import convolution
from chainer_det.kernels.cpu.arrays import to_nchw, to_nhwc
from chainer_det.kernels.cpu.finishing import Finish
from chainer_det.kernels.gpu import convolution as gpu_convolution
from chainer_det.kernels.gpu import cudnn

NODES = {
    "Forward": (convolution_2d.Convolution2DFunction, gpu_convolution.forward),
    "BackwardData": (deconvolution_2d.Deconvolution2DFunction, gpu_convolution.input_gradient),
    "BackwardFilter": (convolution_2d.Convolution2DGradW, gpu_convolution.weight_gradient),
}


def correct(kind, first, second, shape, window):
    if kind == "Forward":
        return to_nchw(convolution.convolve(to_nhwc(first), second, Finish(), window, shape[2:]))
    if kind == "BackwardData":
        return to_nchw(convolution.input_gradient(to_nhwc(second), first, window, shape[2:]))
    return convolution.weight_gradient(to_nhwc(first), to_nhwc(second), window)


def absent(*_):
    raise OSError("libcudnn.so.9: no such file")


def results(device):
    rng = np.random.default_rng(0)
    x, W, b = (
        chainer.Variable(device.send(rng.normal(size=shape).astype("f")))
        for shape in ((5, 3, 9, 8), (4, 3, 3, 2), 4)
    )
    y = chainer.functions.convolution_2d(x, W, b, stride=(2, 1), pad=(1, 2))
    chainer.functions.sum(y * y).backward()
    return [chainer.backends.cuda.to_cpu(a) for a in (y.array, x.grad, W.grad, b.grad)]


@pytest.mark.parametrize(
    ("library", "warning", "sizes"),
    [
        (correct, None, {1}),
        (lambda *args: 1.1 * correct(*args), "differs from the plain path", {1, 2}),
        (absent, "libcudnn.so.9: no such file", {1, 2}),
    ],
)
def test_the_result_is_right_whatever_cudnn_does(monkeypatch, caplog, library, warning, sizes):
    cpu, seen = chainer.get_device("@numpy"), set()
    expected = results(cpu)
    for kind, (owner, ours) in NODES.items():

        def plain(node, first, *rest, stock=owner._forward_cpu_core):
            seen.add(len(first))
            return stock(node, first, *rest)

        monkeypatch.setitem(gpu_convolution._IM2COL, kind, plain)
        monkeypatch.setattr(owner, "_forward_cpu_core", ours)
    monkeypatch.setattr(cudnn, "prepare", lambda *problem: lambda *_: library(*problem))
    monkeypatch.setattr(gpu_convolution, "_cudnn_works", {})
    monkeypatch.setattr(gpu_convolution, "MAX_COLUMN_VALUES", 2 * 18 * 55)
    for found, wanted in zip(results(cpu), expected):
        np.testing.assert_allclose(found, wanted, 1e-4, 1e-3)
    assert seen == sizes
    assert caplog.text.count(warning) == 3 if warning else not caplog.text
