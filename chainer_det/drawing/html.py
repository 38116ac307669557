"""The parts of a self-contained HTML page. All text is escaped here, and stays text."""

import base64
import io
from collections.abc import Iterable, Mapping, Sequence
from html import escape

import numpy as np
from matplotlib import colormaps, colors
from matplotlib.figure import Figure
from PIL import Image

from chainer_det.drawing.curves import Curve

MAX_PICTURE_SIDE = 640
_STYLE = """
body{font:15px/1.45 system-ui,sans-serif;max-width:1150px;margin:2em auto;padding:0 1em}
h1{font-size:1.5em;overflow-wrap:anywhere}h2{font-size:1.15em;margin-top:2em}
table{border-collapse:collapse;display:block;overflow-x:auto}
td,th{padding:.3em .8em;text-align:right;border-bottom:1px solid #dde1e7}
td:first-child,th:first-child{text-align:left}
.grid{display:grid;grid-template-columns:repeat(auto-fill,minmax(340px,1fr));gap:1em}
figure{margin:0}figure img,figure svg{width:100%;display:block}
figcaption{font-size:.88em;overflow-wrap:anywhere}
.key{margin-right:1em;display:inline-block}
.key i{display:inline-block;width:.8em;height:.8em;margin-right:.3em}
svg rect{fill:none}svg text{paint-order:stroke;stroke:#000;font-weight:600}
"""


def page(title: str, parts: Iterable[str]) -> str:
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width,initial-scale=1">'
        f"<title>{escape(title)}</title><style>{_STYLE}</style>"
        f"<h1>{escape(title)}</h1>\n" + "\n".join(parts) + "\n</html>\n"
    )


def section(title: str, text: str = "", *parts: str) -> str:
    return f"<h2>{escape(title)}</h2><p>{escape(text)}</p>{''.join(parts)}"


def grid(figures: Iterable[str]) -> str:
    return f'<div class="grid">{"".join(figures)}</div>'


def legend(colours: Mapping[str, str]) -> str:
    return "".join(
        f'<span class="key"><i style="background:{colour}"></i>{escape(name)}</span>'
        for name, colour in colours.items()
    )


def table(rows: Sequence[Sequence[str]], shades: np.ndarray | None = None) -> str:
    """The first row is the heading. `shades`, from 0 to 1, leave out the first row and column."""
    lines = ["".join(f"<th>{escape(cell)}</th>" for cell in rows[0])]
    for number, row in enumerate(rows[1:]):
        levels = [0] * len(row) if shades is None else [0, *shades[number]]
        styles = [
            f' style="background:rgba(49,130,206,{0.6 * v:.2f})"' if v else "" for v in levels
        ]
        lines.append("".join(f"<td{s}>{escape(cell)}</td>" for cell, s in zip(row, styles)))
    return f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>"


def chart(
    curves: Mapping[str, Curve], x_label: str, y_label: str, unit_square: bool = False
) -> str:
    """The names go into an HTML legend, where the browser has fonts for them."""
    figure = Figure(figsize=(4.6, 3.2), dpi=130, layout="constrained")
    axes, palette = figure.subplots(), colormaps["tab10" if len(curves) <= 10 else "tab20"]
    colours = {name: colors.to_hex(palette(i % palette.N)) for i, name in enumerate(curves)}
    for name, points in curves.items():
        axes.plot(*zip(*points), color=colours[name], marker="o" if len(points) < 20 else None)
    axes.set(
        xlabel=x_label,
        ylabel=y_label,
        **({"xlim": (0, 1), "ylim": (0, 1.02)} if unit_square else {}),
    )
    axes.grid(alpha=0.3)
    content = io.BytesIO()
    figure.savefig(content, format="png")
    image = f'<img alt="{escape(y_label)}" src="{_address(content, "png")}">'
    return f"<figure>{image}<figcaption>{legend(colours)}</figcaption></figure>"


def picture(pixels: np.ndarray, marks: Iterable[tuple[np.ndarray, str, str]], caption: str) -> str:
    """Each mark is a box, its colour and its text."""
    image, content = Image.fromarray(pixels), io.BytesIO()
    (width, height), unit = image.size, image.width / 340
    image.thumbnail((MAX_PICTURE_SIDE, MAX_PICTURE_SIDE))
    image.save(content, "JPEG", quality=80)
    shapes = [f'<image width="{width}" height="{height}" href="{_address(content, "jpeg")}"/>']
    for (top, left, bottom, right), colour, text in marks:
        shapes.append(
            f'<rect x="{left:.1f}" y="{top:.1f}" width="{right - left:.1f}" '
            f'height="{bottom - top:.1f}" stroke="{colour}" '
            f'stroke-width="{(1.6 if text else 0.8) * unit:.2f}"/>'
            f'<text x="{left + 2 * unit:.1f}" y="{top + 9 * unit:.1f}" fill="{colour}" '
            f'font-size="{9 * unit:.1f}" stroke-width="{1.6 * unit:.2f}">{escape(text)}</text>'
        )
    drawing = f'<svg viewBox="0 0 {width} {height}">{"".join(shapes)}</svg>'
    return f"<figure>{drawing}<figcaption>{escape(caption)}</figcaption></figure>"


def _address(content: io.BytesIO, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"
