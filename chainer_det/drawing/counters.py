"""Draws a counting line or zone, with its totals."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from chainer_det.drawing.boxes import MIN_FONT_SIZE, Text
from chainer_det.structures.boxes import Array


def draw_counter(image: Image.Image, points: Array, rows: Sequence[str]) -> None:
    """Draws the outline through (x, y) `points` on `image`, and `rows` beside its highest point."""
    draw, width = ImageDraw.Draw(image, "RGBA"), max(2, max(image.size) // 400)
    outline = np.vstack([points, points[:1]]).ravel().tolist()
    draw.line(outline, (0, 0, 0), width + 2, "curve")
    draw.line(outline, (255, 255, 255), width, "curve")
    texts = [Text(row, max(MIN_FONT_SIZE, max(image.size) // 55)) for row in rows]
    row_height, row_width = np.max([text.size for text in texts], axis=0)
    size = np.array([row_width, row_height * len(texts)])
    corner = points[points[:, 1].argmin()] + width
    left, top = np.minimum(corner, image.size - size).clip(0).astype(int).tolist()
    draw.rectangle((left, top, left + size[0], top + size[1]), (0, 0, 0, 190))
    for number, text in enumerate(texts):
        text.draw(draw, top + number * row_height, left, (255, 255, 255))
