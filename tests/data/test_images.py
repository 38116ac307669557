import struct
import zlib
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from chainer_det.data import CSV, read_image
from chainer_det.data.images import probe, read_pixels
from chainer_det.errors import UserError
from tests.support import write

COLOUR = (204, 102, 51)
PICTURE = np.kron(
    [[[255, 0, 0], [0, 255, 0]], [[0, 0, 255], [0, 0, 0]]], np.ones((16, 24, 1))
).astype("B")


@pytest.mark.parametrize(
    ("format", "mode"),
    [
        *(("JPEG", mode) for mode in ("RGB", "L", "CMYK")),
        *(("PNG", mode) for mode in ("RGB", "RGBA", "P", "L", "LA")),
        ("BMP", "RGB"),
        ("TIFF", "CMYK"),
        ("WEBP", "RGB"),
    ],
)
def test_formats_and_modes_under_a_wrong_extension(format, mode):
    Image.new("RGB", (12, 8), COLOUR).convert(mode).save("a.GIF", format)
    img = read_image("a.GIF")
    assert (img.shape, img.dtype, probe("a.GIF").size) == ((3, 8, 12), np.float32, (8, 12))
    np.testing.assert_allclose(img[:, 4, 4], [127] * 3 if mode[0] == "L" else COLOUR, atol=3)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("channels", [1, 3])
def test_16_bits(name, channels):
    cv2.imwrite(name, np.full((4, 4, channels), 200 * 257, np.uint16))
    assert (read_image(name) == 200).all()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_turns_images_upright(format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(PICTURE).save("a", format, exif=exif)
    with Image.open("a") as image:
        expected = np.asarray(ImageOps.exif_transpose(image))
    assert expected.shape[:2] == probe("a").size == ((48, 32) if orientation > 4 else (32, 48))
    np.testing.assert_array_equal(read_pixels("a"), expected)


def test_exif_is_checked_against_the_annotated_size():
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(PICTURE).save("a.jpg", exif=exif)
    write("a.csv", "filename,width,height,xmin,ymin,xmax,ymax\na.jpg,48,32,1,1,40,9")
    with pytest.raises(UserError, match="after its EXIF turn"):
        CSV("a.csv").verify()
    dataset = CSV("a.csv", exif="ignore")
    assert not dataset.verify() and dataset[0][0].shape == (3, 32, 48)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "BMP", "WEBP"])
def test_a_cut_file_is_refused_by_the_check_and_by_the_reader(format):
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), "B")).save("a", format)
    Path("a").write_bytes(Path("a").read_bytes()[:-500])
    for function in (probe, read_pixels):
        with pytest.raises(UserError, match="a: "):
            function("a")


def test_too_many_pixels():
    Image.new("L", (1, 1)).save("a.png")
    content = bytearray(Path("a.png").read_bytes())
    content[16:24] = struct.pack(">II", 60_000, 60_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    Path("a.png").write_bytes(content)
    with pytest.raises(UserError, match="more than the limit"):
        read_pixels("a.png")
