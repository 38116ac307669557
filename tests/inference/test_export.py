import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

from chainer_det import load_detector
from chainer_det.data import Shapes
from chainer_det.inference.export import build_onnx
from chainer_det.kernels.plug import use_kernels
from chainer_det.models.faster_rcnn.pyramid import FasterRCNNFPNResNet50
from chainer_det.models.faster_rcnn.vgg import FasterRCNNVGG16
from chainer_det.models.ssd.network import SSD300
from chainer_det.tasks.boxes import same_detections
from tests.support import classifier, experiment, train

IMAGE = np.ascontiguousarray(Shapes("export test", 1, 160)[0][0][:, :117])


def assert_same_detections(session, model, share=1.0):
    (ours,) = zip(*model.predict([IMAGE]))
    outputs = zip(session.get_outputs(), session.run(None, {"image": IMAGE}))
    outputs = {output.name: array for output, array in outputs}
    if "boxes" not in outputs:  # A classifier's.
        assert len(ours[1]) > 3 and outputs["labels"].tolist() == ours[1].tolist()
        return np.testing.assert_allclose(outputs["scores"], ours[2], atol=2e-3)
    theirs = [outputs[name] for name in ("boxes", "labels", "scores")]
    assert len(ours[0]) > 3 and len(theirs[0]) == pytest.approx(len(ours[0]), 1.001 - share)
    assert [array.dtype for array in theirs] == [np.float32, np.int32, np.float32]
    rows, other_rows = (np.column_stack([b / 100, c, s * 10]) for b, c, s in (ours, theirs))
    found = [np.abs(other_rows - row).max(axis=1).min() < 0.01 for row in rows]
    assert np.mean(found) >= share


def assert_same_answers(ours, theirs):
    """Compares two `Prediction`s, with their masks, classes and the shapes of their objects."""
    if ours.image_labels is not None:
        np.testing.assert_allclose(theirs.image_labels, ours.image_labels, atol=2e-3)
    if ours.class_mask is not None:
        assert np.mean(theirs.class_mask == ours.class_mask) > 0.98
    best, is_same = same_detections(ours.instances, theirs.instances)
    assert is_same.any(axis=1).sum() >= 0.9 * len(best)
    assert theirs.instances.fields.keys() == ours.instances.fields.keys()
    for row, twin in zip(*is_same.nonzero()):
        own, other = best[[row]].fields, theirs.instances[[twin]].fields
        for name in own.keys() & {"keypoints", "corners"}:
            np.testing.assert_allclose(other[name].points, own[name].points, atol=2)
        if "outlines" in own:
            a, b = (fields["outlines"].patch(0, IMAGE.shape[1:]) for fields in (own, other))
            assert a.common_area(b) >= 0.8 * max(a.area, b.area) - 4


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("ssd", ["model={pyramid_channels: 8, vote_thresh: 0.6, insize: 72, backbone: {type: ResNet18}}"]),
    ],
)  # fmt: skip
def test_the_file_predicts_what_the_run_does(cli, family, settings):
    experiment(family)
    train("run", "stop=[2,iteration]", "optimizer.lr=1e-3", "extensions=null", *settings)
    cli("export", "run", "--out", "model.onnx", "--threshold", 0.01)
    onnx.checker.check_model("model.onnx", full_check=True)
    names = [node.name for node in onnx.load("model.onnx").graph.node]
    assert all(names) and len(set(names)) == len(names)  # ONNX Runtime 1.20 needs this.
    session, detector = onnxruntime.InferenceSession("model.onnx"), load_detector("run")
    notes = session.get_modelmeta().custom_metadata_map
    assert json.loads(notes["label_names"]) == list(Shapes.label_names)
    detector.use_preset("evaluate")
    assert_same_detections(session, detector, 0.97)
    cli("export", "run", "--out", "strict.onnx", "--threshold", 1, "--size", "117x160")
    strict = onnxruntime.InferenceSession("strict.onnx")
    assert strict.get_inputs()[0].shape == [3, 117, 160]
    assert strict.run(None, {"image": IMAGE})[0].shape == (0, 4)


@pytest.mark.parametrize("kind", [SSD300, FasterRCNNVGG16, FasterRCNNFPNResNet50])
def test_chainercvs_models(kind):
    np.random.seed(0)
    with use_kernels("fast"):
        model = kind(2) if kind is SSD300 else kind(2, min_size=96, max_size=160)
        for name, param in model.namedparams():
            # Fifty layers without statistics would overflow.
            param.array *= 0.3 if name.endswith("conv3/bn/gamma") else 1
            param.array *= 0.02 if name.endswith("base/conv1/conv/W") else 1
        model.use_preset("evaluate")
        model.score_thresh = 0.5 if kind is SSD300 else model.score_thresh
        session = onnxruntime.InferenceSession(build_onnx(model).SerializeToString())
        assert_same_detections(session, model, 0.9)


@pytest.mark.parametrize(
    ("backbone", "message", "status"),
    [("OddBackbone", "Chainer's Sin, which cannot", 2), ("BareBackbone", "bare arrays", 1)],
)
def test_what_cannot_be_exported_is_named_and_no_file_is_left(cli, backbone, message, status):
    classifier("unused.yaml")
    train("run", "stop=[1,iteration]", f"model.backbone={{type: mine.py:{backbone}, width: 4}}")
    assert message in cli("export", "run", "--out", "model.onnx", status=status).err
    assert not Path("model.onnx").exists()
