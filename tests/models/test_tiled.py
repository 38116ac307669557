import json
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from chainer_det import load_config, load_detector
from chainer_det.data.augment.scene import Scene
from chainer_det.data.formats.table import CSV
from chainer_det.data.tiles import RandomTile, Tiles
from chainer_det.models.tiled import TiledPredictor
from chainer_det.structures.samples import Prediction, Sample
from tests.support import MODELS, assert_same_run, blank_image, build, experiment, train, write


class Blobs:
    """Finds every white patch exactly, or with `largest` only in images up to that side."""

    def __init__(self, largest=None):
        self.largest = largest

    def detect(self, images):
        return [self.find(np.ascontiguousarray(image[..., 0])) for image in images]

    def find(self, plane):
        x, y, w, h, _ = cv2.connectedComponentsWithStats(plane, connectivity=4)[2][1:].T
        found = Prediction.of(
            np.float32([y, x, y + h, x + w]).T,
            0 * x,
            np.full(len(x), 0.9, "f"),
            (plane > 0).astype("i2"),
        )
        return (
            found
            if max(plane.shape) <= (self.largest or np.inf)
            else Prediction(class_mask=found.class_mask)
        )


def painted(bbox, size):
    image = np.zeros((*size, 3), np.uint8)
    for top, left, bottom, right in bbox:
        image[top:bottom, left:right] = 255
    return image


@given(st.integers(1, 900), st.integers(1, 900), st.integers(32, 300), st.floats(0, 0.5))
def test_windows_cover_the_image_and_overlap_enough(height, width, side, share):
    tiles = Tiles(side, int(side * share))
    windows = tiles.windows((height, width))
    assert painted(windows, (height, width)).all() and (windows[:, 2:] <= (height, width)).all()
    for axis in (0, 1):
        assert (np.diff(np.unique(windows[:, axis])) <= side - tiles.shared).all()


@given(
    st.integers(0, 250),
    st.integers(0, 330),
    st.integers(4, 280),
    st.integers(4, 280),
    st.booleans(),
)
def test_an_object_of_any_size_and_place_is_found_once(top, left, height, width, sees_whole):
    bbox = [[top, left, min(top + height, 300), min(left + width, 380)]]
    predictor = TiledPredictor(Blobs(None if sees_whole else 100), Tiles(100, 24))
    (found,) = predictor.detect([painted(bbox, (300, 380))])
    assert found.instances.bbox.tolist() == bbox
    np.testing.assert_array_equal(found.class_mask, painted(bbox, (300, 380))[..., 0] > 0)


def test_neighbours_on_seams_stay_apart():
    bbox = [[y, x, y + 11, x + 11] for y in range(0, 280, 14) for x in range(0, 360, 13)]
    (found,) = TiledPredictor(Blobs(100), Tiles(100, 24)).detect([painted(bbox, (300, 380))])
    assert sorted(found.instances.bbox.tolist()) == bbox


def test_training_crops_keep_the_scale_and_mostly_hold_an_object():
    bbox, rng = np.float32([[500, 700, 520, 720]]), np.random.default_rng(0)
    sample = Sample.of(painted(bbox.astype(int), (900, 1200)), bbox, np.int32([0]))
    scenes = [Scene(sample) for _ in range(100)]
    for scene in scenes:
        RandomTile(Tiles(128)).apply(scene, rng)
    crops = [scene.render(scene.size) for scene in scenes if scene.size == (128, 128)]
    with_object = [crop for crop in crops if len(crop.instances.bbox)]
    assert 80 < len(crops) < 100 and 50 < len(with_object) < len(crops)
    for crop in with_object:
        np.testing.assert_array_equal(
            crop.image, painted(crop.instances.bbox.astype(int), (128, 128))
        )


def large_images(side=1600):
    for i in range(2):
        blank_image(f"{i}.jpg", side, 1200)
    write(
        "a.csv", "".join(f"{i}.jpg,{x},50,{x + 6},56,speck\n" for i in range(2) for x in (9, 700))
    )
    data = "{type: CSV, annotations: a.csv}"
    splits = [f"data.train={data}", f"data.valid={data}", "data.overlap=allow"]
    return [*splits, "stop=[2,iteration]", "data.augment=[]"]


@pytest.mark.parametrize("family", MODELS)
def test_every_family_trains_on_tiles_and_the_run_remembers(family, cli):
    experiment(family)
    settings = [*large_images(800), "tiles=640", "extensions.validation=null"]
    if family == "multitask":
        settings += [
            "data.train=[{type: CSV, annotations: a.csv}, {type: Shapes, length: 1, masks: true}]"
        ]
    train("run", *settings)
    assert load_detector("run").tiles == Tiles(640) and not load_detector("run", tile=0).tiles
    found = {}
    for name, flags in (("tiled", []), ("whole", ["--tile", 0])):
        cli("predict", "run", "0.jpg", "--out", name, "--threshold", 0, *flags)
        found[name] = json.loads(Path(name, "detections.json").read_text())
    assert len(found["tiled"]) > len(found["whole"]) > 0


def test_auto_chooses_tiles_for_specks_and_resumes_exactly(cli):
    settings = [*large_images(), "tiles=auto", "extensions.validation=null", "data.batch_size=3"]
    train("run", *settings)
    assert load_config("run/config.yaml")["tiles"] == {"size": 64, "overlap": 9}
    train("again", *settings, "data.workers=1", resume="run/snapshot_iter_1")
    assert_same_run("run", "again")
    assert "squares of 64 pixels that overlap by 9" in cli("export", "run", "--out", "a.onnx").out
    train("shapes", "tiles=auto", "stop=[1,iteration]")
    assert load_config("shapes/config.yaml")["tiles"] is None


def test_the_crops_of_an_image_share_one_decoding(monkeypatch):
    loader = build(*large_images(), "tiles=200", "data.batch_size=8").updater.get_iterator("main")
    decoded = []
    monkeypatch.setattr(
        CSV, "pixels", lambda self, i: decoded.append(i) or np.asarray(Image.open(f"{i}.jpg"))
    )
    assert len(loader.batch_after(0)) == 8 and sorted(decoded) == [0, 1]


@pytest.mark.parametrize("tiles", ["8", "{size: 100, overlap: 60}"])
def test_impossible_tiles_are_refused(cli, tiles):
    assert "overlap at most half" in cli("check", experiment(), f"tiles={tiles}", status=2).err
