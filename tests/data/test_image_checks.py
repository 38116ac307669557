"""What the scan of a dataset's images decides, and that it holds for every file."""

import json
import os
import re
import shlex
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
import pytest
from PIL import Image

from chainer_det import load_config
from chainer_det.builder.datasets import build_data
from chainer_det.data import COCO, CSV, scan_cache
from chainer_det.data.validation import image_checks
from chainer_det.errors import UserError
from chainer_det.runtime.world import Alone
from tests.data.test_image_rules import built, config_for, ground_and_thing, picture
from tests.support import write

LOW, WIDE, SMALL = [6, 28, 24, 32], [30, 4, 32, 10], [4, 4, 10, 10]


def from_path(*overrides):
    config = load_config("finetune", ["data=set", "data.valid=null", *overrides])
    return build_data(config, Alone()).datasets["train"]


def advice(error):
    """The settings in a message, as a shell passes them on."""
    return [shlex.split(text)[0] for text in re.findall(r"`('?data\.\w+=.*?)`", str(error.value))]


def photos(*boxes):
    """A COCO file with the stored size, 64x48, of photos that are 48x64 when upright."""
    Path("set").mkdir()
    exif = Image.Exif()
    exif[0x0112] = 6
    for n in range(len(boxes)):
        Image.fromarray(picture(n, 250, "u1", 3)).save(f"set/{n}.jpg", exif=exif)
    numbers = range(len(boxes))
    content = {
        "images": [{"id": n, "file_name": f"{n}.jpg", "width": 64, "height": 48} for n in numbers],
        "categories": [{"id": 1, "name": "cat"}],
        "annotations": [{"id": n, "image_id": n, "category_id": 1, "bbox": boxes[n]} for n in numbers],
    }  # fmt: skip
    return write("set/result.json", json.dumps(content))


def test_boxes_that_fit_only_the_upright_photo_are_read_on_it():
    for dataset in (COCO(photos(LOW, SMALL)), from_path()):
        assert dataset[0][1].tolist() == [[28, 6, 60, 30]]
        assert dataset[1][0].shape == (3, 64, 48) and dataset.record(1).size == (64, 48)


@pytest.mark.parametrize(
    ("boxes", "shapes"),
    [([SMALL], [(3, 64, 48), (3, 48, 64)]), ([SMALL, WIDE], [(3, 48, 64)]), ([LOW, WIDE], [])],
)
def test_only_the_turns_that_the_boxes_allow_are_offered(boxes, shapes):
    photos(*boxes)
    with pytest.raises(UserError, match="after its EXIF turn") as error:
        from_path()
    assert [from_path(setting)[0][0].shape for setting in advice(error)] == shapes


def test_the_advice_on_unreadable_images_can_be_typed():
    photos(LOW, SMALL)
    write("set/1.jpg", "broken")
    with pytest.raises(UserError) as error:
        from_path()
    assert len(from_path(*advice(error))) == 1


def test_python_checks_what_a_config_does():
    file = photos(SMALL)
    with pytest.raises(UserError, match="after its EXIF turn"):
        COCO(file, pixel_range=(0, 4095))[0]
    with pytest.raises(UserError, match="exif must be one of apply, force, ignore"):
        COCO(file, exif="Ignore")


def test_the_range_holds_a_file_outside_any_sample(monkeypatch):
    monkeypatch.setattr(image_checks, "N_SAMPLED", 2)
    files = [f"{n}.png" for n in range(6)]
    for file in files:
        noise = np.random.default_rng(0).integers(0, 16000 if file == "5.png" else 4000, (48, 64))
        cv2.imwrite(file, noise.astype("u2"))
    dataset, _ = built(*files)
    for reader in (dataset, CSV("a.csv")):
        np.testing.assert_allclose(reader.pixels(5)[..., 0], noise // 64, atol=1)


def test_a_hot_pixel_does_not_blacken_the_dataset():
    values = picture(200, 4000, "u2")
    cv2.imwrite("a.png", values)
    values[-1, -1] = 65535
    cv2.imwrite("b.png", values)
    with pytest.raises(UserError, match=r"b\.png has 200 to 65535") as error:
        built("a.png", "b.png")
    datasets = [built("a.png", "b.png", overrides=[setting])[0] for setting in advice(error)]
    assert [ground_and_thing(dataset.pixels(0)) for dataset in datasets] == [(0, 255), (0, 15)]


def test_other_content_under_a_run_is_noticed_and_a_touch_is_not():
    cv2.imwrite("a.bmp", picture(20, 250, "u1"))
    dataset, _ = built("a.bmp")
    os.utime("a.bmp", (1000, 1000))
    assert ground_and_thing(dataset.pixels(0)) == (20, 250)
    cv2.imwrite("a.bmp", picture(250, 20, "u1"))
    os.utime("a.bmp", (1000, 1000))
    with pytest.raises(UserError, match=r"a\.bmp has changed since the data was checked"):
        dataset.pixels(0)


def test_a_passing_read_error_is_not_remembered(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", os.path.abspath("cache"))
    monkeypatch.setattr(scan_cache, "MIN_FILES", 1)
    monkeypatch.setattr(scan_cache, "SETTLING_SECONDS", -1)
    for file in ("a.png", "b.png"):
        cv2.imwrite(file, picture(20, 250, "u1"))
    config_for("a.png", "b.png")

    def flaky(file, *args, probe=image_checks.probe, **options):
        return probe(file.replace("a.png", "absent.png"), *args, **options)

    with mock.patch.object(image_checks, "probe", flaky):
        dataset = CSV("a.csv", skip_bad_images=True)
    assert len(dataset) == 1 and ground_and_thing(dataset.pixels(0)) == (20, 250)
    assert any(Path("cache/chainer_det/scans").iterdir())
    assert len(CSV("a.csv", skip_bad_images=True)) == 2
