import copy

import chainer
import chainer.links as L
import numpy as np
import pytest
from chainer.optimizer_hooks import GradientClipping, WeightDecay

from chainer_det.kernels.muon import Muon
from chainer_det.kernels.plug import use_kernels


def network():
    np.random.seed(0)
    return chainer.ChainList(
        L.Convolution2D(4, 12, 3, nobias=True),
        L.Linear(6, 20, nobias=True),  # It is taller than wide.
        L.Linear(1200, 100, nobias=True),  # It is large.
        L.Linear(5, 7),
        L.BatchNormalization(3),
    )


def stepped(optimizer, n_steps, hooks=(), size=1, device="@numpy"):
    net = network().to_device(device)
    optimizer.setup(net)
    for hook in copy.deepcopy(hooks):
        optimizer.add_hook(hook)
    rng = np.random.default_rng(0)
    for _ in range(n_steps):
        for _, param in sorted(net.namedparams()):
            param.grad = net.device.send(np.float32(rng.normal(0, size, param.shape)))
        optimizer.update()
    return net.to_device("@numpy")


@pytest.mark.parametrize("size", [1e-12, 1, 1e6])
@pytest.mark.parametrize("layer", [0, 1])
def test_a_matrix_moves_against_its_gradient_equally_far_in_each_direction(layer, size):
    W = stepped(Muon(0.01, matrix_scale=2), 1, size=size)[layer].W
    step, grad = (a.reshape(len(W), -1) for a in (network()[layer].W.array - W.array, W.grad))
    u, _, vt = np.linalg.svd(grad, full_matrices=False)
    along = u.T @ step @ vt.T / (0.01 * 2 * 0.2 * max(step.shape) ** 0.5)
    assert np.diag(along) == pytest.approx(1, abs=0.35)
    assert along - np.diag(np.diag(along)) == pytest.approx(0, abs=1e-3)


def test_a_large_matrix_moves_at_its_interval_and_so_much_further():
    def distance(interval, n_steps):
        return np.linalg.norm(
            (stepped(Muon(interval=interval), n_steps)[2].W - network()[2].W).array
        )

    assert distance(3, 2) == 0 and distance(3, 3) == pytest.approx(3 * distance(1, 1), rel=0.05)


def test_vectors_and_layers_with_a_bias_move_as_by_chainers_adam():
    ours, theirs = stepped(Muon(), 3), stepped(chainer.optimizers.Adam(beta2=0.99), 3)
    for (path, own), other in zip(ours.namedparams(), theirs.params()):
        assert np.array_equal(own.array, other.array) == (path[1] in "34"), path


@pytest.mark.parametrize("hooks", [(), (GradientClipping(1), WeightDecay(0.01))])
def test_the_fast_step_equals_the_plain_one_on_any_number_of_threads(hooks, device):
    plain, fast = stepped(Muon(weight_decay_rate=0.01), 4, hooks), []
    for n_threads in (1, 3):
        with use_kernels("fast", n_threads):
            fast.append(stepped(Muon(weight_decay_rate=0.01), 4, hooks, device=device))
    for expected, one, three in zip(plain.params(), *(net.params() for net in fast)):
        np.testing.assert_allclose(one.array, expected.array, atol=1e-5)
        np.testing.assert_array_equal(one.array, three.array)
