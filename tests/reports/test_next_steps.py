import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from chainer_det import evaluate, load_detector
from chainer_det.data import Shapes
from chainer_det.drawing.embedded import photo
from tests.metrics.test_mask_scores import PAIRS, SEGNET
from tests.support import blank_image, experiment, logged, table_after, train, write


def square(x, y=0, side=20):
    return [x, y, side, side]


def score_rows(cli, labels, found, *flags):
    """Both are rows of a class and a box on one image; `found` also has a score."""
    blank_image("a.png", 400, 200)
    rows = (f"a.png,{x},{y},{x + w},{y + h},{name}" for name, (x, y, w, h) in labels)
    write("a.csv", "\n".join(["image,xmin,ymin,xmax,ymax,label", *rows]))
    results = [
        dict(image_id="a.png", category_id=0, category_name=name, bbox=box, score=score)
        for name, box, score in found
    ]
    data = [f"data.{split}={{type: CSV, annotations: a.csv}}" for split in ("train", "valid")]
    file = write("found.json", json.dumps(results))
    return json.loads(
        cli(
            "eval",
            experiment(),
            *data,
            "data.overlap=allow",
            "--detections",
            file,
            "--json",
            *flags,
        ).out
    )


def test_each_kind_of_error_in_a_case_worked_by_hand(cli):
    labels = [("cat", square(x)) for x in (0, 50, 100, 150)] + [("dog", square(250, side=100))]
    found = [
        ("cat", square(0, 150), 0.95),  # On the background.
        ("cat", square(0), 0.9),
        ("cat", square(1), 0.85),  # A duplicate.
        ("cat", square(60), 0.8),  # Loose, at an IoU of 1/3.
        ("dog", square(100), 0.75),  # On a cat. The last cat is missed.
        ("dog", square(250, side=100), 0.7),
    ]
    scores = score_rows(cli, labels, found, "--out", "out")
    # AP is the mean precision at 101 recalls. Cats have 1/2 up to a recall of 1/4, and dogs 1/2.
    cats = 26 / 2 / 101
    assert scores["ap50_all"] == pytest.approx((cats + 1 / 2) / 2)
    expected = {
        "class": ((26 / 2 + 25 * 2 / 5) / 101 - cats + 1 / 2) / 2,
        "location": (51 / 2 / 101 - cats) / 2,
        "both": 0,
        "duplicate": 0,
        "background": (26 / 101 - cats) / 2,
        "miss": (34 / 2 / 101 - cats) / 2,
    }
    assert {kind: e["ap50"] for kind, e in scores["errors"].items()} == pytest.approx(expected)
    assert [error["count"] for error in scores["errors"].values()] == [1, 1, 0, 1, 1, 1]
    by_class = [(own["precision"], own["recall"]) for own in scores["classes"].values()]
    assert by_class == [(1 / 4, 1 / 4), (1 / 2, 1)]
    assert [size["boxes"] for size in scores["sizes"].values()] == [4, 0, 1]
    assert scores["sizes"]["large"]["ap50"] > 0.999 and scores["sizes"]["medium"]["ap50"] is None
    suspects = [(e["bbox"], e["detected"], e["labelled"]) for e in scores["label_errors"]]
    assert suspects == [(square(0, 150), "cat", None), (square(100), "dog", "cat")]
    assert scores["advice"][0].startswith("Wrong classes cost 0.30")
    page = Path("out/report.html").read_text()
    assert "dog 0.75, labelled cat" in page and "cat 0.95, not labelled" in page


def test_the_report_explains_misses_that_the_table_of_errors_does_not_count(cli):
    labels = [("cat", square(x, side=20 + x // 50)) for x in range(0, 350, 50)]
    labels.append(("dog", square(0, 100)))
    found = [(*label, 0.9) for label in (*labels[:3], labels[-1])]
    found += [("dog", labels[3][1], 0.95), ("cat", labels[4][1], 0.129), ("cat", square(260), 0.1)]
    found += [("cat", square(100, 150), 0.5)] * 9
    scores = score_rows(cli, labels, found, "--out", "out")
    assert scores["best_f1"]["threshold"] == 0.9 and scores["errors"]["miss"]["count"] == 1
    report = Path("out/report.html")
    assert table_after("Confusion matrix", report)[1] == ["cat", "3", "1", "3"]
    causes = [row[:2] for row in table_after("Missed objects", report)[1:]]
    assert causes == [["other class", "1"], ["low score", "1"], ["no box", "2"]]
    gallery = report.read_text().split("Missed objects</h2>")[1].split("<h2>")[0]
    assert re.findall("<h3>(.*)</h3>", gallery) == ["cat: 4 of 7 missed"]
    notes = ["taken for dog 0.95", "scored only 0.12", "no box fits it", "no box fits it"]
    assert re.findall("<strong>(.*)</strong>", gallery) == notes
    assert "uses no threshold" in report.read_text()


def test_the_gallery_is_bounded_and_starts_with_the_most_missed_class(cli):
    labels = [(f"c{c}", square(12 * i, 12 * c, 10)) for c in range(12) for i in range(c + 5)]
    score_rows(cli, labels, [], "--out", "out")
    gallery = Path("out/report.html").read_text().split("Missed objects</h2>")[1].split("<h2>")[0]
    assert re.findall("<h3>(.*):", gallery) == [f"c{c}" for c in range(11, 1, -1)]
    assert gallery.count("<figure>") == 60


def test_errors_are_counted_beyond_cocos_limit(cli):
    labels = [("cat", square(x, y, 8)) for x in range(0, 400, 10) for y in range(0, 40, 10)]
    scores = score_rows(cli, labels, [(*label, 0.9) for label in labels])
    assert not any(error["count"] for error in scores["errors"].values())
    assert scores["advice"] == ["No kind of error, size or class stands out."]


def test_a_photo_is_reduced_to_its_limit():
    noise = np.random.default_rng(0).integers(0, 256, (600, 900, 3), np.uint8)
    assert 20_000 < len(photo(noise, 6000, 50_000)) * 3 / 4 < 50_100


def test_only_a_runs_own_validation_saves_its_threshold(cli):
    train("run", "stop=[4,iteration]")
    assert evaluate("run", "train")["images"] == 10
    assert evaluate("run", overrides=["data.valid.length=2"])["images"] == 2
    assert load_detector("run").thresholds.best is None
    printed = cli("eval", "run", "--json")
    scores, report = json.loads(printed.out), Path("run/report.html").read_text()
    assert load_detector("run").thresholds.best.value == scores["best_f1"]["threshold"]
    assert "--threshold best" in printed.err and evaluate("run") == scores
    assert "report_train.html" in cli("eval", "run", "--split=train", "data.train.length=1").out
    assert Path("run/report.html").read_text() == report
    shutil.copy("run/model.npz", "alone.npz")
    alone = json.loads(cli("eval", "exp.yaml", "--weights=alone.npz", "--json").out)
    assert alone == scores | {"weights": "alone.npz"}


def test_a_segmenter_gets_mask_scores_and_no_box_tables(cli):
    write("mine.py", PAIRS)
    train("run", config=write("exp.yaml", SEGNET))
    scores = json.loads(cli("eval", "run", "--json").out)
    assert scores["miou"] == logged("run", "validation/main/miou")[-1] and "map" not in scores
    masks = [mask for *_, mask in Shapes(length=3, size=32, masks=True)[:]]
    assert scores["mask_classes"]["ground"]["pixels"] == np.sum(np.array(masks) == 0)
    page = Path("run/report.html").read_text()
    assert page.count(">predicted<") == 3 and "mIoU" in page and "AP50" not in page
    plain = evaluate("run", overrides=["extensions.validation=null"])
    assert plain["miou"] == scores["miou"] and plain["loss"] > 0


def test_the_training_split_is_scored_without_its_holdouts():
    experiment()
    for i in range(10):
        blank_image(f"{i}.png", 60 + i, 50)
    write("a.csv", "".join(f"{i}.png,5,5,30,40,star\n" for i in range(10)))
    data = [
        "data.train={type: CSV, annotations: a.csv}",
        "data.valid={type: Holdout, fraction: 0.3}",
    ]
    train("run", *data, "data.test={type: Holdout, fraction: 0.2}", "stop=[1,iteration]")
    counts = [evaluate("run", split=split)["images"] for split in ("train", "valid", "test")]
    assert sum(counts) == 10 and all(counts)


def test_an_untrained_model_is_only_told_to_train_longer(cli):
    found = [("cat", square(0, 150), 0.9)] * 30 + [("cat", square(0), 0.5)]
    (advice,) = score_rows(cli, [("cat", square(0))], found)["advice"]
    assert "Train longer" in advice
