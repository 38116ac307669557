"""Reads image files, for training and prediction alike.

The content decides the format, not the extension. An `ImageRule` decides the rest.
"""

import contextlib
import os
import struct
import warnings
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal, NamedTuple

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin

from chainer_det.data.pixel_range import PixelRange, to_8_bits
from chainer_det.errors import UserError
from chainer_det.files import MEGABYTE, reading

# `force` is `apply`, also where the annotations give the size that an image has before its turn.
Exif = Literal["apply", "force", "ignore"]
Alpha = Literal["show_if_flat", "drop"]

COMMON_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".jfif", ".jpe")
_RARE_SUFFIXES = (".avif", ".gif", ".jp2", ".j2k", ".pbm", ".pgm", ".ppm", ".pnm", ".pfm", ".mpo")
# Searches find these too, so that they are reported instead of overlooked.
_UNSUPPORTED_SUFFIXES = (".heic", ".heif", ".dcm", ".dicom", ".jxl", ".exr", ".dng")
SUFFIXES = COMMON_SUFFIXES + _RARE_SUFFIXES + _UNSUPPORTED_SUFFIXES
MAX_PIXELS = 170_000_000

_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "PPM", "JPEG2000", "AVIF")
_STRIP_PIXELS = 1 << 20
_ORIENTATION = ExifTags.Base.Orientation
_INVERSE_ORIENTATION = {6: 8, 8: 6}  # Each of the others undoes itself.


@dataclass(frozen=True)
class ImageRule:
    """Says how files become 8-bit RGB. A run saves its rule, and predicts by it."""

    exif: Exif = "apply"
    pixel_range: PixelRange = "high_byte"
    alpha: Alpha = "show_if_flat"
    always_turn_tiff: bool = False  # Even with `exif: ignore`.

    def __post_init__(self) -> None:
        if not isinstance(self.pixel_range, str) and self.pixel_range[0] >= self.pixel_range[1]:
            raise UserError(f"pixel_range must be [low, high], got {list(self.pixel_range)}")


DEFAULT_RULE = ImageRule()


class Probe(NamedTuple):
    """What `probe` has found out about an image file."""

    size: tuple[int, int]  # Height and width, as `read_pixels` returns them.
    turned: bool  # Whether the EXIF tag swapped the two.
    format: str
    is_deep: bool  # Whether it has more than 8 bits a value.
    losses: list[str]  # What reading leaves out.
    values: np.ndarray | None  # HWC as stored, perhaps at a reduced size. None if not decoded.


def read_image(
    path: str | Path, exif: Exif = "apply", pixel_range: tuple[float, float] | None = None
) -> np.ndarray:
    """Returns a CHW float32 RGB image with values from 0 to 255.

    In an image of more than 8 bits, `pixel_range` gives the values that become 0 and 255.
    Without it, 16-bit values keep their high byte, unless that leaves the image nearly black.
    """
    pixels = read_pixels(path, ImageRule(exif, pixel_range or "high_byte"))
    is_dark = not pixel_range and pixels.max() < 16 and probe(path).is_deep
    if is_dark and read_pixels(path, ImageRule(exif, (0, 255))).any():
        raise UserError(
            f"{path}: its values fit 12 of its 16 bits, and one file cannot tell the range. "
            "Pass it, such as `pixel_range=(0, 4095)` for 12 bits or `(0, 65535)` for 16."
        )
    return to_chw(pixels)


def read_pixels(path: str | Path, rule: ImageRule = DEFAULT_RULE) -> np.ndarray:
    """Returns an HWC uint8 RGB image."""
    with opened(path) as image:
        orientation = orientation_of(image)
        pixels = decoded(image, rule)
        if pixels.dtype != np.uint8:
            pixels = to_8_bits(pixels, rule.pixel_range)
        if pixels.shape[2] == 1:
            pixels = pixels.repeat(3, axis=2)
        if image.format != "TIFF":
            return turn(pixels, orientation) if is_turned_by(image, rule) else pixels
        if is_turned_by(image, rule):  # The decoders turn TIFF images themselves.
            return pixels
        return turn(pixels, _INVERSE_ORIENTATION.get(orientation, orientation))


def probe(path: str | Path, rule: ImageRule = DEFAULT_RULE, decode: bool = False) -> Probe:
    """Check that an image is whole. JPEG and PNG images are decoded only on request."""
    with opened(path) as image:
        is_sideways = orientation_of(image) in (5, 6, 7, 8)
        width, height = image.size
        if is_sideways and image.format == "TIFF":  # Pillow gives its upright size.
            width, height = height, width
        turned = is_sideways and is_turned_by(image, rule)
        is_deep, losses, values = has_deep_values(image), _losses(image), None
        if image.format == "PNG" and not decode:
            image.verify()
        elif decode or image.format != "JPEG" or not _ends_like_a_jpeg(path):
            image.draft(None, (256, 256))
            values = decoded(image, rule)
            if rule.pixel_range == "high_byte" and values.dtype != np.uint8:
                to_8_bits(values, "high_byte")  # Raises for values that have none.
        size = (width, height) if turned else (height, width)
        return Probe(size, turned, image.format or "", is_deep, losses, values)


def checksum(path: str | Path) -> int:
    """Return the CRC-32 of the whole file."""
    value = 0
    with reading(path) as file:
        while block := file.read(MEGABYTE):
            value = zlib.crc32(block, value)
    return value


def to_chw(pixels: np.ndarray) -> np.ndarray:
    return pixels.transpose(2, 0, 1).astype(np.float32)


def to_pixels(img: np.ndarray) -> np.ndarray:
    """Undoes `to_chw`. Grey images become RGB."""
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


def has_common_suffix(name: str) -> bool:
    return name.lower().endswith(COMMON_SUFFIXES)


@contextlib.contextmanager
def opened(path: str | Path) -> Iterator[Image.Image]:
    Image.init()
    formats = [name for name in _FORMATS if name in Image.OPEN]  # Older Pillows lack AVIF.
    try:
        # Given a path, Pillow maps the file into memory, which garbles a sideways grey TIFF.
        with (
            warnings.catch_warnings(action="ignore"),
            open(path, "rb") as file,
            Image.open(file, formats=formats) as image,
        ):
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except FileNotFoundError:
        raise UserError(f"{path}: no such image") from None
    except Image.UnidentifiedImageError:
        raise UserError(f"{path}: {_why_unidentified(path)}") from None
    except Image.DecompressionBombError:
        raise UserError(f"{path}: more than the limit of {MAX_PIXELS:,} pixels") from None
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError, cv2.error) as error:
        raise UserError(f"{path}: unreadable image: {error}") from error


def _why_unidentified(path: str | Path) -> str:
    suffix = Path(path).suffix.lower()
    if suffix in _UNSUPPORTED_SUFFIXES:
        return f"{suffix[1:].upper()} is an unsupported format; convert it to PNG or JPEG"
    with (
        contextlib.suppress(SyntaxError, OSError, KeyError, ValueError, struct.error),
        warnings.catch_warnings(action="ignore"),
        open(path, "rb") as file,
    ):
        header = file.read(16)
        is_big_tiff = header[2:3] == b"+"
        tags = TiffImagePlugin.ImageFileDirectory_v2(header if is_big_tiff else header[:8])
        file.seek(tags.next)
        tags.load(file)
        bits = tags[ExifTags.Base.BitsPerSample][0]
        return (
            f"a TIFF with {tags.get(ExifTags.Base.SamplesPerPixel, 1)} bands of {bits} bits, "
            "which cannot be read; save one band, or three as RGB of 8 or 16 bits"
        )
    return "not a JPEG, PNG, BMP, TIFF, WebP, AVIF, GIF, JPEG 2000 or PNM image"


def orientation_of(image: Image.Image) -> int:
    """Returns the EXIF orientation. Call this before decoding, which removes a TIFF's tag."""
    if image.format != "TIFF" and "exif" not in image.info:
        return 1
    try:
        return image.getexif().get(_ORIENTATION, 1)
    except (SyntaxError, ValueError):
        return 1  # Viewers ignore a broken tag too.


def is_turned_by(image: Image.Image, rule: ImageRule) -> bool:
    return rule.exif != "ignore" or (rule.always_turn_tiff and image.format == "TIFF")


def turn(pixels: np.ndarray, orientation: int) -> np.ndarray:
    if orientation not in range(2, 9):
        return pixels
    # A fresh image, since Pillow rewrites the other tags and fails on damaged ones.
    image = Image.fromarray(pixels)
    image.getexif()[_ORIENTATION] = orientation
    ImageOps.exif_transpose(image, in_place=True)
    return _as_array(image)


def has_deep_values(image: Image.Image) -> bool:
    if image.mode == "F" or image.mode.startswith("I"):
        return True
    if image.mode not in ("RGB", "RGBA"):
        return False
    # Pillow's modes have no 16-bit colour, so only the decoder's arguments show it.
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return image.tag_v2.get(ExifTags.Base.BitsPerSample, (8,))[0] > 8
    arguments = [tile[3] for tile in getattr(image, "tile", ())]
    if image.format == "PPM":
        return any(isinstance(a, tuple) and a[-1] > 255 for a in arguments)
    return image.format == "PNG" and any(";16" in str(a) for a in arguments)


def _losses(image: Image.Image) -> list[str]:
    losses = []
    if image.format != "MPO" and getattr(image, "is_animated", False):
        losses.append("images with several pages or frames, of which only the first is read")
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        n_read = len(set(image.getbands()) - {"A", "a", "X"})
        n_alpha = sum(kind in (1, 2) for kind in image.tag_v2.get(ExifTags.Base.ExtraSamples, ()))
        if image.tag_v2.get(ExifTags.Base.SamplesPerPixel, 1) > n_read + n_alpha:
            losses.append("images with more bands than grey or RGB, whose other bands are dropped")
    return losses


def decoded(image: Image.Image, rule: ImageRule) -> np.ndarray:
    """Returns HWC pixels with one or three channels: uint8, or as stored if they are deeper."""
    if image.mode == "F" or image.mode.startswith("I"):
        return np.asarray(image)[..., None]
    # Pillow keeps only the high byte of 16-bit colour, so OpenCV decodes the stream that it holds.
    if rule.pixel_range != "high_byte" and has_deep_values(image) and (stream := stream_of(image)):
        stream.seek(0)
        content, page = np.frombuffer(stream.read(), np.uint8), image.tell()
        _, pages = cv2.imdecodemulti(content, cv2.IMREAD_UNCHANGED, None, (page, page + 1))
        if not pages:
            raise ValueError("its 16-bit colour cannot be decoded")
        return pages[0][..., None] if pages[0].ndim == 2 else pages[0][..., 2::-1]
    image.load()
    if rule.alpha == "show_if_flat" and image.has_transparency_data:
        image = _show_alpha_if_flat(image.convert("RGBA"))
    return _as_array(image if image.mode == "RGB" else image.convert("RGB"))


def stream_of(image: Image.Image) -> IO[bytes] | None:
    """Return the open stream that holds an image's pixels, until Pillow has loaded them."""
    return getattr(image, "fp", None) if getattr(image, "tile", None) else None


def _as_array(image: Image.Image) -> np.ndarray:
    """Copies an RGB image a strip at a time, since Pillow copies twice what it hands over."""
    pixels = np.empty((image.height, image.width, 3), np.uint8)
    n_rows = _STRIP_PIXELS // image.width + 1
    for top in range(0, image.height, n_rows):
        strip = image.crop((0, top, image.width, min(top + n_rows, image.height)))
        pixels[top : top + n_rows] = np.asarray(strip)
    return pixels


def _show_alpha_if_flat(image: Image.Image) -> Image.Image:
    """Puts a one-colour drawing, which only alpha shows, on a ground that contrasts."""
    *colours, alpha = np.array(image.getextrema())
    if alpha[0] == alpha[1] or any(low != high for low, high in colours):
        return image
    ground = "white" if np.mean(colours) < 128 else "black"
    return Image.alpha_composite(Image.new("RGBA", image.size, ground), image)


def _ends_like_a_jpeg(path: str | Path) -> bool:
    with open(path, "rb") as file:
        file.seek(-2, os.SEEK_END)
        return file.read() == b"\xff\xd9"
