"""The shapes that people draw in labelling tools, as boxes."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from chainer_det.data.annotations import AnnotationList
from chainer_det.data.formats.parsing.geometry import around_points
from chainer_det.data.formats.parsing.numbers import CROWD_NAMES, DIFFICULT_NAMES, flag, plain_name
from chainer_det.data.names import tidy
from chainer_det.errors import UserError


class Shape(NamedTuple):
    label: str
    coordinates: Sequence[float]  # x1, y1, x2, y2 and so on, which the box must enclose.
    attributes: Mapping[str, str]
    group: int | str | None  # Shapes with one label and group are the visible parts of one object.
    line: int
    where: str


def add_shapes(gathered: AnnotationList, image: int, shapes: Iterable[Shape]) -> None:
    objects: dict[object, list[Shape]] = {}
    for position, shape in enumerate(shapes):
        if not tidy(shape.label):
            raise UserError(f"{shape.where}: the shape has no label")
        if not all(map(math.isfinite, shape.coordinates)):
            raise UserError(f"{shape.where}: a coordinate is not a finite number")
        key = position if shape.group is None else (shape.label, shape.group)
        objects.setdefault(key, []).append(shape)
    for parts in objects.values():
        first = parts[0]
        if len(parts) > 1:
            gathered.problems.add("groups of shapes joined into one box", [first.where])
        difficult, crowd = (
            any(
                flag(text, part.where, name)
                for part in parts
                for name, text in part.attributes.items()
                if plain_name(name) in names
            )
            for names in (DIFFICULT_NAMES, CROWD_NAMES)
        )
        corners = around_points([value for part in parts for value in part.coordinates])
        gathered.add_box(image, corners, first.label, first.line, difficult, crowd)
