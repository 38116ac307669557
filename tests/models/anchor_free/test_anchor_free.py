import chainer
import numpy as np
import pytest
from chainer import gradient_check
from chainercv.utils import bbox_iou, generate_random_bbox
from hypothesis import given
from hypothesis import strategies as st

from chainer_det.data.augment.scene import Scene
from chainer_det.models.anchor_free.assignment import assign
from chainer_det.models.anchor_free.network import AnchorFree, cells
from chainer_det.models.anchor_free.train_chain import (
    WindowEncoder,
    generalised_iou,
    quality_focal_loss,
)
from chainer_det.models.backbones.tiny import Tiny
from chainer_det.structures.samples import Sample

CENTRES, STRIDES = cells((96, 128), (8, 16, 32))
FIRST_GUESS = np.hstack([CENTRES - 2 * STRIDES[:, None], CENTRES + 2 * STRIDES[:, None]])
MODEL = AnchorFree(1, Tiny(2), insize=128, window=64, channels=4)


def assigned(bbox, predicted=FIRST_GUESS):
    scores = np.full((len(CENTRES), 1), 0.01, "f")
    return assign(CENTRES, STRIDES, predicted, scores, bbox, np.zeros(len(bbox), int))


@given(st.floats(0, 60), st.floats(0, 90), st.floats(1, 36), st.floats(1, 38))
def test_a_box_of_any_size_gets_a_cell(top, left, height, width):
    bbox = np.float32([[top, left, top + height, left + width]])
    found = assigned(bbox)
    cell, iou = found.cell[found.quality > 0], found.quality[found.quality > 0]
    assert len(cell) and iou == pytest.approx(bbox_iou(FIRST_GUESS[cell], bbox)[:, 0], abs=1e-5)
    assert (found.weight**2).sum() == pytest.approx(1)


@given(st.integers(0, 20), st.integers(0, 999))
def test_a_cell_learns_one_box(n, seed):
    np.random.seed(seed)
    cell = assigned(generate_random_bbox(n, (96, 128), 3, 80)).cell
    assert len(set(cell)) == len(cell) and bool(n) == bool(len(cell))


def test_the_cells_that_predict_a_box_best_get_it():
    bbox, predicted = np.float32([[16, 16, 64, 64]]), FIRST_GUESS / 100
    good = np.flatnonzero((np.abs(CENTRES - 40).max(axis=1) == 12) & (STRIDES == 8))[:4]
    predicted[good] = bbox
    found = assigned(bbox, predicted)
    assert sorted(found.cell[found.quality > 0]) == good.tolist() and len(found.cell) == 10


def test_the_losses_by_hand_and_their_gradients():
    first, second = (
        np.array([[0.0, 0, 2, 2], [0, 0, 1, 1]]),
        np.array([[1.0, 1, 3, 3], [2, 3, 4, 4]]),
    )
    giou = generalised_iou(chainer.Variable(first), second).array
    assert giou == pytest.approx([1 / 7 - 2 / 9, -13 / 16])
    logits, target = np.array([0.0, 2.0]), np.array([0.8, 0.0])
    p = 1 / (1 + np.exp(-logits))
    expected = -(target * np.log(p) + (1 - target) * np.log(1 - p)) * (p - target) ** 2
    assert quality_focal_loss(chainer.Variable(logits), target).array == pytest.approx(expected)
    gradient_check.check_backward(lambda x: generalised_iou(x, second), first, np.ones(2))


@given(st.integers(0, 999))
def test_a_window_shows_objects_at_the_size_that_prediction_sees(seed):
    image = np.zeros((512, 128, 3), np.uint8)  # Shrunk by half, to the area of 128 x 128.
    image[200:240, 40:80] = 255
    scene = Scene(Sample.of(image, np.float32([[200, 40, 240, 80]]), np.int32([0])))
    pixels, bbox, _ = WindowEncoder(MODEL)(scene, np.random.default_rng(seed))
    assert pixels.shape == (64, 64, 3) and MODEL.input_size((512, 128)) == (256, 64)
    for box in bbox:
        rows, _ = np.nonzero(pixels[..., 0] > 127)
        np.testing.assert_allclose(box, [rows.min(), 20, rows.max() + 1, 40], atol=1)
