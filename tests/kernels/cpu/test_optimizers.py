from unittest import mock

import chainer
import numpy as np
import pytest
from chainer import GradientMethod, UpdateRule
from chainer.optimizer_hooks import GradientClipping, WeightDecay

from chainer_det.kernels import many_arrays
from chainer_det.kernels.cpu import many
from chainer_det.kernels.plug import use_kernels
from tests.kernels.support import fast_kernels_for


@pytest.mark.parametrize(
    ("make", "is_compiled"),
    [
        (lambda: chainer.optimizers.MomentumSGD(0.1), True),
        (lambda: chainer.optimizers.CorrectedMomentumSGD(0.1), True),
        (lambda: chainer.optimizers.Adam(0.1), True),
        (lambda: chainer.optimizers.AdamW(0.1, eta=0.5, weight_decay_rate=0.1), True),
        (lambda: chainer.optimizers.AMSBound(0.1), False),  # Its step is left to Chainer.
        (lambda: chainer.optimizers.AdaBound(0.1), False),
    ],
)
def test_optimizer_steps(make, is_compiled):
    def weights_after_steps(dtype):
        rng, link = np.random.default_rng(0), chainer.Link()
        with link.init_scope():
            link.W = chainer.Parameter(rng.normal(size=(700, 401)).astype("f").astype(dtype))
        optimizer = make().setup(link)
        optimizer.add_hook(GradientClipping(400))
        optimizer.add_hook(WeightDecay(0.01))
        for _ in range(4):
            link.W.grad = rng.normal(size=link.W.shape).astype("f").astype(dtype)
            optimizer.update()
        return link.W.array

    stock = mock.patch.object(UpdateRule, "update", autospec=True, side_effect=UpdateRule.update)
    with fast_kernels_for([(GradientMethod, "update")], 2), stock as stock_step:
        found = weights_after_steps("f")
    assert stock_step.called != is_compiled
    np.testing.assert_allclose(found, weights_after_steps("d"), 1e-4, 1e-4)


@pytest.mark.parametrize("dtype", ["f", "d"])
def test_a_moving_average_is_compiled_for_float32(dtype):
    average, target = np.array([[1, 2, 3], [5, 2, -1]], dtype)
    with use_kernels(), mock.patch.object(many, "approach", wraps=many.approach) as compiled:
        many_arrays.approach([(average, target)], 0.25)
    assert average.tolist() == [2, 2, 2]
    assert compiled.called == (dtype == "f")
