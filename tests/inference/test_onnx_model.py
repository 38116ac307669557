"""An export stands wherever a run does."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import chainer_det
from chainer_det import evaluate, export, load_detector
from chainer_det.data import Shapes
from chainer_det.data.tiles import Tiles
from chainer_det.errors import UserError
from chainer_det.structures.threshold import Threshold
from tests.inference.test_export import assert_same_answers
from tests.support import experiment, train, write

OWN_LABELS = "data.valid={type: CSV, annotations: own.csv}"
LARGE = Shapes("large", 1, 200).pixels(0)[:150]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A run in tiles, which holds out two of its images and reads them in an unusual way."""
    folder, shapes = tmp_path_factory.mktemp("export"), Shapes("files", 8, 96)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        rows = []
        for i in range(8):
            Image.fromarray(shapes.pixels(i)).save(f"{i}.png")
            top, left, bottom, right = shapes.record(i).bbox[0]
            rows.append(f"{i}.png,{left},{top},{right},{bottom},{'ab'[i % 2]}")
        write("all.csv", "\n".join(rows))
        data = "data={train: {type: CSV, annotations: all.csv}, valid: {type: Holdout, fraction: 0.25}}"
        settings = [
            "stop=[2,iteration]",
            "tiles=64",
            "model={refine: false, one_class_per_box: false}",
            "data.pixel_range=[0,4095]",
            "extensions=null",
        ]
        train("run", data, *settings, config=experiment("anchor_free"))
        export("run", "model.onnx", threshold=0.004)
        # An untrained model scores well only on labels that are its own detections.
        Image.fromarray(LARGE).save("large.png")
        found = load_detector("run").detect(LARGE, 0)
        rows = (
            ",".join(map(str, ["large.png", *box, name]))
            for box, name in zip(found.xyxy[:20], found.names)
        )
        write("own.csv", "\n".join(rows))
    return folder


@pytest.fixture
def project(exported):
    shutil.copytree(exported, ".", dirs_exist_ok=True)


def test_it_searches_in_tiles_and_reads_images_as_its_run_did(project, cli):
    run = load_detector("run")
    shutil.rmtree("run")
    file = load_detector("model.onnx")
    assert (file.label_names, file.image_rule.pixel_range) == (run.label_names, (0, 4095))
    assert file.tiles == Tiles(64, 12) and not load_detector("model.onnx", tile=0).tiles
    (ours,), (theirs,) = (own.find([LARGE], Threshold(0.004)) for own in (run, file))
    assert len(ours.instances) > 300  # One tile gives no more than that.
    assert_same_answers(ours, theirs)
    assert (
        "Threshold 0.004 (from the export)"
        in cli("predict", "model.onnx", "0.png", "--out", "a").all
    )
    assert len(json.loads(Path("a/detections.json").read_text())) == len(file.detect("0.png")) > 0
    assert not file.detect("0.png", threshold=0.99)


def test_it_is_scored_on_the_images_that_its_run_has_not_seen(project, cli):
    def scores(*args):
        printed = cli("eval", *args, "--json")
        return json.loads(printed.out), printed.err

    new_data = "data.valid={type: CSV, annotations: all.csv}"
    for args in (["model.onnx"], ["model.onnx", new_data], ["run", "--weights", "model.onnx"]):
        found, _ = scores(*args)
        assert (found["images"], found["weights"]) == (2, "model.onnx")
    assert not Path("run/thresholds.json").exists()
    assert scores("model.onnx", OWN_LABELS)[0]["ap"] > 0.95
    Path("run").rename("moved")
    assert scores("moved", "--weights", "model.onnx")[0]["images"] == 2
    assert "has no data.valid" in cli("eval", "model.onnx", status=2).err
    found, warnings = scores("model.onnx", new_data)
    assert found["images"] == 8 and "trained on are scored" in warnings


def test_it_names_no_folder_above_the_project(exported):
    export(exported / "run", "elsewhere.onnx")
    assert exported.name not in str(onnx.load("elsewhere.onnx").metadata_props)


def test_a_file_of_a_fixed_size_gives_boxes_in_the_image(project):
    fixed = load_detector(export("run", "fixed.onnx", size=(75, 50), threshold=0), tile=0)
    small = np.ascontiguousarray(LARGE[:75, :50])
    doubled = fixed.detect(small.repeat(2, axis=0).repeat(4, axis=1))
    whole = load_detector("run", tile=0).detect(small, 0)
    np.testing.assert_allclose(doubled.xyxy[:5], whole.xyxy[:5] * [4, 2, 4, 2], atol=0.1)


def test_a_file_with_only_its_class_names_runs(project):
    model = onnx.load("model.onnx")
    notes = {"label_names": '["a", "b"]', "format_version": "1"}
    onnx.helper.set_model_props(model, notes)
    onnx.save(model, "bare.onnx")
    found = load_detector("bare.onnx").detect(LARGE)
    assert found.names == load_detector("model.onnx", tile=0).detect(LARGE).names != []


def test_8_bits_are_calibrated_and_scored_in_tiles(project, cli):
    printed = cli("export", "run", OWN_LABELS, "--out", "small.onnx", "--int8").out
    heading, before, after = (line.split() for line in printed.splitlines()[:3])
    assert (heading[0], heading[-1], before[0], after[0]) == ("MB", "AP", "float32", "int8")
    assert float(after[1]) == pytest.approx(Path("small.onnx").stat().st_size / 2**20, abs=1e-3)
    scores = evaluate("small.onnx", overrides=[OWN_LABELS])
    assert float(before[-1]) > 0.95 and float(after[-1]) == pytest.approx(scores["ap"], abs=1e-3)
    assert scores["ap50"] > 0.1
    assert "no data.valid" in export("run", "b.onnx", int8=True, data={"valid": None}).summary
    with pytest.raises(UserError, match=r"^int8.* names none; add data=PATH"):
        export("run", "c.onnx", int8=True, data={"train": None, "valid": None})
    assert not Path("c.onnx").exists()


def test_mistakes_are_named(project, cli):
    content = Path("model.onnx").read_bytes()
    Path("cut.onnx").write_bytes(content[: len(content) // 2])
    Path("empty.onnx").touch()
    for name, cause in (("cut", "damaged"), ("empty", "did not write"), ("absent", "No such")):
        with pytest.raises(UserError, match=f"{name}.onnx.*{cause}"):
            load_detector(f"{name}.onnx")
    for options in ({"insize": 96}, {"weights": "best"}, {"device": 0}):
        with pytest.raises(UserError, match=r"export the run again|own weights|on the CPU"):
            load_detector("model.onnx", **options)
    assert "exported again" in cli("export", "model.onnx", "--out", "b.onnx", status=2).err
    with pytest.raises(UserError, match=r"^out\b.* must end in \.onnx"):
        chainer_det.export("run", "model.txt")
