import json
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import chainer_det
from chainer_det.commands import shared
from chainer_det.data import Shapes, read_image
from chainer_det.drawing import fonts
from chainer_det.structures.boxes import to_xywh
from tests.support import SHARED, blank_image, experiment, logged, needs_shared, train, write


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A detector that has learnt something, trained on a COCO file with odd ids."""
    folder, shapes = tmp_path_factory.mktemp("données"), Shapes(length=8, size=64)
    content = {"images": [], "annotations": []}
    content["categories"] = [{"id": 10 * i, "name": n} for i, n in enumerate(shapes.label_names, 1)]
    for i in range(len(shapes)):
        Image.fromarray(shapes.pixels(i)).resize((192, 128)).save(folder / f"{i}.png")
        content["images"].append(
            {"id": 100 - i, "file_name": f"{i}.png", "width": 192, "height": 128}
        )
        record = shapes.record(i)
        for box, label in zip(
            (to_xywh(record.bbox) * [3, 2, 3, 2]).tolist(), record.label.tolist()
        ):
            entry = {"image_id": 100 - i, "category_id": 10 * label + 10, "bbox": box, "iscrowd": 0}
            content["annotations"].append(
                entry | {"id": len(content["annotations"]) + 1, "area": box[2] * box[3]}
            )
    data = f"{{type: COCO, annotations: {write(folder / 'all.json', json.dumps(content))}}}"
    settings = [
        f"data={{train: {data}, valid: {data}, augment: [], overlap: allow}}",
        "optimizer={type: Adam, lr: 5e-3}",
    ]
    settings += [
        "stop=[100,iteration]",
        "extensions={lr_drop: null, snapshot: null, validation: {trigger: [1, run]}}",
    ]
    train(folder / "run", *settings, config=experiment(path=folder / "exp.yaml"))
    return folder / "run"


def test_eval_agrees_with_the_log_and_with_pycocotools(cli, run):
    scores = json.loads(cli("eval", run, "--json", "--out", "found").out)
    assert scores["map"] == logged(run, "validation/main/map")[-1] > 0.8
    truth = COCO(run.parent / "all.json")
    evaluation = COCOeval(truth, truth.loadRes("found/detections.json"), "bbox")
    evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    assert [scores["ap"], scores["ap50"]] == pytest.approx(evaluation.stats[:2], abs=1e-4)
    assert "all (8 images)" in cli("eval", run, "--weights", "best").out


def test_eval_on_other_data_matches_classes_by_name(cli, run):
    rows = chainer_det.data.COCO(run.parent / "all.json").record(0)
    name, (y0, x0, y1, x1) = Shapes.label_names[rows.label[0]], rows.bbox[0]
    write("one.csv", f"{run.parent}/0.png,{x0},{y0},{x1},{y1},{name.upper()}")
    scores = json.loads(
        cli("eval", run, "data.valid={type: CSV, annotations: one.csv}", "--json").out
    )
    assert scores["classes"][name]["boxes"] == 1 and scores["map"] >= 0.3


def test_predict_and_the_python_detector_agree(cli, run):
    write("in/broken.jpg", "not an image")
    for name in ("a/x.png", "b/x.png", "b/x.bmp", "b/x.jpg"):
        Path("in", name).parent.mkdir(exist_ok=True)
        Image.open(run.parent / "0.png").save(f"in/{name}")
    printed = cli("predict", run, "in", run.parent / "1.png", "--out", "out", "--threshold=0.5")
    assert "broken.jpg" in printed.err
    assert "in 5 images" in printed.out and "1 could not be read" in printed.out
    assert len([file for file in Path("out").rglob("*") if file.suffix in (".jpg", ".png")]) == 5

    detector = chainer_det.load_detector(run)
    detector.score_thresh = 0.5
    (bbox,), (label,), (score,) = detector.predict([read_image("in/a/x.png")])
    bbox, label = (column[np.argsort(-score, kind="stable")] for column in (bbox, label))
    rows = [
        r
        for r in json.loads(Path("out/detections.json").read_text())
        if r["file_name"] == "in/a/x.png"
    ]
    assert rows and [r["category_id"] for r in rows] == (10 * label + 10).tolist()
    assert [r["category_name"] for r in rows] == [detector.label_names[n] for n in label]
    np.testing.assert_allclose([r["bbox"] for r in rows], to_xywh(bbox), atol=0.01)
    assert (read_image("out/a/x.png") != read_image("in/a/x.png")).any()
    assert (
        "holds the images themselves" in cli("predict", run, "in/a", "--out", "in/a", status=2).err
    )


def test_a_run_predicts_without_its_data_its_gpu_or_a_download():
    train("run", "stop=[1,iteration]")
    config = Path("run/config.yaml").read_text().replace("device: cpu", "device: 3")
    config = config.replace("type: Shapes", "type: VOC, root: /gone").replace(
        "model:", "model:\n  pretrained: imagenet"
    )
    write("run/config.yaml", config)
    assert len(chainer_det.load_detector("run").predict([np.zeros((3, 9, 9), np.uint8)])[0]) == 1


@needs_shared
def test_check_on_bccd_downloads_and_writes_nothing(cli):
    data = "".join(
        f"  {n}: {{type: VOC, root: {SHARED}/bccd, split: {s}}}\n"
        for n, s in (("train", "train"), ("valid", "val"))
    )
    write("exp.yaml", f"extends: ssd_resnet18\ndata:\n{data}")
    with mock.patch("huggingface_hub.hf_hub_download", side_effect=AssertionError):
        report = json.loads(cli("check", "exp.yaml", "--json").out)
    assert (report["train"]["images"], report["valid"]["images"]) == (205, 87)
    assert report["train"]["boxes"] == {"Platelets": 209, "RBC": 2381, "WBC": 214}
    assert "BloodImage_00343" in report["train"]["problems"][0]["examples"][0]
    assert [file.name for file in Path().iterdir()] == ["exp.yaml"]


@pytest.mark.parametrize("family", ["ssd", "faster_rcnn"])
def test_check_advises_on_anchors_and_draws_previews(cli, family):
    blank_image("a.png", 640, 640)
    shared = write("b.csv", f"{blank_image('b.png')},0,0,9,9,pear\n").read_text()
    write("a.csv", f"a.png,0,0,9,9,梨\na.png,20,20,29,29,梨\na.png,100,100,380,380,pear\n{shared}")
    data = "data={train: {type: CSV, annotations: a.csv}, valid: {type: CSV, annotations: b.csv}}"
    printed = cli("check", experiment(family), data, "--preview", "look").out
    assert "66.7% of training boxes" in printed and "a small box has only" in printed
    assert re.search(r"set (model\.\w+=\d+, or )?tiles=\d+\.", printed)
    assert "left out, since data.valid has them: 1" in printed
    assert sorted(file.name for file in Path("look").glob("[!.]*")) == [
        "000000_augmented.png",
        "000000_raw.png",
        "lr.png",
    ]


def test_names_without_a_font_are_written_in_latin_letters(monkeypatch):
    monkeypatch.setattr(fonts, "_installed_fonts", lambda: iter(()))
    assert fonts.legible("Кошка", 12)[0] == "Кошка"
    assert fonts.legible("西瓜", 12)[0] == "XiGua"


def test_training_prints_its_score_and_where_to_look(cli):
    small = ["stop=[3,iteration]", "data.valid.length=2", "out=run"]
    printed = cli("train", "quickstart", *small).out
    assert "validation mAP" in printed and "run/loss.png" in printed and "\x1b" not in printed
    assert (
        Image.open("run/loss.png").size == (700, 400)
        and len(list(Path("run/pictures").iterdir())) == 2
    )


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["train", "quikstart"], "did you mean quickstart"),
        (["train", "ssd_resnet18"], "data: the key `train` is missing"),
        (["train", "quickstart", "device=99"], "device: "),
        (["check", "quickstart", "model.pretrained=imagnet"], "did you mean imagenet"),
        (["check", "quickstart", "model.n_fg_class=20"], "the data has 5 classes"),
        (["check", "quickstart", "model.sizes=[0.1]"], "sizes needs 5 values"),
        (["eval", "nowhere"], "not a run folder"),
        (["list", "modle"], "did you mean model"),
    ],
)
def test_mistakes_exit_with_2_and_no_traceback(cli, args, message):
    args = args + ["data.train.length=4", "data.valid.length=2"] * (args[0] == "check")
    printed = cli(*args, status=2)
    assert message in printed.err and "Traceback" not in printed.all
    assert "Traceback" in cli(*args, "--debug", status=2).err


def test_list_and_info(cli):
    assert "MomentumSGD(lr=0.01, momentum=0.9)" in cli("list").out
    assert "Adam(lr=0.001" in cli("list", "optimizers").out
    assert json.loads(cli("info", "--json").out)["chainer"].startswith("7.8.1")


def test_help_imports_neither_chainer_nor_numba():
    argv = [sys.executable, "-X", "importtime", "-m", "chainer_det", "--help"]
    done = subprocess.run(argv, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "chainer_det.commands" in imported and not imported & {"chainer", "numba", "numpy"}


def test_a_broken_chainer_that_hides_ours_is_named():
    write("chainer/__init__.py", "import pkg_resources_that_is_gone")
    done = subprocess.run(
        [sys.executable, "-m", "chainer_det", "info"], capture_output=True, text=True
    )
    assert done.returncode == 2 and f"{Path.cwd()}/chainer/__init__.py hides" in done.stderr


def test_tables_keep_names_as_text_and_align_wide_letters():
    rows = [("1.10", 0.5, "1e3"), ("007", None, "nan"), ("西瓜", 12, "")]
    assert shared.table(rows, "  ").split("\n") == [
        "  1.10  0.500  1e3",
        "  007       -  nan",
        "  西瓜     12",
    ]
    assert shared.table([("1.10", 1), ("007", 2)]) == "1.10  1\n007   2"
