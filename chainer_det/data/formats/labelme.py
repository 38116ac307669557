"""Reads LabelMe's format, which has one JSON file for each image."""

import base64
import hashlib
import io
import math
import os
from pathlib import Path
from typing import Literal, Unpack

import chainer
import msgspec
import numpy as np
from PIL import Image

from chainer_det.config.kinds import InputPath
from chainer_det.data.annotated import AnnotatedImages, Options, fields_to_read
from chainer_det.data.annotations import AnnotationList
from chainer_det.data.formats.parsing.finding_files import (
    ImageFolder,
    files_under,
    fold,
    path_parts,
    require_folder,
    without_image_suffix,
)
from chainer_det.data.formats.parsing.geometry import SCORED, around_points, ellipse, turned_box
from chainer_det.data.formats.parsing.json_file import parse_json
from chainer_det.data.formats.parsing.numbers import image_side, optional_number
from chainer_det.data.formats.parsing.shapes import Outline, Shape, add_shapes, owner_of
from chainer_det.data.images import has_common_suffix
from chainer_det.data.validation.problems import ErrorList, advising_encoding
from chainer_det.errors import UserError
from chainer_det.files import cached_copy
from chainer_det.runtime.progress import progress
from chainer_det.structures.keypoints import VISIBLE
from chainer_det.structures.outlines import FAR
from chainer_det.structures.run_lengths import Patch
from chainer_det.structures.samples import VOID

# The shapes that have an area, each with its fewest points. `rotation` is X-AnyLabeling's.
_N_POINTS = {
    "rectangle": 2,
    "mask": 2,
    "circle": 2,
    "polygon": 3,
    "oriented_rectangle": 4,
    "rotation": 4,
}
_NO_CLASS = {"__ignore__": VOID, "_background_": 0}  # With their values in a class mask.


class _Shape(msgspec.Struct):
    label: str | int
    points: list[tuple[float, float]]
    shape_type: str | None = None  # Early versions drew only polygons.
    group_id: int | str | None = None
    flags: dict[str, object] | None = None
    difficult: bool | None = None
    score: object = None
    mask: object = None  # A PNG file in base64.


class _File(msgspec.Struct, rename="camel"):
    shapes: list[_Shape] | None = None
    image_path: str | None = None
    image_data: str | None = None
    image_height: float | str | None = None
    image_width: float | str | None = None


class LabelMe(AnnotatedImages):
    """LabelMe's JSON files, in `root` and below. Each shape that has an area is an object.

    `images` is where to look for an image that is not where its JSON file says.
    `mask_corners` says whether a mask's second corner is its last pixel, as LabelMe has it.
    """

    def __init__(
        self,
        root: InputPath,
        images: InputPath | None = None,
        encoding: str | None = None,
        mask_corners: Literal["inclusive", "exclusive"] = "inclusive",
        **options: Unpack[Options],
    ) -> None:
        root = require_folder(root)
        beside = ImageFolder(root)
        elsewhere = ImageFolder(require_folder(images)) if images else None
        by_stem: dict[str, list[str]] = {}
        for file in sorted(beside.files, key=lambda file: not has_common_suffix(file)):
            by_stem.setdefault(without_image_suffix(file), []).append(os.path.join(root, file))
        gathered, errors = AnnotationList(fields=fields_to_read(options)), ErrorList()
        mask_shapes: dict[str, list[tuple[int, str]]] = {}
        described: dict[str, Path] = {}
        for name in progress(files_under(root, (".json",)), "Reading"):
            with errors.collecting():
                path, id = root / name, name[: -len(".json")]
                content = _read(path, encoding)
                if content is None:
                    gathered.problems.add("JSON files that are not LabelMe's left out", [str(path)])
                    continue
                file = _find_image(path, content, by_stem.get(id, []), elsewhere)
                if described.setdefault(file, path) != path:
                    raise UserError(f"{path}: describes {file}, and so does {described[file]}")
                height = image_side(str(content.image_height), str(path), "imageHeight")
                width = image_side(str(content.image_width), str(path), "imageWidth")
                image = gathered.add_image(file, id, path, (height, width))
                shapes = _shapes(content, path, gathered, mask_corners == "inclusive")
                add_shapes(gathered, image, shapes)
                if options.get("masks") is True:
                    mask_shapes[str(path)] = _mask_shapes(content, path)
        errors.raise_any()
        if not described:
            raise UserError(f"{root}: holds no JSON file of LabelMe")
        gathered.report_unlabelled(elsewhere or beside, "a JSON file")
        annotations = gathered.finish()
        annotations.line_format = "{source}: shapes[{line}]"
        annotations.mask_shapes = mask_shapes
        super().__init__(annotations, **options)


@advising_encoding()
def _read(path: Path, encoding: str | None) -> _File | None:
    """Returns None for the JSON file of some other program."""
    content = parse_json(path, encoding, _File | list[msgspec.Raw], "a LabelMe file")
    if not isinstance(content, _File) or content == _File():
        return None
    if content.shapes is None:
        raise UserError(f"{path}: has no `shapes`")
    return content


def _find_image(path: Path, content: _File, twins: list[str], elsewhere: ImageFolder | None) -> str:
    """Returns the image's path. `twins` are the images beside the JSON file that have its name."""
    written = (content.image_path or "").replace("\\", "/")
    name = (path_parts(written) or [f"{path.stem}.jpg"])[-1]
    named = os.path.join(path.parent, written or name)
    # `imagePath` goes stale when a pair of files is renamed, and may then name another image.
    is_stale = fold(without_image_suffix(name)) != fold(path.stem)
    nearby = [named, os.path.join(path.parent, name)]
    for file in [*twins, *nearby] if is_stale else [*nearby, *twins]:
        if os.path.isfile(file):
            return os.path.normpath(file) if os.path.isfile(os.path.normpath(file)) else file
    if content.image_data:
        return _unpack_image(path, content.image_data, name)
    found = elsewhere and (elsewhere.find(written or name) or elsewhere.find(name))
    return found or named


def _unpack_image(path: Path, encoded: str, name: str) -> str:
    """Write an embedded image to Chainer's cache, since everything else reads images as files."""
    try:
        content = base64.b64decode(encoded.rpartition(",")[2])  # Some tools write a data URL.
    except ValueError as error:
        raise UserError(f"{path}: `imageData` is not base64: {error}") from error
    digest = hashlib.sha256(os.fsencode(path) + content).hexdigest()[:32]
    cache = Path(chainer.dataset.get_dataset_root(), "chainer_det/labelme")
    return str(cached_copy(cache, f"{digest}/{path.stem}{os.path.splitext(name)[1]}", content))


def _shapes(content: _File, path: Path, gathered: AnnotationList, inclusive: bool) -> list[Shape]:
    shapes, keypoints = [], []
    for line, shape in enumerate(content.shapes or ()):
        where, kind = f"{path}: shapes[{line}]", shape.shape_type or "polygon"
        points = shape.points
        if kind == "point" and points:
            keypoints.append((shape, where))
        elif kind not in _N_POINTS:
            gathered.problems.add(f"shapes of the type {kind[:40]} left out", [where])
        elif shape.label in _NO_CLASS:
            gathered.problems.add(f"shapes labelled {shape.label} left out", [where])
        elif len(points) < _N_POINTS[kind]:
            gathered.problems.add("unfinished shapes left out", [where])
        else:
            if kind == "circle":  # Its centre, and a point on it.
                (x, y), radius = points[0], math.dist(points[0], points[1])
                points = [(x - radius, y - radius), (x + radius, y + radius)]
            elif kind == "mask" and inclusive:
                (left, right), (top, bottom) = ((min(v), max(v)) for v in zip(*points))
                points = [(left // 1, top // 1), (right // 1 + 1, bottom // 1 + 1)]
            if 0 < optional_number(shape.score) < 1:
                gathered.problems.add(SCORED, [where])
            flags = {name: str(value) for name, value in (shape.flags or {}).items()}
            if shape.difficult:
                flags["difficult"] = "1"
            flat = [value for point in points for value in point]
            is_turned = kind in ("oriented_rectangle", "rotation")
            upright = turned_box(around_points(flat), 0) if kind == "rectangle" else None
            shapes.append(
                Shape(
                    str(shape.label),
                    flat,
                    flags,
                    line,
                    where,
                    shape.group_id,
                    is_part=kind in ("polygon", "mask"),
                    outline=_outline(shape, where, "outlines" in gathered.fields.wanted),
                    corners=flat[:8] if is_turned else upright,
                    is_turned=is_turned,
                )
            )
    for shape, where in sorted(keypoints, key=lambda pair: str(pair[0].label)):
        _add_keypoint(shapes, shape, where, gathered)
    return shapes


def _add_keypoint(shapes: list[Shape], point: _Shape, where: str, gathered: AnnotationList) -> None:
    """Gives a point to the object that has its `group_id`."""
    owner, name = owner_of(point.group_id, shapes), str(point.label)
    if owner is not None:
        gathered.fields.available.add("keypoints")
    if "keypoints" not in gathered.fields.wanted:
        gathered.problems.add("shapes of the type point left out", [where])
    elif owner is None:
        gathered.problems.add("points left out, as no single object has their group_id", [where])
    elif name in shapes[owner].keypoints:
        raise UserError(f"{where}: the group {point.group_id} has two points named {name!r}")
    else:
        points = {**shapes[owner].keypoints, name: (*point.points[0], VISIBLE)}
        shapes[owner] = shapes[owner]._replace(keypoints=points)


def _outline(shape: _Shape, where: str, decodes_masks: bool) -> Outline | None:
    """Returns None for a rectangle, which does not say which of its pixels are the object's."""
    kind, points = shape.shape_type or "polygon", shape.points
    if kind == "polygon":
        return [value for point in points for value in point]
    if kind == "circle":
        radius = math.dist(points[0], points[1])
        return ellipse(*points[0], radius, radius)
    if kind != "mask":
        return None
    if not decodes_masks:
        return []
    try:
        with Image.open(io.BytesIO(base64.b64decode(str(shape.mask))), formats=["PNG"]) as image:
            pixels = np.asarray(image.convert("L")) > 0
        left, top = (math.floor(min(values)) for values in zip(*points))
    except (ValueError, OverflowError, OSError, Image.DecompressionBombError) as error:
        raise UserError(f"{where}: `mask` is not a PNG file in base64") from error
    return Patch(top, left, pixels).run_lengths()


def _mask_shapes(content: _File, path: Path) -> list[tuple[int, str]]:
    """Returns the regions that are no objects, but are void or background in a class mask."""
    found = []
    for line, shape in enumerate(content.shapes or ()):
        n_points = _N_POINTS.get(shape.shape_type or "polygon", math.inf)
        if shape.label in _NO_CLASS and len(shape.points) >= n_points:
            where, flat = f"{path}: shapes[{line}]", [v for point in shape.points for v in point]
            if not all(abs(value) < FAR for value in flat):
                raise UserError(f"{where}: the shape lies far outside the image")
            rectangle = flat if len(flat) > 4 else turned_box(around_points(flat), 0)
            text = msgspec.json.encode(_outline(shape, where, True) or rectangle).decode()
            found.append((_NO_CLASS[str(shape.label)], text))
    return found
