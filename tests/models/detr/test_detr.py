"""A small generated DETR, against the paper's formulas on weights named as the published ones."""

import json
import math
from pathlib import Path

import chainer
import chainer.functions as F
import numpy as np
import onnxruntime
import pytest
import safetensors.numpy
from PIL import Image

from chainer_det import evaluate, load_detector
from chainer_det.errors import UserError
from chainer_det.models.backbones.resnet import ResNet18, _timm_name
from chainer_det.models.detr.network import DETR
from chainer_det.models.weights.npz import arrays_of
from tests.inference.test_export import IMAGE, assert_same_detections

WIDTH, DEPTH, N_QUERIES = 64, 2, 12
PIXELS = IMAGE.transpose(1, 2, 0).astype(np.uint8)


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """Returns a config like `detr`, and its weights."""
    layers = {"model.input_projection": (WIDTH, 512, 1, 1), "model.decoder.layernorm": (WIDTH,)}
    layers |= {f"bbox_predictor.layers.{i}": (n, WIDTH) for i, n in enumerate((WIDTH, WIDTH, 4))}
    layers["class_labels_classifier"] = (92, WIDTH)
    for side, attentions in (
        ("encoder", ["self_attn"]),
        ("decoder", ["self_attn", "encoder_attn"]),
    ):
        block = {"fc1": (8 * WIDTH, WIDTH), "fc2": (WIDTH, 8 * WIDTH), "final_layer_norm": (WIDTH,)}
        for name in attentions:
            block |= {f"{name}.{part}_proj": (WIDTH, WIDTH) for part in ("q", "k", "v", "out")}
            block[f"{name}_layer_norm"] = (WIDTH,)
        layers |= {
            f"model.{side}.layers.{i}.{k}": s for i in range(DEPTH) for k, s in block.items()
        }
    rng = np.random.default_rng(0)
    w = {"model.query_position_embeddings.weight": rng.normal(0, 3, (N_QUERIES, WIDTH))}
    for name, shape in layers.items():
        w[f"{name}.weight"] = rng.normal(len(shape) == 1, 1.5 / math.sqrt(shape[:2][-1]), shape)
        w[f"{name}.bias"] = rng.normal(0, 0.1, shape[0])
    w["model.input_projection.weight"] *= 0.05  # So that the positions count too.
    np.random.seed(0)
    for path, array in arrays_of(ResNet18()).items():
        if name := _timm_name(path):
            w[f"model.backbone.conv_encoder.model.{name}"] = array
    w = {name: array.astype("f") for name, array in w.items()}
    folder = tmp_path_factory.mktemp("detr")
    safetensors.numpy.save_file(w, folder / "model.safetensors")
    (folder / "config.json").write_text(
        '{"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}'
    )
    (folder / "small.yaml").write_text(
        "extends: detr\nthreshold: 0\nmodel: {backbone: {type: ResNet18}, pretrained: model.safetensors, "
        f"min_size: 96, max_size: 128, channels: {WIDTH}, depth: {DEPTH}, n_queries: {N_QUERIES}}}"
    )
    return folder / "small.yaml", w


def reference(w, features):
    """From the backbone's last map to boxes, as (centre x, centre y, width, height), and logits."""

    def linear(x, name):
        return x @ w[f"{name}.weight"].reshape(-1, x.shape[1]).T + w[f"{name}.bias"]

    def norm(x, name):
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
        return x * w[f"{name}.weight"] + w[f"{name}.bias"]

    def attend(x, name, *inputs):
        q, k, v = (
            linear(rows, f"{name}.{part}_proj").reshape(len(rows), -1, 32).swapaxes(0, 1)
            for part, rows in zip("qkv", inputs)
        )
        mixed = F.softmax(q @ k.swapaxes(1, 2) / math.sqrt(32), 2).array @ v
        return norm(x + linear(np.hstack(list(mixed)), f"{name}.out_proj"), f"{name}_layer_norm")

    def feed(x, name):
        hidden = linear(x, f"{name}.fc1").clip(0)
        return norm(x + linear(hidden, f"{name}.fc2"), f"{name}.final_layer_norm")

    def waves(place):
        angles = [2 * math.pi * place / 10000 ** (i / (WIDTH / 2)) for i in range(0, WIDTH // 2, 2)]
        return [wave(angle) for angle in angles for wave in (math.sin, math.cos)]

    _, height, width = features.shape
    at = np.array(
        [waves((y + 1) / height) + waves((x + 1) / width) for y, x in np.ndindex(height, width)]
    )
    cells = linear(features.reshape(512, -1).T, "model.input_projection")
    for name in (f"model.encoder.layers.{i}" for i in range(DEPTH)):
        cells = feed(attend(cells, f"{name}.self_attn", cells + at, cells + at, cells), name)
    h, queries = np.zeros((N_QUERIES, WIDTH)), w["model.query_position_embeddings.weight"]
    for name in (f"model.decoder.layers.{i}" for i in range(DEPTH)):
        h = attend(h, f"{name}.self_attn", h + queries, h + queries, h)
        h = feed(attend(h, f"{name}.encoder_attn", h + queries, cells + at, cells), name)
    box = h = norm(h, "model.decoder.layernorm")
    for i in range(3):
        box = linear(box.clip(0) if i else box, f"bbox_predictor.layers.{i}")
    return 1 / (1 + np.exp(-box)), linear(h, "class_labels_classifier")


def test_detections_are_the_papers(published, device):
    config, w = published
    detector = load_detector(config, device="cpu" if device.xp is np else 0)
    pixels = PIXELS[:96, :128]  # This size needs no resizing.
    x = (pixels - np.float32([123.675, 116.28, 103.53])).transpose(2, 0, 1)[None]
    with detector.computing():
        features = detector.model.backbone(chainer.Variable(device.send(x)))[-1].array[0]
    boxes, logits = reference(w, chainer.cuda.to_cpu(features))
    names = {id: name for name, id in detector.category_ids.items()}
    assert [names[id] for id in (1, 13, 27, 67, 90)] == [
        "person",
        "stop sign",
        "backpack",
        "dining table",
        "toothbrush",
    ]
    scores = F.softmax(logits).array * np.isin(range(92), list(names))
    order = np.argsort(-scores.max(axis=1))
    corners = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])
    found = detector.detect(pixels)
    np.testing.assert_allclose(found.scores, scores.max(axis=1)[order], atol=1e-4)
    np.testing.assert_allclose(
        found.xyxy, corners[order].clip(0, 1) * [128, 96, 128, 96], atol=0.05
    )
    assert found.names == [names[id] for id in scores.argmax(axis=1)[order]]
    assert len(detector.detect(pixels, float(found.scores[3:5].mean()))) == 4


@pytest.mark.parametrize(
    ("size", "resized"),
    [((480, 640), (800, 1066)), ((640, 424), (1207, 800)), ((333, 640), (694, 1333)), ((1, 9000), (1, 1333))],
)  # fmt: skip
def test_input_sizes_are_those_of_the_published_preprocessing(size, resized):
    model = DETR.__new__(DETR)
    vars(model).update(min_size=800, max_size=1333)
    assert model.input_size(size) == resized


def test_the_export_predicts_the_same_and_a_large_image_is_averaged(published, cli):
    config, _ = published
    cli("export", config, "--out", "detr.onnx")
    session, detector = onnxruntime.InferenceSession("detr.onnx"), load_detector(config)
    detector.use_preset("evaluate")
    assert_same_detections(session, detector)
    # Shrinking by 4 in one step would see only the two middle columns of each four.
    stripes = np.tile(np.float32([250, 0, 0, 250]), (3, 512, 96))
    (grey,) = detector.predict([np.full_like(stripes, 125)])[2]
    np.testing.assert_allclose(detector.predict([stripes])[2][0], grey, atol=1e-4)
    np.testing.assert_allclose(session.run(["scores"], {"image": stripes})[0], grey, atol=1e-4)


def test_eval_matches_classes_by_name(published, cli):
    config, _ = published
    found = load_detector(config).detect(PIXELS)
    left, top, right, bottom = found.xyxy[0].tolist()
    height, width = PIXELS.shape[:2]
    Path("data").mkdir()
    Image.fromarray(PIXELS).save("data/a.png")

    def label(*names):
        box = {"image_id": 1, "bbox": [left, top, right - left, bottom - top]}
        content = {
            "images": [{"id": 1, "file_name": "a.png", "height": height, "width": width}],
            "categories": [{"id": 5 + i, "name": name} for i, name in enumerate(names)],
            "annotations": [box | {"id": 1 + i, "category_id": 5 + i} for i in range(len(names))],
        }
        Path("data/labels.json").write_text(json.dumps(content))

    label("helmet", found.names[0].upper())
    printed = cli("eval", config, "data=data", "--json")
    scores = json.loads(printed.out)
    assert "1 of helmet" in printed.err
    assert list(scores["classes"]) == found.names[:1] and scores["ap"] == pytest.approx(1)
    label("helmet")
    with pytest.raises(UserError, match="none of COCO's classes"):
        evaluate(config, overrides=["data=data"])


def test_other_weights_are_refused(published):
    config, _ = published
    Path("deeper.yaml").write_text(f"extends: {config}\nmodel: {{depth: 3}}")
    with pytest.raises(UserError, match=r"not a DETR of this size.*layers\.2"):
        load_detector("deeper.yaml")


def test_messages_say_what_works(cli):
    assert "does not train" in cli("train", "detr", status=2).err
    Path("runs/first").mkdir(parents=True)
    Path("runs/first/run.json").touch()
    with pytest.raises(UserError, match=r"did you mean detr\? These work: detr .*, runs/first"):
        load_detector("dter")
    Path("detr").mkdir()  # An earlier `--out detr` must not hide the name.
    with pytest.raises(UserError, match=r"absent\.safetensors is not a file"):
        load_detector("detr", weights="absent.safetensors")
