"""The scores of shapes against pycocotools and Shapely."""

import numpy as np
import pycocotools.mask
import pytest
import shapely
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from chainer_det.data.dataset import DetectionDataset
from chainer_det.structures.affine import Affine, bounds_of, corners_of
from chainer_det.structures.boxes import box_areas, to_xywh
from chainer_det.structures.corners import Corners
from chainer_det.structures.instances import Instances
from chainer_det.structures.keypoints import Keypoints
from chainer_det.structures.outlines import Outlines
from chainer_det.structures.run_lengths import Patch
from chainer_det.structures.samples import Prediction, Record
from chainer_det.tasks.instance_masks import InstanceMasks
from chainer_det.tasks.keypoints import KeypointSettings, KeypointTask
from chainer_det.tasks.rotated_boxes import RotatedBoxes

SIZE, N_IMAGES, N_TRUE, N_FOUND = (90, 120), 3, 7, 50
seeds = given(st.integers(0, 1 << 30))


class Records(DetectionDataset):
    label_names = ("a", "b")

    def __init__(self, records):
        self.records = records

    def __len__(self):
        return len(self.records)

    def record(self, i):
        return self.records[i]

    def pixels(self, i):
        raise AssertionError("scoring needs no pixels")


def scenes(rng, shapes):
    """`shapes(bbox, twins)` returns the true field and the found, whose rows copy `twins`."""
    for id in range(N_IMAGES, 0, -1):
        start, twins = rng.uniform(0, 50, (N_TRUE, 2)), rng.integers(N_TRUE, size=N_FOUND)
        bbox = np.hstack([start, start + rng.uniform(8, 40, (N_TRUE, 2))]).astype(np.float32)
        label, (true, found) = rng.integers(2, size=N_TRUE), shapes(bbox, twins)
        flags = {"crowd": rng.random(N_TRUE) < 0.15, "area": box_areas(bbox) * 0.6}
        score = rng.random(N_FOUND).round(1)  # With ties.
        yield (
            Record.of(None, id, SIZE, Instances(bbox, label, **flags, **true)),
            Instances(bbox[twins], label[twins], score=score, **found),
        )


def ours(task, pairs):
    dataset = Records([truth for truth, _ in pairs])
    measured = [task.measure(dataset, i, Prediction(found)) for i, (_, found) in enumerate(pairs)]
    scores = task.results(dataset, measured).scores()
    return [scores[f"{task.prefix}_{key}"] for key in ("ap", "ap50", "ap75")]


def evaluator(pairs, kind, keys):
    """`keys(objects, row)` gives what an annotation or a result says of its shape."""
    true, results = COCO(), []
    true.dataset = {"images": [], "annotations": [], "categories": [{"id": 0}, {"id": 1}]}
    true.dataset["info"], entries = {}, true.dataset["annotations"]
    for truth, found in pairs:
        true.dataset["images"].append({"id": truth.id, "height": SIZE[0], "width": SIZE[1]})
        for row, box in enumerate(to_xywh(truth.bbox).tolist()):
            entry = {"id": len(entries) + 1, "image_id": truth.id, "bbox": box}
            entry |= {"category_id": int(truth.label[row]), "area": float(truth.area[row])}
            entries.append(entry | {"iscrowd": int(truth.crowd[row])} | keys(truth.instances, row))
        for row, (label, score) in enumerate(zip(found.label.tolist(), found.score.tolist())):
            entry = {"image_id": truth.id, "category_id": label, "score": score}
            results.append(entry | keys(found, row))
    true.createIndex()
    return COCOeval(true, true.loadRes(results), kind)


def stats(coco):
    coco.evaluate()
    coco.accumulate()
    coco.summarize()
    return coco.stats[:3]


@settings(max_examples=6)
@seeds
def test_keypoints_score_as_in_pycocotools(seed):
    rng, names = np.random.default_rng(seed), tuple(map(str, range(17)))

    def shapes(bbox, twins):
        points = rng.uniform(bbox[:, None, :2], bbox[:, None, 2:], (N_TRUE, 17, 2)).round(2)
        seen = rng.integers(3, size=(N_TRUE, 17)) * (rng.random((N_TRUE, 1)) < 0.8)
        noise = rng.normal(0, rng.uniform(0, 4, (N_FOUND, 1, 1)), (N_FOUND, 17, 2)).round(2)
        found = Keypoints(points[twins] + noise, np.ones((N_FOUND, 17)), names, None)
        # The data lists the points in another order than the model.
        return {"keypoints": Keypoints(points, seen, names, None).named(names[::-1])}, {
            "keypoints": found
        }

    def keys(objects, row):
        (flat,) = objects.fields["keypoints"].named(names)[[row]].tolist()
        return {"keypoints": flat, "num_keypoints": np.count_nonzero(flat[2::3])}

    pairs = list(scenes(rng, shapes))
    expected = stats(evaluator(pairs, "keypoints", keys))
    assert 0 < expected[0] < 1
    assert ours(KeypointTask(KeypointSettings(names)), pairs) == pytest.approx(expected)


@settings(max_examples=6)
@seeds
def test_masks_score_as_in_pycocotools(seed):
    rng, written = np.random.default_rng(seed), []

    def shapes(bbox, twins):
        """The labels are polygons, and the predictions are pixels."""
        polygons = [[own[:, ::-1].ravel().tolist()] for own in corners_of(bbox)[:, :3].round(1)]
        masks = [pycocotools.mask.frPyObjects(polygons[i], *SIZE)[0] for i in twins]
        masks = pycocotools.mask.decode(masks).transpose(2, 0, 1)
        masks = [np.roll(mask, rng.integers(-2, 3, 2), (0, 1)) for mask in masks]
        first = len(written)
        written.extend(polygons + [pycocotools.mask.encode(np.asfortranarray(m)) for m in masks])
        found = Outlines.of(Patch(0, 0, mask > 0).run_lengths() for mask in masks)
        true_rows, found_rows = np.split(np.arange(first, len(written)), [N_TRUE])
        true = {"outlines": Outlines.of(polygons), "row": true_rows}
        return true, {"outlines": found, "row": found_rows}

    def keys(objects, row):
        return {"segmentation": written[objects.fields["row"][row]]}

    pairs = list(scenes(rng, shapes))
    expected = stats(evaluator(pairs, "segm", keys))
    assert 0 < expected[0] < 1 and ours(InstanceMasks(), pairs) == pytest.approx(expected)


def turned(bbox, angles):
    centres = (bbox[:, :2] + bbox[:, 2:]) / 2
    rows = zip(corners_of(bbox), angles, centres)
    return np.array([Affine.rotation(a, centre).points(own) for own, a, centre in rows], "f")


@settings(max_examples=6)
@seeds
def test_rotated_boxes_score_as_with_shapelys_overlaps(seed):
    rng = np.random.default_rng(seed)

    def shapes(bbox, twins):
        angles = rng.choice([0, np.pi / 2, *rng.uniform(0, np.pi, 4)], N_TRUE)
        noise = rng.normal(0, 3, (N_FOUND, 4)) * rng.integers(4, size=(N_FOUND, 1)).clip(0, 1)
        found = turned(bbox[twins] + noise, angles[twins] + noise[:, 0] / 10)
        # Corners may run either way round.
        return {"corners": Corners(turned(bbox, angles)[:, ::-1])}, {"corners": Corners(found)}

    def fitted(objects):
        return objects.replace(bbox=bounds_of(objects.fields["corners"].points))

    def keys(objects, row):
        polygon = shapely.Polygon(objects.fields["corners"].points[row])
        return {"bbox": to_xywh(objects.bbox)[row].tolist(), "polygon": polygon}

    def ious(*group):
        found = sorted(coco._dts[group], key=lambda entry: -entry["score"])
        return np.array([[iou(own, true) for true in coco._gts[group]] for own in found])

    def iou(found, true):
        first, second = found["polygon"], true["polygon"]
        return (first & second).area / (first if true["iscrowd"] else first | second).area

    pairs = [(t.with_instances(fitted(t.instances)), fitted(f)) for t, f in scenes(rng, shapes)]
    coco = evaluator(pairs, "bbox", keys)
    coco.computeIoU = ious
    expected = stats(coco)
    assert 0 < expected[0] < 1 and ours(RotatedBoxes(), pairs) == pytest.approx(expected)
