from unittest import mock

import chainer
import chainer.functions as F
import numpy as np
import pytest
from chainer.functions.activation.relu import ReLU
from chainer.functions.connection.convolution_2d import Convolution2DFunction, Convolution2DGradW
from chainer.functions.connection.deconvolution_2d import Deconvolution2DFunction
from chainer.functions.connection.linear import LinearFunction, LinearGradData, LinearGradWeight
from chainer.functions.normalization.batch_normalization import FixedBatchNormalization
from chainer.functions.pooling.max_pooling_nd import MaxPoolingND
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from chainer_det.kernels.cpu import direct, direct_gradient, winograd
from chainer_det.kernels.plug import use_kernels
from tests.kernels.support import (
    compare,
    fast_kernels_for,
    layouts,
    maps,
    methods,
    output_and_gradients,
    pairs,
    threads,
)

CONVOLUTION = methods(
    "_forward_cpu_core", Convolution2DFunction, Convolution2DGradW, Deconvolution2DFunction
)
LINEAR = methods("forward", LinearFunction, LinearGradData, LinearGradWeight)


@settings(max_examples=150)
@given(maps(), st.sampled_from([1, 5, 16, 53]), pairs(1, 4), pairs(1, 3), pairs(0, 3), pairs(1, 3),
       st.booleans(), st.booleans(), layouts, threads)  # fmt: skip
def test_convolution(x, n_out, size, stride, pad, dilate, bias, cover_all, layout, n_threads):
    assume(all(n + 2 * p > d * (k - 1) for n, p, d, k in zip(x[2:], pad, dilate, size)))
    shapes = [x, (n_out, x[1], *size), *[(n_out,)] * bias]

    def convolve(x, W, b=None):
        return F.convolution_2d(x, W, b, stride, pad, cover_all, dilate=dilate)

    with mock.patch.object(direct_gradient, "_SLAB", 128):
        compare(CONVOLUTION, convolve, shapes, layout, n_threads)


@settings(max_examples=100)
@given(maps(sides=(1, 30)), st.sampled_from([1, 5, 16, 53]), pairs(0, 7), st.sampled_from([1, 1, 2, 6]),
       st.booleans(), st.sampled_from([7, 256]), layouts, threads)  # fmt: skip
def test_winograd(x, n_out, pad, dilate, few_tiles, n_summed, layout, n_threads):
    assume(all(n + 2 * p > 2 * dilate for n, p in zip(x[2:], pad)))
    with (
        mock.patch.object(winograd, "pays_off", lambda *_: True),
        mock.patch.object(winograd, "_has_few_tiles", lambda *_: few_tiles),
        mock.patch.object(winograd, "_GRADIENT_TILES", n_summed),
        mock.patch.object(direct, "convolve", side_effect=AssertionError("not Winograd")),
        mock.patch.object(direct, "input_gradient", side_effect=AssertionError("not Winograd")),
        mock.patch.object(direct_gradient, "_multiply", side_effect=AssertionError("not Winograd")),
    ):
        compare(
            CONVOLUTION,
            lambda x, W, b: F.convolution_2d(x, W, b, pad=pad, dilate=dilate),
            [x, (n_out, x[1], 3, 3), (n_out,)],
            layout,
            n_threads,
        )


@pytest.mark.parametrize(
    ("x", "W", "stride", "pad"),
    [
        ((2, 256, 19, 19), (126, 256, 3, 3), 1, 1),
        ((2, 3, 75, 75), (64, 3, 7, 7), 2, 3),
        ((3, 64, 38, 37), (128, 64, 3, 3), 2, 1),
        ((2, 128, 38, 38), (64, 128, 1, 1), 1, 0),
        ((2, 40, 16, 16), (200, 40, 1, 1), 2, 0),
        ((4, 300, 8, 8), (290, 300, 3, 3), 1, 1),
        ((4, 300, 29, 29), (290, 300, 3, 3), 1, 1),
    ],
)
def test_layers_of_real_size(x, W, stride, pad):
    compare(
        CONVOLUTION,
        lambda x, W: F.convolution_2d(x, W, None, stride, pad),
        [x, W],
        "channels last",
        2,
    )


@pytest.mark.parametrize(("size", "stride"), [(3, 1), (3, 2), (1, 1)])
def test_any_number_of_threads_gives_the_same_bits(size, stride):
    def layer(x, W, gamma):
        return F.batch_normalization(F.convolution_2d(x, W, gamma, stride, 1), gamma, gamma)

    def results(n_threads):
        with use_kernels("fast", n_threads):
            found = output_and_gradients(layer, [(3, 32, 40, 40), (40, 32, size, size), (40,)], "f")
        return [array.tobytes() for array in found]

    assert results(1) == results(2) == results(5)


def test_deconvolution():
    compare(
        CONVOLUTION,
        lambda x, W, b: F.deconvolution_2d(x, W, b, 2, 1),
        [(2, 3, 5, 4), (3, 6, 4, 4), (6,)],
    )


def test_a_grouped_convolution_is_left_to_chainer():
    compare([], lambda x, W: F.convolution_2d(x, W, groups=2), [(2, 4, 5, 4), (6, 2, 3, 3)])


@pytest.mark.parametrize(
    ("replaced", "function", "shapes"),
    [
        (CONVOLUTION, F.convolution_2d, [(2, 3, 6, 5), (4, 3, 3, 3)]),
        (LINEAR, F.linear, [(5, 7), (3, 7)]),
    ],
)
def test_float16(replaced, function, shapes):
    expected = output_and_gradients(function, shapes, "d")
    with fast_kernels_for(replaced):
        found = output_and_gradients(function, shapes, "e")
    for ours, theirs in zip(found, expected):
        assert ours.dtype == np.float16
        np.testing.assert_allclose(ours, theirs, 5e-3, 2e-2)


# With one weight, its gradient is a single sum that may nearly cancel, and has no scale to judge by.
@given(st.integers(1, 70), st.integers(2, 70), st.integers(1, 70), layouts, threads)
def test_linear(n, n_in, n_out, layout, n_threads):
    compare(LINEAR, F.linear, [(n, n_in), (n_out, n_in), (n_out,)], layout, n_threads)


def test_double_backpropagation():
    def slope(x, W, gamma):
        h = F.fixed_batch_normalization(F.convolution_2d(x, W, pad=1), gamma, gamma, *statistics(x))
        y = F.sum(F.max_pooling_2d(F.relu(h), 2) ** 2)
        return chainer.grad([y], [x], enable_double_backprop=True)[0]

    def statistics(x):
        return np.zeros(4, x.dtype), np.ones(4, x.dtype)

    others = [(FixedBatchNormalization, "forward"), *methods("forward_cpu", ReLU, MaxPoolingND)]
    compare(CONVOLUTION + others, slope, [(2, 3, 6, 5), (4, 3, 3, 3), (4,)])
