"""Defines a frame and where it comes from, without PyAV, which is slow to import."""

import re
from pathlib import Path
from typing import NamedTuple

from chainer_det.structures.boxes import Array

VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv"),
    *(".mts", ".m2ts", ".flv", ".3gp", ".ogv", ".h264"),
)

Location = Path | str | int  # A file, a URL, or a camera's number.


class Frame(NamedTuple):
    """An image, and where it comes from."""

    pixels: Array  # HWC uint8 RGB.
    source: str | None = None
    number: int | None = None  # In a video or a sequence of images, from 0.
    time: float | None = None  # In a video: the seconds since its first frame.


def is_video(location: Location) -> bool:
    return not isinstance(location, Path) or location.suffix.lower() in VIDEO_SUFFIXES


def public_name(location: Location) -> str:
    """Names a URL by its host alone, because any other part may hold a password."""
    if isinstance(location, str):
        scheme, _, rest = location.partition("://")
        return f"{scheme}://{re.split('[/?#]', rest.rpartition('@')[2])[0]}"
    return f"/dev/video{location}" if isinstance(location, int) else str(location)
