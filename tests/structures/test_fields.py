"""The geometric fields, against pycocotools, OpenCV and plain arithmetic."""

import math
import pickle
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from pycocotools import mask as coco_mask

from chainer_det.structures.affine import Affine, bounds_of, corners_of
from chainer_det.structures.corners import Corners
from chainer_det.structures.instances import Instances
from chainer_det.structures.keypoints import Keypoints, mirrored_by_name
from chainer_det.structures.outlines import Outlines
from chainer_det.structures.run_lengths import Patch, RunLengths

pytestmark = pytest.mark.filterwarnings("ignore:__array__")

SIZE = (9, 14)
bitmaps = arrays(bool, SIZE)
UPRIGHT = [Affine.flip(0, SIZE), Affine.flip(1, SIZE), Affine.transpose(), Affine.shift((3, -2))]
affines = st.sampled_from([*UPRIGHT, Affine.scale((2, 0.3), (1, 5))]) | st.builds(
    Affine.rotation, st.floats(-4, 4), st.just((4, 7))
)


def drawn(outlines, size, row=0):
    canvas = np.zeros(size, bool)
    outlines.patch(row, size).paint(canvas, True)
    return canvas


def one(bbox, **fields):
    return Instances(np.float32([bbox]), np.int32([0]), **fields)


@given(affines)
def test_a_box_becomes_the_box_around_its_corners(affine):
    bbox = np.float32([[1, 2, 5, 11], [0, 0, 9, 3]])
    moved = np.append(corners_of(bbox), np.ones((2, 4, 1)), axis=2) @ affine.matrix.T
    np.testing.assert_allclose(affine.boxes(bbox), bounds_of(moved), atol=1e-5)


def test_a_positive_angle_turns_the_right_side_down():
    turned = Affine.rotation(math.pi / 2, (10, 20)).points(np.array([10, 25]))
    np.testing.assert_allclose(turned, [15, 20])


@given(bitmaps)
def test_run_lengths_are_read_and_written_as_pycocotools_does(pixels):
    theirs = coco_mask.encode(np.asfortranarray(pixels, np.uint8))
    outlines = Outlines.of([RunLengths(SIZE, theirs["counts"].decode())])
    np.testing.assert_array_equal(drawn(outlines, SIZE), pixels)
    counts = outlines.patch(0, SIZE).run_lengths(SIZE).counts
    assert coco_mask.frPyObjects({"size": SIZE, "counts": counts}, *SIZE) == theirs


@given(bitmaps, st.lists(st.sampled_from("yxtcpz"), max_size=5))
def test_a_bitmap_follows_flips_crops_padding_and_zooms_exactly(pixels, steps):
    outlines = Outlines.of([Patch(0, 0, pixels).run_lengths()])
    for step in steps:
        affine, pixels = {
            "y": (Affine.flip(0, pixels.shape), pixels[::-1]),
            "x": (Affine.flip(1, pixels.shape), pixels[:, ::-1]),
            "t": (Affine.transpose(), pixels.T),
            "c": (Affine.shift((-1, 0)), pixels[1:, :-1]),
            "p": (Affine.shift((2, 2)), np.pad(pixels, 2)),
            "z": (Affine.scale((2, 3)), pixels.repeat(2, 0).repeat(3, 1)),
        }[step]
        outlines = outlines.transformed(affine).clipped(pixels.shape)
    np.testing.assert_array_equal(drawn(outlines, pixels.shape), pixels)


@given(st.floats(-4, 4), st.integers(20, 50))
def test_a_polygon_and_its_bitmap_agree_after_a_crop_and_a_turn(radians, width):
    size, polygon = (120, 120), Outlines.of([[[5, 5, 55, 8, 30, 25, 58, 52, 4, 45]]])
    both = Outlines.concat([polygon, Outlines.of([polygon.patch(0, size).run_lengths()])])
    both = both.clipped((40, width)).transformed(Affine.shift((30, 30)))
    both = both.transformed(Affine.rotation(radians, (60, 60)))
    first, second = drawn(both, size, 0), drawn(both, size, 1)
    assert first.sum() == pytest.approx(drawn(polygon, size)[:40, :width].sum(), rel=0.05)
    assert (first & second).sum() > 0.88 * (first | second).sum()
    np.testing.assert_allclose(*both.bounds(), atol=2)


def test_traced_polygons_cover_the_same_pixels():
    pixels = np.zeros(SIZE, bool)
    pixels[1:6, 2:5] = pixels[7:9, 8:14] = True
    polygons = Outlines.of([Patch(0, 0, pixels).run_lengths(), None]).tolist()
    assert len(polygons[0]) == 2 and polygons[1] is None
    np.testing.assert_array_equal(drawn(Outlines.of(polygons), SIZE), pixels)


def test_outlines_take_memory_for_their_objects_and_not_for_the_image():
    size, rng = (4000, 6000), np.random.default_rng(0)
    squares = [
        [[x, y, x + 30, y, x + 30, y + 30, x, y + 30]]
        for x, y in rng.integers(3900, size=(200, 2)).tolist()
    ]
    outlines = Outlines.of(squares)
    tracemalloc.start()
    areas = [outlines.patch(row, size).pixels.sum() for row in range(len(outlines))]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert set(areas) == {900} and peak < size[0] * size[1] / 20
    assert len(pickle.dumps(outlines[:1])) < 1000
    assert pickle.loads(pickle.dumps(outlines[5:7])).tolist() == squares[5:7]


@given(affines)
def test_corners_move_and_keep_running_clockwise(affine):
    points = np.float32([[[0, 4], [3, 8], [7, 5], [4, 1]]])
    moved = one([0, 1, 7, 8], corners=Corners(points)).transformed(affine)
    (found,), (expected,) = moved.fields["corners"].points, affine.points(points)
    assert np.abs(found[:, None] - expected).max(axis=2).min(axis=0).max() < 1e-4
    y, x = found.T
    assert (x * np.roll(y, -1) - np.roll(x, -1) * y).sum() > 0
    np.testing.assert_allclose(moved.bbox[0], bounds_of(expected), atol=1e-4)


def keypoints(names, points, visibility):
    return Keypoints(np.float32([points]), np.int8([visibility]), names, mirrored_by_name(names))


def test_a_mirror_swaps_left_and_right_and_a_crop_unlabels_points():
    face = keypoints(("nose", "left_eye", "right_eye"), [[5, 6], [2, 9], [3, 1]], [2, 1, 2])
    mirrored = face.transformed(Affine.flip(1, SIZE))
    assert mirrored.tolist() == [[8, 5, 2, 13, 3, 2, 5, 2, 1]]
    assert mirrored.clipped((9, 10)).tolist() == [[8, 5, 2, 0, 0, 0, 5, 2, 1]]
    turned = face.transformed(Affine.transpose()).transformed(Affine.flip(0, (14, 9)))
    assert turned.tolist() == [[5, 8, 2, 2, 5, 1, 3, 13, 2]]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["nose", "L_eye", "R_eye"], (0, 2, 1)),
        (["topLeft", "bottomLeft", "topRight", "bottomRight"], (2, 3, 0, 1)),
        (["Right ear", "tail", "Left ear"], (2, 1, 0)),
        (["tip"], (0,)),
        (["left_eye", "right_eye", "left_ear"], None),
        (["1", "2"], None),
    ],
)
def test_pairs_are_told_from_names(names, expected):
    assert mirrored_by_name(names) == expected


def test_joining_matches_keypoints_by_name_and_fills_what_a_part_lacks():
    first = keypoints(("left", "right"), [[1, 2], [3, 4]], [2, 2])
    second = keypoints(("right", "tail", "left"), [[5, 6], [7, 8], [9, 9]], [1, 2, 0])
    box, square = [0, 0, 9, 9], Corners(corners_of(np.float32([[0, 0, 9, 9]])))
    joined = Instances.concat(
        [
            one(box, keypoints=first, track=np.array([7])),
            one(box, keypoints=second, corners=square),
            one(box, outlines=Outlines.of([[[0, 0, 9, 0, 9, 9]]])),
        ]
    )
    assert joined.fields["keypoints"].mirrored == (1, 0, 2)
    assert {name: column.tolist() for name, column in joined.fields.items()} == {
        "keypoints": [[2, 1, 2, 4, 3, 2, 0, 0, 0], [0, 0, 0, 6, 5, 1, 8, 7, 2], [0] * 9],
        "track": [7, 0, 0],
        "corners": [None, [[0, 0], [9, 0], [9, 9], [0, 9]], None],
        "outlines": [None, None, [[0, 0, 9, 0, 9, 9]]],
    }


def test_the_pieces_of_an_object_are_merged():
    def piece(left, right, visibility):
        bbox = np.float32([[2, left, 6, right]])
        return one(
            bbox[0],
            outlines=Outlines.of([Patch(2, left, np.ones((4, right - left), bool)).run_lengths()]),
            corners=Corners(corners_of(bbox)),
            keypoints=keypoints(("a", "b"), [[4, left], [4, right]], visibility),
        )

    whole = Instances.concat([piece(1, 8, [2, 0]), piece(6, 12, [0, 2])]).merged()
    patch = whole.fields["outlines"].patch(0, SIZE)
    assert whole.bbox.tolist() == [[2, 1, 6, 12]] == [list(patch.box)] and patch.pixels.all()
    np.testing.assert_allclose(whole.fields["corners"].bounds(), whole.bbox, atol=1e-4)
    assert whole.fields["keypoints"].tolist() == [[1, 4, 2, 12, 4, 2]]


def test_a_field_of_another_length_is_refused():
    with pytest.raises(ValueError, match="score has 2 rows, but there are 1 boxes"):
        one([0, 0, 1, 1], score=np.zeros(2))
