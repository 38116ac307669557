"""The frozen transformer against the paper's formulas, on weights named as `transformers` does."""

import json
import math
from pathlib import Path

import chainer
import chainer.functions as F
import cv2
import numpy as np
import onnxruntime
import pytest
import safetensors.numpy

from chainer_det import load_detector
from chainer_det.errors import UserError
from chainer_det.models.backbones.dinov2 import DINOv2
from chainer_det.models.inputs import IMAGENET_STD
from tests import support
from tests.inference.test_export import assert_same_detections

WIDTH, DEPTH = 128, 2
FILE = "dino.safetensors"


@pytest.fixture
def published():
    shapes = {
        "embeddings.cls_token": (1, 1, WIDTH),
        "embeddings.position_embeddings": (1, 37 * 37 + 1, WIDTH),
    }
    layers = {"embeddings.patch_embeddings.projection": (WIDTH, 3, 14, 14), "layernorm": (WIDTH,)}
    for number in range(DEPTH):
        square = [f"attention.attention.{name}" for name in ("query", "key", "value")]
        block = dict.fromkeys([*square, "attention.output.dense"], (WIDTH, WIDTH))
        block |= {"mlp.fc1": (4 * WIDTH, WIDTH), "mlp.fc2": (WIDTH, 4 * WIDTH)}
        block |= {"norm1": (WIDTH,), "norm2": (WIDTH,)}
        layers |= {f"encoder.layer.{number}.{name}": shape for name, shape in block.items()}
        shapes |= {f"encoder.layer.{number}.layer_scale{i}.lambda1": (WIDTH,) for i in (1, 2)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    rng = np.random.default_rng(0)
    weights = {
        name: rng.normal(0, math.prod(shape[1:]) ** -0.5, shape).astype("f")
        for name, shape in shapes.items()
    }
    safetensors.numpy.save_file(weights, FILE)
    statistics = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
    Path("preprocessor_config.json").write_text(json.dumps(statistics))
    return weights


def reference(w, image):
    def linear(x, name):
        return x @ w[f"{name}.weight"].T + w[f"{name}.bias"]

    def norm(x, name):
        return F.layer_normalization(x, w[f"{name}.weight"], w[f"{name}.bias"], 1e-6).array

    grid = np.array(image.shape[1:]) // 16
    small = cv2.resize(
        (image / IMAGENET_STD).transpose(1, 2, 0), grid[::-1] * 14, interpolation=cv2.INTER_AREA
    )
    embed = "embeddings.patch_embeddings.projection"
    h = F.convolution_2d(
        small.transpose(2, 0, 1)[None], w[f"{embed}.weight"], w[f"{embed}.bias"], 14
    )
    table = w["embeddings.position_embeddings"][0]
    places = cv2.resize(table[1:].reshape(37, 37, -1), grid[::-1], interpolation=cv2.INTER_CUBIC)
    patches = h.array.reshape(WIDTH, -1).T + places.reshape(-1, WIDTH)
    x = np.vstack([w["embeddings.cls_token"][0] + table[:1], patches])
    for number in range(DEPTH):
        at = f"encoder.layer.{number}"
        q, k, v = (
            linear(norm(x, f"{at}.norm1"), f"{at}.attention.attention.{name}")
            .reshape(len(x), -1, 64)
            .swapaxes(0, 1)
            for name in ("query", "key", "value")
        )
        mixed = (F.softmax(q @ k.swapaxes(1, 2) / 8, 2).array @ v).swapaxes(0, 1).reshape(x.shape)
        x = x + linear(mixed, f"{at}.attention.output.dense") * w[f"{at}.layer_scale1.lambda1"]
        h = linear(norm(x, f"{at}.norm2"), f"{at}.mlp.fc1")
        h = (h * (1 + np.vectorize(math.erf)(h / math.sqrt(2))) / 2).astype("f")
        x = x + linear(h, f"{at}.mlp.fc2") * w[f"{at}.layer_scale2.lambda1"]
    return norm(x, "layernorm")[1:].T.reshape(WIDTH, *grid)


def test_features_are_the_papers(published, device):
    image = np.random.default_rng(1).uniform(-120, 120, (3, 64, 96)).astype("f")
    backbone = DINOv2(WIDTH, DEPTH)
    backbone.import_weights(FILE)
    backbone.to_device(device)
    found = backbone(chainer.Variable(device.send(image[None])))[2].array[0, WIDTH:]
    np.testing.assert_allclose(chainer.cuda.to_cpu(found), reference(published, image), atol=1e-3)


@pytest.mark.parametrize(
    ("sizes", "cause"), [((64, DEPTH), "width"), ((WIDTH, 3), "depth"), ((WIDTH, 1), "depth")]
)
def test_weights_of_another_size_are_refused(published, sizes, cause):
    with pytest.raises(UserError, match=f"{FILE} .*{cause}"):
        DINOv2(*sizes).import_weights(FILE)


def test_a_run_resumes_and_exports(published, cli):
    support.experiment("anchor_free")
    settings = [f"model.backbone={{type: DINOv2, width: {WIDTH}, depth: {DEPTH}}}"]
    settings += [f"model.pretrained={FILE}", "stop=[2,iteration]"]
    support.train("run", *settings)
    support.train("resumed", *settings, resume="run/snapshot_iter_1")
    support.assert_same_run("run", "resumed")
    cli("export", "run", "--out", "model.onnx", "--threshold", 0.001)
    detector = load_detector("run")
    detector.score_thresh = 0.001
    assert_same_detections(onnxruntime.InferenceSession("model.onnx"), detector, 0.97)
