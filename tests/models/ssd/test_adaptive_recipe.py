import chainer
import numpy as np
import pytest
from chainercv.utils import bbox_iou
from hypothesis import given
from hypothesis import strategies as st

from chainer_det.models import decoding
from chainer_det.models.backbones.tiny import Tiny
from chainer_det.models.layers.overlap import offset_overlaps
from chainer_det.models.ssd.network import SSD
from chainer_det.models.ssd.train_chain import SSDTrainChain

side, corner = st.floats(1, 30), st.floats(0, 33)
box = st.builds(lambda y, x, h, w: [y, x, y + h, x + w], corner, corner, side, side)


@given(box, box, box)
def test_the_overlap_of_offsets_is_that_of_their_boxes(anchor, first, second):
    anchor, first, second = (np.array([b], "f") for b in (anchor, first, second))
    iou, giou = offset_overlaps(
        chainer.Variable(decoding.encode(anchor, first)), decoding.encode(anchor, second)
    )
    both = np.vstack([first, second])
    hull = (both[:, 2:].max(axis=0) - both[:, :2].min(axis=0)).prod()
    expected = bbox_iou(first, second).item()
    union = (both[:, 2:] - both[:, :2]).prod(axis=1).sum() / (1 + expected)
    assert (iou.item(), giou.item()) == pytest.approx(
        (expected, expected - 1 + union / hull), abs=1e-3
    )


ENCODER = SSDTrainChain(SSD(3, Tiny(2), insize=64, anchor_size=12), matching="adaptive").encoder


@given(st.lists(box, min_size=1, max_size=3))
def test_adaptive_matching_gives_every_box_anchors_that_decode_to_it(bbox):
    bbox = np.array(bbox, "f")
    offsets, labels = ENCODER.encode(bbox, np.arange(len(bbox)))
    positive = labels > 0
    assert set(labels[positive]) == set(range(1, len(bbox) + 1))
    decoded = decoding.decode(ENCODER.anchors[positive], offsets[positive] * [0.1, 0.1, 0.2, 0.2])
    np.testing.assert_allclose(decoded, bbox[labels[positive] - 1], atol=1e-2)


def test_adaptive_matching_serves_small_and_large_boxes_alike():
    for bbox in ([22, 22, 34, 34], [8, 8, 56, 56]):
        assert 4 <= np.count_nonzero(ENCODER.encode(np.array([bbox], "f"), np.array([0]))[1]) < 30


def test_neighbours_vote_on_a_box():
    bbox = np.array([[0, 0, 10, 10], [0, 1, 10, 11], [0, 6, 10, 16]], "f")
    logits = np.log(np.array([[0.4, 0.6], [0.7, 0.3], [0.8, 0.2]], "f"))
    found = decoding.select_detections(
        bbox, decoding.class_scores(logits), 0.1, 0.5, vote_thresh=0.6
    )
    np.testing.assert_allclose(found.bbox, [[0, 1 / 3, 10, 10 + 1 / 3], bbox[2]], 1e-5)
    assert found.score == pytest.approx([0.6, 0.2])
