import chainer
import chainer.functions as F
import numpy as np
import pytest
from chainer.backends.cuda import to_cpu
from chainer.optimizer_hooks import GradientClipping, Lasso, WeightDecay

from chainer_det.kernels import many_arrays
from chainer_det.kernels.plug import use_kernels

SHAPES = [(3, 5), (140_000,), (7,), (2, 2), (4,), (6,)]


def weights_after_steps(optimizer, device, kernels, hooks, own_hook):
    rng, link = np.random.default_rng(0), chainer.ChainList()
    with link.init_scope():
        for number, shape in enumerate(SHAPES):
            setattr(link, f"p{number}", chainer.Parameter(rng.normal(size=shape).astype("f")))
    link.to_device(device)
    optimizer.setup(link)
    for hook in hooks:
        optimizer.add_hook(hook)
    link.p0.update_rule.add_hook(WeightDecay(0.5))
    link.p2.update_rule.add_hook(own_hook)
    link.p3.update_rule.enabled = False
    link.p4.update_rule.hyperparam.momentum = link.p4.update_rule.hyperparam.beta1 = 0.2
    with use_kernels(kernels):
        for size in (0.1, 3, 1):  # Only the later steps are clipped.
            link.cleargrads()
            for param in list(link.params())[:-1]:
                param.grad = device.send(rng.normal(0, size, param.shape[::-1]).astype("f")).T
            optimizer.update()
    return np.concatenate([to_cpu(param.array).ravel() for param in link.params()])


DECAY, CLIPPING = WeightDecay(0.1), GradientClipping(300)


@pytest.mark.parametrize(
    "make",
    [
        lambda: chainer.optimizers.MomentumSGD(0.1),
        lambda: chainer.optimizers.CorrectedMomentumSGD(0.1),
        lambda: chainer.optimizers.Adam(0.1, eta=0.5, weight_decay_rate=0.1),
        lambda: chainer.optimizers.AMSGrad(0.1),
    ],
)
@pytest.mark.parametrize(
    "hooks",
    [
        ([DECAY, CLIPPING], Lasso(0.5)),
        ([CLIPPING, DECAY], Lasso(0.5)),
        ([CLIPPING, DECAY], DECAY),
        ([Lasso(0.1), DECAY, CLIPPING], DECAY),
    ],
)
def test_updates_are_those_of_stock_chainer(make, hooks, device):
    expected = weights_after_steps(make(), chainer.get_device("@numpy"), "stock", *hooks)
    found = weights_after_steps(make(), device, "fast", *hooks)
    np.testing.assert_allclose(found, expected, 1e-4, 1e-4)


def test_operations_on_many_arrays(device):
    def sent(*rows):
        return [device.send(np.float32(row)) for row in rows]

    with use_kernels():
        averages = sent([1, 2], [8])
        many_arrays.approach(list(zip(averages, sent([5, 2], [0]))), 0.25)
        many_arrays.divide(averages, 2)
        assert [array.tolist() for array in averages] == [[1, 1], [3]]
        assert many_arrays.all_finite(sent([1e38, 1e38], [0]))
        with np.errstate(invalid="ignore"):
            assert not many_arrays.all_finite(sent([1], [2, -np.inf]))
        assert many_arrays.to_floats([1, *sent(2, 3), 4.5]) == [1, 2, 3, 4.5]


@pytest.mark.parametrize("dtype", ["e", "f"])
def test_frozen_batch_norm_has_the_stock_gradient_and_keeps_no_input(dtype, device):
    rng = np.random.default_rng(0)
    values, terms = rng.normal(size=(2, 3, 4, 5)), rng.uniform(0.5, 2, (4, 3)).astype("f")

    def results(device, kernels):
        x = chainer.Variable(device.send(values.astype(dtype)))
        h = x + 0
        with use_kernels(kernels):
            y = F.fixed_batch_normalization(h, *map(device.send, terms))
            F.sum(y * y).backward()
        return to_cpu(y.array), to_cpu(x.grad), h.node.data is not None

    *found, is_kept = results(device, "fast")
    *expected, stock_keeps = results(chainer.get_device("@numpy"), "stock")
    np.testing.assert_allclose(found, expected, 1e-5 if dtype == "f" else 5e-3, 1e-6)
    assert stock_keeps and not is_kept
