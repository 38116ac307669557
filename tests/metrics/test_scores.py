import contextlib
import io
import json
import tracemalloc
import warnings
from dataclasses import replace
from pathlib import Path

import hotcoco
import numpy as np
import pytest
from chainercv.evaluations import eval_detection_voc
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.coco import COCO as Reference
from pycocotools.cocoeval import COCOeval

from chainer_det.data import COCO, Record
from chainer_det.metrics.analysis import Analysis
from chainer_det.metrics.coco import coco_scores
from chainer_det.metrics.precision import mean_of_known
from chainer_det.metrics.voc import voc_average_precision
from chainer_det.structures.instances import Instances
from chainer_det.structures.threshold import Threshold
from tests.support import SHARED, needs_shared


def scored(bbox, label, score):
    return Instances(bbox, label, score=score)


NOTHING = scored(np.empty((0, 4), "f"), np.empty(0, "i"), np.empty(0, "f"))
PUBLISHED = [0.503647, 0.696973, 0.571667, 0.593252, 0.557991, 0.489363]
PUBLISHED += [0.386813, 0.593680, 0.595353, 0.654764, 0.603130, 0.553744]


def truth(bbox, label, **flags):
    record = Record.of_plain_boxes(0, (500, 500), np.float32(bbox).reshape(-1, 4), np.int32(label))
    return replace(record, **{name: np.array(values, bool) for name, values in flags.items()})


def test_voc_by_hand():
    """A hit, a difficult box, a false alarm and a hit, for three boxes that count."""
    bbox = [[0, x, 10, x + 10] for x in (0, 20, 40, 60)]
    truths = [truth(bbox, [0] * 4, difficult=[0, 1, 0, 0])]
    found = [
        scored(
            np.float32([*bbox[:2], [90, 90, 99, 99], bbox[2]]),
            np.zeros(4, "i"),
            np.float32([4, 3, 2, 1]),
        )
    ]
    area, eleven = (voc_average_precision(truths, found, 2, old) for old in (False, True))
    assert area[0] == pytest.approx(1 / 3 + 2 / 9) and eleven[0] == pytest.approx(
        (4 + 3 * 2 / 3) / 11
    )
    assert np.isnan(area[1]) and mean_of_known(area) == area[0]


def test_without_detections_or_without_boxes():
    assert coco_scores([truth([0, 0, 9, 9], [0])], [NOTHING], 2).summary["ap"] == 0
    assert voc_average_precision([truth([0, 0, 9, 9], [0])], [NOTHING], 1) == [0]
    assert np.isnan(coco_scores([truth([], [])], [NOTHING], 2).summary["ap"])
    assert np.isnan(voc_average_precision([truth([], [])], [NOTHING], 1)).all()


def coco_problem(seed, crowd_share):
    """Has equal scores, wrong classes, and for some seeds more detections than COCO counts."""
    rng = np.random.default_rng(seed)
    truths, found, boxes, results = [], [], [], []
    for image in range(4):
        n = rng.integers(0 if image else 1, 6)
        xywh = np.hstack([rng.integers(0, 99, (n, 2)), rng.integers(9, 150, (n, 2))])
        label, crowd = rng.integers(3, size=n), rng.random(n) < crowd_share
        repeats = rng.integers(0 if image else 1, 150 if seed % 8 == image == 0 else 4, n)
        near = xywh.repeat(repeats, 0) + rng.integers(-6, 7, (repeats.sum(), 4))
        near[::3, :2] += rng.integers(-40, 40, near[::3, :2].shape)
        score = rng.integers(1, 9, len(near)) / 8
        guess = (label.repeat(repeats) + (rng.random(len(near)) < 0.2)) % 3
        corners = [
            np.hstack([b[:, 1::-1], b[:, 1::-1] + b[:, :1:-1]]).astype("f") for b in (xywh, near)
        ]
        truths.append(truth(corners[0], label, crowd=crowd))
        found.append(scored(corners[1], guess, score))
        for box, category, is_crowd in zip(xywh.tolist(), label.tolist(), crowd.tolist()):
            boxes.append(dict(id=len(boxes) + 1, image_id=image, category_id=category, bbox=box))
            boxes[-1].update(iscrowd=is_crowd, area=box[2] * box[3])
        for box, category, value in zip(near.tolist(), guess.tolist(), score):
            results.append(dict(image_id=image, category_id=category, bbox=box, score=value))
    ids = [{"id": i, "name": str(i), "width": 500, "height": 500} for i in range(4)]
    return truths, found, {"images": ids, "categories": ids, "annotations": boxes}, results


@given(st.integers(0, 999))
def test_coco_scores_are_pycocotools(seed):
    truths, found, content, results = coco_problem(seed, crowd_share=0.2)
    with contextlib.redirect_stdout(io.StringIO()):
        reference = Reference()
        reference.dataset = content
        reference.createIndex()
        evaluation = COCOeval(reference, reference.loadRes(results), "bbox")
        evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    ours = np.nan_to_num(list(coco_scores(truths, found, 4).summary.values()), nan=-1)
    np.testing.assert_allclose(ours, evaluation.stats, atol=1e-9)


@given(st.integers(0, 999))
def test_the_kinds_of_error_are_hotcocos(seed):
    """Without crowds, which hotcoco takes for neighbours and TIDE does not."""
    truths, found, content, results = coco_problem(seed, crowd_share=0)
    for row, score in zip(results, np.random.default_rng(seed).random(len(results))):
        row["score"] = score
    found = [
        own.replace(score=np.array([row["score"] for row in results if row["image_id"] == image]))
        for image, own in enumerate(found)
    ]
    reference = hotcoco.COCO(content)
    evaluation = hotcoco.COCOeval(reference, reference.load_res(results), "bbox")
    evaluation.params.max_dets = [1, 10, 10_000]
    evaluation.evaluate()
    tide = evaluation.tide_errors()
    expected = [
        (tide["counts"][k], tide["delta_ap"][k])
        for k in ("Cls", "Loc", "Both", "Dupe", "Bkg", "Miss")
    ]
    ours = coco_scores(truths, found, 4).errors()
    np.testing.assert_allclose(list(ours.values()), expected, atol=1e-9)


@given(st.integers(0, 999), st.booleans(), st.sampled_from([0.3, 0.5, 0.75]))
def test_voc_scores_are_chainercvs(seed, use_07_metric, iou_thresh):
    truths, found, _, _ = coco_problem(seed, crowd_share=0.2)
    truths = [replace(t, difficult=t.crowd, crowd=t.difficult) for t in truths]
    columns = zip(*((t.bbox, t.label, t.difficult) for t in truths))
    with np.errstate(invalid="ignore"), warnings.catch_warnings(action="ignore"):
        expected = eval_detection_voc(
            *zip(*((f.bbox, f.label, f.score) for f in found)), *columns, iou_thresh, use_07_metric
        )["ap"]
    ours = voc_average_precision(truths, found, 4, use_07_metric, iou_thresh)
    np.testing.assert_allclose(ours[: len(expected)], expected, atol=1e-12)


@pytest.mark.parametrize("side", [6000, 20], ids=["mosaic", "heap"])
def test_memory_does_not_grow_with_detections_times_boxes(side):
    def score(n):
        rng = np.random.default_rng(0)
        bbox = np.tile(rng.uniform(0, side, (n, 2)), 2) + np.array([0, 0, 40, 40])
        truths = [
            truth(bbox, [0] * n, crowd=np.arange(n) % 9 == 1, difficult=np.arange(n) % 9 == 2)
        ]
        near = np.float32(bbox.repeat(3, 0) + rng.normal(0, 4, (3 * n, 4)))
        found = [scored(near, np.zeros(3 * n, "i"), np.float32(rng.random(3 * n)))]
        analysis = Analysis(truths, found, 1)
        analysis.suspects(Threshold(0)), analysis.mistakes(0, Threshold(0)), analysis.best_f1()
        assert analysis.confusion(Threshold(0))[0].sum() == analysis.n_boxes[0]
        assert voc_average_precision(truths, found, 1)[0] > 0.1
        assert coco_scores(truths, found, 1).unlimited["ap50_all"] > 0.1

    score(9)  # Loads the kernels.
    tracemalloc.start()
    score(1200)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1200 * 3600 / 2  # Half a byte for each pair.


@needs_shared
@pytest.mark.parametrize("ids_from_zero", [False, True])
def test_the_published_coco_review_scores(ids_from_zero):
    folder = SHARED / "annotations/metrics/coco_review"
    content = json.loads((folder / "sampled_gts_bbox_area.json").read_text())
    for number, annotation in enumerate(content["annotations"] if ids_from_zero else ()):
        annotation["id"] = number
    Path("truth.json").write_text(json.dumps(content))
    dataset = COCO("truth.json")
    labels = {id: dataset.label_names.index(name) for name, id in dataset.category_ids.items()}
    results = json.loads((folder / "sampled_bbox_results.json").read_text())["annotations"]
    truths, found = [dataset.record(i) for i in range(len(dataset))], []
    for record in truths:
        rows = [row for row in results if row["image_id"] == record.id]
        x, y, w, h = np.array([row["bbox"] for row in rows]).reshape(-1, 4).T
        label = np.int32([labels[row["category_id"]] for row in rows])
        found.append(
            scored(
                np.float32([y, x, y + h, x + w]).T, label, np.float32([r["score"] for r in rows])
            )
        )
    scores = coco_scores(truths, found, len(labels)).summary
    np.testing.assert_allclose(list(scores.values()), PUBLISHED, atol=1e-6)


@pytest.mark.parametrize(
    ("flag", "extra", "expected"),
    [
        ("crowd", [[110, 110, 120, 120], [150, 150, 170, 170]], 1),
        ("crowd", [[190, 190, 230, 230]], 0.5),
        ("difficult", [[110, 110, 120, 120]], 0.5),
        ("difficult", [[100, 100, 200, 200], [101, 100, 200, 200]], 1),
    ],
)
def test_each_flag_has_its_own_rule_in_every_score(flag, extra, expected):
    """A crowd excuses what lies in it, and a difficult box only what matches it."""
    truths = [truth([[0, 0, 50, 50], [100, 100, 200, 200]], [0, 0], **{flag: [0, 1]})]
    bbox = np.float32([*extra, [0, 0, 50, 50]])
    found = [scored(bbox, np.zeros(len(bbox), "i"), np.linspace(0.9, 0.5, len(bbox)))]
    assert voc_average_precision(truths, found, 1)[0] == pytest.approx(expected)
    assert coco_scores(truths, found, 1).summary["ap50"] == pytest.approx(expected)
    assert Analysis(truths, found, 1).curve().precision[-1] == expected


def test_a_hit_inside_a_crowd_still_counts():
    truths = [truth([[0, 0, 50, 50], [0, 0, 60, 60]], [0, 0], crowd=[0, 1])]
    found = [
        scored(np.float32([[0, 0, 58, 58], [0, 0, 50, 50]]), np.int32([0, 0]), np.float32([2, 1]))
    ]
    assert voc_average_precision(truths, found, 1) == [1]


@pytest.mark.parametrize("flag", ["crowd", "difficult"])
@pytest.mark.parametrize("n_on_flagged", [0, 2])
def test_a_flagged_box_causes_no_kind_of_error(flag, n_on_flagged):
    plain, flagged = [0, 0, 50, 50], [100, 100, 200, 200]
    truths = [truth([plain, flagged], [0, 0], **{flag: [0, 1]})]
    bbox = np.float32([*[flagged] * n_on_flagged, plain])
    found = [scored(bbox, np.zeros(len(bbox), "i"), np.linspace(0.9, 0.5, len(bbox)))]
    assert set(coco_scores(truths, found, 1).errors().values()) == {(0, 0)}
    assert Analysis(truths, found, 1).suspects(Threshold(0)) == []
