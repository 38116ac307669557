import chainer
import chainer.functions as F
import numpy as np
import pytest

from chainer_det.kernels.plug import use_kernels
from tests.stand_in.support import ledger

pytestmark = pytest.mark.on_gpu


def results(device, x, gy):
    """Batch norm's output, statistics and gradients, and the sum that a bias's gradient is."""
    wide = np.promote_types(x.dtype, "f")
    x, gy = chainer.Variable(device.send(x)), device.send(gy)
    norm = chainer.links.BatchNormalization(x.shape[1], decay=0, dtype=wide).to_device(device)
    norm.cleargrads()
    y = norm(x)
    y.grad = gy
    y.backward()
    bias = F.sum(gy.transpose(0, 1, 3, 2), (0, 2, 3)).array
    assert (bias.dtype, norm.gamma.grad.dtype) == (x.dtype, wide)
    found = (y.array, norm.avg_mean, norm.avg_var, x.grad, norm.gamma.grad, norm.beta.grad, bias)
    return [chainer.backends.cuda.to_cpu(a) for a in found]


@pytest.mark.parametrize("shape", [(2, 3, 7, 5), (4, 64, 12, 3), (1, 1, 1, 9)])
@pytest.mark.parametrize(("dtype", "mean", "tolerance"), [("f", 300, 2e-3), ("e", 3, 5e-3)])
def test_sums_over_channels_are_those_of_stock_chainer_in_float64(shape, dtype, mean, tolerance):
    rng = np.random.default_rng(0)
    x, gy = (rng.normal(centre, 1, shape).astype(dtype) for centre in (mean, 0))
    expected = results(chainer.get_device("@numpy"), x.astype("d"), gy.astype("d"))
    with use_kernels(), ledger.recording() as entries:
        found = results(chainer.get_device("@cupy:0"), x, gy)
    assert [entry.name for entry in entries].count("channel_pieces") == 3
    for ours, theirs in zip(found, expected):
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance)
