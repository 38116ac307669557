"""Writes a line plot to a file."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from chainer_det.files import atomic_write

Points = Sequence[tuple[float, float]]


def plot_curves(
    curves: Mapping[str, Points],
    x_label: str,
    path: Path,
    marker: str | None = None,
    grid: bool = True,
) -> None:
    figure = Figure(figsize=(7, 4))
    figure.subplots_adjust(0.11, 0.13, 0.97, 0.93)  # A layout engine would draw everything twice.
    axes = figure.subplots()
    lines = [
        axes.plot(*zip(*points), marker=marker or ("o" if len(points) < 20 else None))[0]
        for points in curves.values()
    ]
    axes.set_xlabel(x_label, parse_math=False, usetex=False)
    axes.grid(grid)
    # Names are set afterwards: a legend drops those that start with `_`, and reads `$` as TeX.
    legend = axes.legend(lines, ["name"] * len(lines))
    for text, name in zip(legend.get_texts(), curves):
        text.set(text=name, parse_math=False, usetex=False)
    with atomic_write(path, sync=False) as file:
        figure.savefig(file, format=path.suffix[1:] or "png")
