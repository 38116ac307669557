"""Holds the objects of one image, labelled or predicted, in a table with a row for each."""

import abc
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from chainer_det.structures.affine import Affine, bounds_of
from chainer_det.structures.boxes import Array, Size, clip_boxes

Index = Array | slice | Sequence[int]  # Selects rows: a mask, row numbers or a slice.


class Field(abc.ABC):
    """A column of `Instances` that moves with the image. No method changes it in place."""

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def __getitem__(self, index: Index) -> Self: ...

    @classmethod
    @abc.abstractmethod
    def concat(cls, parts: Sequence[Self]) -> Self: ...

    @abc.abstractmethod
    def blank(self, n: int) -> Self:
        """Returns `n` rows for objects that lack this field."""

    @abc.abstractmethod
    def transformed(self, affine: Affine) -> Self: ...

    @abc.abstractmethod
    def tolist(self) -> list[Any]:
        """Returns a JSON value for each row. A point is written as x, y."""

    def clipped(self, size: Size) -> Self:
        """Returns the field as it is seen in an image of `size`, with all of its rows."""
        return self

    def merged(self) -> Self:
        """Returns one row for an object of which the rows are pieces, the surest first."""
        return self[:1]

    def bounds(self) -> Array | None:
        """Returns the objects' (R, 4) boxes if the field shows them, with NaN for blank rows."""
        return None

    @property
    def can_mirror(self) -> bool:
        """Whether the field is still right in a mirrored image."""
        return True


Column = Array | Field


class Instances:
    """Holds `bbox` (R, 4) float32, `label` (R,) int32, and any named `fields` with R rows.

    A field is a `Field`, or a plain array, which does not move with the image.
    """

    __slots__ = ("bbox", "fields", "label")

    def __init__(self, bbox: Array, label: Array, **fields: Column) -> None:
        self.bbox, self.label = bbox, label
        self.fields: dict[str, Any] = fields
        for name, column in (("label", label), *fields.items()):
            if len(column) != len(bbox):
                raise ValueError(f"{name} has {len(column)} rows, but there are {len(bbox)} boxes")

    @classmethod
    def empty(cls, **fields: Column) -> Self:
        return cls(np.zeros((0, 4), np.float32), np.zeros(0, np.int32), **fields)

    @classmethod
    def concat(cls, parts: Sequence["Instances"]) -> Self:
        """Joins the rows of `parts`. A part that lacks a field gets blank rows, or zeros."""
        examples = {name: column for part in parts for name, column in part.fields.items()}
        fields: dict[str, Column] = {}
        for name, example in examples.items():
            columns: list[Any] = [
                part.fields[name] if name in part.fields else _blank(example, len(part))
                for part in parts
            ]
            join = example.concat if isinstance(example, Field) else np.concatenate
            fields[name] = join(columns)
        bbox, label = np.concatenate([p.bbox for p in parts]), [p.label for p in parts]
        return cls(bbox, np.concatenate(label), **fields)

    @property
    def score(self) -> Array:
        """The (R,) confidences, which predictions have."""
        return self.fields["score"]

    @property
    def can_mirror(self) -> bool:
        return all(c.can_mirror for c in self.fields.values() if isinstance(c, Field))

    def __len__(self) -> int:
        return len(self.bbox)

    def __getitem__(self, index: Index) -> Self:
        fields = {name: column[index] for name, column in self.fields.items()}
        return type(self)(self.bbox[index], self.label[index], **fields)

    def __repr__(self) -> str:
        return f"<{len(self)} Instances: {', '.join(['bbox', 'label', *self.fields])}>"

    def replace(self, **columns: Any) -> Self:
        """Returns a copy in which `bbox`, `label` or fields are replaced or added."""
        return type(self)(**{"bbox": self.bbox, "label": self.label, **self.fields, **columns})

    def without(self, *names: str) -> Self:
        fields = {name: column for name, column in self.fields.items() if name not in names}
        return type(self)(self.bbox, self.label, **fields)

    def transformed(self, affine: Affine) -> Self:
        fields = {
            name: column.transformed(affine) if isinstance(column, Field) else column
            for name, column in self.fields.items()
        }
        bbox = affine.boxes(self.bbox)
        if not affine.keeps_boxes_upright:  # The box around a turned box is too large.
            for column in fields.values():
                if isinstance(column, Field) and (bounds := column.bounds()) is not None:
                    bbox = np.where(np.isnan(bounds), bbox, bounds).astype(np.float32)
        return type(self)(bbox, self.label, **fields)

    def clipped(self, size: Size) -> Self:
        """Cuts the objects to an image of `size`, and drops those that lie outside it."""
        bbox, has_area = clip_boxes(self.bbox, size)
        fields = {
            name: column.clipped(size) if isinstance(column, Field) else column
            for name, column in self.fields.items()
        }
        clipped = type(self)(bbox, self.label, **fields)
        return clipped if has_area.all() else clipped[has_area]

    def merged(self) -> Self:
        """Joins the pieces of one object into one row. Plain arrays keep their first row."""
        fields = {
            name: column.merged() if isinstance(column, Field) else column[:1]
            for name, column in self.fields.items()
        }
        return type(self)(bounds_of(self.bbox.reshape(1, -1, 2)), self.label[:1], **fields)

    def best(self, limit: int | None) -> Self:
        """Keeps the `limit` highest scores, in their present order."""
        if limit is None or len(self) <= limit:
            return self
        return self[np.sort(np.argsort(-self.score, kind="stable")[:limit])]

    def by_score(self) -> Self:
        """Sorts the objects from the highest score down."""
        return self[np.argsort(-self.score, kind="stable")]


def _blank(example: Column, n: int) -> Column:
    if isinstance(example, Field):
        return example.blank(n)
    return np.zeros((n, *example.shape[1:]), example.dtype)
