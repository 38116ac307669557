"""Pascal VOC: one XML file an image."""

import os
import re
from pathlib import Path
from typing import Unpack

from chainer_det.config.kinds import InputPath
from chainer_det.data.annotated import AnnotatedImages, Options
from chainer_det.data.annotations import AnnotationList
from chainer_det.data.findings import Mistakes
from chainer_det.data.formats.finding_files import (
    ImageFolder,
    child,
    files_under,
    fold,
    path_parts,
    read_lines,
    require_folder,
    without_image_suffix,
)
from chainer_det.data.formats.numbers import flag, image_side, number
from chainer_det.data.formats.xml_tree import Element, read_xml
from chainer_det.errors import UserError, suggest
from chainer_det.runtime.progress import progress

_XML_FOLDERS = ("Annotations", "Annotation", "xml", "xmls", "labels")
_IMAGE_FOLDERS = ("JPEGImages", "images", "image", "imgs", "img")
_CORNERS = ("xmin", "ymin", "xmax", "ymax")


class VOC(AnnotatedImages):
    """Pascal VOC XML files with any class names, in the standard layout or in plain folders.

    `split` names a list in `ImageSets/Main` or in `root`, or a folder in `root`. Without it,
    every XML file is used. Coordinates count from 1, so 1 is subtracted.
    """

    def __init__(
        self,
        root: InputPath,
        split: str | None = None,
        images: InputPath | None = None,
        encoding: str | None = None,
        **options: Unpack[Options],
    ) -> None:
        root = require_folder(root)
        split_list = None if split is None else _find_split(root, split)
        if split_list and split_list.is_dir():
            root, split_list = split_list, None
        xml_folder = child(root, *_XML_FOLDERS) or root
        image_folder = ImageFolder(
            require_folder(images) if images else _find_image_folder(root, xml_folder)
        )
        names = files_under(xml_folder, (".xml",))
        if not names:
            raise UserError(f"{xml_folder}: holds no XML file")

        notes, mistakes = AnnotationList(), Mistakes()
        described: dict[str, Path] = {}
        for name in progress(
            _listed(split_list, names, encoding) if split_list else names, "Reading"
        ):
            with mistakes.collecting():
                path = xml_folder / name
                tree = _read_annotation(path, encoding)
                file = _find_image(image_folder, name[:-4], tree)
                if described.setdefault(file, path) != path:
                    raise UserError(f"{path}: describes {file}, and so does {described[file]}")
                _add_objects(
                    notes, notes.add_image(file, name[:-4], path, _size(path, tree)), path, tree
                )
        mistakes.raise_any()
        if not split_list:
            files = (os.path.join(image_folder.folder, file) for file in image_folder.files)
            unlabelled = [file for file in files if file not in described]
            notes.findings.add("images without an XML file left out", unlabelled, len(unlabelled))
        annotations = notes.finish()
        annotations.first_pixel = 1
        super().__init__(annotations, **options)


def _find_image_folder(root: Path, xml_folder: Path) -> Path:
    named = child(root, *_IMAGE_FOLDERS)
    if named is None and xml_folder == root and fold(root.name) in map(fold, _XML_FOLDERS):
        named = child(root.parent, *_IMAGE_FOLDERS)
    return named or root


def _find_split(root: Path, split: str) -> Path:
    sets = child(root, "ImageSets")
    folders = [folder for folder in (sets and child(sets, "Main"), sets, root) if folder]
    for folder in folders:
        found = child(folder, f"{split}.txt", f"{split}_list.txt", split)
        if found or (folder / split).is_file():
            return found or folder / split
    lists = [file.stem for folder in folders for file in sorted(folder.glob("*.txt"))]
    parts = [part.name for part in sorted(root.iterdir()) if part.is_dir()]
    known = lists or [name for name in parts if not child(root, *_XML_FOLDERS)]
    hint = suggest(split, known) or "; leave `split` out to use every XML file"
    raise UserError(f"{root} has no split {split!r} (ImageSets/Main/{split}.txt){hint}")


def _listed(split_list: Path, names: list[str], encoding: str | None) -> list[str]:
    """The XML files that a list names by id, by path, or with VOC's per-class 1 and -1."""
    by_id = {fold(name[:-4]): name for name in names}
    chosen: dict[str, None] = {}
    mistakes = Mistakes()
    for line, text in read_lines(split_list, encoding):
        marked = re.fullmatch(r"(.+?)\s+(-1|0|1)", text)
        spellings = [text, text.split()[-1], *([marked[1]] if marked else [])]
        for position, spelling in enumerate(spellings):
            parts = path_parts(without_image_suffix(fold(spelling).removesuffix(".xml")))
            endings = ("/".join(parts[start:]) for start in range(len(parts)))
            name = next((by_id[id] for id in endings if id in by_id), None)
            if name and not (marked and position == 1):
                chosen[name] = None
                break
        else:
            if not text.startswith("#"):
                mistakes.messages.append(f"{split_list}:{line}: there is no XML file for {text!r}")
    mistakes.raise_any()
    if not chosen:
        raise UserError(f"{split_list}: lists no image")
    return list(chosen)


def _read_annotation(path: Path, encoding: str | None) -> Element:
    tree = read_xml(path, encoding)
    if tree.tag != "annotation":
        raise UserError(f"{path}:{tree.line}: starts with <{tree.tag}>, not VOC's <annotation>")
    for element in tree.children:
        if element.tag != "object" and (element.first("bndbox") or element.first("object")):
            raise UserError(f"{path}:{element.line}: a box belongs in <annotation><object>")
    return tree


def _find_image(folder: ImageFolder, id: str, tree: Element) -> str:
    """The XML file's own name comes first, since `<filename>` goes stale when files are renamed."""
    written = tree.text_of("filename")
    same_stem = fold(without_image_suffix(written)) == fold(os.path.basename(id))
    own = os.path.join(os.path.dirname(id), written) if same_stem else id
    return (
        folder.find(own)
        or (written and folder.find(written))
        or folder.resolve(own if own != id else f"{id}.jpg")
    )


def _size(path: Path, tree: Element) -> tuple[int, int]:
    size = tree.first("size")
    if size is None:
        return 0, 0
    where = f"{path}:{size.line}"
    return (
        image_side(size.text_of("height"), where, "<height>"),
        image_side(size.text_of("width"), where, "<width>"),
    )


def _add_objects(notes: AnnotationList, image: int, path: Path, tree: Element) -> None:
    for element in tree.all("object"):
        where = f"{path}:{element.line}"
        name, boxes = element.text_of("name"), element.all("bndbox")
        if not name or not boxes:
            raise UserError(f"{where}: the <object> has no <{'bndbox' if name else 'name'}>")
        difficult = flag(element.text_of("difficult"), where, "<difficult>")
        for box in boxes:
            corners = [
                number(box.text_of(tag), f"{path}:{box.line}", f"<{tag}>") for tag in _CORNERS
            ]
            notes.add_box(image, corners, name, box.line, difficult)
