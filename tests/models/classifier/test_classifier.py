import json
from pathlib import Path

import chainer
import numpy as np
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn import metrics

import chainer_det
from chainer_det.data import Shapes
from chainer_det.data.augment.classification import LabelledScene, RandomResizedCrop
from chainer_det.errors import UserError
from chainer_det.models.backbones.tiny import Tiny
from chainer_det.models.classifier.export import _prepared
from chainer_det.models.classifier.network import Classifier
from chainer_det.models.classifier.train_chain import ClassifierTrainChain
from chainer_det.onnx.graph import Graph, Value
from chainer_det.structures.samples import Sample
from tests.support import (
    arrays,
    assert_same_arrays,
    assert_same_run,
    build,
    logged,
    needs_mpi,
    run_tool,
    table_after,
    train,
    write,
)

COLOURS = {"blue": (0, 0, 200), "green": (0, 200, 0), "red": (200, 0, 0)}
CONFIG = """\
stop: [4, iteration]
device: cpu
model: {type: Classifier, backbone: {type: Tiny, width: 2}, insize: 32, center_crop: 0.875}
data:
  train: {type: ClassFolders, root: photos}
  valid: {type: Holdout, fraction: 0.4}
  batch_size: 6
  workers: 0
  augment: [{type: RandomResizedCrop}, {type: RandomFlip}]
optimizer: {type: Adam, lr: 0.02}
extensions:
  validation: {type: ScoreEvaluator, scores: [accuracy, f1, roc_auc], valid_batch_size: 3, trigger: [1, run]}
  log: {type: LogReport, trigger: [1, iteration]}
  snapshot: {type: snapshot, trigger: [2, iteration]}
"""
SHAPES = ("data.train={type: Shapes, length: 6, size: 64}", "data.valid={type: Shapes, split: valid, length: 9, size: 64}")  # fmt: skip
OWN = """\
import numpy as np
def examples(label):
    return [(np.full((3, 8, 9 + i), 10, "f"), label) for i in range(6)]
def brighten():
    return lambda example: (example[0] + 5, example[1])
"""


def write_photos(root, colours=COLOURS, n=6):
    rng = np.random.default_rng(list(root.encode()))
    for name, colour in colours.items():
        Path(root, name).mkdir(parents=True)
        for i in range(n):
            pixels = rng.integers(50, size=(30 + i, 40, 3)) + colour
            Image.fromarray(pixels.astype(np.uint8)).save(f"{root}/{name}/{i}.png")


@pytest.fixture(autouse=True)
def project(in_scratch_folder):
    write_photos("photos")
    write("exp.yaml", CONFIG)


def first_batch(*settings):
    return build(*settings).updater.get_iterator("main").batch_after(0)


def test_it_learns_classes_that_are_matched_by_name_between_splits(cli):
    write_photos("more", {"RED": COLOURS["red"], "green": COLOURS["green"]}, 2)
    train(
        "run",
        "stop=[30,iteration]",
        "data.test={type: ClassFolders, root: more}",
        "extensions.snapshot=null",
    )
    assert logged("run", "validation/main/accuracy") == logged("run", "test/main/accuracy") == [1]
    detector = chainer_det.load_detector("run", "best")
    bboxes, labels, _ = detector.predict([detector.read_image("more/RED/0.png")])
    assert [detector.label_names[i] for i in labels[0]] == ["red"]
    assert bboxes[0].shape == (0, 4)
    result = detector.detect("more/RED/0.png", threshold=0)
    assert result.names[0] == "red" and len(result) == 3 and result.xyxy.shape == (0, 4)
    assert result.scores.sum() == pytest.approx(1)
    assert (np.asarray(result.draw()) != result.image).any()

    assert "Classified 4 images" in cli("predict", "run", "more", "--out", "out").out
    rows = json.loads(Path("out/detections.json").read_text())
    assert [row["category_name"] for row in rows] == ["red", "red", "green", "green"]
    assert not any("bbox" in row for row in rows)
    refusal = cli("predict", "run", "more", "--out", "coco", "--format", "coco", status=2).err
    assert "this model predicts none" in refusal and not Path("coco").exists()

    # One green photo lies in the wrong folder.
    Path("more/green/0.png").rename("more/RED/9.png")
    scores = json.loads(cli("eval", "run", "--split=test", "--json").out)
    assert scores["accuracy"] == 0.75 and scores["label_classes"]["blue"]["f1"] is None
    expected = {"images": 3, "precision": 1, "recall": 2 / 3, "f1": 0.8}
    assert scores["label_classes"]["red"] == pytest.approx(expected)
    assert table_after("Confusion matrix", "run/report.html") == [
        ["true \\ predicted", "blue", "green", "red"],
        ["blue", "0", "0", "0"],
        ["green", "0", "1", "0"],
        ["red", "0", "1", "2"],
    ]
    printed = cli("check", "exp.yaml").out
    assert "images of these classes" in printed and "box" not in printed


def test_it_resumes_exactly_and_keeps_class_rows_by_name():
    settings = ("data.augment=[{type: RandomResizedCrop}, {type: MixUp, until: [3, iteration]}]",)
    train("whole", *settings)
    train("resumed", *settings, "data.workers=1", resume="whole/snapshot_iter_2")
    assert_same_run("whole", "resumed")
    write_photos("more", {"amber": (200, 100, 0), "blue": COLOURS["blue"]})
    model = (
        build("weights=whole", "data.train.root=more").updater.get_optimizer("main").target.model
    )
    assert (model.fc.W.array[1] == arrays("whole/model.npz")["fc/W"][0]).all()


@needs_mpi
def test_two_ranks_agree_with_one_under_sgld_and_adaptive_scales():
    settings = ("optimizer={type: SGLD, lr: 1e-3, temperature: 1e-2}", "precision=mixed16", "loss_scale=adaptive", "model.insize=64")  # fmt: skip
    train("one", *settings)
    run_tool("train", "exp.yaml", "out=two", *settings, ranks=2)
    assert_same_arrays(arrays("one/model.npz"), arrays("two/model.npz"), 5e-3)
    for score in ("loss", "accuracy", "f1"):
        key = f"validation/main/{score}"
        assert logged("two", key) == pytest.approx(logged("one", key), 1e-2)


def test_multiple_labels_come_from_boxes_and_are_scored_as_predicted(cli):
    settings = ("model.multi_label=true", "extensions.validation.scores=[pr_auc, f1]")
    train("run", *SHAPES, *settings)
    valid, detector = Shapes(split="valid", length=9, size=64), chainer_det.load_detector("run")
    detector.use_preset("evaluate")
    _, labels, scores = detector.predict([example[0] for example in valid[:]])
    found = np.array([score[np.argsort(label)] for label, score in zip(labels, scores)])
    true = np.array([np.isin(range(found.shape[1]), example[2]) for example in valid[:]])
    assert true.any(axis=1).all()
    expected = {
        "pr_auc": metrics.average_precision_score(true, found),
        "f1": metrics.f1_score(true, found > 0.5, average="macro"),
        "precision": metrics.precision_score(true, found > 0.5, average="samples", zero_division=0),
        "recall": metrics.recall_score(true, found > 0.5, average="samples"),
        "n_pred": (found > 0.5).sum() / 9,
        "n_pos": true.sum() / 9,
    }
    assert {k: logged("run", f"validation/main/{k}")[0] for k in expected} == pytest.approx(
        expected
    )
    printed = json.loads(cli("eval", "run", "--json").out)
    assert {key: printed[key] for key in expected} == pytest.approx(expected)
    assert printed["accuracy"] == metrics.accuracy_score(true, found > 0.5)
    by_class = [own["f1"] or 0 for own in printed["label_classes"].values()]
    assert by_class == pytest.approx(metrics.f1_score(true, found > 0.5, average=None))


@pytest.mark.parametrize("center_crop", [None, 0.875])
def test_an_export_crops_and_resizes_as_the_model_does(center_crop):
    model = Classifier(3, Tiny(2), insize=32, center_crop=center_crop)
    graph = Graph()
    prepared = _prepared(graph, model, Value(graph, "image"))
    built = graph.model({"image": [3, "h", "w"]}, {"x": (prepared, np.float32, [3, 32, 32])})
    session = onnxruntime.InferenceSession(built.SerializeToString())
    for size in ((1, 1), (20, 27), (32, 32), (21, 300), (64, 128), (333, 211)):
        pixels = np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)
        (theirs,) = session.run(None, {"image": pixels.transpose(2, 0, 1).astype("f")})
        ours = model.prepare(LabelledScene(Sample(pixels))).image
        np.testing.assert_allclose(theirs.transpose(1, 2, 0), ours, atol=1, err_msg=str(size))


def test_a_users_examples_get_scores_by_class_and_a_report(cli):
    train(
        "run", *own_data(1), "data.valid={type: mine.py:examples, label: 2}", "data.overlap=allow"
    )
    scores = json.loads(cli("eval", "run", "--json").out)
    assert [own["images"] for own in scores["label_classes"].values()] == [0, 0, 6]
    assert scores["loss"] == pytest.approx(logged("run", "validation/main/loss")[-1])
    assert table_after("Confusion matrix", "run/report.html")[-1][0] == "c"


@pytest.mark.parametrize("multi_label", [False, True])
def test_the_loss_is_chainers_with_smoothing_towards_all_answers(multi_label, device):
    model = Classifier(3, Tiny(2), insize=32, multi_label=multi_label)
    model.fc.W.array *= 100
    images = np.random.default_rng(0).integers(255, size=(4, 32, 32, 3)).astype(np.uint8)
    labels = np.array([0, 2, 1, 2])
    chain = ClassifierTrainChain(model, 0.2).to_device(device)
    loss = chain(*chain.converter(list(zip(images, np.eye(3, dtype="f")[labels]))))
    loss.backward()
    if multi_label:
        plain, answers = (
            chainer.functions.sigmoid_cross_entropy,
            [np.full((4, 3), i) for i in (0, 1)],
        )
        labels = np.eye(3, dtype=int)[labels]
    else:
        plain, answers = chainer.functions.softmax_cross_entropy, [np.full(4, i) for i in range(3)]
    logits = chainer.backends.cuda.to_cpu(chain.y)
    even = np.mean([plain(logits, answer).array for answer in answers])
    assert float(loss.array) == pytest.approx(0.8 * plain(logits, labels).array + 0.2 * even, 1e-5)


def test_mixup_weighs_labels_as_it_weighs_pixels():
    batch = first_batch("data.augment=[{type: MixUp, alpha: 1, probability: 1}]")
    for image, target in batch:
        np.testing.assert_allclose(
            image.mean(axis=(0, 1)) - 24.5, target @ list(COLOURS.values()), atol=3
        )
    assert any(0.1 < target.max() < 0.9 for _, target in batch)


def own_data(label):
    write("mine.py", OWN)
    return f"data.train={{type: mine.py:examples, label: {label}}}", "data.classes=[a, b, c]"


@pytest.mark.parametrize(("label", "target"), [(1, [0, 1, 0]), ([0.25, 0, 0.75], [0.25, 0, 0.75])])
def test_a_users_labels_and_transforms(label, target):
    augment = (
        "data.augment=[{type: RandomFlip}, {type: mine.py:brighten}, {type: RandomResizedCrop}]"
    )
    image, found = first_batch(*own_data(label), augment)[0]
    assert found.tolist() == target and image.shape == (32, 32, 3) and (image == 15).all()


@pytest.mark.parametrize("label", [3, -1, 0.5, [1, 0], [0, 2, 0], [1, 1, 0], "a"])
def test_a_label_that_could_be_misread_is_refused(label):
    with pytest.raises(UserError, match=r"\[\d\]: (a label must|.* set model.multi_label)"):
        first_batch(*own_data(label))


def test_mistakes_are_named_before_training():
    write_photos("all/train")
    write_photos("all/val")
    for settings, message in (
        (SHAPES, r"data\.train: \d images have several classes"),
        (["data.train.root=all"], r"holds splits \(train, val\)"),
        (["data.train.root=photos/red"], "no folders with images"),
        (["data.augment=[{type: Mosaic}]"], "Mosaic cannot mix"),
        (["extensions.validation={type: DetectionVOCEvaluator}"], "score this Classifier with"),
        (["tiles=32"], "sees whole images"),
        (["train_chain={type: SSDTrainChain}"], "needs ClassifierTrainChain"),
        (["model.multi_label=true", "extensions.validation.scores=[top_k]"], "top_k needs"),
        ([own_data(0)[0]], "list them as data.classes"),
    ):
        with pytest.raises(UserError, match=message):
            build(*settings)


def test_the_centre_crop_is_a_resize_of_the_short_side_and_a_crop():
    y, x = np.indices((128, 192))
    pixels = np.dstack([y, x, x]).astype(np.uint8)
    model = Classifier(2, Tiny(2), insize=56, center_crop=0.875)
    expected = np.asarray(Image.fromarray(pixels).resize((96, 64)))[4:60, 20:76]
    np.testing.assert_allclose(model.prepare(LabelledScene(Sample(pixels))).image, expected, atol=1)


@given(st.integers(1, 300), st.integers(1, 300), st.integers(0, 99))
def test_a_random_resized_crop_keeps_to_its_limits(height, width, seed):
    scene = LabelledScene(Sample(np.zeros((height, width, 3), np.uint8)))
    RandomResizedCrop(0.3, 0.6).apply(scene, np.random.default_rng(seed))
    h, w = scene.size
    assert 0 < h <= height and 0 < w <= width and scene.render((4, 4)).image.shape == (4, 4, 3)
    assert (w + 0.5) / (h - 0.5) >= 0.75 and (w - 0.5) / (h + 0.5) <= 1.333
    if 0.75 < height / width < 1.333:
        assert (h + 1) * (w + 1) >= 0.3 * height * width and (h - 1) * (
            w - 1
        ) <= 0.6 * height * width
