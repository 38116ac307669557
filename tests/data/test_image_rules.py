"""Images whose content a plain reading would lose, and the rule that a run saves for them."""

import struct
from pathlib import Path

import cv2
import numpy as np
import pytest
import yaml
from PIL import Image

from chainer_det import load_config, load_detector
from chainer_det.builder.datasets import build_data
from chainer_det.data import CSV, read_image
from chainer_det.data.images import ImageRule, probe, read_pixels
from chainer_det.data.pixel_range import to_8_bits
from chainer_det.errors import UserError
from chainer_det.runtime.world import Alone
from tests.support import MODELS, arrays, assert_same_arrays, train, write


def picture(ground, thing, dtype, channels=1):
    values = np.full((48, 64, channels), ground, dtype)
    values[6:30, 8:40] = thing
    return values


def tiff(tags):
    """The start of a TIFF file, for kinds that Pillow cannot write."""
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4)


def config_for(*files, extra=""):
    write("a.csv", "".join(f"{file},8,6,40,30,cat\n" for file in files))
    return write(
        "exp.yaml",
        f"stop: [2, iteration]\ndevice: cpu\nmodel: {MODELS['ssd']}\n"
        "optimizer: {type: MomentumSGD, lr: 1e-3}\n"
        "extensions: {snapshot: {type: snapshot, trigger: [1, iteration]}}\n"
        f"data: {{batch_size: 2, workers: 0, train: {{type: CSV, annotations: a.csv}}, {extra}}}",
    )


def built(*files, overrides=()):
    splits = build_data(load_config(config_for(*files), overrides), Alone())
    return splits.datasets["train"], " ".join(map(str, splits.problems["train"]))


def ground_and_thing(pixels):
    return pixels[0, 0, 0], pixels[10, 10, 0]


@pytest.mark.parametrize(
    ("name", "ground", "thing", "dtype", "channels", "expected"),
    [
        ("a.png", 20, 250, "u2", 1, (20, 250)),
        ("a.png", 40, 1000, "u2", 1, (10, 250)),
        ("a.tif", 200, 4000, "u2", 1, (12, 250)),
        ("a.png", 200, 4000, "u2", 3, (12, 250)),
        ("a.tif", 200, 4000, "u2", 3, (12, 250)),
        ("a.pgm", 200, 4000, "u2", 1, (12, 250)),
        ("a.ppm", 200, 4000, "u2", 3, (12, 250)),
        ("a.tif", 640, 16000, "u2", 1, (10, 250)),
        ("a.png", 2560, 64000, "u2", 1, (10, 250)),
        ("a.png", 29000, 31000, "u2", 1, (0, 255)),
        ("a.tif", -1000, 400, "i2", 1, (0, 255)),
        ("a.tif", 0.25, 0.75, "f4", 1, (64, 192)),
        ("a.tif", np.nan, 0.75, "f4", 1, (0, 192)),
    ],
)
def test_deep_images_keep_their_content(name, ground, thing, dtype, channels, expected):
    cv2.imwrite(name, picture(ground, thing, dtype, channels))
    dataset, _ = built(name)
    assert ground_and_thing(dataset.pixels(0)) == expected


def test_the_full_range_is_the_high_byte():
    values = np.arange(1 << 16, dtype=np.uint16)
    np.testing.assert_array_equal(to_8_bits(values, (0, 65535)), values >> 8)


def test_one_range_serves_all_images_and_what_it_hides_is_reported():
    cv2.imwrite("a.tif", picture(200, 4000, "u2"))
    cv2.imwrite("b.png", picture(20, 250, "u2"))
    cv2.imwrite("c.jpg", picture(3, 3, "u1"))
    dataset, found = built("a.tif", "b.png", "c.jpg")
    assert ground_and_thing(dataset.pixels(1)) == (1, 15)
    assert "b.png has values from 20 to 250" in found and "c.jpg has" in found
    assert "a.tif" not in found
    assert "clipped" in built("a.tif", overrides=["data.pixel_range=[0,255]"])[1]


def test_python_never_reads_12_bits_as_black():
    cv2.imwrite("a.png", picture(200, 4000, "u2"))
    config_for("a.png")
    with pytest.raises(UserError, match=r"pixel_range=\(0, 4095\)"):
        read_image("a.png")
    assert read_image("a.png", pixel_range=(0, 65535)).max() == 15
    assert read_image("a.png", pixel_range=(0, 4095)).max() == 250
    assert CSV("a.csv")[0][0].max() == 250
    cv2.imwrite("b.tif", picture(-5, 5, "i2"))
    with pytest.raises(UserError, match="signed"):
        read_image("b.tif")


@pytest.mark.parametrize("suffix", ["avif", "gif", "jp2", "ppm"])
def test_rare_formats(suffix):
    Image.fromarray(picture(20, 250, "u1", 3)).save(f"a.{suffix}")
    np.testing.assert_allclose(ground_and_thing(read_pixels(f"a.{suffix}")), (20, 250), atol=4)


def test_what_cannot_be_read_is_named():
    Path("a.heic").write_bytes(b"\0\0\0\x18ftypheic" + bytes(40))
    with pytest.raises(UserError, match="HEIC is an unsupported format"):
        probe("a.heic")
    tags = {256: 2, 257: 2, 258: 8, 262: 1, 273: 100, 277: 5, 279: 20}
    Path("a.tif").write_bytes(tiff(tags) + bytes(40))
    with pytest.raises(UserError, match="a TIFF with 5 bands"):
        probe("a.tif")


def test_pages_and_bands_that_are_left_out_are_reported():
    image = Image.fromarray(picture(20, 250, "u1", 3))
    image.save("a.tif", save_all=True, append_images=[image])
    image.convert("RGBX").save("b.tif")
    image.convert("RGBA").save("c.tif")
    _, found = built("a.tif", "b.tif", "c.tif")
    assert "only the first is read: 1" in found and "other bands are dropped: 1" in found


def test_a_drawing_in_alpha_is_shown():
    rgba = np.zeros((48, 64, 4), "u1")
    rgba[..., 3:] = picture(0, 255, "u1")
    Image.fromarray(rgba).save("a.png")
    assert ground_and_thing(read_pixels("a.png")) == (255, 0)
    assert not read_pixels("a.png", ImageRule(alpha="drop")).any()


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
@pytest.mark.parametrize("mode", ["L", "RGB"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_tiffs_orientation_can_be_ignored(orientation, mode, compression):
    stored = Image.fromarray(picture(20, 250, "u1", 3)).convert(mode)
    stored.save("a.tif", tiffinfo={0x0112: orientation}, compression=compression)
    rule = ImageRule("ignore")
    np.testing.assert_array_equal(read_pixels("a.tif", rule), stored.convert("RGB"))
    assert probe("a.tif", rule).size == (48, 64)
    upright = cv2.imdecode(np.fromfile("a.tif", "u1"), cv2.IMREAD_COLOR)
    np.testing.assert_array_equal(read_pixels("a.tif"), upright)
    always = ImageRule("ignore", always_turn_tiff=True)
    np.testing.assert_array_equal(read_pixels("a.tif", always), upright)


def test_a_run_predicts_and_resumes_by_its_saved_rule():
    cv2.imwrite("a.png", picture(200, 4000, "u2"))
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(picture(20, 250, "u1", 3)).save("b.jpg", exif=exif)
    config_for("a.png", "b.jpg", extra="valid: {type: CSV, annotations: a.csv}, overlap: allow")
    train("run", "data.train.exif=ignore")
    saved = yaml.safe_load(Path("run/config.yaml").read_text())["data"]
    assert (saved["exif"], saved["pixel_range"]) == ("ignore", [0, 4095])
    assert saved["valid"]["exif"] == "apply"
    detector = load_detector("run")
    assert detector.read_pixels("b.jpg").shape == (48, 64, 3)
    assert detector.read_image("a.png").max() == 250

    cv2.imwrite("a.png", picture(200, 16000, "u2"))
    resumed = train("run", "data.train.exif=ignore", "stop=[3,iteration]", resume="latest")
    assert ground_and_thing(resumed.updater.get_iterator("main").dataset.pixels(0)) == (12, 255)


def test_a_run_saved_without_rules_keeps_the_old_ones(cli):
    files = [f"{photo}_jpg.rf.{n}.png" for photo in "ab" for n in range(3)]
    for n, file in enumerate(files):
        cv2.imwrite(file, picture(200 + n, 4000, "u2"))
    config_for(*files, extra="valid: {type: Holdout, fraction: 0.34}, classes: [cat, Cat]")
    with open("a.csv", "a") as table:
        table.write(f"{files[0]},8,6,40,30,cat\n{files[1]},1,1,30,30,Cat\n")
    train("whole", "data.version=1", "stop=[3,iteration]")
    train("run", "data.version=1")
    saved = yaml.safe_load(Path("run/config.yaml").read_text())["data"]
    assert "version" not in saved and saved["pixel_range"] == "high_byte"
    assert load_detector("run").read_pixels(files[0]).max() == 15
    assert '"images": 2' in cli("eval", "run", "--json").out
    train("again", "stop=[3,iteration]", config="run/config.yaml")
    train("run", "stop=[3,iteration]", resume="latest")
    for run in ("run", "again"):
        assert_same_arrays(arrays("whole/model.npz"), arrays(f"{run}/model.npz"))


@pytest.mark.parametrize("exif", ["apply", "ignore"])
def test_16_bit_colour_turns_like_8_bit(exif):
    stored = np.random.default_rng(0).integers(0, 1 << 16, (2, 4, 3)).astype("<u2")
    tags = {256: 4, 257: 2, 258: 16, 262: 2, 273: 110, 274: 6, 277: 3, 279: stored.nbytes}
    Path("a.tif").write_bytes(tiff(tags) + stored.tobytes())
    expected = np.rot90(stored, -1) if exif == "apply" else stored
    for pixel_range in ("high_byte", (0, 65535)):
        pixels = read_pixels("a.tif", ImageRule(exif, pixel_range))
        np.testing.assert_array_equal(pixels, expected >> 8)
