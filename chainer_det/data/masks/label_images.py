"""Reads class masks from label images, whose pixel values or colours stand for classes."""

import math
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from chainercv.datasets import voc_semantic_segmentation_label_names as VOC_NAMES

from chainer_det.config.yaml_text import dump_inline
from chainer_det.data.annotations import Annotations
from chainer_det.data.formats.parsing.finding_files import (
    ImageFolder,
    child,
    read_lines,
    require_folder,
)
from chainer_det.data.images import checksum, opened
from chainer_det.data.masks.reading import Masks
from chainer_det.data.names import name_key
from chainer_det.data.validation.problems import setting
from chainer_det.errors import UserError, listing
from chainer_det.structures.boxes import Array, Size
from chainer_det.structures.samples import VOID

# The name of each pixel value: a list from 0, which is the background, or a table. Null is void.
MaskClasses = Sequence[str | None] | Mapping[int | str, str | None]

VOC_FOLDER = "SegmentationClass"
VOID_VALUE, VOID_COLOUR = 255, 0xE0E0C0  # VOC's.
OTHER_CLASSES = "masks that show none of their image's boxed classes; is `mask_classes` right?"
_N_COMPARED = 200  # Masks that are laid over their boxes, to advise on their classes.


class MasksFromImages(Masks):
    """Reads each image's mask from the file of the same name, with any suffix, if there is one.

    Classes that only the masks have are added to `annotations`.
    """

    def __init__(
        self, annotations: Annotations, folder: str | Path, classes: MaskClasses | None
    ) -> None:
        super().__init__(annotations)
        self.folder = require_folder(folder)
        self._files = matching_files(ImageFolder(self.folder), annotations)
        self._checksums: dict[int, int] = {}  # From each mask's first reading, in the check.
        if not any(self._files):
            stem = Path(annotations.file(0)).stem
            raise UserError(f"{self.folder}: no image has a mask here, such as {stem}.png")
        by_colour: dict[int, str | None] = {}
        if classes is None:
            classes, by_colour = _listed_beside(self.folder)
        classes = classes or _implied_classes(self.folder, annotations)
        if not classes:
            raise UserError(
                f"{self.folder}: nothing says which class each value of these masks stands for. "
                + self._advice()
            )
        by_value = _as_table(classes)
        self._knows_colours = bool(by_colour)
        self._by_value = _mask_values({0: "", VOID_VALUE: None} | by_value, annotations)
        self._by_colour = _mask_values({0: "", VOID_COLOUR: None} | by_colour, annotations)

    def read(self, image: int) -> Array | None:
        if not self._files[image]:
            return None
        file = os.fsdecode(self._files[image])
        values, is_colour = _read(file, self._knows_colours)
        if self._checksums.setdefault(image, now := checksum(file)) != now:
            raise UserError(
                f"{file} has changed since the data was checked. Start again, or resume the run, "
                "to read the data as it is now."
            )
        require_size(file, values, self._table.size(image))
        table = self._by_colour if is_colour else self._by_value
        keys = np.array(sorted(table))
        places = np.searchsorted(keys, values).clip(max=len(keys) - 1)
        if (unknown := np.unique(values[keys[places] != values])).size:
            shown = "#{:06x}".format if is_colour else str
            raise UserError(
                f"{file}: the mask holds {listing([shown(v) for v in unknown.tolist()])}, but only "
                f"{listing([shown(k) for k in keys.tolist()], 30)} have a meaning; "
                "name each one's class in "
                + ("labelmap.txt" if is_colour else setting("mask_classes", "{VALUE: CLASS}"))
            )
        return np.array([table[key] for key in keys], np.int16)[places]

    def _inspect(self, image: int) -> tuple[bool, bool]:
        if (mask := self.read(image)) is None:
            return False, False
        boxed = self._table.label[self._rows(image)]
        if len(boxed) and not np.isin(mask, boxed + 1).any():
            self._table.problems.add(OTHER_CLASSES, [self._table.file(image)])
        return True, bool(mask.max() > 0)

    def _why_empty(self) -> str:
        return f"{self.folder}: the masks hold only background (0) and void (255). {self._advice()}"

    def _advice(self) -> str:
        """Proposes `mask_classes`: each value gets the class whose boxes fit its pixels best."""
        table = self._table
        images = [image for image, file in enumerate(self._files) if file]
        pixels, boxed, shared = Counter[int](), Counter[int](), Counter[tuple[int, int]]()
        for image in images[:: math.ceil(len(images) / _N_COMPARED)]:
            values = _read(os.fsdecode(self._files[image]), knows_colours=False)[0].astype(int)
            pixels.update(_counts(values))
            rows = self._rows(image)
            for label in set(table.label[rows].tolist()):
                inside = np.zeros(values.shape, bool)
                for box in np.rint(table.bbox[rows][table.label[rows] == label]).astype(int):
                    inside[box[0] : box[2], box[1] : box[3]] = True
                boxed[label] += int(inside.sum())
                shared.update({(v, label): n for v, n in _counts(values[inside]).items()})
        classes = {}
        for value in sorted(pixels.keys() - {0}):
            around = [label for label in boxed if shared[value, label] > 0.7 * pixels[value]]
            if around:
                classes[value] = table.label_names[min(around, key=boxed.__getitem__)]
        if not classes:
            return f"Name each value's class: {setting('mask_classes', '{VALUE: CLASS}')}"
        return f"Going by the boxes, set {setting('mask_classes', dump_inline(classes))}"


def _counts(values: Array) -> dict[int, int]:
    return dict(zip(*(column.tolist() for column in np.unique(values, return_counts=True))))


def matching_files(folder: ImageFolder, annotations: Annotations) -> Array:
    """Returns the path of each image's mask, which is empty if it has none."""
    images = [annotations.file(i) for i in range(len(annotations.files))]
    root, files = os.path.commonpath(list(map(os.path.dirname, images))), []
    owners: dict[str, str] = {}
    for image in images:
        name = os.path.splitext(os.path.relpath(image, root))[0]
        file = folder.find(f"{name}.png") or ""
        if file == image:
            raise UserError(f"{folder.folder}: holds the images themselves, not their masks")
        if file and owners.setdefault(file, image) != image:
            raise UserError(f"{file}: could be the mask of {owners[file]} or of {image}")
        files.append(os.fsencode(file))
    return np.array(files, bytes)


def _listed_beside(folder: Path) -> tuple[MaskClasses, dict[int, str | None]]:
    """Returns the classes by value and by colour, in CVAT's or LabelMe's list of classes."""
    lists = (child(place, "labelmap.txt", "class_names.txt") for place in (folder, folder.parent))
    path = next(filter(None, lists), None)
    names: list[str] = []
    by_colour: dict[int, str | None] = {}
    for _, text in read_lines(path) if path else ():
        if not text.startswith("#") and text != "__ignore__":
            coloured = re.match(r"(.*?):(\d+),(\d+),(\d+)(:|$)", text)
            name = coloured[1] if coloured else text.removesuffix(":::")
            names.append("" if name.strip("_").lower() == "background" else name)
            if coloured:
                red, green, blue = map(int, coloured.group(2, 3, 4))
                by_colour[red << 16 | green << 8 | blue] = names[-1]
    if names and names[0] and not by_colour:
        raise UserError(
            f"{path}: does not start with the background, so it is unclear which value each class "
            "has. If its first class has the value 1, set "
            + setting("mask_classes", dump_inline(dict(enumerate(names, 1))))
        )
    if names and names[0]:  # Then only the colours are certain.
        return {0: ""}, by_colour
    return dict(enumerate(names)), by_colour


def _implied_classes(folder: Path, annotations: Annotations) -> MaskClasses:
    """Returns the classes by mask value, if the dataset leaves no doubt about their order."""
    names, ids = annotations.label_names, annotations.category_ids
    if folder.name == VOC_FOLDER and set(names) <= set(VOC_NAMES):
        return {VOC_NAMES.index(name): name for name in names}
    is_numbered = annotations.normalized or ids == list(range(1, len(names) + 1))
    if is_numbered and not annotations.is_order_declared and len(names) > 1:
        guess = setting("mask_classes", dump_inline(dict(enumerate(names, 1))))
        kind = f"mask folders read in the classes' alphabetical order; check {guess}"
        annotations.problems.add(kind, [str(folder)])
    if is_numbered or len(names) == 1:
        return dict(enumerate(names, 1))
    return {}


def _as_table(classes: MaskClasses) -> dict[int, str | None]:
    """Returns the name of each pixel value. The background gets an empty name."""
    if not isinstance(classes, Mapping):
        if classes[0] not in ("background", None):
            raise UserError(
                f"mask_classes: a list starts at the value 0, with `background` or null, not with "
                f"{classes[0]!r}. Or give each value, as in {{1: {classes[0]}}}"
            )
        classes = dict(enumerate(classes))
    if not all(str(value).isdecimal() for value in classes):
        raise UserError("mask_classes: the keys must be pixel values, as in {255: cell}")
    return {int(value): "" if name == "background" else name for value, name in classes.items()}


def _mask_values(names: Mapping[int, str | None], annotations: Annotations) -> dict[int, int]:
    """Maps each pixel value or colour to what a `Sample`'s class mask holds for it."""
    known, values = annotations.label_names, {}
    for key, name in names.items():
        if not name:
            values[key] = VOID if name is None else 0
            continue
        keys = list(map(name_key, known))
        if name_key(name) not in keys:
            known.append(name)
            if annotations.category_ids:
                annotations.category_ids.append(name)
        values[key] = 1 + (known.index(name) if name in known else keys.index(name_key(name)))
    return values


def read_label_image(file: str, expand_palette: bool = False) -> tuple[Array, bool]:
    """Returns the values, or else the colours as 0xRRGGBB, and whether they are colours."""
    with opened(file) as image:
        if image.format == "JPEG":
            raise UserError(f"{file}: JPEG changes values, so a mask must be a PNG or a TIFF")
        if len(image.getbands()) == 1 and not (expand_palette and image.mode == "P"):
            return np.asarray(image).astype(np.float32 if image.mode == "F" else np.int32), False
        red, green, blue = np.asarray(image.convert("RGB"), np.int32).transpose(2, 0, 1)
    return red << 16 | green << 8 | blue, True


def require_size(file: str, mask: Array, size: Size) -> None:
    if mask.shape != size:
        raise UserError(
            f"{file}: the mask is {mask.shape[1]}x{mask.shape[0]}, "
            f"but its image is {size[1]}x{size[0]}"
        )


def _read(file: str, knows_colours: bool) -> tuple[Array, bool]:
    """Like `read_label_image`, but without a table of colours an RGB mask must be grey."""
    values, is_colour = read_label_image(file, knows_colours)
    if knows_colours or not is_colour:
        return values, is_colour
    if (values != (values & 0xFF) * 0x010101).any():
        raise UserError(
            f"{file}: the mask is in colour. Save it with a palette or in grey, or name the "
            "colours in a labelmap.txt beside it, with lines such as `cat:128,0,0`"
        )
    return values & 0xFF, False
