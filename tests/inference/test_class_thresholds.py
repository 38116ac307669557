"""`threshold: best` is one for each class, wherever a detector is used."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from chainer_det import load_detector
from chainer_det.data import Shapes
from chainer_det.metrics.analysis import Analysis
from chainer_det.structures.instances import Instances
from chainer_det.structures.samples import Record
from chainer_det.structures.threshold import Threshold
from tests.support import MODELS, SHAPE_TASKS, experiment, train

PIXELS = Shapes("thresholds", 1, 64).pixels(0)


def analysis_of(label, is_hit, score):
    """Each detection has a place of its own, with a true box if it is a hit."""
    bbox = np.float32(np.arange(len(label))[:, None] * 20 + [0, 0, 10, 10])
    truth = Record.of(None, 0, (9999, 9999), Instances(bbox, label)[is_hit])
    return Analysis([truth], [Instances(bbox, label, score=np.float32(score))], 3)


@given(st.integers(0, 999))
def test_each_class_gets_its_best_f1_or_with_few_boxes_the_common_threshold(seed):
    rng, label = np.random.default_rng(seed), np.repeat([0, 1, 2], [60, 24, 8])
    is_hit = np.arange(len(label)) % 2 == 0
    score = np.float32((rng.random(len(label)) + 0.6 * is_hit) * np.array([0.6, 0.1, 0.3])[label])
    best = analysis_of(label, is_hit, score).best_threshold()

    def f1(own, threshold):
        kept = (label == own) & (score >= threshold)
        return 2 * np.sum(kept & is_hit) / (kept.sum() + np.sum(is_hit & (label == own)))

    for own in (0, 1):
        assert f1(own, best.by_label[own]) == pytest.approx(max(f1(own, t) for t in score))
    assert best.by_label[1] < best.by_label[0] and best.by_label[2] == best.value


@given(st.floats(0, 1, width=32), st.integers(0, 1))
def test_a_levelled_score_reaches_the_common_threshold_if_it_reached_its_own(score, label):
    threshold, score = Threshold(0.5, (0.125, 0.75)), np.float32([score])
    levelled = threshold.levelled(score, np.array([label]))
    assert (levelled >= 0.5) == (score >= threshold.by_label[label]) and 0 <= levelled <= 1


@pytest.mark.parametrize("family", [*MODELS, *SHAPE_TASKS])
def test_predict_detect_and_the_export_apply_them_alike(cli, family):
    train("run", "stop=[1,iteration]", config=experiment(family))
    detector = load_detector("run")
    everything = detector.detect(PIXELS, 0)
    by_label = [1.0] * len(detector.label_names)
    for label in np.argsort(-np.bincount(everything.labels))[:2]:
        # The widest gap, so that rounding decides nothing.
        scores = np.append(everything.scores[everything.labels == label][:20], 0)[1:]
        by_label[label] = float(scores[np.diff(scores).argmin() :][:2].mean())
    expected = everything[everything.scores >= np.take(by_label, everything.labels)]
    assert 0 < len(expected) < len(everything)
    detector.thresholds.save_best(Threshold(1, tuple(by_label)))

    Image.fromarray(PIXELS).save("a.png")
    assert "Thresholds (the best F1" in cli("predict", "run", "a.png", "--out=out").out
    cli("export", "run", "--out=model.onnx")
    image = PIXELS.transpose(2, 0, 1).astype(np.float32)
    session = onnxruntime.InferenceSession("model.onnx")
    outputs = dict(
        zip((o.name for o in session.get_outputs()), session.run(None, {"image": image}))
    )
    assert {len(rows) for name, rows in outputs.items() if name != "mask"} == {len(expected)}
    for scores in (
        load_detector("run").detect(PIXELS).scores,
        load_detector("model.onnx").detect(PIXELS).scores,
        [row["score"] for row in json.loads(Path("out/detections.json").read_text())],
        outputs["scores"],
    ):
        assert list(scores) == pytest.approx(list(expected.scores), abs=1e-4)
    assert len(load_detector("model.onnx").detect(PIXELS, 0)) > len(expected)


def test_training_saves_them_in_the_run_and_in_the_weights(cli):
    experiment("anchor_free")
    more = ["data.valid.length=40", "extensions.validation.trigger=[1,run]", "stop=[30,iteration]"]
    train("run", "threshold=best", "extensions.snapshot=null", "extensions.lr_drop=null", *more)
    saved = load_detector("run").threshold()
    assert len(set(saved.by_label)) > 1
    assert load_detector("exp.yaml", shutil.copy("run/model.npz", ".")).threshold() == saved
    classes = json.loads(cli("eval", "run", "--json").out)["classes"].values()
    assert [own["threshold"] for own in classes] == pytest.approx(saved.by_label, rel=1e-4)
