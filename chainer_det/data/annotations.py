"""Holds a dataset's annotations in a few flat arrays, which every format's reader produces.

Arrays are small beside Python objects, and forked workers share them instead of copying them.
"""

import itertools
import os
from array import array
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from chainer_det.data.fields import FieldList
from chainer_det.data.formats.parsing.finding_files import ImageFolder
from chainer_det.data.names import PLACEHOLDERS, name_key
from chainer_det.data.validation.problems import N_EXAMPLES, Problems
from chainer_det.structures.boxes import Array, Size

_BOX_COLUMNS = ("image", "bbox", "label", "difficult", "crowd", "area", "line")


@dataclass
class Annotations:
    # These have an entry for each image.
    files: Array  # Paths, as bytes.
    ids: list[int | str]
    sizes: Array  # (N, 2) height and width; 0 where the file does not say.
    sources: list[str]  # The annotation file that describes the image.
    # These have an entry for each box.
    image: Array  # The position of its image.
    bbox: Array  # (M, 4) y_min, x_min, y_max, x_max, as written.
    label: Array
    difficult: Array
    crowd: Array
    area: Array  # NaN where the file does not say.
    line: Array  # Where in its source the box stands.

    label_names: list[str]
    category_ids: list[int | str] | None = None
    is_order_declared: bool = True  # If not, the classes are the names met, in alphabetical order.
    problems: Problems = field(default_factory=Problems)
    line_format: str = "{source}:{line}"
    first_pixel: int = 0  # The coordinate of the top left pixel.
    normalized: bool = False  # Whether coordinates are shares of the image's size.
    sizes_guessed: bool = False  # Whether boxes were taken for x, y, width, height by default.
    corners_written: bool = False  # Whether the file's last two numbers were taken for a corner.
    # The overrides that read the numbers in another way, where the format has one: as "sizes",
    # as "shares" of the image's size, or as shares that start with the "centre".
    other_readings: dict[str, str] = field(default_factory=dict)
    # Further columns, with a row for each box, in the boxes' units. All reach the samples.
    fields: dict[str, Any] = field(default_factory=dict)
    available_fields: list[str] = field(default_factory=list)  # In the files, even if not kept.
    # By annotation file: the value and the JSON outline of shapes that only class masks show.
    mask_shapes: dict[str, list[tuple[int, str]]] = field(default_factory=dict)

    def file(self, image: int) -> str:
        return os.fsdecode(self.files[image])

    def size(self, image: int) -> Size:
        height, width = self.sizes[image].tolist()
        return height, width

    def where(self, box: int) -> str:
        return self.line_format.format(source=self.sources[self.image[box]], line=self.line[box])

    def report(self, kind: str, boxes: Array) -> None:
        """Adds a problem of this kind for the boxes that the boolean array `boxes` marks."""
        numbers = np.flatnonzero(boxes)
        self.problems.add(kind, map(self.where, numbers[:N_EXAMPLES]), len(numbers))

    def only_boxes(self, keep: Array) -> "Annotations":
        columns = {name: getattr(self, name)[keep] for name in _BOX_COLUMNS}
        fields = {name: column[keep] for name, column in self.fields.items()}
        return replace(self, **columns, fields=fields)

    def only_images(self, keep: Array) -> "Annotations":
        kept = self.only_boxes(keep[self.image])
        return replace(
            kept,
            files=self.files[keep],
            ids=[id for id, wanted in zip(self.ids, keep) if wanted],
            sizes=self.sizes[keep],
            sources=[source for source, wanted in zip(self.sources, keep) if wanted],
            image=(np.cumsum(keep, dtype=np.int32) - 1)[kept.image],
        )

    def without_placeholders(self, unless_used: Sequence[int] = ()) -> "Annotations":
        """Drops the classes that tools list for their own ends, and counts their boxes.

        The labels in `unless_used`, and a `background` at either end, go only if they have no box.
        """
        keys = [name_key(name) for name in self.label_names]
        ends = [i for i in (0, len(keys) - 1) if keys and keys[i] == "background"]
        is_unused = np.bincount(self.label, minlength=len(keys)) == 0
        dropped = np.array([key in PLACEHOLDERS for key in keys], bool)
        for label in (*unless_used, *ends):
            dropped[label] |= is_unused[label]
        if not dropped.any():
            return self
        self.report("boxes of a tool's placeholder class left out", dropped[self.label])
        kept, new_labels = ~dropped, np.cumsum(~dropped, dtype=np.int32) - 1
        boxes = self.only_boxes(kept[self.label])
        return replace(
            boxes,
            label=new_labels[boxes.label],
            label_names=list(itertools.compress(self.label_names, kept)),
            category_ids=self.category_ids and list(itertools.compress(self.category_ids, kept)),
        )


class AnnotationList:
    """Gathers annotations one image and one box at a time."""

    def __init__(
        self, label_names: Sequence[str] | None = None, fields: Collection[str] = ()
    ) -> None:
        """Without `label_names`, the classes are the names met, in alphabetical order."""
        self.problems, self.fields = Problems(), FieldList(fields)
        self._declared = label_names
        self._labels: dict[str, int] = {}
        self._images: list[tuple[bytes, int | str, tuple[int, int], str]] = []
        self._corners = array("d")
        self._boxes = array("i")

    @property
    def n_boxes(self) -> int:
        return len(self._corners) // 4

    def add_image(
        self, file: Path | str, id: int | str, source: Path | str, size: tuple[int, int] = (0, 0)
    ) -> int:
        self._images.append((os.fsencode(file), id, size, str(source)))
        return len(self._images) - 1

    def add_box(
        self,
        image: int,
        xyxy: Sequence[float],
        label: str | int,
        line: int,
        difficult: bool = False,
        crowd: bool = False,
    ) -> int:
        """Returns the box's row. `label` is a name, or a position in the declared names."""
        if isinstance(label, str):
            label = self._labels.setdefault(label, len(self._labels))
        self._corners.extend((xyxy[1], xyxy[0], xyxy[3], xyxy[2]))
        self._boxes.extend((image, label, line, difficult, crowd))
        return self.n_boxes - 1

    def report_unlabelled(self, folder: ImageFolder, lacking: str) -> None:
        """Counts the images in `folder` that were not added, since they are `lacking` a file."""
        added = {os.path.normpath(os.fsdecode(entry[0])) for entry in self._images}
        files = (os.path.normpath(os.path.join(folder.folder, file)) for file in folder.files)
        others = [file for file in files if file not in added]
        self.problems.add(f"images without {lacking} left out", others, len(others))

    def finish(self) -> Annotations:
        image, label, line, difficult, crowd = np.array(self._boxes, np.int32).reshape(-1, 5).T
        names = list(self._declared or sorted(self._labels))
        if self._labels:
            label = np.array([names.index(name) for name in self._labels], np.int32)[label]
        return Annotations(
            files=np.array([entry[0] for entry in self._images], bytes),
            ids=[entry[1] for entry in self._images],
            sizes=np.array([entry[2] for entry in self._images], np.int32).reshape(-1, 2),
            sources=[entry[3] for entry in self._images],
            image=image,
            bbox=np.array(self._corners).reshape(-1, 4),
            label=label,
            difficult=difficult.astype(bool),
            crowd=crowd.astype(bool),
            area=np.full(len(image), np.nan, np.float32),
            line=line,
            label_names=names,
            is_order_declared=bool(self._declared),
            problems=self.problems,
            fields=self.fields.finish(len(image)),
            available_fields=sorted(self.fields.available),
        )
