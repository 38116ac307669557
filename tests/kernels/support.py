"""Compares a kernel with stock Chainer, and proves that it was the kernel that computed."""

import contextlib
from unittest import mock

import chainer
import numpy as np
from hypothesis import strategies as st

from chainer_det.kernels.cpu import arrays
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


def methods(name, *owners):
    return [(owner, name) for owner in owners]


@contextlib.contextmanager
def fast_kernels_for(replaced, n_threads=1):
    """Fails unless each of these methods is called, and Chainer's code for it never runs."""
    called = set()

    def forbid(owner, name):
        def stock(*args, **kwargs):
            raise AssertionError(f"Chainer's own {owner.__name__}.{name} ran")

        return mock.patch.object(owner, name, stock)

    def spy(owner, name):
        plugged = getattr(owner, name)

        def method(*args, **kwargs):
            called.add((owner, name))
            return plugged(*args, **kwargs)

        return mock.patch.object(owner, name, method)

    with contextlib.ExitStack() as stack:
        for method in replaced:
            stack.enter_context(forbid(*method))
        stack.enter_context(use_kernels("fast", n_threads))
        for method in replaced:
            stack.enter_context(spy(*method))
        # With no lower bound on a thread's share, small arrays are split over threads too.
        stack.enter_context(mock.patch.object(arrays, "MIN_ELEMENTS_PER_THREAD", 1))
        yield
    assert called == set(replaced), "a kernel was never reached"


def output_and_gradients(function, shapes, dtype, layout="channels first"):
    rng, arrange = np.random.default_rng(0), LAYOUTS[layout]
    inputs = [
        chainer.Variable(arrange(rng.normal(size=shape).astype("f").astype(dtype)))
        for shape in shapes
    ]
    y = function(*inputs)
    y.grad = arrange(np.random.default_rng(1).normal(size=y.shape).astype("f").astype(y.dtype))
    y.backward()
    return [y.array, *(x.grad for x in inputs)]


def compare(replaced, function, shapes, layout="channels first", n_threads=1, reference_dtype="d"):
    """The kernels in float32 against stock Chainer in float64: the output and all gradients."""
    expected = output_and_gradients(function, shapes, reference_dtype)
    with fast_kernels_for(replaced, n_threads):
        found, again = (output_and_gradients(function, shapes, "f", layout) for _ in range(2))
    for ours, repeated, theirs in zip(found, again, expected):
        assert ours.dtype == np.float32 and ours.shape == theirs.shape
        assert ours.tobytes() == repeated.tobytes()
        assert np.abs(ours - theirs).max(initial=0) <= 1e-4 * np.abs(theirs).max(initial=0)


def compare_bits(replaced, function, shapes, layout, n_threads):
    """For kernels that round exactly as Chainer does. Returns our results, then Chainer's."""
    expected = output_and_gradients(function, shapes, "f", layout)
    with fast_kernels_for(replaced, n_threads):
        found = output_and_gradients(function, shapes, "f", layout)
    assert [(a.shape, a.tobytes()) for a in found] == [(a.shape, a.tobytes()) for a in expected]
    return found, expected
