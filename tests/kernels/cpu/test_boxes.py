import importlib

import numpy as np
from chainercv.utils import bbox_iou, non_maximum_suppression
from hypothesis import given
from hypothesis import strategies as st

from chainer_det.kernels.cpu.boxes import best_overlaps, vote
from tests.kernels.support import fast_kernels_for

SUPPRESSION = (
    importlib.import_module(non_maximum_suppression.__module__),
    "_non_maximum_suppression_cpu",
)


def random_boxes(n, seed, dtype="f"):
    """On a coarse grid, so that there are ties and exact thresholds."""
    rng = np.random.default_rng(seed)
    corner = rng.integers(0, 30, (n, 2))
    return np.hstack([corner, corner + rng.integers(1, 9, (n, 2))]).astype(dtype)


@given(st.sampled_from([0, 1, 9, 400]), st.integers(0, 99), st.sampled_from([0.25, 0.45, 0.5, 1]),
       st.booleans(), st.sampled_from([None, 1, 5]), st.sampled_from("fd"))  # fmt: skip
def test_suppression_keeps_what_chainercv_keeps(n, seed, thresh, scored, limit, dtype):
    bbox = random_boxes(n, seed, dtype)
    score = np.random.default_rng(seed).random(n).astype("f") if scored else None
    with fast_kernels_for([SUPPRESSION] if n else []):  # No boxes are left to ChainerCV.
        found = non_maximum_suppression(bbox, thresh, score, limit)
    expected = non_maximum_suppression(bbox, thresh, score, limit)
    assert (found.tolist(), found.dtype) == (expected.tolist(), expected.dtype)


@given(st.integers(1, 60), st.integers(1, 8), st.integers(0, 99))
def test_best_overlaps(n_anchors, n_boxes, seed):
    anchors, bbox = random_boxes(n_anchors, seed), random_boxes(n_boxes, seed + 100)
    iou = bbox_iou(anchors, bbox)
    best_box, best_iou, is_best = best_overlaps(anchors, bbox)
    np.testing.assert_array_equal(best_box, iou.argmax(axis=1))
    np.testing.assert_array_equal(best_iou, iou.max(axis=1))
    np.testing.assert_array_equal(is_best, ((iou == iou.max(axis=0)) & (iou > 0)).any(axis=1))


def test_voting_is_a_mean_by_score_over_the_boxes_that_overlap():
    rng = np.random.default_rng(0)
    corners = rng.uniform(0, 20, (200, 2))
    bbox, scores = (
        np.hstack([corners, corners + rng.uniform(10, 30, (200, 2))]).astype("f"),
        rng.random(200),
    )
    weights = (bbox_iou(bbox[:9], bbox) >= 0.6) * scores
    expected = weights @ bbox / weights.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(vote(bbox[:9], bbox, scores, 0.6), expected, 1e-5)
    assert vote(np.zeros((1, 4)), bbox, scores, 0.6).tolist() == [[0, 0, 0, 0]]
