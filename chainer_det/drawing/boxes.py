"""Draws boxes, or the classes of the whole image, with their names."""

import colorsys
import io
import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageColor, ImageDraw

from chainer_det.drawing.fonts import legible
from chainer_det.drawing.placing import MAX_CAPTIONS, emptiest_spot, place_captions
from chainer_det.files import atomic_write
from chainer_det.structures.boxes import Array, Size, box_areas
from chainer_det.structures.instances import Instances

MIN_SIDE = 512  # Smaller images are enlarged.
PLAIN_BOX_SIDE, MAX_ENLARGED_SIDE = 32, 1400  # So are those with smaller boxes, up to a limit.
MIN_FONT_SIZE = 10
MAX_LEGEND_ROWS, MAX_NAME_LENGTH = 12, 40

# Light colours: pure blue and purple are as dark as a grey photo, and vanish in it.
_FIRST_COLOURS = [
    "#ffe119",
    "#00e6ff",
    "#ff6edc",
    "#5aff46",
    "#ff9628",
    "#b4a0ff",
    "#ff5050",
    "#ffffff",
]
_EDGE_COLOUR = (0, 0, 0, 130)  # Around each line, for light backgrounds.


def draw_boxes(
    pixels: np.ndarray,
    objects: Instances,
    label_names: Sequence[str],
    enlarge: bool = True,
    traces: Sequence[Sequence[Array]] | None = None,
) -> Image.Image:
    """Draws on a copy of HWC uint8 RGB `pixels`, which keeps its size unless `enlarge` is set.

    Lines and captions are sized by their box. If any caption finds no room, a legend is added.
    `traces` has each object's closed lines, which replace its box, and its dots.
    """
    image, bbox, label = Image.fromarray(pixels), objects.bbox, objects.label
    score, track_ids = objects.fields.get("score"), objects.fields.get("track_id")
    is_finite = np.isfinite(bbox).all(axis=1)
    order = np.arange(len(bbox)) if score is None else np.argsort(-score, kind="stable")
    order = order[is_finite[order]]
    bbox, labels = bbox[order].clip(0, np.tile(pixels.shape[:2], 2)), label[order].tolist()
    sides = np.sqrt(box_areas(bbox).clip(1))
    zoom = _zoom(max(image.size), sides) if enlarge else 1
    if zoom > 1:
        image = image.resize((image.width * zoom, image.height * zoom))
    size, longer_side = (image.height, image.width), max(image.size)
    draw = ImageDraw.Draw(image, "RGBA")

    # Lines lie around the box, so they hide none of a small object. The thinnest is still seen
    # when a large photo is fitted to a screen.
    thinnest = max(1, round(longer_side / 1500))
    widths = (sides * zoom // 16).clip(thinnest, max(2, longer_side // 400)).astype(int)
    lines, frames = (_grown(bbox * zoom, widths + edge, size) for edge in (0, 1))

    names = {i: _shortened(label_names[i]) for i in set(labels)}
    captions = []
    if len(bbox) <= MAX_CAPTIONS:
        font_sizes = (sides * zoom / 4).clip(MIN_FONT_SIZE, max(MIN_FONT_SIZE, longer_side / 55))
        for i, number, font_size in zip(order, labels, font_sizes):
            text = names[number] if score is None else f"{names[number]} {score[i]:.2f}"
            if track_ids is not None and track_ids[i] >= 0:
                text = f"{names[number]} #{track_ids[i]}"
            captions.append(Text(text, int(font_size)))
    placed = place_captions(frames, [caption.size for caption in captions], size)
    if len(placed) < len(bbox):
        rows = [(f"{names[i]}: {count}", i) for i, count in Counter(labels).most_common()]
        _draw_legend(draw, size, longer_side // 70, rows, np.vstack([frames, *placed.values()]))
    own = [[line * zoom for line in traces[i]] if traces else [] for i in order]
    is_boxed = np.array([all(len(line) < 2 for line in row) for row in own], bool)
    for frame in frames[is_boxed].tolist():
        draw.rectangle(_corners(frame), outline=_EDGE_COLOUR)
    for i, width in reversed(list(enumerate(widths.tolist()))):
        if is_boxed[i]:
            draw.rectangle(_corners(lines[i]), outline=class_colour(labels[i]), width=width)
        _draw_traces(draw, own[i], class_colour(labels[i]), width)
    for i, spot in placed.items():
        draw.rectangle(_corners(spot), class_colour(labels[i]))
        captions[i].draw(draw, spot[0], spot[1], (0, 0, 0))
    return image


def _draw_traces(
    draw: ImageDraw.ImageDraw, lines: Sequence[Array], colour: tuple[int, ...], width: int
) -> None:
    """Each dot has the colour of its position, so that keypoints can be told apart."""
    for position, line in enumerate(lines):
        # Pillow counts from the centres of pixels, and draws a line to a far point slowly.
        points = (line[:, ::-1] - 0.5).clip(-1e5, 1e5).round().tolist()
        if len(points) == 1:
            draw.circle(points[0], width + 2, class_colour(position + 1), _EDGE_COLOUR)
        elif points:
            closed = [value for point in (*points, points[0]) for value in point]
            draw.line(closed, _EDGE_COLOUR, width + 2)
            draw.line(closed, colour, width)


class Text:
    """One line of text, with a margin around it."""

    def __init__(self, text: str, font_size: int) -> None:
        self._text, self._font = legible(text, font_size)
        self._margin = font_size // 5
        width = math.ceil(self._font.getlength(self._text))
        self.size: Size = font_size + self._margin, width + 2 * self._margin

    def draw(self, draw: ImageDraw.ImageDraw, top: int, left: int, colour: Sequence[int]) -> None:
        start = (left + self._margin, top + self.size[0] // 2)
        draw.text(start, self._text, tuple(colour), self._font, anchor="lm")


def draw_classes(
    pixels: Array, label: Array, label_names: Sequence[str], score: Array, enlarge: bool
) -> Image.Image:
    """Lists the classes of a whole image, in the given order, in its top left corner."""
    image = Image.fromarray(pixels)
    if enlarge and (zoom := _zoom(max(image.size), np.zeros(0))) > 1:
        image = image.resize((image.width * zoom, image.height * zoom))
    rows = [(f"{_shortened(label_names[i])} {s:.2f}", i) for i, s in zip(label.tolist(), score)]
    if rows:
        draw, size = ImageDraw.Draw(image, "RGBA"), (image.height, image.width)
        _draw_legend(draw, size, max(size) // 30, rows, np.zeros((0, 4)))
    return image


def _draw_legend(
    draw: ImageDraw.ImageDraw, size: Size, font_size: int, rows: list[tuple[str, int]], taken: Array
) -> None:
    """Writes the first `rows`, each in its class's colour, where they cover least of `taken`."""
    font_size = max(MIN_FONT_SIZE, font_size)
    lines = [(Text(text, font_size), class_colour(i)) for text, i in rows[:MAX_LEGEND_ROWS]]
    if n_left_out := len(rows) - len(lines):
        lines.append((Text(f"and {n_left_out} more", font_size), (255, 255, 255)))
    height, width = np.max([text.size for text, _ in lines], axis=0)
    spot = emptiest_spot(taken, (height * len(lines), width), size)
    draw.rectangle(_corners(spot), (0, 0, 0, 190))
    for number, (text, colour) in enumerate(lines):
        text.draw(draw, spot[0] + number * height, spot[1], colour)


def _zoom(longer_side: int, box_sides: Array) -> int:
    for_boxes = math.ceil(PLAIN_BOX_SIDE / np.median(box_sides)) if len(box_sides) else 1
    return max(1, MIN_SIDE // longer_side, min(for_boxes, MAX_ENLARGED_SIDE // longer_side))


def _grown(bbox: Array, margins: Array, size: Size) -> Array:
    return (bbox.round() + margins[:, None] * [-1, -1, 1, 1]).clip(0, np.tile(size, 2)).astype(int)


def _shortened(name: str) -> str:
    line = " ".join(name.split())
    return line if len(line) <= MAX_NAME_LENGTH else line[: MAX_NAME_LENGTH - 3] + "..."


def _corners(box: Array | Sequence[int]) -> tuple[int, int, int, int]:
    """Converts a box to Pillow's form, which includes the last row and column."""
    top, left, bottom, right = map(int, box)
    return left, top, max(left, right - 1), max(top, bottom - 1)


def save_picture(image: Image.Image, path: Path) -> None:
    with atomic_write(path, sync=False) as file:
        file.write(encode_picture(image, path.suffix))


def encode_picture(image: Image.Image, suffix: str) -> bytes:
    """Encodes as PNG for the suffix `.png`, and else as JPEG."""
    content, kind = io.BytesIO(), "PNG" if suffix == ".png" else "JPEG"
    image.save(content, kind, quality=92, compress_level=1)  # Photographs barely shrink further.
    return content.getvalue()


def class_colour(label: int) -> tuple[int, ...]:
    if 0 <= label < len(_FIRST_COLOURS):
        return ImageColor.getrgb(_FIRST_COLOURS[label])
    # Steps of the golden ratio keep any number of hues apart.
    return tuple(round(255 * c) for c in colorsys.hsv_to_rgb((0.15 + label * 0.618) % 1, 0.5, 1))
