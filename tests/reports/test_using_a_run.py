import json
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path

import cv2
import numpy as np
import pytest
from chainercv.utils import bbox_iou
from hypothesis import given
from hypothesis import strategies as st

from chainer_det.data import Record, Shapes
from chainer_det.metrics.analysis import Analysis
from chainer_det.structures.instances import Instances
from chainer_det.structures.threshold import Threshold
from tests.support import ROOT, assert_same_run, blank_image, logged, train, write


def test_the_analysis_of_a_case_worked_by_hand():
    a, b, c, far = [0, 0, 10, 10], [20, 20, 30, 30], [40, 40, 50, 50], [70, 70, 80, 80]
    truth = Record.of_plain_boxes(
        0, (99, 99), np.array([a, b, c, far], "f"), np.array([0, 1, 1, 0])
    )
    truth.crowd[:], truth = False, Record(**vars(truth) | {"difficult": np.arange(4) == 3})
    # A hit, the wrong class, a second box on the first object, a difficult one, a faint hit.
    found = Instances(
        np.array([a, b, a, far, c], "f"),
        np.array([0, 0, 0, 0, 1]),
        score=np.array([0.9, 0.8, 0.7, 0.6, 0.1]),
    )
    analysis = Analysis([truth], [found], 2)
    assert analysis.curve().precision == pytest.approx([1, 1 / 2, 1 / 3, 2 / 4])
    best = {"f1": 4 / 7, "threshold": 0.1, "precision": 1 / 2, "recall": 2 / 3}
    assert analysis.best_f1() == pytest.approx(best)
    assert analysis.confusion(Threshold(0.5)).tolist() == [[1, 0, 0], [1, 0, 1], [1, 0, 0]]
    assert [part.tolist() for part in analysis.mistakes(0, Threshold(0.5))] == [[1, 2], [1, 2], [0]]


@given(st.integers(0, 9999), st.tuples(*[st.floats(0, 1)] * 3))
def test_misses_mistakes_and_confusions_agree(seed, by_label):
    threshold = Threshold(0.5, by_label)
    rng = np.random.default_rng(seed)

    def objects():
        corners = rng.integers(0, 12, (rng.integers(7), 2))
        bbox = np.hstack([corners, corners + 20]).astype("f")
        return Instances(bbox, rng.integers(3, size=len(bbox)), score=rng.random(len(bbox)))

    truths = [Record.of(None, i, (40, 40), objects()) for i in range(3)]
    found = [objects() for _ in truths]
    analysis = Analysis(truths, found, 3)
    counts, misses = analysis.confusion(threshold), analysis.misses(threshold)
    assert counts[:3].sum(axis=1).tolist() == analysis.n_boxes.tolist()
    assert counts[:, :3].sum() == sum((own.score >= threshold.of(own.label)).sum() for own in found)
    assert sum(miss.cause != "other class" for miss in misses) == counts[:3, 3].sum()
    expected = [(i, box) for i in range(3) for box in analysis.mistakes(i, threshold).missed]
    assert [miss[:2] for miss in misses] == expected
    for image, box, cause, detection in (miss for miss in misses if miss.cause != "no box"):
        truth, own = truths[image], found[image][[detection]]
        assert bbox_iou(truth.bbox[[box]], own.bbox) >= 0.5
        is_faint = cause == "low score"
        assert (own.score < threshold.of(own.label)) == is_faint == (own.label == truth.label[box])


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.addresses = set(), "", []
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.addresses += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_report_is_self_contained_and_keeps_names_as_text(cli):
    name, file = "<b>猫 $x^$", "<u>&amp;.png"
    blank_image(file)
    write(
        "boxes.csv",
        f"image,xmin,ymin,xmax,ymax,label\n{file},10,10,50,50,{name}\n{file},1,1,3,3,{name}\n",
    )
    data = [f"data.{split}={{type: CSV, annotations: boxes.csv}}" for split in ("train", "valid")]
    train("run", "stop=[2,iteration]", "data.overlap=allow", *data)
    assert "best F1" in cli("eval", "run").out
    page = Page("run/report.html")
    assert name in page.text and file in page.text and not page.tags & {"b", "u", "script", "link"}
    assert "#worst-1" in page.addresses and len(page.addresses) >= 8
    assert all(address.startswith(("data:image/", "#")) for address in page.addresses)


def test_runs_are_compared_with_the_keys_that_differ(cli):
    train("a", "stop=[2,iteration]")
    train("b", "stop=[2,iteration]", "optimizer.lr=0.02", "data.augment.1.max_ratio=3")
    table = cli("eval", "a", "b").out
    assert re.search(r"optimizer.lr +0.01 +0.02", table) and "data.augment.1.max_ratio" in table
    assert "batch_size" not in table and re.search(r"iterations reached +2 +2", table)
    assert re.search(r"training time +0:\d\d:\d\d", table) and "ms/image" in table
    rows = json.loads(cli("eval", "a", "b", "--json").out)
    assert [row["map"] for row in rows] == [logged(run, "validation/main/map")[-1] for run in "ab"]
    assert rows[0]["training_seconds"] == json.loads(Path("a/log").read_text())[-1]["elapsed_time"]
    assert 0 < rows[0]["prediction_seconds"] < 5


def test_a_file_of_detections_gets_the_scores_of_its_run(cli):
    train("run", "stop=[4,iteration]")
    own = json.loads(cli("eval", "run", "--json", "--out", "out").out)
    rows = json.loads(Path("out/detections.json").read_text())
    bare = [{key: row[key] for key in ("image_id", "category_id", "bbox", "score")} for row in rows]
    for content in (rows, bare):
        file = write("found.json", json.dumps(content))
        scores = json.loads(cli("eval", "exp.yaml", "--detections", file, "--json").out)
        assert scores["ap50"] == pytest.approx(own["ap50"], abs=1e-4) and own["ap50"] > 0
    assert (
        json.loads(cli("eval", "exp.yaml", "--detections", write("a.json", "[]"), "--json").out)[
            "ap"
        ]
        == 0
    )
    for edit, message in (
        ({"image_id": 77}, "[0]: the data has no single image 77"),
        ({"category_id": 5}, "[0]: the data has no class 5"),
        ({"bbox": [1, 2, 3]}, "not a COCO results list"),
    ):
        file = write("bad.json", json.dumps([bare[0] | edit]))
        assert message in cli("eval", "exp.yaml", "--detections", file, status=2).err


def test_a_video_gives_a_video_and_a_broken_one_loses_nothing(cli):
    train("run", "stop=[1,iteration]")
    Path("in").mkdir()
    writer = cv2.VideoWriter("in/clip.avi", cv2.VideoWriter_fourcc(*"MJPG"), 5, (64, 64))
    for i in range(10):
        writer.write(Shapes(size=64).pixels(i))
    writer.release()
    write("in/broken.mp4", "no video")
    blank_image("in/still.png")
    printed = cli("predict", "run", "in", "--out", "out", "--threshold", 0.1)
    assert "broken.mp4: not a video" in printed.err and "in 1 image and 10 frames" in printed.out
    rows = json.loads(Path("out/detections.json").read_text())
    assert {row.get("frame") for row in rows} == {None, *range(10)}
    result = cv2.VideoCapture("out/clip.mp4")
    assert (result.get(cv2.CAP_PROP_FRAME_COUNT), result.get(cv2.CAP_PROP_FPS)) == (10, 5)


def test_the_centernet_example_resumes_and_predicts_from_a_moved_folder(cli):
    shutil.copytree(ROOT / "examples" / "centernet", "example")
    small = ["stop=[4,iteration]", "data.valid.length=3", "data.batch_size=2", "model.width=4"]
    small += ["extensions.snapshot.trigger=[2,iteration]", "extensions.plot=null"]
    train("whole", *small, config="example/config.yaml")
    train("resumed", *small, config="example/config.yaml", resume="whole/snapshot_iter_2")
    assert_same_run("whole", "resumed")
    shutil.rmtree("example")
    shutil.move("whole", "moved")
    cli("predict", "moved", blank_image("in/a.png"), "--out", "out", "--threshold", 0.001)
    rows = json.loads(Path("out/detections.json").read_text())
    assert {row["category_name"] for row in rows if row["category_id"] == 0} == {"circle"}
