"""A head that predicts what it is taught gives back the shape, in NumPy and in ONNX."""

import numpy as np
import onnxruntime
import shapely
from chainer import Variable
from hypothesis import given
from hypothesis import strategies as st

from chainer_det.inference.result import ObjectMasks
from chainer_det.models.anchor_free.heads.base import ShapeTargets
from chainer_det.models.anchor_free.heads.instance_masks import N_MAPS
from chainer_det.models.anchor_free.network import AnchorFree
from chainer_det.models.backbones.tiny import Tiny
from chainer_det.models.detector_model import SelectionSettings
from chainer_det.models.tiled import _suppressed
from chainer_det.onnx.graph import Graph, Value
from chainer_det.structures.affine import Affine, bounds_of, corners_of
from chainer_det.structures.boxes import paired_ious
from chainer_det.structures.corners import Corners
from chainer_det.structures.instances import Instances
from chainer_det.structures.keypoints import Keypoints
from chainer_det.structures.outlines import Outlines
from chainer_det.structures.run_lengths import Patch
from chainer_det.structures.samples import Sample

SIZE, ZOOM, LABEL = (96, 128), np.ones(2), np.zeros(1, np.int32)
IMAGE = np.zeros((*SIZE, 3), np.uint8)


def head_for(task, **settings):
    return AnchorFree(1, Tiny(2), channels=4, depth=1, task=task, **settings).shapes


def in_onnx(head, shape, *shared):
    """Returns a function of boxes and codes."""
    g, inputs = Graph(), {"bbox": ["n", 4], "codes": ["n", head.codes.out_channels]}
    given = [*(Value(g, name) for name in inputs), *map(g.constant, np.float32([SIZE, ZOOM]))]
    given += map(g.constant, shared)
    model = g.model(inputs, {"shapes": (head.decode_in_onnx(g, *given), np.float32, shape)})
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return lambda *arrays: session.run(None, dict(zip(inputs, arrays)))[0]


ROTATED = head_for("rotated_boxes")
ROTATED_IN_ONNX = in_onnx(ROTATED, ["n", 4, 2])
sides = st.sampled_from([4, 20, 21, 60])


@given(sides, sides, st.integers(-24, 24), st.integers(4, 60), st.integers(0, 3), st.booleans())
def test_a_rotated_box_of_any_angle_and_order_comes_back(height, width, turn, x, first, mirrors):
    box = np.float32([[40 - height / 2, x - width / 2, 40 + height / 2, x + width / 2]])
    points = Affine.rotation(turn * np.pi / 24, (40, x)).points(corners_of(box)).astype("f")
    points = np.roll(points, first, axis=1)[:, :: -1 if mirrors else 1]
    objects = Instances(bounds_of(points), LABEL, corners=Corners(points)).clipped(SIZE)
    codes = ROTATED.encode(Sample(IMAGE, objects))
    ours = ROTATED.decode(objects.bbox, codes, SIZE, ZOOM).points
    for (found,) in (ours, ROTATED_IN_ONNX(objects.bbox, codes)):
        assert shapely.Polygon(found).hausdorff_distance(shapely.Polygon(points[0])) < 0.02


def test_diagonal_neighbours_are_kept_and_repeats_are_not():
    """The second is a neighbour, the third a repeat, and the last overlaps only that repeat."""
    ship = Affine.rotation(np.pi / 4, (0, 0)).points(corners_of(np.float32([[-4, -30, 4, 30]])))
    points = (ship + np.array([(50, 50), (44, 56), (56, 56), (56, 56), (62, 62)])[:, None]).astype(
        "f"
    )
    score, label = np.float32([0.9, 0.8, 0.7, 0.6, 0.5]), np.int32([0, 0, 0, 1, 0])
    found = Instances(bounds_of(points), label, score=score, corners=Corners(points))
    settings = SelectionSettings(0, 0.5, None, None, 5, 0)
    ious = paired_ious(found.bbox[1:4], found.bbox[0])
    assert 0.5 < ious.min() <= ious.max() < ROTATED.loosened(settings).nms_thresh

    g = Graph()
    columns = list(map(g.constant, (found.bbox, label.astype(np.int64), score, points)))
    kept = ROTATED.distinct_in_onnx(g, columns, settings)[2]
    model = g.model({}, {"scores": (kept, np.float32, ["n"])})
    (exported,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {})
    for scores in (ROTATED.distinct(found, settings).score, exported, _suppressed(found).score):
        assert scores.tolist() == score[[0, 1, 3, 4]].tolist()


def test_keypoints_come_back_in_the_models_order():
    head = head_for("keypoints", keypoints={"names": ["tail", "fin", "head"]})
    true = Keypoints(np.float32([[[12, 30], [45, 70]]]), np.int8([[2, 1]]), ("head", "tail"), None)
    objects = Instances(np.float32([[10, 20, 40, 80]]), LABEL, keypoints=true)
    rows = head.encode(Sample(IMAGE, Instances.concat([objects, objects.without("keypoints")])))
    assert np.isnan(rows[1]).all() and rows[0, 2::3].tolist() == [1, 0, 1]
    heatmaps = heatmaps_of([[(45, 70)], [(0, 0)], [(12, 30)]])
    for found in decoded(head, objects.bbox, rows[:1], heatmaps):
        np.testing.assert_allclose(found[0, [2, 0]], true.points[0], atol=1.5)


def heatmaps_of(peaks):
    """Returns a map of stride 4 for each list of points."""
    centres = np.indices((24, 32)).transpose(1, 2, 0)[:, :, None] * 4 + 2
    maps = [-np.linalg.norm(centres - own, axis=3).min(axis=2) for own in peaks]
    return np.float32([maps])


def decoded(head, bbox, codes, heatmaps):
    exported = in_onnx(head, ["n", len(heatmaps[0]), 3], heatmaps)(bbox, codes)[..., :2]
    ours = head.decode(bbox, codes, SIZE, ZOOM, heatmaps[0]).points
    np.testing.assert_allclose(ours, exported, atol=1e-2)
    return ours, exported


def test_the_heatmap_gives_the_place_and_the_code_chooses_among_its_peaks():
    head, bbox = head_for("keypoints", keypoints={"names": ["eye"]}), np.float32([[8, 8, 88, 120]])
    peaks = [(28, 28), (60, 100)]
    heatmaps, codes = heatmaps_of([peaks]), np.float32([[-0.1, -0.2, 0], [0.3, 0.2, 0]])
    for found in decoded(head, bbox.repeat(2, axis=0), codes, heatmaps):
        np.testing.assert_allclose(found[:, 0], peaks, atol=2)
    assert [found.shape for found in decoded(head, bbox[:0], codes[:0], heatmaps)] == [
        (0, 1, 2)
    ] * 2

    def loss(y, x):
        wanted = np.float32([[(y - 48) / 80, (x - 64) / 112, 1]])
        targets = ShapeTargets(None, None, wanted, bbox, LABEL, 1)
        return head.errors(Variable(wanted[None]), targets, Variable(heatmaps)).item()

    assert loss(28, 28) < min(loss(25, 28), loss(31, 28), loss(28, 24), loss(28, 32))


def test_a_mask_is_learned_and_decoded_where_the_maps_show_it():
    """A map that is the object's own mask must have the least loss, and give that mask back."""
    head, mask = head_for("instance_masks"), np.zeros(SIZE, bool)
    mask[20:60, 40:128], mask[30:44, 60:100] = True, False
    outlines = Outlines.of([Patch(0, 0, mask).run_lengths()])
    objects = Instances(np.float32([[20, 40, 60, 128]]), LABEL, outlines=outlines)
    maps, codes = np.zeros((1, N_MAPS, 48, 64), "f"), np.zeros((1, head.codes.out_channels), "f")
    maps[0, 3], codes[0, 3] = np.where(mask[::2, ::2], 1, -1), 4
    wanted = head.encode(Sample(IMAGE, objects))
    losses = {}
    for shift in [(0, 0), (0.7, 0), (-0.7, 0), (0, 0.7), (0, -0.7)]:
        targets = ShapeTargets(None, None, wanted, objects.bbox + np.float32(shift * 2), LABEL, 1)
        losses[shift] = head.errors(Variable(codes[None]), targets, Variable(maps)).item()
    assert min(losses, key=losses.get) == (0, 0)

    for zoom in (1, 10):  # The larger mask is stored smaller than it is.
        size = (SIZE[0] * zoom, SIZE[1] * zoom)
        found = head.decode(objects.bbox * zoom, codes, size, ZOOM / zoom, maps[0])
        assert np.mean(ObjectMasks(found, size)[0][zoom // 2 :: zoom, ::zoom] != mask) < 0.002
