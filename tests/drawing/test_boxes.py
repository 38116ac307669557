import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from chainer_det.drawing.boxes import draw_boxes
from chainer_det.drawing.placing import place_captions
from chainer_det.structures.instances import Instances

GREY = 128


def changed_by_drawing(bbox, size=(300, 400), names=("vehicle",)):
    bbox, pixels = np.float32(bbox).reshape(-1, 4), np.full((*size, 3), GREY, np.uint8)
    label, score = np.arange(len(bbox)) % len(names), np.full(len(bbox), 0.9)
    picture = np.asarray(
        draw_boxes(pixels, Instances(bbox, label, score=score), names, enlarge=False)
    )
    assert picture.shape == pixels.shape and (pixels == GREY).all()
    return (picture != GREY).any(axis=2)


def test_rows_of_small_objects_stay_uncovered_and_get_a_legend():
    bbox = [(y, x, y + 12, x + 18) for y in range(0, 200, 20) for x in range(0, 380, 26)]
    changed = changed_by_drawing(bbox)
    for top, left, bottom, right in bbox:
        assert not changed[top + 1 : bottom, left + 1 : right].any()
        assert changed[bottom, left:right].all()
    assert 300 < changed[200:].sum() < 1500


def test_a_caption_grows_with_its_box():
    def caption_height(side):
        changed = changed_by_drawing([200, 100, 200 + side, 100 + side], (1200, 1600))
        return changed[:200].any(axis=1).sum()

    assert 10 < caption_height(20) < 16 and caption_height(400) > 30


def test_boxes_of_a_diverged_model_are_drawn_or_skipped():
    assert not changed_by_drawing([np.nan, 0, 5, 5]).any()
    assert not changed_by_drawing([]).any()
    assert changed_by_drawing([[-9, -9, 1e9, 1e9], [50, 50, 40, 40]], names=["a\nb" * 99]).any()


@given(st.integers(0, 999))
def test_captions_cover_no_other_box_and_no_caption(seed):
    rng = np.random.default_rng(seed)
    corners = rng.integers(0, 200, (rng.integers(1, 14), 2))
    bbox = np.hstack([corners, corners + rng.integers(5, 90, corners.shape)])
    placed = place_captions(bbox, [(10, 30)] * len(bbox), (300, 300))
    for i, (top, left, bottom, right) in placed.items():
        taken = np.zeros((300, 300), bool)
        for j, (y0, x0, y1, x1) in [*enumerate(bbox), *placed.items()]:
            taken[y0:y1, x0:x1] |= j != i
        spot = taken[top:bottom, left:right]
        assert spot.shape == (10, 30) and not spot.any()
