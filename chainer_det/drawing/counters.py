"""Draws counting lines and zones, with their totals."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from chainer_det.drawing.boxes import MIN_FONT_SIZE, Text
from chainer_det.structures.boxes import Array

Overlays = Sequence[tuple[Array, list[str]]]  # Each counter's (x, y) points, and its rows of text.


def draw_counters(image: Image.Image, overlays: Overlays) -> None:
    """Draws each outline, and its rows beside its highest point or below any that are there."""
    draw, width = ImageDraw.Draw(image, "RGBA"), max(2, max(image.size) // 400)
    for points, _ in overlays:
        outline = np.vstack([points, points[:1]]).ravel().tolist()
        draw.line(outline, (0, 0, 0), width + 2, "curve")
        draw.line(outline, (255, 255, 255), width, "curve")
    taken: list[tuple[int, int, int, int]] = []
    for points, rows in overlays:
        texts = [Text(row, max(MIN_FONT_SIZE, max(image.size) // 55)) for row in rows]
        row_height, row_width = np.max([text.size for text in texts], axis=0)
        size = np.array([row_width, row_height * len(texts)])
        corner = points[points[:, 1].argmin()] + width
        left, top = np.minimum(corner, image.size - size).clip(0).astype(int).tolist()
        for x0, y0, x1, y1 in sorted(taken, key=lambda box: box[1]):
            if x0 - size[0] <= left <= x1 and y0 - size[1] <= top <= y1 < image.height - size[1]:
                top = y1 + 1
        taken.append((left, top, left + size[0], top + size[1]))
        draw.rectangle(taken[-1], (0, 0, 0, 190))
        for number, text in enumerate(texts):
            text.draw(draw, top + number * row_height, left, (255, 255, 255))
