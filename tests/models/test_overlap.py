import chainer
import numpy as np
import pytest
from chainer import gradient_check
from chainer.backends.cuda import to_cpu

from chainer_det.models.layers.overlap import box_overlaps, offset_overlaps

RNG = np.random.default_rng(0)
OFFSETS = RNG.normal(size=(2, 60, 4))
OFFSETS[0, 0, 2] = 20  # This size is clipped.
STARTS = RNG.uniform(0, 3, (2, 60, 2))
CASES = [
    (offset_overlaps, OFFSETS),
    (box_overlaps, np.dstack([STARTS, STARTS + RNG.uniform(0.3, 4, STARTS.shape)])),
]


@pytest.mark.parametrize(("overlaps", "pairs"), CASES)
def test_the_gradient_is_the_numerical_one(overlaps, pairs):
    iou = overlaps(*pairs)[0].array
    assert (iou == 0).sum() > 5 and (iou > 0.1).sum() > 5
    gradient_check.check_backward(
        lambda x: overlaps(x, pairs[1])[1], pairs[0], RNG.normal(size=60), eps=1e-6, rtol=1e-6
    )


@pytest.mark.parametrize(("overlaps", "pairs"), CASES)
def test_float32_on_any_device_agrees_with_float64(overlaps, pairs, device):
    def results(predicted, wanted):
        x = chainer.Variable(predicted)
        iou, giou = overlaps(x, wanted)
        chainer.functions.sum(giou * giou).backward()
        return np.column_stack([to_cpu(a) for a in (iou.array, giou.array, x.grad)])

    found = results(*(device.send(rows.astype("f")) for rows in pairs))
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, results(*pairs), 1e-4, 1e-5)
