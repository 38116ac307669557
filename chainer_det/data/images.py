"""The one image reader, for training and prediction alike.

The content decides the format, not the extension. Images are turned upright as their EXIF tag
says, alpha is dropped, and 16-bit values keep their high byte.
"""

import contextlib
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image

from chainer_det.errors import UserError

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".jfif", ".jpe")
MAX_PIXELS = 170_000_000

_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP")
_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Probe(NamedTuple):
    size: tuple[int, int]  # Height and width, as `read_pixels` returns them.
    turned: bool  # Whether the EXIF tag swapped the two.


def read_image(path: str | Path) -> np.ndarray:
    """A CHW float32 RGB image with values from 0 to 255."""
    return to_chw(read_pixels(path))


def read_pixels(path: str | Path, exif: bool = True) -> np.ndarray:
    """An HWC uint8 RGB image."""
    with _opened(path) as image:
        turn = _TO_UPRIGHT.get(_orientation(image)) if exif else None
        rgb = _to_rgb(image)
        return np.asarray(rgb if turn is None else rgb.transpose(turn))


def probe(path: str | Path, exif: bool = True) -> Probe:
    """The size of an image that is checked to be whole, without decoding it where possible."""
    with _opened(path) as image:
        turned = exif and _orientation(image) in (5, 6, 7, 8)
        if image.format == "PNG":
            image.verify()
        elif image.format != "JPEG" or not _ends_like_a_jpeg(path):
            _to_rgb(image)
        width, height = image.size
    return Probe((width, height) if turned else (height, width), turned)


def to_chw(pixels: np.ndarray) -> np.ndarray:
    return pixels.transpose(2, 0, 1).astype(np.float32)


def to_pixels(img: np.ndarray) -> np.ndarray:
    """The inverse of `to_chw`. Grey images become RGB."""
    if img.ndim != 3 or len(img) not in (1, 3):
        raise UserError(f"an image must have the shape (3, height, width), not {img.shape}")
    if img.dtype != np.uint8:
        if img.min() < -1 or img.max() > 256:
            raise UserError(
                f"an image must hold values from 0 to 255, not {img.min():g} to {img.max():g}; "
                "the model subtracts the mean itself"
            )
        img = np.rint(img).clip(0, 255).astype(np.uint8)
    return np.ascontiguousarray(np.broadcast_to(img, (3, *img.shape[1:])).transpose(1, 2, 0))


def is_image_name(name: str) -> bool:
    return name.lower().endswith(SUFFIXES) and not os.path.basename(name).startswith(".")


@contextlib.contextmanager
def _opened(path: str | Path) -> Iterator[Image.Image]:
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except FileNotFoundError:
        raise UserError(f"{path}: no such image") from None
    except Image.UnidentifiedImageError:
        raise UserError(f"{path}: not a JPEG, PNG, BMP, TIFF or WebP image") from None
    except Image.DecompressionBombError:
        raise UserError(f"{path}: more than the limit of {MAX_PIXELS:,} pixels") from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise UserError(f"{path}: unreadable image: {error}") from error


def _orientation(image: Image.Image) -> int:
    if image.format == "TIFF" or "exif" not in image.info:
        return 1  # Pillow turns TIFF images itself.
    try:
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, ValueError):
        return 1  # Viewers ignore a broken tag too.


def _to_rgb(image: Image.Image) -> Image.Image:
    image.load()
    if image.mode == "F" or image.mode.startswith("I"):
        values = np.asarray(image)
        if image.mode == "F" or values.min() < 0 or values.max() > 0xFFFF:
            raise ValueError("its 32-bit values have no set range; save it with 8 or 16 bits")
        image = Image.fromarray((values >> 8).astype(np.uint8))
    return image if image.mode == "RGB" else image.convert("RGB")


def _ends_like_a_jpeg(path: str | Path) -> bool:
    with open(path, "rb") as file:
        file.seek(-2, os.SEEK_END)
        return file.read() == b"\xff\xd9"
