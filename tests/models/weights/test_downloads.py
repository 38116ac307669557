"""Published weights, through the real clients and a local server."""

import hashlib
import http.server
import io
import json
import os
import tempfile
import threading
from pathlib import Path

import chainer
import huggingface_hub.constants
import numpy as np
import pytest
import safetensors.numpy

from chainer_det.errors import UserError
from chainer_det.models.backbones.dinov2 import DINOv2
from chainer_det.models.backbones.resnet import ResNet18, ResNet34, ResNet50
from chainer_det.models.weights import pretrained, timm

VALUES = np.arange(1000, dtype="f")
WEIGHTS = safetensors.numpy.save({"w": VALUES})
NAME, REVISION, NEWER = "timm/resnet18.a1_in1k", timm.PINNED["timm/resnet18.a1_in1k"][0], "1" * 40
STATISTICS = json.dumps({"mean": [0.2] * 3, "std": [0.4] * 3}).encode()


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        *_, revision, name = self.path.split("/")
        content = self.server.files.get((revision.replace("main", NEWER), name))
        self.send_response(404 if content is None else 200)
        content = content or b""
        as_git = hashlib.sha1(b"blob %d\0" % len(content) + content)
        digest = as_git if name.endswith(".json") else hashlib.sha256(content)
        self.send_header("ETag", f'"{digest.hexdigest()}"')
        self.send_header("X-Repo-Commit", revision.replace("main", NEWER))
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch):
    archive = io.BytesIO()
    np.savez(archive, w=VALUES)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.files = {
            (REVISION, "model.safetensors"): WEIGHTS,
            (REVISION, "config.json"): STATISTICS,
            (NEWER, "model.safetensors"): safetensors.numpy.save({"w": -VALUES}),
            ("chainercv", "a.npz"): archive.getvalue(),
        }
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", server.url)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", os.path.abspath("home/hub"))
        monkeypatch.setattr(chainer.dataset.download, "_dataset_root", os.path.abspath("home/data"))
        monkeypatch.setattr(tempfile, "tempdir", os.getcwd())
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def assert_all_is_read(hub):
    np.testing.assert_array_equal(timm.read_timm(NAME)["w"], VALUES)
    np.testing.assert_allclose(np.ravel(timm.read_normalisation(NAME)), [51] * 3 + [102] * 3)
    np.testing.assert_array_equal(pretrained._download(f"{hub.url}/chainercv/a.npz")["w"], VALUES)


def test_every_built_in_name_is_pinned():
    for backbone in (ResNet18, ResNet34, ResNet50, DINOv2):
        assert set(backbone.published_weights.values()) <= timm.PINNED.keys()


def test_the_pinned_revision_is_read_and_then_needs_no_server(hub):
    assert_all_is_read(hub)
    np.testing.assert_array_equal(timm.read_timm("timm/other")["w"], -VALUES)
    hub.files.clear()
    assert_all_is_read(hub)


@pytest.mark.parametrize("damage", ["cut", "changed"])
def test_damaged_downloads_are_fetched_again(hub, damage):
    assert_all_is_read(hub)
    files = [*Path("home").rglob("blobs/*"), *Path("home").rglob("a.npz")]
    assert len(files) == 3
    for file in files:
        content = file.read_bytes()
        changed = content.replace(VALUES[7].tobytes(), bytes(4)).replace(b"0.2", b"0.3")
        file.write_bytes(content[:-9] if damage == "cut" else changed)
    assert_all_is_read(hub)


def test_a_cache_that_cannot_be_written_is_passed_over(hub):
    Path("home").touch()  # A file where a folder must go stops even root.
    assert_all_is_read(hub)


def test_an_unknown_normalisation_is_never_assumed(hub):
    with pytest.raises(UserError, match=r"cannot download config\.json of timm/other"):
        timm.read_normalisation("timm/other")
    Path("model.safetensors").write_bytes(WEIGHTS)
    for config in ("{}", '{"mean": [0, 0, 0]}'):
        Path("config.json").write_text(config)
        with pytest.raises(UserError, match="mean and std of its training images are unknown"):
            timm.read_normalisation("model.safetensors")
    Path("preprocessor_config.json").write_bytes(
        STATISTICS.replace(b'"mean', b'"image_mean').replace(b'"std', b'"image_std')
    )
    assert timm.read_normalisation("model.safetensors")[0].ravel() == pytest.approx([51] * 3)


def test_a_copy_of_pinned_weights_needs_no_config(monkeypatch):
    Path("copy.safetensors").write_bytes(WEIGHTS)
    monkeypatch.setitem(timm.PINNED, NAME, (REVISION, hashlib.sha256(WEIGHTS).hexdigest()))
    mean = timm.read_normalisation("copy.safetensors")[0]
    assert mean.ravel() == pytest.approx([123.675, 116.28, 103.53])
