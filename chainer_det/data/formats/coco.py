"""COCO: one JSON file for all images."""

import itertools
import os
import re
from pathlib import Path
from typing import Any, Literal, Unpack

import msgspec
import numpy as np

from chainer_det.config.kinds import InputPath
from chainer_det.data.annotated import AnnotatedImages, Options
from chainer_det.data.annotations import Annotations
from chainer_det.data.formats.finding_files import ImageFolder, require_folder
from chainer_det.data.names import tidy
from chainer_det.errors import UserError
from chainer_det.files import decode, marked_encoding, read_bytes

MAX_MEGABYTES = 8000

Id = int | str
BoxFormat = Literal["xywh", "xyxy"]


# Typed decoding skips the polygons, which are most of a file.
class _Image(msgspec.Struct, gc=False):
    id: Id
    file_name: str
    height: float | None = None
    width: float | None = None


class _Box(msgspec.Struct, gc=False):
    image_id: Id
    category_id: Id
    bbox: tuple[float, float, float, float]
    area: float | None = None
    iscrowd: bool | float | None = None
    ignore: bool | float | None = None


class _Category(msgspec.Struct):
    id: Id
    name: str | int
    supercategory: Any = None


class _File(msgspec.Struct):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[_Box]


class COCO(AnnotatedImages):
    """A COCO JSON file. `images` is the folder that its file names start from: by default its own.

    Records keep the file's image ids, and `category_ids` its category ids.
    """

    def __init__(
        self,
        annotations: InputPath,
        images: InputPath | None = None,
        box_format: BoxFormat | None = None,
        encoding: str | None = None,
        **options: Unpack[Options],
    ) -> None:
        path = Path(annotations).expanduser().absolute()
        folder = ImageFolder(require_folder(images or path.parent))
        super().__init__(
            _to_annotations(
                parse_json(path, encoding, _File, "COCO detection annotations"),
                path,
                folder,
                box_format,
            ),
            **options,
        )


def parse_json(path: Path, encoding: str | None, kind: Any, wording: str) -> Any:
    """The file as a `kind`, which messages call `wording`."""
    content = read_bytes(path, MAX_MEGABYTES)
    if encoding or marked_encoding(content) or b"\0" in content[:4]:
        content = decode(content, path, encoding).encode()
    try:
        return msgspec.json.decode(content, type=kind, strict=False)
    except msgspec.ValidationError as error:
        cause = str(error).replace("`$.", "`")
        raise UserError(f"{path}: not {wording}: {cause}") from error
    except RecursionError:
        raise UserError(f"{path}: nested far deeper than {wording} would be") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        decode(content, path)  # Raises if the encoding is to blame.
        byte = re.search(r" \(byte (\d+)\)", str(error))
        line = content.count(b"\n", 0, int(byte[1]) if byte else len(content)) + 1
        raise UserError(f"{path}:{line}: not valid JSON: {error}") from error


def _to_annotations(
    file: _File, path: Path, folder: ImageFolder, box_format: BoxFormat | None
) -> Annotations:
    boxes, images = file.annotations, file.images

    def column(values: Any, dtype: type, width: int = 1) -> np.ndarray:
        return np.fromiter(values, dtype, len(boxes) * width)

    image = _positions(path, "image", [i.id for i in images], [b.image_id for b in boxes])
    label = _positions(
        path, "category", [c.id for c in file.categories], [b.category_id for b in boxes]
    )
    bbox = column(itertools.chain.from_iterable(b.bbox for b in boxes), np.float64, 4)
    area = column((b.area or np.nan for b in boxes), np.float32)
    crowd = column((bool(b.iscrowd) for b in boxes), bool)
    difficult = column((bool(b.ignore) for b in boxes), bool)
    boxes.clear()
    bbox = bbox.reshape(-1, 4)[:, [1, 0, 3, 2]]
    if box_format != "xyxy":
        bbox[:, 2:] += bbox[:, :2]

    real = _real_categories(file.categories, label)
    categories = [category for category, keep in zip(file.categories, real) if keep]
    for category in categories:
        if not tidy(str(category.name)):
            raise UserError(f"{path}: the category {category.id!r} has an empty name")
    sizes = np.array([(i.height or 0, i.width or 0) for i in images]).reshape(-1, 2)
    return Annotations(
        files=np.array([os.fsencode(folder.resolve(i.file_name)) for i in images], bytes),
        ids=[i.id for i in images],
        sizes=np.rint(sizes).clip(0, 1 << 30).astype(np.int32),
        sources=[str(path)] * len(images),
        image=image,
        bbox=bbox,
        label=(np.cumsum(real, dtype=np.int32) - 1)[label],
        difficult=difficult,
        crowd=crowd,
        area=area,
        line=np.arange(len(image), dtype=np.int32),
        label_names=[str(category.name) for category in categories],
        category_ids=[category.id for category in categories],
        line_format="{source}: annotations[{line}]",
        sizes_guessed=box_format is None,
    )


def _positions(path: Path, kind: str, ids: list[Id], wanted: list[Id]) -> np.ndarray:
    """Where each wanted id stands in `ids`. 7 and "7" are one id, unless both are listed."""
    positions: dict[Id, int] = {}
    for position, id in enumerate(ids):
        if positions.setdefault(id, position) != position:
            raise UserError(f"{path}: the {kind} id {id!r} is used twice; were two files merged?")
    found = np.fromiter((positions.get(id, -1) for id in wanted), np.int32, len(wanted))
    if (found < 0).any():
        by_text = {str(id): position for id, position in positions.items()}
        for box in np.flatnonzero(found < 0):
            if str(wanted[box]) not in by_text:
                raise UserError(f"{path}: annotations[{box}]: no {kind} has the id {wanted[box]!r}")
            found[box] = by_text[str(wanted[box])]
    return found


def _real_categories(categories: list[_Category], label: np.ndarray) -> list[bool]:
    """Roboflow lists the project itself as an unused first category, the parent of the rest."""
    used = np.bincount(label, minlength=len(categories)) > 0
    return [
        bool(is_used)
        or category.id not in (0, "0")
        or not any(
            other.supercategory == category.name for other in categories if other is not category
        )
        for category, is_used in zip(categories, used)
    ]
