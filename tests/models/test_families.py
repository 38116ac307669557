"""What every registered family must do. A new family or head is tested without an edit here."""

import ast
import json
import re
from pathlib import Path

import chainer
import numpy as np
import onnx
import onnxruntime
import pytest
from chainercv.utils import assert_is_detection_link

from chainer_det import evaluate, export, load_detector
from chainer_det.data import Shapes
from chainer_det.models.detector_model import DetectorModel
from chainer_det.models.train_chain import TrainChain
from chainer_det.registry import FAMILIES, family_of
from chainer_det.structures.threshold import Threshold
from chainer_det.tasks.boxes import BOXES
from tests import support
from tests.inference.test_export import IMAGE, assert_same_answers, assert_same_detections
from tests.support import ALL_MODELS, ROOT, arrays, build, logged, needs_mpi, train, write

SETTINGS = ["stop=[4,iteration]", "optimizer.lr=1e-3"]


def write_project(family):
    # Of several shapes, so that padding matters, and with an image that has no box.
    shapes = f"{{type: Shapes, length: 7,{support.masks_for(family)} size: 64}}"
    support.experiment(family, "small.yaml")
    write(
        "exp.yaml",
        f"extends: small.yaml\ndata: {{train: [{shapes}, {{type: CSV, annotations: a.csv}}]}}",
    )
    for i, width in enumerate((64, 40, 90, 70)):
        support.blank_image(f"{i}.png", width, 50)
    write("a.csv", "".join(f"{i}.png,5,5,30,40,star\n" for i in range(3)) + "3.png,,,,,\n")


@pytest.fixture(scope="module", params=[*ALL_MODELS, *support.SHAPE_TASKS])
def trained(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        write_project(request.param)
        train("run", *SETTINGS)
    return folder


@pytest.fixture
def project(trained, monkeypatch):
    monkeypatch.chdir(trained)


def assert_predicts(model, n_classes):
    with chainer.using_config("train", False):
        (found,) = model.detect([IMAGE.transpose(1, 2, 0)])
    assert all(getattr(found, task.member) is not None for task in model.tasks)
    if BOXES in model.tasks:
        assert_is_detection_link(model, n_classes)
    else:
        assert found.image_labels.shape == (n_classes,) and not found.instances


def test_it_declares_its_parts_and_predicts_as_chainercv_does(project):
    chain = build(*SETTINGS, "out=unused").updater.get_optimizer("main").target
    assert isinstance(chain, TrainChain) and isinstance(chain.model, DetectorModel)
    assert {type(task) for task in chain.model.tasks} <= set(family_of(chain.model).tasks)
    assert_predicts(chain.model, len(Shapes.label_names))
    names, layout = arrays("run/model.npz"), chain.model.weight_layout
    assert any(name.startswith(layout.backbone) for name in names)
    assert any(map(layout.class_rows_of, names))


def test_it_learns(project, device):
    one_batch = ["data.train.length=2", "data.batch_size=2"]
    settings = ["data.augment=[]", "optimizer={type: Adam, lr: 0.01}", "extensions=null"]
    place = "cpu" if device.xp is np else 0
    log = "extensions={log: {type: LogReport, trigger: [5, iteration]}}"
    train(
        f"on_{place}",
        *one_batch,
        *settings,
        log,
        "stop=[25,iteration]",
        f"device={place}",
        config="small.yaml",
    )
    losses = logged(f"on_{place}", "main/loss")
    assert losses[-1] < 0.8 * losses[0]
    if of_shapes := logged(f"on_{place}", "main/loss/shape"):
        assert of_shapes[-1] < 0.8 * of_shapes[0]


def test_it_resumes_bit_for_bit(project):
    train("resumed", *SETTINGS, resume="run/snapshot_iter_1")
    support.assert_same_run("run", "resumed")


@needs_mpi
def test_two_ranks_agree_with_one(project):
    support.run_tool("train", "exp.yaml", *SETTINGS, "out=two", ranks=2)
    support.assert_same_arrays(arrays("run/model.npz"), arrays("two/model.npz"), 2e-4)
    np.testing.assert_allclose(logged("two", "main/loss"), logged("run", "main/loss"), 1e-3)


def test_its_weights_serve_other_classes(project):
    old = load_detector("run")
    trainer = build(
        *SETTINGS, "out=other", "weights=run", f"data.classes={list(old.label_names[::-1])}"
    )
    new = trainer.updater.get_optimizer("main").target.model
    old.use_preset("evaluate")
    old.score_thresh = new.score_thresh = 0.001
    with chainer.using_config("train", False):
        (_, (label,), (score,)), (_, (new_label,), (new_score,)) = (
            m.predict([IMAGE]) for m in (old, new)
        )
    best = np.argsort(-score)[:5]
    assert len(best) == 5
    for i in best:
        assert np.abs(new_score[new_label == 4 - label[i]] - score[i]).min() < 1e-5
    fewer = build(*SETTINGS, "out=fewer", "weights=run", "data.classes=[star,circle]")
    assert_predicts(fewer.updater.get_optimizer("main").target.model, 2)


def test_its_export_predicts_the_same(project, cli):
    cli("export", "run", "--out", "model.onnx", "--threshold", 0.001)
    detector = load_detector("run")
    detector.use_preset("evaluate")
    detector.score_thresh = 0.001
    assert_same_detections(onnxruntime.InferenceSession("model.onnx"), detector, 0.97)
    pixels = IMAGE.transpose(1, 2, 0)
    ours, theirs = (
        own.find([pixels], Threshold(0.001))[0] for own in (detector, load_detector("model.onnx"))
    )
    assert_same_answers(ours, theirs)


@pytest.mark.parametrize("trained", ALL_MODELS, indirect=True)
def test_its_export_in_8_bits_scores_as_printed(project, cli):
    figures = export("run", "int8.onnx", int8=True).figures
    assert "QuantizeLinear" in {node.op_type for node in onnx.load("int8.onnx").graph.node}
    for name, source in (("float32", "run"), ("int8", "int8.onnx")):
        scores = evaluate(source)
        titles = (pair for task in load_detector(source).tasks for pair in task.titles.items())
        expected = {title: scores[key] for key, title in titles if key in scores}
        printed = dict(list(figures[name].items())[3:])
        assert printed == pytest.approx(expected, abs=0.02 * (source == "run"))


def test_it_is_checked_and_scored(project, cli):
    assert "can be trained on" in cli("check", "exp.yaml", *SETTINGS, "--preview", "preview").out
    scores = json.loads(cli("eval", "run", "--json").out)
    assert scores["images"] == 3 and 0 <= scores[load_detector("run").tasks[0].main_score] <= 1
    for key, value in support.read_log("run")[-1].items():
        if (name := key.removeprefix("validation/main/")) in ("map", "loss") or "_ap" in name:
            assert scores[name] == pytest.approx(value)
    assert Path("preview/000000_augmented.png").exists() and Path("run/report.html").exists()


def test_only_the_models_and_the_registry_name_a_family():
    names = "|".join([*ALL_MODELS, *(name for family in FAMILIES for name in family.models)])
    allowed = ("models", "registry.py", "config/legacy")
    for file in (ROOT / "chainer_det").rglob("*.py"):
        if not str(file.relative_to(ROOT / "chainer_det")).startswith(allowed):
            for node in ast.walk(ast.parse(file.read_text())):
                if isinstance(node, ast.ImportFrom) and "chainer_det.models" in (node.module or ""):
                    assert not re.search(rf"\b({names})\b", ast.unparse(node)), file
                elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                    # `yolo` is a label format too.
                    assert node.value == "yolo" or not re.fullmatch(names, node.value), file
