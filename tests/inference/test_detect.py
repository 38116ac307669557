"""`detect`, the thresholds, and masks."""

import io
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import chainer_det
from chainer_det import load_detector
from chainer_det.data import Shapes
from chainer_det.errors import UserError
from chainer_det.models.ssd.network import SSD
from chainer_det.structures.samples import Prediction
from chainer_det.structures.threshold import Threshold
from chainer_det.tasks.boxes import BOXES
from chainer_det.tasks.class_masks import CLASS_MASKS
from tests.support import train

PIXELS = Shapes("detect", 1, 64).pixels(0)[:48]
CHW = PIXELS.transpose(2, 0, 1).astype(np.float32)


def test_every_kind_of_source_gives_what_predict_does(run):
    detector, tags = load_detector(run), Image.Exif()
    tags[0x0112] = 6
    Image.fromarray(np.rot90(PIXELS)).save("turned.png", exif=tags)
    rgba = Image.fromarray(PIXELS).convert("RGBA")
    sources = ["turned.png", Image.open("turned.png"), rgba, np.asarray(rgba), PIXELS.astype(float)]
    results = [*detector.detect(sources, 0.15), detector.detect(Path("turned.png"), 0.15)]
    detector.score_thresh = 0.15
    (bbox,), (label,), (score,) = detector.predict([CHW])
    best, (top, left, bottom, right) = score.argmax(), bbox[score.argmax()].clip(0, [48, 64] * 2)
    for result in results:
        assert result.xyxy[0] == pytest.approx([left, top, right, bottom], abs=1e-3)
        assert result.names[0] == Shapes.label_names[label[best]] and len(result) == len(results[0])
    assert (
        results[0].draw().size == Image.open(io.BytesIO(results[0]._repr_png_())).size == (64, 48)
    )
    assert detector.detect([]) == [] and "no objects" in repr(detector.detect(PIXELS, 1))


def test_mistakes_are_named(run):
    detector = load_detector(run)
    for method, argument, message in (
        (detector.predict, "a.png", "not a path"),
        (detector.predict, [Path("a.png")], "not a path"),
        (detector.predict, CHW, "a list of images"),
        (detector.predict, [PIXELS], "channels last"),
        (detector.predict, [CHW / 255], "from 0 to 1"),
        (detector.detect, PIXELS / 255, "from 0 to 1"),
        (detector.detect, CHW, "channels come first"),
        (detector.detect, None, "NoneType"),
    ):
        with pytest.raises(UserError, match=message):
            method(argument)
    assert {"evaluate", "load_detector"} < set(dir(chainer_det)) and callable(chainer_det.evaluate)


def test_threads_keep_their_own_thresholds(run):
    detector, thresholds = load_detector(run), [0.05, 1] * 8
    expected = [len(detector.detect(PIXELS, value)) for value in thresholds[:2]]
    with ThreadPoolExecutor(4) as pool:
        counts = list(pool.map(lambda value: len(detector.detect(PIXELS, value)), thresholds))
    assert counts == expected * 8 and expected[0] > expected[1] and detector.score_thresh == 0.6


def test_the_best_threshold_belongs_to_its_weights(cli, run):
    Image.fromarray(PIXELS).save("a.png")
    predict = ["predict", run, "a.png", "--out", "out"]
    assert "run `chainer-det eval`" in cli(*predict, "--threshold", "best", status=2).err
    assert load_detector(run).detect(PIXELS).threshold == 0.5
    load_detector(run).thresholds.save_best(Threshold(0.125))
    assert "Threshold 0.125 (the best F1" in cli(*predict).out
    assert "Threshold 0.9999 (as given)" in cli(*predict, "--threshold", "0.9999").out
    assert "Threshold 0.125 (the best F1" in cli(*predict, "--threshold", "best").out
    result = load_detector(run).detect(PIXELS)
    rows = json.loads(Path("out/detections.json").read_text())
    assert result.threshold == 0.125 and len(result) == len(rows) > 0
    shutil.copy(run / "snapshot_iter_1", run / "model.npz")
    assert load_detector(run).detect(PIXELS).threshold == 0.5


def test_masks_are_written_as_labels_and_overlays(cli, run, monkeypatch):
    mask = np.tile(np.arange(64) // 32 * 3, (48, 1))
    monkeypatch.setattr(
        SSD, "detect", lambda self, images: [Prediction(class_mask=mask) for _ in images]
    )
    monkeypatch.setattr(SSD, "tasks", (BOXES, CLASS_MASKS))
    Image.fromarray(PIXELS).save("a.png")
    cli("predict", run, "a.png", "--out", "out")
    assert not load_detector(run).detect(PIXELS, classes=Shapes.label_names[0]).mask.any()
    np.testing.assert_array_equal(Image.open("out/masks/a.png"), mask)
    is_tinted = (np.asarray(Image.open("out/a.png")) != PIXELS).any(axis=2)
    np.testing.assert_array_equal(is_tinted, mask > 0)


def test_training_finds_the_threshold_that_eval_does(cli):
    train("run", "threshold=best", "updater={type: StandardUpdater, moving_average: 0.9}")
    saved = {
        weights: load_detector("run", weights).threshold("best") for weights in ("last", "best")
    }
    Image.fromarray(PIXELS).save("a.png")
    said = saved["last"].describe(Shapes.label_names)
    assert said in cli("predict", "run", "a.png", "--out", "out").out
    assert "0.5 (as given)" in cli("predict", "run", "a.png", "--out=out", "--threshold=0.5").out
    assert said in cli("export", "run", "--out", "a.onnx", "--size", "40x56").out
    for weights, threshold in saved.items():
        scores = json.loads(cli("eval", "run", "--json", "--weights", weights).out)
        assert threshold.value == pytest.approx(scores["best_f1"]["threshold"], rel=1e-4)
