"""Checks and converts the images that a caller has in memory."""

import contextlib
import os
from collections.abc import Iterable, Iterator

import numpy as np
from PIL import Image, ImageFile

from chainer_det.data import images
from chainer_det.data.pixel_range import to_8_bits
from chainer_det.errors import UserError
from chainer_det.structures.boxes import Array

_USE_DETECT = "`detect` takes paths, PIL images and (height, width, 3) arrays"


def pixels_of(image: object, rule: images.ImageRule) -> Array:
    """Convert a PIL image or an HWC array to HWC uint8 RGB, as `rule` would read its file."""
    if isinstance(image, Image.Image):
        return _pixels_of_pil(image, rule)
    if not isinstance(image, np.ndarray):
        raise UserError(f"{_USE_DETECT}, or a list of them; got {type(image).__name__}")
    values = image[..., None] if image.ndim == 2 else image
    if values.ndim != 3 or values.shape[2] not in (1, 3, 4) or not values.size:
        hint = "; channels come first only for `predict`" if image.shape[:1] == (3,) else ""
        raise UserError(f"{_USE_DETECT}; got the shape {image.shape}{hint}")
    if values.dtype == np.uint16 or (values.dtype != np.uint8 and _has_range(rule, values)):
        values = to_8_bits(values, rule.pixel_range)
    _refuse_fractions(values)
    return _as_rgb(values)


def checked_for_predict(imgs: Iterable[Array], is_built_in: bool) -> list[Array]:
    """Refuse the usual mistakes by name. A user's own model may take other shapes and values."""
    _refuse_file(imgs)
    if is_built_in and getattr(imgs, "ndim", 4) != 4:
        raise UserError(f"`predict` takes a list of images, even of one; {_USE_DETECT}")
    imgs = list(imgs)
    for img in imgs:
        _refuse_file(img)
        if is_built_in and isinstance(img, np.ndarray):
            if img.ndim == 3 and len(img) != 3 and img.shape[2] in (3, 4):
                raise UserError(
                    f"an image must have the shape (3, height, width), not {img.shape}, which has "
                    f"its channels last. Pass img.transpose(2, 0, 1); or {_USE_DETECT}"
                )
            _refuse_fractions(img)
    return imgs


def _pixels_of_pil(image: Image.Image, rule: images.ImageRule) -> Array:
    is_turned = rule.exif != "ignore" and image.format != "TIFF"  # Pillow turns a TIFF itself.
    orientation = images.orientation_of(image) if is_turned else 1
    try:
        with _without_file_name(image):
            values = images.decoded(image, rule)
        if values.dtype != np.uint8:
            values = to_8_bits(values, rule.pixel_range)
        elif _has_lost_bits(image, values, rule):
            raise UserError(
                "Pillow has kept only 8 of this image's 16 bits a colour. Pass its path, a uint16 "
                "array, or the image straight from `Image.open`."
            )
    except (OSError, ValueError) as error:
        raise UserError(f"the PIL image cannot be read: {error}") from error
    return images.turn(_as_rgb(values), orientation)


@contextlib.contextmanager
def _without_file_name(image: Image.Image) -> Iterator[None]:
    """Hide the file's name, with which Pillow would map it and garble a sideways grey TIFF."""
    with contextlib.ExitStack() as stack:
        if isinstance(image, ImageFile.ImageFile):
            stack.callback(setattr, image, "filename", image.filename)
            image.filename = ""
        yield


def _has_lost_bits(image: Image.Image, values: Array, rule: images.ImageRule) -> bool:
    """Return whether these are the high bytes of colour that the run reads by a narrower range."""
    if isinstance(rule.pixel_range, str) or tuple(rule.pixel_range) == (0, 0xFFFF):
        return False
    # A loaded PNG has forgotten its depth, but 12-bit colour leaves no byte above 15.
    is_colour_png = image.format == "PNG" and image.mode == "RGB"
    is_dark = 0 < values.max() <= rule.pixel_range[1] / 256 < 64
    return images.has_deep_values(image) or (is_colour_png and is_dark)


def _refuse_file(value: object) -> None:
    if isinstance(value, str | os.PathLike | Image.Image):
        kind = "a PIL image" if isinstance(value, Image.Image) else "a path"
        raise UserError(f"`predict` takes a list of arrays, not {kind}; {_USE_DETECT}")


def _has_range(rule: images.ImageRule, values: Array) -> bool:
    """Return whether the values are in the run's `pixel_range`, rather than from 0 to 255."""
    if isinstance(rule.pixel_range, str):
        return False
    is_from_0_to_1 = rule.pixel_range[1] <= 1 and values.max() <= 1
    return is_from_0_to_1 or values.max() > 256 or values.min() < -1


def _refuse_fractions(values: Array) -> None:
    """Refuse an image scaled from 0 to 1. One that is just nearly black has whole numbers."""
    is_small = values.dtype.kind == "f" and values.size and values.max() <= 1
    if is_small and values.min() >= 0 and (values % 1).any():
        raise UserError("the image has values from 0 to 1, but needs 0 to 255; multiply it by 255")


def _as_rgb(values: Array) -> Array:
    return images.to_pixels(values[..., :3].transpose(2, 0, 1))
