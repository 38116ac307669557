import errno
import json
import pickle
import socket
from pathlib import Path
from unittest import mock

import chainer
import chainer.functions as F
import chainercv
import numpy as np
import pytest
import safetensors.numpy

from chainer_det.errors import UserError
from chainer_det.kernels.plug import use_kernels
from chainer_det.models.backbones.resnet import ResNet18, ResNet34, ResNet50
from chainer_det.models.backbones.tiny import Tiny
from chainer_det.models.faster_rcnn.pyramid import FasterRCNN, FasterRCNNFPNResNet50
from chainer_det.models.faster_rcnn.vgg import FasterRCNNVGG16
from chainer_det.models.ssd.network import SSD, SSD300
from chainer_det.models.weights import npz, pretrained
from chainer_det.models.weights.fitting import load_what_fits
from chainer_det.models.weights.layout import WeightLayout
from chainer_det.runs.provenance import Provenance, write_weights
from tests.support import classifier, train

MEAN, STD = (np.float32(v)[:, None, None] for v in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))


@pytest.fixture(autouse=True)
def fast_kernels():
    with use_kernels("fast"):
        yield


def noise(*shape):
    values = np.random.default_rng(sum(shape)).random(shape, "f") - 0.5
    return values * np.float32(np.sqrt(24 / np.prod(shape[1:])) if shape[1:] else 0.2)


def save_as_timm(weights, file):
    safetensors.numpy.save_file(weights, file)
    Path("config.json").write_text('{"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}')


def timm_resnet(depths):
    """Random weights under timm's names."""
    weights = {"fc.weight": noise(1000, 512)}

    def add(conv, norm, *shape):
        weights[f"{conv}.weight"] = noise(*shape)
        for shift, name in zip(
            (0.7, 0.1, -0.1, 1), ("weight", "bias", "running_mean", "running_var")
        ):
            weights[f"{norm}.{name}"] = noise(shape[0]) + shift

    add("conv1", "bn1", 64, 3, 7, 7)
    for layer, depth in enumerate(depths, 1):
        for block in range(depth):
            name, width, halves = f"layer{layer}.{block}", 32 << layer, layer > 1 and not block
            add(f"{name}.conv1", f"{name}.bn1", width, width >> halves, 3, 3)
            add(f"{name}.conv2", f"{name}.bn2", width, width, 3, 3)
            if halves:
                add(f"{name}.downsample.0", f"{name}.downsample.1", width, width // 2, 1, 1)
    return weights


@pytest.mark.parametrize("rescale", [False, True])
def test_an_imported_resnet_computes_what_timm_defines(rescale):
    w = timm_resnet((2, 2, 2, 2))
    w["layer2.0.conv1.weight"] *= 8
    w["layer2.0.bn1.running_var"] *= 64
    w["layer2.0.bn1.running_var"][0], w["layer2.0.bn1.weight"][0] = 0, 1e-4  # A dead channel.
    save_as_timm(w, "model.safetensors")
    model = SSD(
        1, ResNet18(frozen_bn=True, rescale_filters=rescale), "model.safetensors", insize=64
    )
    size = model.extractor.base.layer2[0].conv1.conv.W.array.std() / np.sqrt(2 / 576)
    assert size == pytest.approx(1 if rescale else 8, 0.02)
    img = np.random.default_rng(0).uniform(0, 255, (1, 3, 64, 64)).astype("f")

    def unit(x, conv, norm, stride=1):
        W, names = w[f"{conv}.weight"], ("weight", "bias", "running_mean", "running_var")
        h = F.convolution_2d(x, W, None, stride, W.shape[2] // 2)
        return F.fixed_batch_normalization(h, *(w[f"{norm}.{name}"] for name in names), 1e-5)

    h = F.max_pooling_2d(F.relu(unit((img / 255 - MEAN) / STD, "conv1", "bn1", 2)), 3, 2, 1, False)
    for name in (f"layer{layer}.{block}" for layer in (1, 2, 3, 4) for block in (0, 1)):
        halves = f"{name}.downsample.0.weight" in w
        skip = unit(h, f"{name}.downsample.0", f"{name}.downsample.1", 2) if halves else h
        h = F.relu(unit(h, f"{name}.conv1", f"{name}.bn1", 1 + halves))
        h = F.relu(unit(h, f"{name}.conv2", f"{name}.bn2") + skip)
    found = model.extractor.base(img - model.mean)[-1].array
    np.testing.assert_allclose(found, h.array, atol=1e-4 * h.array.max())


@pytest.mark.parametrize(
    ("backbone", "depths"),
    [(ResNet18, (3, 4, 6, 3)), (ResNet34, (2, 2, 2, 2)), (ResNet50, (3, 4, 6, 3))],
)
def test_the_weights_of_another_resnet_are_refused(backbone, depths):
    safetensors.numpy.save_file(timm_resnet(depths), "model.safetensors")
    with pytest.raises(UserError, match=f"is not a {backbone.__name__}"):
        FasterRCNN(1, backbone(), "model.safetensors", channels=8, hidden=8)


def test_timms_vgg16_is_converted():
    layers = dict(
        zip(
            (0, 2, 5, 7, 10, 12, 14, 17, 19, 21, 24, 26, 28),
            [64] * 2 + [128] * 2 + [256] * 3 + [512] * 6,
        )
    )
    shapes = {
        f"features.{i}": (n, before, 3, 3)
        for (i, n), before in zip(layers.items(), [3, *layers.values()])
    }
    shapes |= {"pre_logits.fc1": (4096, 512, 7, 7), "pre_logits.fc2": (4096, 4096, 1, 1)}
    w = {f"{name}.weight": noise(*shape) for name, shape in shapes.items()}
    w |= {f"{name}.bias": noise(shape[0]) for name, shape in shapes.items()}
    save_as_timm(w, "vgg.safetensors")
    img = np.random.default_rng(0).uniform(0, 255, (1, 3, 9, 9)).astype("f")
    expected = F.convolution_2d(
        (img / 255 - MEAN) / STD, w["features.0.weight"], w["features.0.bias"]
    )

    ssd = SSD300(1, "vgg.safetensors")
    found = ssd.extractor.conv1_1(img - ssd.mean)
    np.testing.assert_allclose(found.array[..., 1:-1, 1:-1], expected.array, atol=1e-4)
    assert (ssd.extractor.conv5_3.W.array == w["features.28.weight"]).all()
    assert ssd.extractor.conv6.W.array[2, 5, 1, 2] == w["pre_logits.fc1.weight"][8, 5, 3, 6]
    assert ssd.extractor.conv7.W.array[2, 5, 0, 0] == w["pre_logits.fc2.weight"][8, 20, 0, 0]

    model = FasterRCNNVGG16(1, "vgg.safetensors")
    found = model.extractor.conv1_1.conv(img - model.mean)
    np.testing.assert_allclose(found.array[..., 1:-1, 1:-1], expected.array, atol=1e-4)
    pooled = noise(1, 512, 7, 7)
    fc6 = F.convolution_2d(pooled, w["pre_logits.fc1.weight"], w["pre_logits.fc1.bias"])
    np.testing.assert_allclose(model.head.fc6(pooled).array, fc6.array[:, :, 0, 0], atol=1e-5)
    Path("vgg.safetensors").unlink()


def test_chainercvs_resnet_takes_its_own_imagenet_file_and_refuses_timms():
    classifier = chainercv.links.ResNet50(arch="he")
    classifier(np.ones((2, 3, 64, 64), "f"))
    chainer.serializers.save_npz("imagenet.npz", classifier, compression=False)
    with mock.patch("chainercv.utils.download_model", return_value="imagenet.npz") as download:
        model = FasterRCNNFPNResNet50(1, "imagenet")
    assert "resnet50_imagenet" in download.call_args.args[0]
    ours, theirs = model.extractor.base.res5.b2.conv3, classifier.res5.b2.conv3
    assert (ours.conv.W.array == theirs.conv.W.array).all()
    assert (ours.bn.avg_var == theirs.bn.avg_var).all()
    with pytest.raises(UserError, match="stride in another layer"):
        model.load_pretrained("timm/resnet50.a1_in1k")


def test_a_failed_download_says_how_to_supply_the_file():
    offline = OSError(errno.ENETUNREACH, "Network is unreachable")
    with (
        mock.patch("huggingface_hub.hf_hub_download", side_effect=offline),
        pytest.raises(
            UserError, match=r"resnet18.a1_in1k/resolve/491b427\w+/model.safetensors .*=PATH"
        ),
    ):
        SSD(1, ResNet18(), "imagenet", insize=64)
    with (
        mock.patch("chainercv.utils.download_model", side_effect=offline),
        pytest.raises(UserError, match=r"(?s)ssd_vgg16_imagenet.*set model.pretrained to its path"),
    ):
        SSD300(1, "imagenet")


def test_a_backbone_without_imagenet_weights_says_so():
    with pytest.raises(UserError, match="no ImageNet weights for Tiny"):
        SSD(1, Tiny(), "imagenet")


def test_a_shape_is_never_broadcast():
    layer = chainer.links.Linear(4, 5)
    before = layer.b.array.copy()
    fit = load_what_fits(
        layer, {"W": np.ones((5, 4), "f"), "b": np.ones(1, "f"), "c": np.ones(1)}, WeightLayout()
    )
    assert (layer.b.array == before).all() and (layer.W.array == 1).all()
    assert "b ((1,) for (5,))" in fit.describe() and "not in the model: c" in fit.describe()
    with pytest.raises(UserError, match="nothing in it fits"):
        load_what_fits(layer, {"W": np.ones((1, 4), "f"), "b": np.ones(5, "f")}, WeightLayout())


@pytest.mark.parametrize("family", ["ssd", "faster_rcnn"])
@pytest.mark.parametrize("new_names", [["C", "new", "a"], ["c", "b", "x", "a"]])
def test_head_rows_follow_their_class_names(family, new_names):
    def outputs(model):
        x = chainer.Variable(noise(1, 3, 64, 64))
        if family == "ssd":
            return [model(x)[1].array[0]]
        rois = model.bbox_head.distribute(np.float32([[0, 0, 30, 30]]), np.int32([0]))
        return [y.array for y in model.bbox_head(model.extractor(x), *rois)]

    def make(n):
        return (
            SSD(n, Tiny(4), insize=64)
            if family == "ssd"
            else FasterRCNN(n, Tiny(4), channels=8, hidden=8)
        )

    old, new = make(3), make(len(new_names))
    fit = load_what_fits(new, npz.arrays_of(old), new.weight_layout, ["a", "b", "c"], new_names)
    assert not fit.misshapen and "a" in fit.common_classes
    for before, after in zip(outputs(old), outputs(new)):
        np.testing.assert_allclose(after[:, [0, 1, -1]], before[:, [0, 3, 1]], atol=1e-5)


class Bomb:
    def __reduce__(self):
        return Path.touch, (Path("exploded"),)


def test_reading_never_runs_a_pickle():
    np.savez("mixed.npz", W=np.ones(2), bomb=np.array([Bomb()]), nothing=np.asarray(None))
    assert list(npz.read_npz(Path("mixed.npz"))) == ["W"]
    Path("pickled.npz").write_bytes(pickle.dumps(Bomb()))
    with pytest.raises(UserError, match="not an NPZ file"):
        npz.read_npz(Path("pickled.npz"))
    assert not Path("exploded").exists()


@pytest.mark.parametrize("backbone", [ResNet34, ResNet50])
def test_blocks_are_numbered_as_they_run_and_so_as_in_timm(backbone):
    network, order = backbone(), []
    paths = {id(link): path for path, link in network.namedlinks() if path.count("/") == 2}

    class Watch(chainer.LinkHook):
        def forward_preprocess(self, args):
            order.append(paths.get(id(args.link), ""))

    with Watch(), chainer.using_config("train", False):
        network(np.zeros((1, 3, 32, 32), "f"))
    assert [path for path in order if path.startswith("/layer")] == [
        f"/layer{stage}/{block}"
        for stage, depth in enumerate((3, 4, 6, 3), 1)
        for block in range(depth)
    ]


@pytest.mark.parametrize("from_hub", [False, True])
def test_timms_mean_and_std_come_from_its_config(from_hub):
    w = timm_resnet((2, 2, 2, 2))
    safetensors.numpy.save_file(w, "model.safetensors")
    mean, std = np.float32([[0.5, 0.1, 0], [0.5, 1, 0.2]])[..., None, None]
    statistics = {"mean": mean.ravel().tolist(), "std": std.ravel().tolist()}
    Path("config.json").write_text(json.dumps({"pretrained_cfg": statistics}))
    with mock.patch("huggingface_hub.hf_hub_download", lambda repository, name, **_: name):
        source = "timm/other" if from_hub else "model.safetensors"
        model = SSD(1, ResNet18(frozen_bn=True), source, insize=64)
    img = np.random.default_rng(0).uniform(0, 255, (1, 3, 64, 64)).astype("f")
    h = F.convolution_2d((img / 255 - mean) / std, w["conv1.weight"], None, 2, 3)
    norm = (w[f"bn1.{name}"] for name in ("weight", "bias", "running_mean", "running_var"))
    h = F.max_pooling_2d(F.relu(F.fixed_batch_normalization(h, *norm, 1e-5)), 3, 2, 1, False)
    base = model.extractor.base
    expected, found = base.layer1(h).array, base(img - model.mean)[0].array
    inner = np.s_[..., 6:-6, 6:-6]  # The padding stands for ImageNet's mean colour.
    np.testing.assert_allclose(found[inner], expected[inner], atol=1e-4 * expected.max())


def test_a_download_that_gets_no_answer_times_out(monkeypatch, tmp_path):
    monkeypatch.setattr(pretrained, "DOWNLOAD_TIMEOUT", 0.2)
    monkeypatch.setattr(chainer.dataset.download, "_dataset_root", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        pytest.raises(UserError, match=r"cannot download.*timed out"),
    ):
        pretrained._download(f"http://127.0.0.1:{silent.getsockname()[1]}/weights.npz")
    assert socket.getdefaulttimeout() is None


def test_a_model_of_the_users_is_not_given_swapped_classes():
    classifier()
    short = "stop=[1,iteration]"
    train("old", short, "data.classes=[cat,dog]")
    for classes in ("[dog,cat]", "[bird,cat]"):
        with pytest.raises(UserError, match="cat would get the weights of another class"):
            train("new", short, f"data.classes={classes}", "weights=old")
    train("new", short, "data.classes=[car,bus]", "weights=old")


def test_pretrained_from_a_file_of_ours_matches_classes_by_name():
    old = SSD300(2)
    old.multibox.conf[0].b.array[:3] = [0, 1, 2]
    write_weights(Path("old.npz"), npz.arrays_of(old), Provenance(["cat", "dog"]))
    old.load_pretrained("old.npz", ["dog", "cat"])
    assert old.multibox.conf[0].b.array[:3].tolist() == [0, 2, 1]


def test_weights_of_another_backbone_are_refused():
    model, other = (SSD(1, Tiny(width), insize=64, extra_channels=8) for width in (4, 5))
    with pytest.raises(UserError, match="no array of the backbone fits"):
        load_what_fits(model, npz.arrays_of(other), model.weight_layout)
