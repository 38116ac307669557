"""The expected values come from Darknet's own region and YOLO layers."""

import chainer
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from chainer_det.models.yolo.network import V3_ANCHORS
from chainer_det.models.yolo.slots import Level, Slots
from chainer_det.models.yolo.train_chain import YOLOv2TrainChain, YOLOv3TrainChain
from tests.kernels.support import fast_kernels_for

V2, V3 = YOLOv2TrainChain, YOLOv3TrainChain
SWAP = [1, 0, 3, 2, 4, 5, 6]  # Between Darknet's x, y, w, h and ours.
BOX = 64 * np.float32([[0.6, 0, 1, 0.6]])
ASSIGNED = 4  # Row 1, column 0, anchor 0.
V2_GRADIENT = [0.00491, -0.05905, -1.30594, 1.26447, 0.10850, 0.40475, -0.40475]
V3_GRADIENT = [0.02067, -0.23737, -1.30594, 1.26447, -0.59279, 0.49889, -0.40582]


class FixedOutputs(chainer.Link):
    n_fg_class, levels = 2, (Level(32, ((32, 24), (40, 48))),)

    def __init__(self, exclusive_classes):
        super().__init__()
        self.exclusive_classes = exclusive_classes
        raw = np.sin(np.arange(56, dtype="f")).reshape(2, 7, 2, 2) / 2
        with self.init_scope():
            self.y = chainer.Parameter(raw.transpose(2, 3, 0, 1).reshape(8, 7)[:, SWAP].copy())

    def slots(self, frame):
        return Slots(frame, self.levels)

    def outputs(self, x):
        return chainer.functions.stack([self.y] * len(x))


def loss_and_gradient(kind, bboxes, labels, iteration=200, device="@numpy", **settings):
    chain = kind(FixedOutputs(kind is V2), **settings).to_device(device)
    imgs = chain.xp.zeros((len(bboxes), 3, 64, 64), "f")
    loss = chain(imgs, bboxes, [np.int32(label) for label in labels], iteration)
    chain.cleargrads()
    loss.backward()
    return float(loss.array), chainer.backends.cuda.to_cpu(chain.model.y.grad)[:, SWAP]


@pytest.mark.parametrize(
    ("kind", "settings", "loss", "cost", "gradient"),
    [
        (V3, {}, 9.669408, 5.640217, V3_GRADIENT),
        (V3, {"ignore_thresh": 0.7}, 10.613203, 6.013357, V3_GRADIENT),
        (V2, {}, 2.250898, 5.404918, V2_GRADIENT),
        (V2, {"iteration": 199}, 2.260812, 5.405118, V2_GRADIENT),
    ],
)
@pytest.mark.parametrize("n_images", [1, 3])
def test_darknets_values(kind, settings, loss, cost, gradient, n_images, device):
    found, grad = loss_and_gradient(
        kind, [BOX] * n_images, [[1]] * n_images, device=device, **settings
    )
    assert found == pytest.approx(loss, abs=1e-5)
    np.testing.assert_allclose(grad[ASSIGNED], gradient, atol=1e-5)
    if kind is V2:  # Its cost is taken before the sigmoid's derivative.
        activated = 1 / (1 + np.exp(-FixedOutputs(True).y.array[:, SWAP][:, [0, 1, 4]]))
        grad[:, [0, 1, 4]] /= activated * (1 - activated)
    assert np.square(grad).sum() == pytest.approx(cost, abs=1e-5)


@pytest.mark.parametrize("kind", [V2, V3])
def test_a_batch_without_boxes_is_all_background(kind, device):
    objectness = 1 / (1 + np.exp(-FixedOutputs(True).y.array[:, 4]))
    expected = objectness**2 / 2 if kind is V2 else -np.log(1 - objectness)
    loss, grad = loss_and_gradient(kind, [BOX[:0]], [[]], device=device)
    assert loss == pytest.approx(expected.sum()) and (grad[:, 4] > 0).all()


@pytest.mark.parametrize(("kind", "first_class_rises"), [(V2, False), (V3, True)])
def test_the_later_box_wins_a_shared_slot_and_v3_keeps_both_classes(kind, first_class_rises):
    grad = loss_and_gradient(kind, [np.vstack([BOX - [2, 0, 3, 1], BOX]).astype("f")], [[0, 1]])[1]
    alone = V2_GRADIENT if kind is V2 else V3_GRADIENT
    np.testing.assert_allclose(grad[ASSIGNED, :5], alone[:5], atol=1e-5)
    assert (grad[ASSIGNED, 5:] < 0).tolist() == [first_class_rises, True]


def test_further_anchors_take_only_free_slots():
    slots = Slots((64, 64), (Level(32, ((10, 10), (12, 12), (14, 14), (40, 40))),))
    bbox = np.float32([[0, 0, 10, 10], [0, 0, 14, 14]])
    assert slots.match(bbox).slot.tolist() == [0, 2]
    slot, box, _ = slots.match(bbox, 0.5)
    assert (slot.tolist(), box.tolist()) == ([0, 1, 2], [0, 1, 1])


@given(st.floats(0, 0.99), st.floats(0, 0.99), st.floats(1, 300), st.floats(1, 300))
def test_a_box_is_decoded_from_its_targets(y, x, height, width):
    levels = tuple(Level(8 << i, V3_ANCHORS[3 * i :][:3]) for i in (2, 1, 0))
    slots, centre, half = Slots((96, 160), levels), [96 * y, 160 * x], [height / 2, width / 2]
    bbox = np.float32([[*np.subtract(centre, half), *np.add(centre, half)]])
    (slot,) = slots.match(bbox).slot
    targets = slots.encode([slot], bbox)[0]
    assert (np.abs(targets[:2] - 0.5) <= 0.5001).all()
    offset, outputs = targets[:2].clip(1e-6, 1 - 1e-6), np.zeros((len(slots.cell), 4), "f")
    outputs[slot] = [*np.log(offset / (1 - offset)), *targets[2:]]
    np.testing.assert_allclose(slots.decode(outputs)[slot], bbox[0], atol=0.01)


def test_no_box_of_a_crowded_image_is_dropped():
    corners = 8 * np.indices((12, 12), "f").reshape(2, -1).T
    slots = Slots((96, 96), (Level(8, ((8, 8),)),))
    assert slots.match(np.hstack([corners, corners + 8])).slot.tolist() == list(range(144))


def test_the_kernel_for_darknets_momentum_rounds_as_chainer_does():
    def weights_after_steps():
        rng, link = np.random.default_rng(0), chainer.Link()
        with link.init_scope():
            link.W = chainer.Parameter(rng.standard_normal(999, "f"))
        optimizer = chainer.optimizers.CorrectedMomentumSGD(0.1).setup(link)
        for optimizer.lr in (0.1, 0.3, 0.01):
            link.W.grad = rng.standard_normal(999, "f")
            optimizer.update()
        return link.W.array

    with fast_kernels_for([(chainer.GradientMethod, "update")], 1):
        found = weights_after_steps()
    np.testing.assert_array_equal(found, weights_after_steps())
