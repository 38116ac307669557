"""Reads DOTA's text files. Each line has four corners, a class and a difficulty."""

import re
from pathlib import Path
from typing import Unpack

from chainer_det.config.kinds import InputPath
from chainer_det.data.annotated import AnnotatedImages, Options, fields_to_read
from chainer_det.data.annotations import AnnotationList
from chainer_det.data.formats.parsing.finding_files import (
    ImageFolder,
    child,
    files_under,
    fold,
    read_lines,
    require_folder,
)
from chainer_det.data.formats.parsing.geometry import around_points
from chainer_det.data.formats.parsing.numbers import number
from chainer_det.data.formats.yolo_description import CLASS_LISTS
from chainer_det.data.validation.problems import ErrorList, advising_encoding
from chainer_det.errors import UserError
from chainer_det.runtime.progress import progress

_HEADING = re.compile(r"#|[A-Za-z][\w ]*:")  # Such as `imagesource:GoogleEarth` and `gsd:0.14`.
_DIFFICULTIES = ("0", "1", "2")  # DOTA's devkit gives 2 to an object that it has cut.


class DOTA(AnnotatedImages):
    """DOTA's text files, in `root` or in its folder `labelTxt`.

    `images` is by default the folder `images` beside the labels, or else the labels' own.
    """

    def __init__(
        self,
        root: InputPath,
        images: InputPath | None = None,
        encoding: str | None = None,
        **options: Unpack[Options],
    ) -> None:
        labels, names = label_files(root)
        if not names:
            raise UserError(f"{labels}: holds no text file")
        folder = ImageFolder(require_folder(images or child(labels.parent, "images") or labels))
        gathered, errors = AnnotationList(fields=fields_to_read(options)), ErrorList()
        for name in progress(names, "Reading"):
            with errors.collecting():
                id = name[: -len(".txt")]
                file = folder.find(id) or folder.resolve(f"{id}.png")
                image = gathered.add_image(file, id, labels / name)
                _add_objects(gathered, image, labels / name, encoding)
        errors.raise_any()
        gathered.report_unlabelled(folder, "a label file")
        super().__init__(gathered.finish(), **options)


def label_files(root: str | Path) -> tuple[Path, list[str]]:
    """Returns the folder of the labels, and their paths within it."""
    folder = child(root := require_folder(root), "labelTxt") or root
    names = files_under(folder, (".txt",))
    return folder, [name for name in names if not fold(name).startswith((*CLASS_LISTS, "readme"))]


@advising_encoding()
def _add_objects(gathered: AnnotationList, image: int, path: Path, encoding: str | None) -> None:
    for line, text in read_lines(path, encoding):
        if _HEADING.match(text):
            continue
        where, fields = f"{path}:{line}", text.split()
        if len(fields) < 9:
            raise UserError(
                f"{where}: expected 8 coordinates and a class, got {len(fields)} values"
            )
        corners, name = [number(field, where, "a corner") for field in fields[:8]], fields[8:]
        if len(name) == 1 and max(map(abs, corners[1:])) < 2:
            raise UserError(f"{where}: these are shares of the image's size; is the format YOLO?")
        has_difficulty = len(name) > 1 and name[-1].lstrip("-").replace(".", "").isdecimal()
        difficulty = name.pop() if has_difficulty else "0"
        if difficulty not in _DIFFICULTIES:
            raise UserError(f"{where}: the difficulty is 0, 1 or 2, not {difficulty[:40]}")
        box = around_points(corners)
        row = gathered.add_box(image, box, " ".join(name), line, difficulty != "0")
        gathered.fields.add_corners(row, corners)
