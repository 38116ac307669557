"""Encodes charts and photos as `data:` addresses, for an HTML page that needs no other file."""

import base64
import io
import math
from collections.abc import Mapping
from typing import NamedTuple

import cv2
import numpy as np
from matplotlib import colormaps, colors
from matplotlib.figure import Figure
from PIL import Image

from chainer_det.drawing.curves import Points


class Chart(NamedTuple):
    address: str
    title: str
    colours: dict[str, str]  # By curve name. The page writes the legend, in the browser's fonts.


def chart(
    curves: Mapping[str, Points], x_label: str, y_label: str, unit_square: bool = False
) -> Chart:
    """Draws a line chart without a legend. With `unit_square`, both axes run from 0 to 1."""
    figure = Figure(figsize=(4.6, 3.2), dpi=130, layout="constrained")
    axes, palette = figure.subplots(), colormaps["tab10" if len(curves) <= 10 else "tab20"]
    colours = {name: colors.to_hex(palette(i % palette.N)) for i, name in enumerate(curves)}
    for name, points in curves.items():
        axes.plot(*zip(*points), color=colours[name], marker="o" if len(points) < 20 else None)
    axes.set(xlabel=x_label, ylabel=y_label)
    if unit_square:
        axes.set(xlim=(0, 1), ylim=(0, 1.02))
    axes.grid(alpha=0.3)
    content = io.BytesIO()
    figure.savefig(content, format="png")
    return Chart(_address(content, "png"), y_label, colours)


def photo(pixels: np.ndarray, max_side: int, max_bytes: int) -> str:
    """Returns the address of an HWC uint8 RGB image, reduced until it meets both limits."""
    scale = min(1.0, max_side / max(pixels.shape[:2]))
    while True:
        size = [max(1, round(side * scale)) for side in pixels.shape[1::-1]]
        image = Image.fromarray(cv2.resize(pixels, size, interpolation=cv2.INTER_AREA))
        content = io.BytesIO()
        image.save(content, "JPEG", quality=80)
        if content.tell() <= max_bytes:
            return _address(content, "jpeg")
        scale *= 0.95 * math.sqrt(max_bytes / content.tell())


def _address(content: io.BytesIO, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"
