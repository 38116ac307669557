"""The full networks against ChainerCV's, and their weight files."""

import os
import struct
from pathlib import Path

import chainer
import numpy as np
import onnxruntime
import pytest
from chainercv.links import Conv2DBNActiv
from chainercv.links.model import yolo

from chainer_det.data import Shapes
from chainer_det.errors import UserError
from chainer_det.inference.export import build_onnx
from chainer_det.kernels.plug import use_kernels
from chainer_det.models.weights.npz import arrays_of
from chainer_det.models.yolo import network
from chainer_det.models.yolo.network import YOLOv2, YOLOv3
from chainer_det.runs.provenance import Provenance, write_weights
from tests.inference.test_export import IMAGE, assert_same_detections
from tests.support import assert_same_run, train

# The floats in the published files: for 20 classes, and of the backbone.
N_FLOATS = {YOLOv2: (50_676_061, 19_831_776), YOLOv3: (61_678_657, 40_620_640)}
HEADER = struct.pack("<iiiq", 0, 2, 0, 32_013_312)
OLD_HEADER = struct.pack("<iiii", 0, 1, 0, 0)


@pytest.fixture(scope="module", params=N_FLOATS)
def model(request):
    with pytest.MonkeyPatch.context() as patch, use_kernels("fast"):
        # Drawing 60 million numbers would take seconds.
        patch.setattr(chainer.initializers.LeCunNormal, "__call__", lambda _, W: W.fill(1e-4))
        return request.param(20, insize=64)


def sparse_file(n_floats, values=(), header=HEADER, path=Path("a.weights")):
    """Zeros, but for `values`, which are lists by their position."""
    with path.open("wb") as file:
        file.write(header)
        for position, floats in dict(values).items():
            file.seek(len(header) + 4 * position)
            file.write(np.array(floats, "<f4").tobytes())
    os.truncate(path, len(header) + int(4 * n_floats))
    return path


@pytest.fixture
def narrow(monkeypatch):
    """ChainerCV's extractors with a sixteenth of their channels."""

    def unit(n_out, *args, **kwargs):
        return Conv2DBNActiv(n_out // 16, *args, **kwargs)

    for module in (yolo.yolo_v2, yolo.yolo_v3, network):
        monkeypatch.setattr(module, "Conv2DBNActiv", unit)
    np.random.seed(0)
    with use_kernels("fast"):
        yield


def with_varied_scores(model):
    """Batch norm gets the statistics of a real image, and the best 100 scores pass."""
    for norm in (link for link in model.links() if hasattr(link, "avg_var")):
        norm.decay = 0
    for name, param in model.subnet.namedparams():  # Unlike ChainerCV, we cap a box's size.
        param.array *= 0.3 if name.endswith("/W") else 1
    with chainer.no_backprop_mode():
        model(model.batch_of([Shapes("a", 1, 160).pixels(0)]))
    model.score_thresh = 0
    model.score_thresh = float(np.sort(model.predict([IMAGE])[2][0])[-101:-99].mean())
    return model


@pytest.mark.parametrize("kind", N_FLOATS)
def test_chainercv_finds_the_same_with_our_weights(kind, narrow):
    ours, theirs = with_varied_scores(kind(3)), getattr(yolo, kind.__name__)(3)
    chainer.serializers.NpzDeserializer(arrays_of(ours)).load(theirs)
    theirs.score_thresh, ours.max_detections = ours.score_thresh, None
    image = Shapes("a", 1, 416)[0][0][:, 8:-8]
    (bbox, label, score), expected = (next(zip(*m.predict([image]))) for m in (ours, theirs))
    clipped = expected[0].clip(0, [400, 416, 400, 416])
    rows = np.flatnonzero((clipped[:, 2:] > clipped[:, :2]).all(axis=1))
    assert len(label) > 5 and label.tolist() == expected[1][rows].tolist()
    # Boxes whose scores differ only by rounding may come in either order.
    apart = abs(bbox[:, None] - clipped[rows]).max(axis=2) + 1e3 * (label[:, None] != label)
    order = apart.argmin(axis=1)
    assert sorted(order) == list(range(len(rows)))
    rows = rows[order]
    np.testing.assert_allclose(score, expected[2][rows], 1e-3)
    np.testing.assert_allclose(bbox, clipped[rows], atol=0.1)


@pytest.mark.parametrize("kind", N_FLOATS)
def test_they_are_exported(kind, narrow):
    model = with_varied_scores(kind(3, insize=(160, 192)))
    session = onnxruntime.InferenceSession(build_onnx(model).SerializeToString())
    assert_same_detections(session, model, 0.95)


def test_v2_resumes_across_the_end_of_its_prior_and_a_change_of_size(narrow):
    chain = "{type: YOLOv2TrainChain, prior_iterations: 2, sizes: [32, 64, 96], largest_from: 2}"
    settings = ["model={type: YOLOv2, insize: 64}", f"train_chain={chain}", "stop=[3,iteration]"]
    train("run", *settings)
    train("resumed", *settings, resume="run/snapshot_iter_1")
    assert_same_run("run", "resumed")


def test_a_whole_file_is_read_in_darknets_order(model):
    n_floats, v2 = N_FLOATS[type(model)][0], isinstance(model, YOLOv2)
    name, n_out, n_in = ("subnet/", 125, 1024) if v2 else ("subnet/2/1/", 75, 256)
    last_bias = n_floats - n_out * (n_in + 1)
    values = {0: [1], 32: [2], 64: [3], 96: [1e-5], 129: [5], last_bias + 25: range(1, 8)}
    values[last_bias + n_out] = [8]
    if not v2:  # After the backbone, the first head: three pairs of units, and its output layer.
        values[N_FLOATS[YOLOv3][1] + 3 * (1024 * 512 * 10 + 4 * 1536) + 4] = [9]
    model.load_pretrained(sparse_file(n_floats, values))
    arrays = arrays_of(model)
    first = [arrays[f"extractor/0/bn/{key}"][0] for key in ("beta", "gamma", "avg_mean", "avg_var")]
    # Gamma makes up for Darknet's smaller epsilon.
    assert first == pytest.approx([1, 2 * 1.5**0.5, 3, 1e-5])
    assert arrays["extractor/0/conv/W"][0, 0, 0, 1] == 5 and arrays[name + "W"][1, 0] == 8
    assert arrays[name + "b"][25:32].tolist() == [2, 1, 4, 3, 5, 6, 7]
    assert v2 or arrays["subnet/0/1/b"][4] == 9


def test_a_backbone_file_with_the_old_header_leaves_the_rest(model):
    n_floats = N_FLOATS[type(model)][1]
    names = ("17", "18") if isinstance(model, YOLOv2) else ("28/1", "29")
    last, after = (arrays_of(model)[f"extractor/{name}/conv/W"] for name in names)
    after.fill(3)
    model.load_pretrained(sparse_file(n_floats, {n_floats - 1: [7]}, OLD_HEADER, Path("a.conv.23")))
    assert last.flat[-1] == 7 and (after == 3).all()


def test_other_files_are_refused_by_name_and_change_nothing(model):
    whole, backbone = N_FLOATS[type(model)]
    model.extractor[0].conv.W.array.fill(3)
    each_class = 5 * 1025 if isinstance(model, YOLOv2) else 3 * (1025 + 513 + 257)
    for n_floats, values, cause in [
        (whole - 1, {}, "truncated"),
        (backbone - 0.25, {}, "truncated"),
        (-5, {}, "has 0 bytes"),
        (whole + 1, {}, "too long"),
        (whole + 60 * each_class, {}, "for 80 classes"),
        (whole, {2000: [np.nan]}, "non-finite values, in extractor/1"),
        (whole, {96: [-1]}, "negative variance"),
    ]:
        with pytest.raises(UserError, match=rf"a\.weights .*{cause}"):
            model.load_pretrained(sparse_file(n_floats, values))
    assert (model.extractor[0].conv.W.array == 3).all()
    with pytest.raises(UserError, match="not a file or a known name"):
        model.check_pretrained("imagenet")


def test_an_npz_file_gives_its_rows_to_the_classes_of_the_same_name(narrow):
    arrays, model = arrays_of(YOLOv2(2)), YOLOv2(20)
    write_weights(
        Path("a.npz"), arrays | {"subnet/b": np.arange(35, dtype="f")}, Provenance(["a", "b"])
    )
    model.load_pretrained("a.npz", ["b", *map(str, range(19))])
    assert model.subnet.b.array[25:32].tolist() == [7, 8, 9, 10, 11, 13, 0]


def test_reorg_is_darknets_and_not_space_to_depth():
    x = np.arange(64, dtype="f").reshape(1, 4, 4, 4)
    assert yolo.yolo_v2._reorg(x).array.ravel()[:8].tolist() == [0, 2, 4, 6, 16, 18, 20, 22]
