"""Wide, dense and large images, and other input sizes."""

import contextlib
import io
import json
import tracemalloc
from pathlib import Path

import chainer
import numpy as np
import onnxruntime
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from chainer_det import load_config, load_detector
from chainer_det.data.augment.scene import Scene
from chainer_det.models import decoding
from chainer_det.models.backbones.tiny import Tiny
from chainer_det.models.inputs import resized
from chainer_det.models.ssd.anchors import default_boxes
from chainer_det.models.ssd.network import SSD
from chainer_det.models.ssd.train_chain import SSDTrainChain
from chainer_det.structures.samples import Sample
from tests.inference.test_export import assert_same_detections
from tests.support import MODELS, blank_image, experiment, train, write

WIDE = "model={insize: [48, 96], keep_aspect: true}"


@pytest.mark.parametrize("keep_aspect", [False, True])
def test_a_wide_ssd_finds_the_box_that_its_targets_encode(keep_aspect):
    model = SSD(1, Tiny(2), insize=(64, 160), keep_aspect=keep_aspect, extra_channels=4)
    chain, image = SSDTrainChain(model), np.zeros((300, 400, 3), np.uint8)
    bbox = np.float32([[100, 220, 220, 340]])
    example = chain.encoder(Scene(Sample.of(image, bbox, np.int32([0]))), np.random.default_rng(0))
    x, offsets, labels = chain.converter([example])
    assert x.shape == (1, 3, 64, 160) and example[0].shape[:2] == (64, 85 if keep_aspect else 160)
    assert model(x)[0].shape == offsets.shape
    logits = np.stack([labels == 0, labels > 0], axis=2).astype("f") * 20
    model.forward = lambda _: tuple(map(chainer.Variable, (offsets, logits)))
    np.testing.assert_allclose(model.detect([image])[0].instances.bbox, bbox, atol=0.01)


def test_a_wide_ssd_trains_and_exports(cli):
    train("run", WIDE, "stop=[2,iteration]")
    cli("export", "run", "--out", "a.onnx", "--threshold=0.01")
    detector = load_detector("run")
    detector.use_preset("evaluate")
    assert_same_detections(onnxruntime.InferenceSession("a.onnx"), detector, 0.97)


def test_anchors_keep_their_pixels_at_another_input_size():
    model = SSD(1, Tiny(2), insize=64, anchor_size=12, extra_channels=4)
    before = default_boxes(model)
    model.set_input_size((128, 192))
    after = default_boxes(model)
    assert len(after) == model(np.zeros((1, 3, 128, 192), "f"))[0].shape[1] == 6 * len(before)
    np.testing.assert_allclose(after[:4], before[:4])
    assert decoding.encode(after[[4]], after[[0]])[0].tolist() == pytest.approx([0, -8 / 12, 0, 0])


@pytest.mark.parametrize("family", MODELS)
def test_every_family_predicts_and_is_scored_at_another_size(family, cli):
    experiment(family)
    train("run", "stop=[1,iteration]", "extensions.validation=null")
    rows = {}
    for name, flags in (("own", []), ("other", ["--insize", 128]), ("key", ["model.insize=128"])):
        if name != "key" or "insize" in MODELS[family]:
            cli("eval", "run", "--out", name, *flags)
            rows[name] = Path(name, "detections.json").read_text()
    assert rows["own"] != rows["other"]
    assert family != "ssd" or rows["key"] == rows["other"]


def dense_data(n=20):
    blank_image("a.png", 10 * n, 10 * n)
    boxes = [[10 * x, 10 * y, 8, 8] for y in range(n) for x in range(n)]
    common = {"image_id": 1, "category_id": 1, "iscrowd": 0, "area": 64}
    truth = {
        "info": {},
        "images": [{"id": 1, "file_name": "a.png", "width": 10 * n, "height": 10 * n}],
        "categories": [{"id": 1, "name": "cell"}],
        "annotations": [common | {"id": i + 1, "bbox": box} for i, box in enumerate(boxes)],
    }
    found = [
        common | {"bbox": [x + i % 3, y, w, h], "score": 1 - i / 999}
        for i, (x, y, w, h) in enumerate(boxes)
    ]
    write("a.json", json.dumps(truth))
    write("found.json", json.dumps(found))
    return [f"data.{split}={{type: COCO, annotations: a.json}}" for split in ("train", "valid")]


def test_dense_images_are_scored_with_and_without_cocos_limit(cli):
    printed = cli("eval", experiment(), *dense_data(), "--detections", "found.json", "--json")
    scores = json.loads(printed.out)
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO("a.json")
        reference = COCOeval(truth, truth.loadRes("found.json"), "bbox")
        reference.params.maxDets = [1, 100, 400]
        reference.evaluate(), reference.accumulate()
    precision = reference.eval["precision"][:, :, 0, 0]
    assert [scores["ap"], scores["ap_all"]] == pytest.approx(precision.mean(axis=(0, 1))[1:])
    assert (scores["ap50"], scores["ap50_all"]) == pytest.approx((26 / 101, 1))
    assert "only 100 detections" in printed.err
    assert "one image has 400 boxes" in printed.err


def test_a_limit_reached_by_false_alarms_is_not_blamed_on_the_labels(cli):
    data = dense_data(n=5)
    right = json.loads(Path("found.json").read_text())
    wrong = right[0] | {"bbox": [0, 0, 50, 50], "score": 1}
    write("found.json", json.dumps([wrong] * 100 + right[1:]))
    printed = cli("eval", experiment(), *data, "--detections", "found.json", "--json")
    scores = json.loads(printed.out)
    assert scores["ap50"] == 0 < scores["ap50_all"]
    assert "some right detections rank below" in printed.err
    assert "25 boxes" not in printed.err


def test_the_limit_of_detections_is_pointed_out_and_can_be_fitted(cli):
    data = [*dense_data(), "data.overlap=allow"]
    assert "400 boxes, but the model stops at 300" in cli("check", experiment(), *data).out
    train("run", *data, "model={max_detections: auto, insize: 192}", "stop=[1,iteration]")
    assert load_config("run/config.yaml")["model"]["max_detections"] == 800
    detector = load_detector("run")
    detector.score_thresh = 0
    assert 300 < len(detector.predict([np.zeros((3, 200, 200), "f")])[0][0]) <= 800


@pytest.mark.parametrize(
    ("image_side", "box_side", "settings", "advice"),
    [
        (640, 30, [], "only 3.0 pixels a side: set model.insize=416, or tiles=96."),
        (640, 30, ["model.anchor_size=auto"], "set model.insize=416"),
        (3000, 30, [], "set tiles=96."),
        (64, 14, ["model.anchor_size=40"], "set model.anchor_size=14."),
    ],
)
def test_advice_gives_values_that_help(cli, image_side, box_side, settings, advice):
    blank_image("a.png", image_side, image_side)
    write("a.csv", f"a.png,13,13,{13 + box_side},{13 + box_side},thing\n")
    settings = [
        experiment(),
        "data.train={type: CSV, annotations: a.csv}",
        "data.valid=null",
        *settings,
    ]
    assert advice in cli("check", *settings).out
    typed = advice.partition("set ")[2].split(",")[0].rstrip(".")
    assert "a side" not in cli("check", *settings, typed).out


def test_large_images_are_held_one_at_a_time_and_never_in_float(cli):
    train("run", "stop=[1,iteration]")
    for i in range(4):
        blank_image(f"large/{i}.jpg", 4000, 3000)
    write("a.csv", "".join(f"large/{i}.jpg,5,5,900,900,star\n" for i in range(4)))
    for command in (
        ["predict", "run", "large", "--out", "found"],
        ["eval", "run", "data.valid={type: CSV, annotations: a.csv}"],
    ):
        tracemalloc.start()
        cli(*command)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 4000 * 3000 * 3 * 4, command


def test_a_large_image_is_resized_as_a_small_one_would_be(monkeypatch):
    image = np.random.default_rng(0).integers(0, 256, (90, 70, 3), np.uint8)
    expected = resized(image, (40, 33))
    monkeypatch.setattr("chainer_det.models.inputs._LARGE_IMAGE", 0)
    np.testing.assert_allclose(resized(image, (40, 33)), expected, atol=0.01)
