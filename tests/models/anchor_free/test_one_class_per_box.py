import numpy as np
import onnxruntime
import pytest
from chainercv.utils import bbox_iou
from hypothesis import given
from hypothesis import strategies as st

from chainer_det import load_config, load_detector
from chainer_det.builder.resolving import resolve
from chainer_det.data import Shapes
from chainer_det.errors import UserError
from chainer_det.models.decoding import with_one_class_each
from chainer_det.runtime.world import Alone
from chainer_det.structures.instances import Instances
from tests.support import blank_image, experiment, train, write

PIXELS = Shapes("one class", 1, 64).pixels(0)


def sharing(bbox, label):
    """Returns the pairs of labels that have nearly the same box."""
    pairs = np.argwhere(bbox_iou(bbox, bbox) > 0.801)
    return {(a, b) for a, b in np.asarray(label)[pairs].tolist() if a < b}


@given(st.integers(0, 999), st.integers(0, 30))
def test_only_a_box_with_a_surer_rival_goes(seed, n):
    rng = np.random.default_rng(seed)
    bbox = np.float32(rng.uniform(0, 6, (n, 4)) + np.array([0, 0, 20, 20]))
    label, score = rng.integers(3, size=n), rng.random(n)
    found = Instances(bbox, label, score=score)
    rivals = (label[:, None] != label) & (label[:, None] + label != 1) & (score[:, None] < score)
    goes = (rivals & (bbox_iou(bbox, bbox) >= 0.8)).any(axis=1)
    assert with_one_class_each(found, [(1, 0)]).score.tolist() == score[~goes].tolist()
    assert len(with_one_class_each(found, None)) == n


@pytest.mark.parametrize(
    ("n_shared", "expected"), [(0, True), (1, True), (9, [["rider", "person"]])]
)
def test_auto_exempts_the_classes_that_are_often_labelled_on_one_box(n_shared, expected):
    rows = []
    for i in range(60):
        name, left = blank_image(f"{i}.png"), 11 if i < n_shared else 50
        rows += [f"{name},10,10,40,40,person", f"{name},{left},10,{left + 30},40,rider"]
        rows += [f"{name},10,10,40,70,horse"]
    write("a.csv", "\n".join(rows))
    config = load_config("finetune", ["data.train=a.csv", "data.classes=[rider,horse,person]"])
    assert resolve(config, Alone()).config["model"]["one_class_per_box"] == expected


def test_the_run_its_tiles_and_its_export_keep_one_class_but_for_the_exempt(cli):
    first, second = Shapes.label_names[:2]
    short = ("stop=[1,iteration]", "extensions=null", "data.valid=null")
    experiment("anchor_free")
    train("all", "model.one_class_per_box=false", *short)
    found = load_detector("all").detect(PIXELS, 0)
    assert len(sharing(found.xyxy, found.labels)) > 1
    train("run", f"model.one_class_per_box=[[{second},{first}]]", *short)
    cli("export", "run", "--out=model.onnx", "--threshold=0")
    image = {"image": PIXELS.transpose(2, 0, 1).astype(np.float32)}
    assert sharing(*onnxruntime.InferenceSession("model.onnx").run(None, image)[:2]) == {(0, 1)}
    for source, tile in (("run", 0), ("run", 48), ("model.onnx", 48)):
        found = load_detector(source, tile=tile).detect(PIXELS, 0)
        assert sharing(found.xyxy, found.labels) == {(0, 1)}
    with pytest.raises(UserError, match=r"one_class_per_box: \[cat, dog\] must be two of"):
        train("bad", "model.one_class_per_box=[[cat,dog]]", *short)
