"""Reads Darknet's weight files, which hold bare numbers: only the length says what they are for."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import chainer
import chainer.links as L
import numpy as np
from chainercv.links import Conv2DBNActiv

from chainer_det.errors import UserError
from chainer_det.files import first_bytes
from chainer_det.models.detector_model import DetectorModel
from chainer_det.models.weights.fitting import assign
from chainer_det.models.yolo.slots import FIRST_CLASS
from chainer_det.structures.boxes import Array

_DARKNET_EPS = 1e-5  # The published files were trained with this epsilon in batch norm.
_OF_UNIT = ("bn/beta", "bn/gamma", "bn/avg_mean", "bn/avg_var", "conv/W")

logger = logging.getLogger(__name__)


class _Layer(NamedTuple):
    name: str  # It ends with a slash.
    link: Conv2DBNActiv | L.Convolution2D
    shapes: dict[str, tuple[int, ...]]  # Its arrays come in the file's order.

    @property
    def n_values(self) -> int:
        return sum(int(np.prod(shape)) for shape in self.shapes.values())


def check(path: Path, model: DetectorModel, parts: Sequence[chainer.Link]) -> list[_Layer]:
    """Return the layers that the file holds: all of `parts`, or those of the model's backbone."""
    layers = _layers(model, parts)
    backbone = [layer for layer in layers if layer.name.startswith(model.weight_layout.backbone)]
    header, size = _header_size(path), path.stat().st_size
    whole_size, backbone_size = (
        header + 4 * sum(layer.n_values for layer in some) for some in (layers, backbone)
    )
    if size in (whole_size, backbone_size):
        return layers if size == whole_size else backbone
    outputs = sum(layer.n_values for layer in layers if "b" in layer.shapes)
    more, spare = divmod(size - whole_size, 4 * outputs // (FIRST_CLASS + model.n_fg_class))
    if not spare and model.n_fg_class + more > 0:
        cause = (
            f"It has the length of one for {model.n_fg_class + more} classes. To start from its "
            f"backbone, copy its first bytes to a new file with `head -c {backbone_size}`"
        )
    elif size < whole_size:
        cause = "It is truncated, or for another network"
    else:
        cause = "It is too long, and probably for another network"
    raise UserError(
        f"pretrained: {path} has {size:,} bytes, but Darknet's weights for a "
        f"{type(model).__name__} with {model.n_fg_class} classes have {whole_size:,}, or "
        f"{backbone_size:,} for the backbone alone. {cause}."
    )


def load(path: Path, model: DetectorModel, parts: Sequence[chainer.Link]) -> None:
    """Load the file. If it is refused, the model stays as it was."""
    layers = check(path, model, parts)
    arrays: dict[str, Array] = {}
    with path.open("rb") as file:
        file.seek(_header_size(path))
        for name, link, shapes in layers:
            own = {k: np.fromfile(file, "<f4", np.prod(s)).reshape(s) for k, s in shapes.items()}
            if not all(np.isfinite(array).all() for array in own.values()):
                raise UserError(f"pretrained: {path} holds non-finite values, in {name[:-1]}")
            if isinstance(link, Conv2DBNActiv):
                variance = own["bn/avg_var"]
                if (variance < 0).any():
                    raise UserError(
                        f"pretrained: {path} gives {name[:-1]} a negative variance; it is damaged, "
                        "or for another network"
                    )
                own["bn/gamma"] *= np.sqrt((variance + link.bn.eps) / (variance + _DARKNET_EPS))
            else:
                own = {key: _y_before_x(array, model.n_fg_class) for key, array in own.items()}
            arrays |= {name + key: array for key, array in own.items()}
    assign(model, arrays)
    whole = "b" in layers[-1].shapes
    what = "the whole detector, with its classes taken in order" if whole else "the backbone"
    logger.info(f"pretrained: {path}: Darknet's weights for {what}")


def _layers(model: chainer.Link, parts: Sequence[chainer.Link]) -> list[_Layer]:
    names, layers = {id(link): name[1:] + "/" for name, link in model.namedlinks()}, []
    for link in (link for part in parts for link in part.links()):
        if isinstance(link, Conv2DBNActiv):
            shapes = dict(zip(_OF_UNIT, [link.bn.beta.shape] * 4 + [link.conv.W.shape]))
            layers.append(_Layer(names[id(link)], link, shapes))
        elif isinstance(link, L.Convolution2D) and link.b is not None:
            layers.append(_Layer(names[id(link)], link, {"b": link.b.shape, "W": link.W.shape}))
    return layers


def _header_size(path: Path) -> int:
    """Return the header's size in bytes.

    It holds three version numbers and the count of images seen, which has 64 bits from version 0.2
    on.
    """
    major, minor = np.frombuffer(first_bytes(path).ljust(8, b"\0"), "<i4").tolist()
    return 20 if 10 * major + minor >= 2 and max(major, minor) < 1000 else 16


def _y_before_x(array: Array, n_classes: int) -> Array:
    """Reorder an output layer's rows, from Darknet's x, y, w, h to ChainerCV's y, x, h, w."""
    order = [1, 0, 3, 2, *range(4, FIRST_CLASS + n_classes)]
    return array.reshape(-1, len(order), array[0].size)[:, order].reshape(array.shape)
