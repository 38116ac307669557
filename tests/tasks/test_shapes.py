"""The tasks that give boxes a shape, from the config to the written dataset."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pycocotools.mask
import pytest
from PIL import Image

from chainer_det import data, load_detector
from chainer_det.data import Shapes
from chainer_det.errors import UserError
from chainer_det.inference.result import ObjectMasks
from chainer_det.structures.corners import Corners
from chainer_det.structures.outlines import Outlines
from tests import support
from tests.inference.sinks.test_datasets import IMPORTERS
from tests.support import SHAPE_TASKS, arrays, build, experiment, train, write

QUIET = ["extensions=null", "stop=[1,iteration]"]


@pytest.fixture(scope="module", params=SHAPE_TASKS)
def trained(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        experiment(request.param)
        train("run", *QUIET, "model.max_detections=6", "optimizer={type: Adam, lr: 0.02}")
        Image.fromarray(Shapes(size=96).pixels(0)[:80]).save("a.png")
    return folder


@pytest.fixture
def detector(trained, monkeypatch):
    monkeypatch.chdir(trained)
    return load_detector("run", device="cpu")


def attribute_of(detector):
    return detector.tasks[1].name.replace("rotated_boxes", "corners")


def assert_same_shapes(ours, theirs, size):
    if isinstance(ours, Outlines):
        first, second = (np.asarray(ObjectMasks(own, size)) for own in (ours, theirs))
        assert first.any(axis=(1, 2)).all() and (first == second).all()
        return
    if isinstance(ours, Corners):  # A box may start at any corner.
        gaps = np.abs(ours.points[:, :, None] - theirs.points[:, None]).max(axis=3)
        assert gaps.min(axis=2).max() < 0.02
        return
    theirs, is_sure = theirs.named(ours.names), ours.visibility >= 0.5
    assert is_sure.any() and ((theirs.visibility > 0) == is_sure).all()
    np.testing.assert_allclose(theirs.points[is_sure], ours.points[is_sure], atol=0.01)


@pytest.mark.parametrize("kind", ["coco", "yolo", "labelme"])
def test_a_written_dataset_reads_back(detector, cli, kind):
    cli("predict", "run", "a.png", "--out", kind, "--format", kind, "--threshold", 0)
    task, found = detector.tasks[1], detector.detect("a.png", threshold=0).instances
    reader, *places = {
        "coco": (data.COCO, *Path("coco/annotations").glob("*.json"), "coco/images"),
        "yolo": (data.YOLO, "yolo/data.yaml"),
        "labelme": (data.LabelMe, "labelme/images"),
    }[kind]
    dataset = reader(*places, fields=task.fields, repeated_boxes="keep")
    task.check(dataset, "data.train")
    record = dataset.record(0)
    assert len(record.bbox) == len(found) > 2
    assert_same_shapes(found.fields[task.field], record.fields[task.field], (80, 96))

    if task.field == "outlines":
        rows = json.loads(Path(kind, "detections.json").read_text())
        decoded = pycocotools.mask.decode([row["segmentation"] for row in rows])
        assert (decoded.transpose(2, 0, 1) == ObjectMasks(found.fields["outlines"], (80, 96))).all()

    if kind != "labelme":  # A run of boxes on that data names the task that would learn it.
        settings = ["task=null", "stop=[1,minute]", f"data={{train: {kind}, valid: null}}"]
        name = task.name if kind == "yolo" else task.name.replace("rotated_boxes", "instance_masks")
        assert f"task={name}" in cli("check", "exp.yaml", QUIET[0], *settings).all


@pytest.mark.skipif(not IMPORTERS.exists(), reason="`make test` installs Datumaro and supervision")
def test_datumaro_and_supervision_read_the_same_shapes(detector, cli):
    for kind in ("coco", "yolo", "labelme"):
        cli("predict", "run", "a.png", "--out", kind, "--format", kind, "--threshold", 0)
    script, name = Path(__file__).with_name("import_elsewhere.py"), detector.tasks[1].name
    subprocess.run([IMPORTERS, "-I", script, name], check=True)
    ours = np.asarray(getattr(detector.detect("a.png", threshold=0), attribute_of(detector)))
    for kind, theirs in arrays("elsewhere.npz").items():
        assert len(theirs) == len(ours), kind
        # The objects may come in another order.
        if name == "instance_masks":  # supervision also fills the pixels on a polygon's edges.
            common, either = (
                op(ours[:, None], theirs).sum(axis=(2, 3)) for op in (np.logical_and, np.logical_or)
            )
            assert (common / either).max(axis=1).min() >= (1 if kind == "coco" else 0.6), kind
        else:
            is_sure = (ours[..., 2:] >= 0.5).all(axis=2, keepdims=True)
            gaps = np.abs(theirs[:, None] - ours[..., :2]) * is_sure
            assert is_sure.any() and gaps.max(axis=(2, 3)).min(axis=0).max() < 0.01, kind


def test_a_format_without_shapes_says_so(detector, cli):
    said = cli("predict", "run", "a.png", "--out", "voc", "--format", "voc", "--threshold", 0)
    assert f"cannot hold {detector.tasks[1].noun}" in said.err
    assert len(data.VOC("voc", repeated_boxes="keep").record(0).bbox) > 2


def test_results_can_be_empty_indexed_tiled_and_drawn(detector):
    name = attribute_of(detector)
    result = detector.detect("a.png", threshold=0)
    shapes = np.asarray(getattr(result, name))
    assert len(shapes) == len(result) and len(json.loads(json.dumps(result.to_rows()))) > 2
    np.testing.assert_array_equal(getattr(result[1:3], name), shapes[1:3])
    nothing = detector.detect("a.png", threshold=1)
    assert np.shape(getattr(nothing, name)) == (0, *shapes.shape[1:])
    assert (np.asarray(nothing.draw()) == result.image).all()
    boxes = detector.tasks[0].draw(result.image, result.prediction, result.label_names, False)
    assert (np.asarray(result.draw()) != np.asarray(boxes)).any()
    tiled = load_detector("run", tile=64).detect("a.png", threshold=0)
    assert len(getattr(tiled, name)) == len(tiled) > len(result)


def test_the_report_has_its_scores_and_shapes(detector, cli):
    task, scores = detector.tasks[1], json.loads(cli("eval", "run", "--json").out)
    assert all(0 <= scores[key] <= 1 for key in task.titles)
    table = support.table_after(task.name.replace("_", " ").capitalize(), "run/report.html")
    assert table[-1][-1] == f"{scores[task.main_score]:.3f}"
    assert '<path d="M' in Path("run/report.html").read_text().split('id="worst"')[1]


def test_an_export_gives_the_shapes_or_nothing(detector, cli):
    cli("export", "run", "--out", "model.onnx")
    exported, name = load_detector("model.onnx"), attribute_of(detector)
    ours, theirs = (getattr(d.detect("a.png", threshold=0), name) for d in (detector, exported))
    if name == "instance_masks":  # This model's are speckled, and the export's grid blurs that.
        assert (ours[0] & theirs[0]).sum() > 0.7 * (ours[0] | theirs[0]).sum()
    else:
        np.testing.assert_allclose(theirs[0], ours[0], atol=0.5)
    assert len(getattr(exported.detect("a.png", threshold=1), name)) == 0


def test_its_weights_say_their_task_to_a_config_without_it(detector):
    experiment("anchor_free", "plain.yaml")
    assert load_detector("plain.yaml", "run/model.npz").tasks[1].name == detector.tasks[1].name


def test_a_run_of_boxes_starts_each_task_and_cannot_be_resumed_as_one():
    experiment("anchor_free")
    train("boxes", *QUIET)
    old = arrays("boxes/model.npz")
    assert not any("shapes" in name for name in old)
    for task in SHAPE_TASKS:
        trainer = build(*QUIET, f"task={task}", "weights=boxes", f"out={task}")
        model = trainer.updater.get_optimizer("main").target.model
        np.testing.assert_array_equal(model.head.boxes.W.array, old["head/boxes/W"])
    with pytest.raises(UserError, match=f"task: boxes -> {task}"):
        build(*QUIET, f"task={task}", "out=boxes", resume="latest")


@pytest.mark.parametrize("task", SHAPE_TASKS)
def test_what_cannot_be_learned_is_refused(task):
    experiment(task)
    only_stars = [*QUIET, "data.classes=[star]"]
    support.blank_image("a.png")
    write("a.csv", "a.png,5,5,30,40,star\n")
    for split in ("train", "valid"):
        with pytest.raises(UserError, match=f"data.{split}: task={task} needs"):
            build(*only_stars, f"data.{split}={{type: CSV, annotations: a.csv}}", "out=run")
    with pytest.raises(UserError, match=f"SSD has no head for {task}"):
        build(*QUIET, f"model={support.MODELS['ssd']}", "out=run")
    write("mine.py", "def keep():\n    return lambda example: example\n")
    with pytest.raises(UserError, match="are lost in data"):
        train("run", *QUIET, "data.augment=[{type: mine.py:keep}]")


def test_upright_boxes_are_not_taken_for_rotated_ones():
    experiment("rotated_boxes")
    support.blank_image("voc/a.png")
    box = "<bndbox><xmin>5</xmin><ymin>5</ymin><xmax>30</xmax><ymax>40</ymax></bndbox>"
    write("voc/a.xml", f"<annotation><object><name>car</name>{box}</object></annotation>")
    with pytest.raises(UserError, match="needs rotated boxes"):
        build(*QUIET, "data.train={type: VOC, root: voc}", "data.valid=null", "out=run")


def test_keypoints_of_unknown_sides_are_not_flipped_and_other_points_are_refused(cli):
    experiment("keypoints")
    for name, points in (("a", "[head, tail]"), ("b", "[tip, end]")):
        support.blank_image(f"{name}/images/{name}.png")
        write(f"{name}/labels/{name}.txt", "0 .5 .5 .4 .4 .4 .4 2 .6 .6 1\n")
        text = f"train: images\nnames: [fish]\nkpt_shape: [2, 3]\nkpt_names: {points}\n"
        write(f"{name}/data.yaml", text)
    first, second = (f"{{type: YOLO, data: {name}/data.yaml}}" for name in "ab")
    settings = [*QUIET, f"data.train={first}", "data.valid=null"]
    assert "not flipped" in cli("train", "exp.yaml", *settings, "out=run").all
    assert "validation keypoint AP50: " in cli("train", "exp.yaml", QUIET[1], "out=scored").out
    assert "keypoints are tip, end" in cli("eval", "run", f"data.valid={second}", status=2).err
    with pytest.raises(UserError, match="one value for each of head, tail"):
        build(*settings, "model.keypoints={sigmas: [0.1]}", "out=other")
