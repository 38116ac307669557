"""Reads the object labels of EPIC-Kitchens 2018."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Unpack

from chainer_det.config.kinds import InputPath
from chainer_det.data.annotated import AnnotatedImages, Options
from chainer_det.data.annotations import AnnotationList
from chainer_det.data.formats.parsing.finding_files import child, require_folder
from chainer_det.data.formats.parsing.numbers import number
from chainer_det.data.formats.parsing.rows import Rows
from chainer_det.data.validation.problems import ErrorList
from chainer_det.errors import UserError
from chainer_det.runtime.progress import progress

_TUPLE = r"[(\[]([^()\[\]]+)[)\]]"


class EpicKitchens(AnnotatedImages):
    """`annotations` is `EPIC_train_object_labels.csv`, with `EPIC_noun_classes.csv` beside it.

    Frames lie at `images/<split>/<participant>/<video>/<frame>.jpg`, with or without the split.
    The classes are the nouns that have a box, in the order of their ids.
    """

    def __init__(
        self,
        annotations: InputPath,
        images: InputPath,
        split: str = "train",
        noun_classes: InputPath | None = None,
        **options: Unpack[Options],
    ) -> None:
        path, folder = Path(annotations).expanduser().absolute(), require_folder(images)
        folder = child(folder, split) or folder
        nouns_path = Path(noun_classes or path.with_name("EPIC_noun_classes.csv"))
        nouns = {
            number(id, f"{nouns_path}:{line}", "noun_id"): name
            for line, (id, name) in _columns(nouns_path, ("noun_id", "class_key"))
        }
        frames: dict[str, None] = {}
        boxes, errors = [], ErrorList()
        headings = ("noun_class", "participant_id", "video_id", "frame", "bounding_boxes")
        for line, (noun, participant, video, frame, text) in progress(
            _columns(path, headings), "Reading"
        ):
            with errors.collecting():
                where = f"{path}:{line}"
                name = f"{participant}/{video}/{int(number(frame, where, 'frame')):010d}"
                frames[name] = None
                noun_id = number(noun, where, "noun_class")
                if noun_id not in nouns:
                    raise UserError(f"{where}: {nouns_path.name} has no noun class {noun}")
                boxes += [(name, corners, noun_id, line) for corners in _boxes(text, where)]
        errors.raise_any()

        labels = {id: label for label, id in enumerate(sorted({box[2] for box in boxes}))}
        gathered = AnnotationList([nouns[id] for id in labels])
        numbers = {name: gathered.add_image(folder / f"{name}.jpg", name, path) for name in frames}
        for name, corners, noun_id, line in boxes:
            gathered.add_box(numbers[name], corners, labels[noun_id], line)
        super().__init__(gathered.finish(), **options)


def _columns(path: Path, headings: tuple[str, ...]) -> Iterator[tuple[int, list[str]]]:
    places: list[int] = []
    for line, cells in Rows(path):
        if not places:
            found = [cell.lower() for cell in cells]
            places = [found.index(name) for name in headings] if set(headings) <= set(found) else []
        elif len(cells) <= max(places):
            raise UserError(f"{path}:{line}: expected {max(places) + 1} values, got {len(cells)}")
        else:
            yield line, [cells[place] for place in places]
    if not places:
        raise UserError(f"{path}: expected a header with {', '.join(headings)}")


def _boxes(text: str, where: str) -> list[tuple[float, ...]]:
    inner = text[1:-1]
    groups = [group.split(",") for group in re.findall(_TUPLE, inner)]
    leftover = re.sub(_TUPLE, "", inner).strip(", ")
    if text[:1] + text[-1:] != "[]" or leftover or any(len(group) != 4 for group in groups):
        raise UserError(
            f"{where}: expected a list of (top, left, height, width), got {text[:60]!r}"
        )
    values = [[number(value, where, "a coordinate") for value in group] for group in groups]
    return [(left, top, left + width, top + height) for top, left, height, width in values]
