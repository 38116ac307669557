"""Line plots."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from chainer_det.files import atomic_write

Curve = Sequence[tuple[float, float]]


def plot_curves(
    curves: Mapping[str, Curve],
    x_label: str,
    path: Path,
    marker: str | None = None,
    grid: bool = True,
) -> None:
    figure = Figure(figsize=(7, 4))
    figure.subplots_adjust(0.11, 0.13, 0.97, 0.93)  # A layout engine would draw everything twice.
    axes = figure.subplots()
    for name, points in curves.items():
        axes.plot(*zip(*points), label=name, marker=marker or ("o" if len(points) < 20 else None))
    axes.set_xlabel(x_label)
    axes.grid(grid)
    axes.legend()
    with atomic_write(path, sync=False) as file:
        figure.savefig(file, format=path.suffix[1:] or "png")
