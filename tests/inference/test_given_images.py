"""`detect` searches the pixels that a PIL image holds, whatever its file holds by now."""

import os

import cv2
import numpy as np
import pytest
from PIL import Image, ImageSequence

from chainer_det.data.images import ImageRule, read_pixels
from chainer_det.errors import UserError
from chainer_det.inference.given_images import pixels_of

RULE = ImageRule(pixel_range=(0, 4096))
PAGES = np.random.default_rng(0).integers(0, 4096, (3, 6, 8, 3)).astype("u2")


@pytest.mark.parametrize("n_channels", [1, 3])
def test_each_page_is_itself_without_its_file(n_channels):
    pages = PAGES[..., :n_channels]
    cv2.imwritemulti("a.tif", list(np.ascontiguousarray(pages[..., ::-1])))
    with Image.open("a.tif") as stack:
        os.remove("a.tif")
        found = [pixels_of(page, RULE) for page in ImageSequence.Iterator(stack)]
    np.testing.assert_array_equal(found, np.broadcast_to(pages >> 4, PAGES.shape))


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_an_edit_is_seen(name):
    cv2.imwrite(name, PAGES[0, ..., 0])
    with Image.open(name) as image:
        image.putpixel((2, 1), 1600)
        assert pixels_of(image, RULE)[1, 2].tolist() == [100] * 3


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_colour_whose_low_bits_pillow_has_dropped_is_refused(name):
    cv2.imwrite(name, PAGES[0, ..., ::-1])
    with Image.open(name) as image:
        for _ in range(2):
            np.testing.assert_array_equal(pixels_of(image, RULE), PAGES[0] >> 4)
        image.load()
        full = ImageRule(pixel_range=(0, 65535))
        np.testing.assert_array_equal(pixels_of(image, full), PAGES[0] >> 8)
        with pytest.raises(UserError, match="kept only 8"):
            pixels_of(image, RULE)


@pytest.mark.parametrize("orientation", [3, 6])
@pytest.mark.parametrize("shift", [0, 4])
def test_a_turned_grey_tiff_reads_as_its_file_does(orientation, shift):
    values = (PAGES[0, ..., 0] >> shift).astype("u1" if shift else "u2")
    Image.fromarray(values).save("a.tif", tiffinfo={0x0112: orientation})
    with Image.open("a.tif") as image:
        np.testing.assert_array_equal(pixels_of(image, RULE), read_pixels("a.tif", RULE))
