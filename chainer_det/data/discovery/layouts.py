"""Recognises how a tool has laid out its export, and returns the dataset nodes that read it."""

import html
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import webencodings

from chainer_det.data.discovery.folders import (
    FILE_FORMATS,
    FOLDER_FORMATS,
    N_SAMPLED,
    SPLIT_WORD,
    TABLES,
    UNKNOWN,
    WHOLE,
    Export,
    Folder,
    Node,
    first_image,
    format_of,
    head,
    split_in,
    split_of,
)
from chainer_det.data.discovery.yolo_layouts import (
    has_yolo_labels,
    is_class_list,
    part_of_yolo,
    yolo_export,
    yolo_exports_in,
)
from chainer_det.data.formats.cvat import MAX_MEGABYTES
from chainer_det.data.formats.parsing.finding_files import fold
from chainer_det.data.formats.voc import IMAGE_FOLDERS
from chainer_det.data.formats.yolo_files import is_image_list
from chainer_det.errors import UserError
from chainer_det.files import read_bytes
from chainer_det.outputs import MANIFEST

ANNOTATION_FOLDERS = (
    "annotations",
    "annotation",
    "xml",
    "xmls",
    "labels",
    "ann",
    "json",
    "labeltxt",
)
_FORMAT_OF_SUFFIX = {".json": "COCO", ".xml": "CVAT", **dict.fromkeys(TABLES, "CSV")}


def find_exports(path: Path) -> list[Export]:
    """Returns every way to read a folder or a file. It searches only a few levels deep."""
    if path.is_dir():
        folder = Folder(path)
        return _in_folder(folder) or part_of_yolo(path) or _further_down(folder, 2)
    suffix, kind = path.suffix.lower(), format_of(path)
    if kind in FOLDER_FORMATS:
        raise UserError(f"{path} is the {kind} file of one image; give its folder")
    if suffix in _FORMAT_OF_SUFFIX:  # If it is something else, the reader says so.
        return [file_export(_FORMAT_OF_SUFFIX[suffix], path, Folder(root_of(path)))]
    if suffix in (".yaml", ".yml", ".data") or is_class_list(path):
        return [yolo_export(path)]
    if suffix == ".txt" and fold(path.parent.parent.name) == "imagesets":
        return [{WHOLE: [{"type": "VOC", "root": str(path.parents[2]), "split": path.stem}]}]
    return part_of_yolo(path) or _list_of_images(path)


def root_of(file: Path) -> Path:
    """Returns the folder of the export that an annotation file belongs to."""
    return file.parent.parent if fold(file.parent.name) in ANNOTATION_FOLDERS else file.parent


def _list_of_images(path: Path) -> list[Export]:
    """Reads a text file that lists some of a YOLO or VOC dataset's images."""
    if path.suffix.lower() != ".txt" or not path.is_file():
        return []
    found: list[Node] = []
    for folder in path.parents[:2]:
        for export in _in_folder(Folder(folder), with_splits=False):
            node = next(iter(export.values()))[0]
            if node["type"] == "YOLO" and is_image_list(path):
                found.append({"type": "YOLO", "data": node["data"], "images": str(path)})
            elif node["type"] == "VOC" and node["root"] == str(folder):
                found.append(node | {"split": str(path.relative_to(folder))})
        if found:
            return [{WHOLE: [node]} for node in found]
    return []


def why_no_export(path: Path) -> str:
    """Returns the rest of a sentence about a path in which nothing was found."""
    if not path.is_dir():
        return (
            "is not an annotation file, nor a folder, nor a list of YOLO or VOC images. "
            "Unpack an archive first."
        )
    folder = Folder(path)
    if has_yolo_labels(folder):
        return "has YOLO's label files, but needs one data.yaml or classes.txt for their classes."
    places = (folder, *folder.named(*ANNOTATION_FOLDERS))
    files = [f for place in places for f in place.files.get(UNKNOWN, [])]
    if files := [file for file in files if file.suffix.lower() in _FORMAT_OF_SUFFIX]:
        advice = f"{files[0]} is damaged or of another format; give that file to see which."
    else:
        advice = "Give the export's own folder, or a node: 'data.train={type: VOC, root: DIR}'"
    return f"holds no COCO, VOC, YOLO, CSV, LabelMe, CVAT or DOTA annotations. {advice}"


def _in_folder(folder: Folder, with_splits: bool = True) -> list[Export]:
    """Returns the exports in the folder itself and, `with_splits`, in its `train` and the like."""
    found = [*yolo_exports_in(folder), *_file_for_each_image(folder), *_file_for_all_images(folder)]
    # The list that `predict` writes has all classes. Any other may be a tool's stock list.
    class_list = folder.path / "classes.txt"
    if os.path.isfile(class_list) and os.path.isfile(folder.path / MANIFEST):
        for node in (node for export in found for nodes in export.values() for node in nodes):
            if node["type"] in (*FOLDER_FORMATS, "CSV"):
                node["class_list"] = str(class_list)
    if not with_splits:
        return found
    divided = {_type_of(export) for export in found if WHOLE not in export}
    parts = []
    for split, sub in folder.divisions():
        for export in _in_folder(sub, with_splits=False):
            if len(export) == 1 and _type_of(export) not in divided:
                parts += [(split, sub.path.name, nodes) for nodes in export.values()]
    return _prefer_divided([*found, *_gather(parts)])


def _further_down(folder: Folder, depth: int) -> list[Export]:
    """Searches the subfolders, since archives unpack into one and people label one at a time."""
    if not depth:
        return []
    found = [e for sub in folder.subfolders[:N_SAMPLED] for e in _in_folder(sub)]
    for kind in FOLDER_FORMATS:
        flat = [{WHOLE: [{"type": kind, "root": str(sub.path)}]} for sub in folder.subfolders]
        if len(found) > 1 and all(export in flat for export in found):
            return [{WHOLE: [{"type": kind, "root": str(folder.path)}]}]
    if not found and len(folder.subfolders) == 1:
        return _further_down(folder.subfolders[0], depth - 1)
    return found


def _type_of(export: Export) -> str:
    return next(iter(export.values()))[0]["type"]


def _gather(parts: Iterable[tuple[str, str, list[Node]]]) -> list[Export]:
    """Join parts, each with its split and the name that told it, into exports of one format.

    Where a split comes twice, those go together whose names differ only in the split.
    """
    by_type: dict[str, list[tuple[str, str, list[Node]]]] = {}
    for part in parts:
        by_type.setdefault(part[2][0]["type"], []).append(part)
    exports: list[Export] = []
    for group in by_type.values():
        repeats = len({split for split, _, _ in group}) < len(group)
        alike: dict[str, Export] = {}
        for split, name, nodes in group:
            export = alike.setdefault(SPLIT_WORD.sub("", name.lower()) if repeats else "", {})
            if split in export:
                exports.append({split: nodes})
            else:
                export[split] = nodes
        exports += alike.values()
    return list(map(_without_trainval, exports))


def _without_trainval(export: Export) -> Export:
    """Uses `trainval` only if there is no `train`, since it holds the validation images too."""
    rest = {split: nodes for split, nodes in export.items() if split != "trainval"}
    if "trainval" in export and "train" not in export:
        rest.pop("valid", None)
        return {"train": export["trainval"], **rest}
    return rest


def _prefer_divided(exports: list[Export]) -> list[Export]:
    """Drops an undivided dataset that lies beside splits of its format, as it is their source."""
    divided = {_type_of(export) for export in exports if "train" in export}
    return [e for e in exports if WHOLE not in e or _type_of(e) not in divided]


def _file_for_each_image(folder: Folder) -> Iterator[Export]:
    images = folder.named(*IMAGE_FOLDERS)
    for kind in FOLDER_FORMATS:
        places = [f for f in folder.named(*ANNOTATION_FOLDERS) if f.holds(kind)]
        places += [folder] if kind in folder.files else [f for f in images if f.holds(kind)]
        if not places:
            continue
        place = places[0]
        if kind == "VOC" and (listed := _voc_lists(folder)):
            yield listed
            continue
        apart = images if place not in images else []
        parts = []
        for split, sub in place.divisions() if place is not folder else ():
            if sub.holds(kind):
                same_name = [f for parent in apart for f in parent.named(sub.path.name)]
                parts.append((split, sub.path.name, [_folder_node(kind, sub, same_name + apart)]))
        # VOC's reader knows the usual folders itself.
        root, apart = (folder, []) if kind == "VOC" else (place, apart)
        yield from _gather(parts) or [{WHOLE: [_folder_node(kind, root, apart)]}]


def _folder_node(kind: str, root: Folder, images: list[Folder]) -> Node:
    node = {"type": kind, "root": str(root.path)}
    return {**node, "images": str(images[0].path)} if images else node


def _voc_lists(root: Folder) -> Export:
    sets = root.named("ImageSets")
    for folder in (*(main for f in sets for main in f.named("Main")), *sets, root):
        export: Export = {}
        for name in ("train", "trainval", "val", "valid", "validation", "test"):
            spellings = (name, name.title(), f"{name}_list")
            found = (s for s in spellings if (head(folder.path / f"{s}.txt") or "").strip())
            if spelling := next(found, None):
                node = {"type": "VOC", "root": str(root.path), "split": spelling}
                export.setdefault(split_in(name) or name, [node])
        if export:
            return _without_trainval(export)
    return {}


def _file_for_all_images(folder: Folder) -> list[Export]:
    whole, parts = [], []
    for kind in FILE_FORMATS:
        places = (folder, *folder.named(*ANNOTATION_FOLDERS))
        files = [file for place in places for file in place.files.get(kind, [])]
        # COCO's own folder has captions and keypoints too.
        for file in [file for file in files if file.name.startswith("instances")] or files:
            export, split = file_export(kind, file, folder), split_in(file.stem)
            if split and WHOLE in export:
                parts.append((split, file.name, export[WHOLE]))
            else:
                whole.append(export)
    return _prefer_divided([*whole, *_gather(parts)])


def file_export(kind: str, file: Path, root: Folder) -> Export:
    node = {"type": kind, "annotations": str(file), "images": str(_images_of(file, root))}
    export: Export = {}
    for subset in _cvat_subsets(file) if kind == "CVAT" else ():
        export.setdefault(split_of(subset), []).append({**node, "subset": subset})
    return export if len(export) > 1 else {WHOLE: [node]}


def _cvat_subsets(file: Path) -> list[str]:
    """Returns the subsets of a project, if every image has one."""
    text = webencodings.decode(read_bytes(file, MAX_MEGABYTES), "utf-8", errors="replace")[0]
    found = re.findall(r"""<image\s(?:[^<>]*?\bsubset=(["'])(.*?)\1)?""", text)
    subsets = list(dict.fromkeys(html.unescape(subset).strip() for _, subset in found))
    return subsets if all(subsets) else []


def _images_of(file: Path, root: Folder) -> Path:
    """Returns the likeliest folder that has the file's first image, or else the likeliest."""
    general = root.named(*IMAGE_FOLDERS)
    # `instances_train2017.json` describes `train2017`, or else `train`.
    names = (file.stem, file.stem.partition("_")[2])
    own = [f for place in (*general, root) for f in place.named(*names)]
    split = split_in(file.stem)
    own += [f for place in (*general, root) for s, f in place.split_folders() if s == split]
    own = [inner for f in own for inner in (*f.named(*IMAGE_FOLDERS), f)]
    likely = [folder.path for folder in (*own, *general, root)]
    name = (first_image(file) or "").replace("\\", "/")
    # A name with a folder in it most often starts at the file.
    tries = [file.parent, *likely] if "/" in name else [*likely, file.parent]
    return next((folder for folder in tries if os.path.isfile(folder / name)), likely[0])
