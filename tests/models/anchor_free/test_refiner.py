import chainer
import numpy as np
import pytest
from chainer import Variable, gradient_check
from chainercv.utils import generate_random_bbox
from hypothesis import given
from hypothesis import strategies as st

from chainer_det import load_detector
from chainer_det.models.anchor_free.refiner import N_LEARNED, SHIFTS, Refiner, corrections
from tests.models.anchor_free.test_anchor_free import FIRST_GUESS, assigned
from tests.support import experiment, train


@given(st.lists(st.floats(-1, 1), min_size=4, max_size=4))
def test_the_wanted_distribution_reads_back_as_its_side(sides):
    wanted = SHIFTS.wanted(np.array([sides]), np.array([2.0]))
    assert wanted.sum() == pytest.approx(2, abs=1e-5) and (wanted > 1e-6).sum() <= 8
    found, _ = SHIFTS.read(Variable(np.log(wanted + 1e-12)))
    assert found.array[0] == pytest.approx(np.clip(sides, -0.5, 0.5), abs=1e-5)


@given(st.integers(0, 40), st.integers(0, 999))
def test_an_image_teaches_a_fixed_number_of_boxes_with_the_weight_of_its_cells(n, seed):
    np.random.seed(seed)
    bbox = generate_random_bbox(n, (96, 128), 3, 80)
    found = assigned(bbox)
    own = corrections([found], FIRST_GUESS[None], [bbox])
    assert len(own.start) == N_LEARNED and (own.start[:, 2:] > own.start[:, :2]).all()
    tolerance = 1e-5 if len(found.cell) <= N_LEARNED else 0.15
    assert own.weight.sum() == pytest.approx(found.weight.sum(), tolerance)
    assert not n or all((box == bbox).all(axis=1).any() for box in own.bbox)


def test_the_grid_covers_the_box_and_its_margin_in_the_right_image():
    centres = (np.indices((12, 12), np.float32) + 0.5) * 8
    maps = Variable(np.stack([centres, centres + 1000]))
    pooled = Refiner(6, 8).pool(maps, np.float32([[20, 30, 70, 55]] * 2)).array
    assert pooled[0, 0, :, 0] == pytest.approx(np.arange(15, 80, 10))
    assert pooled[1, 1, 0] == pytest.approx(np.arange(27.5, 60, 5) + 1000)


def test_its_gradient_is_the_numerical_one():
    np.random.seed(0)
    refiner, bbox = Refiner(3, 8), Variable(generate_random_bbox(3, (40, 40), 8, 30))
    refiner.shifts.W.array *= 30
    with chainer.using_config("train", False):
        gradient_check.check_backward(
            lambda maps: refiner(refiner.pool(maps, bbox.array), bbox)[0],
            np.random.rand(1, 1, 5, 5).astype("f"),
            np.ones((3, 4), "f"),
            eps=1e-2,
            atol=0.01,
            rtol=0.03,
        )


def test_first_weights_decide_whether_there_is_a_refiner():
    experiment("anchor_free")
    short = ("stop=[1,iteration]", "extensions=null", "data.valid=null")
    train("plain", "model.refine=false", *short)
    train("next", "model.refine=auto", "weights=plain", *short)
    train("new", "model.refine=auto", *short)
    assert load_detector("new").model.refiner and not load_detector("next").model.refiner
