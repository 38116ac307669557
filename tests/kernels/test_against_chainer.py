"""Each kernel in float32 against stock Chainer in float64: outputs and all gradients."""

import contextlib
from unittest import mock

import chainer
import chainer.functions as F
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from chainer_det.kernels import convolution, winograd
from chainer_det.kernels.plug import use_kernels

LAYOUTS = {
    "channels first": lambda a: a,
    "channels last": lambda a: (
        np.moveaxis(np.moveaxis(a, 1, -1).copy(), -1, 1) if a.ndim > 1 else a
    ),
    "strided": lambda a: np.repeat(a, 2, axis=-1)[..., ::2],
    "reversed": lambda a: a[::-1].copy()[::-1],
}
layouts = st.sampled_from(list(LAYOUTS))
threads = st.sampled_from([1, 2, 3])


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def maps(channels=(1, 3, 8, 20), sides=(1, 13)):
    side = st.integers(*sides)
    return st.tuples(st.integers(1, 3), st.sampled_from(channels), side, side)


def run(function, inputs, dtype, arrange):
    variables = [chainer.Variable(arrange(x.astype(dtype))) for x in inputs]
    y = function(*variables)
    y.grad = arrange(np.random.default_rng(1).normal(size=y.shape).astype("f").astype(y.dtype))
    y.backward()
    return [y.array, *(variable.grad for variable in variables)]


def compare(function, shapes, layout="channels first", n_threads=1, reference_dtype="d"):
    rng = np.random.default_rng(0)
    inputs = [rng.normal(size=shape).astype("f") for shape in shapes]
    expected = run(function, inputs, reference_dtype, lambda a: a)
    # With no lower bound on a thread's share, small arrays are split over threads too.
    with (
        use_kernels("fast", n_threads),
        mock.patch("chainer_det.kernels.arrays.MIN_ELEMENTS_PER_THREAD", 1),
        mock.patch("chainer_det.kernels.elementwise.MIN_ELEMENTS_PER_THREAD", 1),
    ):
        found, again = (run(function, inputs, "f", LAYOUTS[layout]) for _ in range(2))
    for ours, repeated, theirs in zip(found, again, expected):
        assert ours.dtype == np.float32 and ours.shape == theirs.shape
        assert ours.tobytes() == repeated.tobytes()
        assert np.abs(ours - theirs).max(initial=0) <= 1e-4 * np.abs(theirs).max(initial=0)


@contextlib.contextmanager
def without_stock_convolution():
    """Fails where float32 falls back, so that the comparison is not of Chainer with itself."""
    stock = np.tensordot

    def float64_only(a, *args):
        assert a.dtype == np.float64
        return stock(a, *args)

    with mock.patch("numpy.tensordot", float64_only):
        yield


@settings(max_examples=150)
@given(maps(), st.sampled_from([1, 5, 16]), pairs(1, 4), pairs(1, 3), pairs(0, 3), pairs(1, 3),
       st.booleans(), st.booleans(), layouts, threads)  # fmt: skip
def test_convolution(x, n_out, size, stride, pad, dilate, bias, cover_all, layout, n_threads):
    assume(all(n + 2 * p > d * (k - 1) for n, p, d, k in zip(x[2:], pad, dilate, size)))
    shapes = [x, (n_out, x[1], *size), *[(n_out,)] * bias]

    def convolve(x, W, b=None):
        return F.convolution_2d(x, W, b, stride, pad, cover_all, dilate=dilate)

    with without_stock_convolution(), mock.patch.object(convolution, "_BLOCK_VALUES", 1):
        compare(convolve, shapes, layout, n_threads)


@settings(max_examples=100)
@given(maps(sides=(1, 30)), st.sampled_from([1, 5, 16]), pairs(0, 7), st.sampled_from([1, 1, 2, 6]),
       st.sampled_from([1, 7, 1000]), layouts, threads)  # fmt: skip
def test_winograd(x, n_out, pad, dilate, block_size, layout, n_threads):
    assume(all(n + 2 * p > 2 * dilate for n, p in zip(x[2:], pad)))
    with (
        without_stock_convolution(),
        mock.patch.object(winograd, "pays_off", lambda *_: True),
        mock.patch.object(winograd, "_block_size", lambda *_: block_size),
    ):
        compare(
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
    ],
)
def test_layers_of_real_size(x, W, stride, pad):
    with without_stock_convolution():
        compare(lambda x, W: F.convolution_2d(x, W, None, stride, pad), [x, W], "channels last", 2)


def test_deconvolution_and_the_grouped_convolution_that_falls_back():
    compare(lambda x, W, b: F.deconvolution_2d(x, W, b, 2, 1), [(2, 3, 5, 4), (3, 6, 4, 4), (6,)])
    compare(lambda x, W: F.convolution_2d(x, W, groups=2), [(2, 4, 5, 4), (6, 2, 3, 3)])


@given(maps(), pairs(1, 3), pairs(1, 3), st.booleans(), st.booleans(), layouts, threads)
def test_max_pooling(x, size, stride, padded, cover_all, layout, n_threads):
    pad = tuple(k // 2 * padded for k in size)
    assume(all(n + 2 * p >= k and s + p <= k for n, p, k, s in zip(x[2:], pad, size, stride)))
    # After a ReLU, so that there are ties.
    compare(
        lambda x: F.max_pooling_2d(F.relu(x), size, stride, pad, cover_all), [x], layout, n_threads
    )


@given(maps(), layouts, threads)
def test_relu_sums_and_upsampling(x, layout, n_threads):
    compare(lambda a, b: F.relu(a + b) + a, [x, x], layout, n_threads)
    compare(lambda a: F.sum(a, (0, 2, 3)), [x], layout, n_threads)
    compare(lambda a: F.unpooling_2d(a, (2, 3), cover_all=False), [x], layout, n_threads)


@given(st.integers(1, 70), st.integers(1, 70), st.integers(1, 70), layouts, threads)
def test_linear(n, n_in, n_out, layout, n_threads):
    compare(F.linear, [(n, n_in), (n_out, n_in), (n_out,)], layout, n_threads)


@given(maps(sides=(2, 13)), layouts, threads)
def test_batch_norm(x, layout, n_threads):
    shapes, running = [x, x[1:2], x[1:2]], {}

    def learning(x, gamma, beta):
        mean, var = running[x.dtype.char] = np.zeros(len(gamma), x.dtype), np.ones_like(gamma.array)
        return F.batch_normalization(x + 3, gamma, beta, running_mean=mean, running_var=var)

    def frozen(x, gamma, beta):
        mean = np.linspace(-1, 1, len(gamma), dtype=x.dtype)
        return F.fixed_batch_normalization(x, gamma, beta, mean, mean + 2)

    compare(learning, shapes, layout, n_threads)
    np.testing.assert_allclose(running["f"], running["d"], 1e-4)
    compare(frozen, shapes, layout, n_threads)
    compare(
        lambda x, g, b, m: F.fixed_batch_normalization(x, g, b, m, m * m + 1), [*shapes, x[1:2]]
    )


def random_rois(n, shape, seed, margin):
    rng = np.random.default_rng(seed)
    corners = np.sort(rng.uniform(-margin, 2 * np.array(shape[2:]) - 2 + margin, (n, 2, 2)), axis=1)
    return corners.reshape(n, 4).astype("f"), rng.integers(shape[0], size=n).astype("i")


@given(maps((1, 3)), st.sampled_from([0, 1, 17]), pairs(1, 3), st.integers(0, 99), layouts, threads)
def test_roi_pooling(x, n_rois, size, seed, layout, n_threads):
    rois, images = random_rois(n_rois, x, seed, 0)
    table = np.column_stack([images, rois[:, [1, 0, 3, 2]]])
    compare(
        lambda x: F.roi_pooling_2d(x, table.astype(x.dtype), *size, 0.5), [x], layout, n_threads
    )


@given(maps((1, 3)), st.sampled_from([0, 1, 17]), pairs(1, 3), st.sampled_from([None, 1, 2]),
       st.integers(0, 99), layouts, threads)  # fmt: skip
def test_roi_align(x, n_rois, size, ratio, seed, layout, n_threads):
    rois, images = random_rois(n_rois, x, seed, 5)

    def align(x):
        with chainer.using_config("type_check", False):  # Chainer's check allows float32 only.
            return F.roi_average_align_2d(x, rois.astype(x.dtype), images, size, 0.5, ratio)

    compare(align, [x], layout, n_threads)


def test_roi_gradients_are_split_by_channel():
    x = (1, 70, 4, 4)
    rois, images = random_rois(2, x, 0, 0)
    table = np.column_stack([images, rois]).astype("f")
    compare(lambda x: F.roi_pooling_2d(x, table, 2, 2, 0.5), [x], n_threads=2, reference_dtype="f")
    compare(lambda x: F.roi_average_align_2d(x, rois, images, 2, 0.5), [x], "strided", 2, "f")


def test_double_backpropagation():
    def slope(x, W, gamma):
        h = F.fixed_batch_normalization(F.convolution_2d(x, W, pad=1), gamma, gamma, *statistics(x))
        y = F.sum(F.max_pooling_2d(F.relu(h), 2) ** 2)
        return chainer.grad([y], [x], enable_double_backprop=True)[0]

    def statistics(x):
        return np.zeros(4, x.dtype), np.ones(4, x.dtype)

    compare(slope, [(2, 3, 6, 5), (4, 3, 3, 3), (4,)])


def test_nan_is_not_swallowed():
    x = np.zeros((1, 9, 4, 4), "f")
    x[0, :, 0, 1] = np.nan
    with use_kernels("fast"):
        y = F.max_pooling_2d(F.relu(x), 2).array
    assert np.isnan(y[0, :, 0, 0]).all() and np.isnan(y).sum() == 9


@pytest.mark.parametrize(
    "make",
    [
        lambda: chainer.optimizers.MomentumSGD(0.1),
        lambda: chainer.optimizers.Adam(0.1),
        lambda: chainer.optimizers.AdamW(0.1, eta=0.5, weight_decay_rate=0.1),
        lambda: chainer.optimizers.AMSBound(0.1),
    ],
)
def test_optimizer_steps(make):
    def weights_after(kernels, dtype):
        rng, link = np.random.default_rng(0), chainer.Link()
        with link.init_scope():
            link.W = chainer.Parameter(rng.normal(size=(700, 401)).astype("f").astype(dtype))
        optimizer = make().setup(link)
        optimizer.add_hook(chainer.optimizer_hooks.WeightDecay(0.01))
        with use_kernels(kernels, 2):
            for _ in range(4):
                link.W.grad = rng.normal(size=link.W.shape).astype("f").astype(dtype)
                optimizer.update()
        return link.W.array

    np.testing.assert_allclose(weights_after("fast", "f"), weights_after("stock", "d"), 1e-4, 1e-4)
