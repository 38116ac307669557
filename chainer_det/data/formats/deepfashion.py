"""Reads DeepFashion's Category and Attribute Prediction benchmark."""

from pathlib import Path
from typing import Unpack

from chainer_det.config.kinds import InputPath
from chainer_det.data.annotated import AnnotatedImages, Options
from chainer_det.data.annotations import AnnotationList
from chainer_det.data.formats.parsing.finding_files import (
    child,
    path_parts,
    read_lines,
    require_folder,
)
from chainer_det.data.formats.parsing.numbers import number
from chainer_det.data.validation.problems import ErrorList
from chainer_det.errors import UserError, suggest

Listing = list[tuple[int, str, list[str]]]


class DeepFashion(AnnotatedImages):
    """The `list_*.txt` files lie in `root`, or in its `Anno`, `Anno_coarse` or `Eval` folder."""

    def __init__(
        self,
        root: InputPath,
        split: str | None = None,
        images: InputPath | None = None,
        **options: Unpack[Options],
    ) -> None:
        root = require_folder(root)
        path, boxes = _read(root, "list_bbox.txt", 4)
        names = [name for _, name, _ in _read(root, "list_category_cloth.txt", 1)[1]]
        categories_path, rows = _read(root, "list_category_img.txt", 1)
        categories = {image: (line, values[0]) for line, image, values in rows}
        if split is not None:
            boxes = _in_split(root, boxes, split)
        folder = require_folder(images) if images else root
        if not images and boxes and not (root / boxes[0][1]).exists():
            folder = child(root, "Img") or root

        gathered, errors = AnnotationList(names), ErrorList()
        numbers: dict[str, int] = {}
        for line, image, values in boxes:
            with errors.collecting():
                if image not in categories:
                    raise UserError(f"{path}:{line}: {categories_path.name} does not list {image}")
                category_line, category = categories[image]
                if not category.isdecimal() or not 1 <= int(category) <= len(names):
                    raise UserError(
                        f"{categories_path}:{category_line}: the category is {category}, "
                        f"but they run from 1 to {len(names)}"
                    )
                if image not in numbers:
                    numbers[image] = gathered.add_image(folder / image, image, path)
                corners = [number(value, f"{path}:{line}", "a coordinate") for value in values]
                gathered.add_box(numbers[image], corners, int(category) - 1, line)
        errors.raise_any()
        super().__init__(gathered.finish(), **options)


def _in_split(root: Path, boxes: Listing, split: str) -> Listing:
    path, rows = _read(root, "list_eval_partition.txt", 1)
    splits = {image: values[0].lower() for _, image, values in rows}
    if split not in splits.values():
        raise UserError(f"{path}: has no split {split!r}{suggest(split, set(splits.values()))}")
    return [row for row in boxes if splits.get(row[1]) == split]


def _read(root: Path, name: str, n_values: int) -> tuple[Path, Listing]:
    """Returns each row's line, name and values. The count and the headings are skipped."""
    folders = [root, *(child(root, folder) for folder in ("Anno", "Anno_coarse", "Eval"))]
    path = next(filter(None, (child(folder, name) for folder in folders if folder)), None)
    if path is None:
        raise UserError(f"{root}: has no {name}, nor has its Anno, Anno_coarse or Eval folder")
    lines = read_lines(path)
    if len(lines) < 2 or not lines[0][1].isdecimal():
        raise UserError(f"{path}:1: expected the number of rows, and then the column names")
    if int(lines[0][1]) != len(lines) - 2:
        raise UserError(
            f"{path}:{lines[0][0]}: announces {lines[0][1]} rows, but has {len(lines) - 2}"
        )
    if len(lines[1][1].split()) != n_values + 1:
        raise UserError(f"{path}:{lines[1][0]}: expected {n_values + 1} columns, got {lines[1][1]}")
    rows = []
    for line, text in lines[2:]:
        first, *values = text.rsplit(None, n_values)
        if len(values) != n_values:
            raise UserError(f"{path}:{line}: expected a name and {n_values} value(s)")
        rows.append((line, "/".join(path_parts(first)), values))
    return path, rows
