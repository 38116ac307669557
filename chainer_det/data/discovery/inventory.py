"""Lists the labelled images under a folder, to find those that some dataset nodes leave out.

Only file names are compared. An annotation file is opened only if no node reads it, or if its
images must be known to judge such a file.
"""

import contextlib
import functools
import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from chainer_det.data.discovery.folders import (
    FILE_FORMATS,
    N_SAMPLED,
    TABLES,
    Folder,
    Node,
    format_of,
    head,
    split_in,
    split_of,
)
from chainer_det.data.discovery.layouts import file_export, root_of
from chainer_det.data.formats import coco, cvat, dota, table, voc, yolo_files
from chainer_det.data.formats.parsing.finding_files import (
    ImageFolder,
    files_under,
    fold,
    path_parts,
    without_image_suffix,
)
from chainer_det.data.images import SUFFIXES
from chainer_det.errors import UserError

AnyNode = Mapping[str, Any]  # It may have the user's options.

_SUFFIXES = (".json", ".xml", ".txt", *TABLES)
_BESIDE_INSTANCES = re.compile(r"(?<=/)(captions|person_keypoints|stuff|panoptic)(?=_[^/]*$)")
_WRITTEN_NAME = re.compile(r'(?i)<filename>\s*([^<]+?)\s*<|"imagePath"\s*:\s*"([^"]+)"')
_IMAGE_FOLDERS = set(map(fold, voc.IMAGE_FOLDERS))
_COMPARED_BYTES = 4096


class Unread(NamedTuple):
    """An annotation file that no node reads."""

    kind: str
    split: str  # The one that its path speaks of, or else `train`.
    images: set[str]  # Those that no other file labels. The file itself stands for unknown ones.


class Inventory:
    """Lists the files under `root`. It knows each by its path with linked folders resolved."""

    def __init__(self, root: Path) -> None:
        self.root = Path(os.path.realpath(root))
        self._real_folder = functools.cache(os.path.realpath)
        self._image_folder = functools.cache(ImageFolder)
        self._files_read = functools.cache(self._list_files)
        self._images_read = functools.cache(self._list_images)
        self._usual_folder: dict[str, str] = {}
        names = files_under(root, (*_SUFFIXES, *SUFFIXES))
        folders = (n.removesuffix("run.json") for n in names if n.endswith("/run.json"))
        runs = tuple(folder for folder in folders if os.path.isfile(root / folder / "config.yaml"))
        paths = [f"{self.root}/{name}" for name in names if not name.startswith(runs)]
        folders = (path.rpartition("/")[0] for path in paths)
        self._seen_as = {self._real_folder(folder): folder for folder in folders}
        files = list(map(self.real, paths))
        self._annotations = [file for file in files if file.lower().endswith(_SUFFIXES)]
        self._images = [file for file in files if not file.lower().endswith(_SUFFIXES)]

    def real(self, file: str) -> str:
        folder, _, name = file.rpartition("/")
        return f"{self._real_folder(folder)}/{name}"

    def as_seen(self, file: str) -> str:
        """Undoes `real`, since labels may lie beside a link and not beside its target."""
        folder, _, name = file.rpartition("/")
        return f"{self._seen_as.get(folder, folder)}/{name}"

    def files_of(self, node: AnyNode) -> Mapping[str, str | None]:
        """Returns the annotation files that a node reads, each with its image if that is known."""
        return self._files_read(json.dumps(node, default=str))

    def images_of(self, nodes: Iterable[AnyNode]) -> set[str]:
        return set().union(*(self._images_read(json.dumps(node, default=str)) for node in nodes))

    def unread_by(self, nodes: list[AnyNode]) -> dict[str, Unread]:
        """Returns the files that label images which these nodes leave out."""
        read = set[str]().union(*map(self.files_of, nodes))
        others = [
            file
            for file in self._annotations
            if file not in read and _BESIDE_INSTANCES.sub("instances", file) not in read
        ]
        used = functools.cache(lambda: _Pictures(self.images_of(nodes)))
        if len(others) > N_SAMPLED:  # They may be the same labels in a second format.
            others = [file for file in others if self.image_for(file) not in used().files]
        unread = {}
        for file in others:
            kind = format_of(Path(file)) or ""
            if images := {image for image in self._labelled_by(file, kind) if image not in used()}:
                seen = self.as_seen(file)
                named = seen if kind in FILE_FORMATS else os.path.dirname(seen)
                names = filter(split_in, reversed(os.path.relpath(named, self.root).split("/")))
                unread[file] = Unread(kind, split_of(next(names, "")), images)
        return unread

    def node_for(self, file: str, kind: str) -> Node:
        """Returns the node for a file of all images, with the nearest folder that has them."""
        file = self.as_seen(file)
        own = root_of(Path(file))
        roots = [own, *(parent for parent in own.parents if parent.is_relative_to(self.root))]
        nodes = [next(iter(file_export(kind, Path(file), Folder(r)).values()))[0] for r in roots]
        nodes = [{key: node[key] for key in ("type", "annotations", "images")} for node in nodes]
        nodes.append(nodes[0] | {"images": str(self.root)})
        with contextlib.suppress(UserError):
            return next((node for node in nodes if self.images_of([node])), nodes[0])
        return nodes[0]

    def image_for(self, file: str, name: str | None = None) -> str | None:
        """Returns the image with this file's stem, or with that of `name`, that lies nearest."""
        folder, _, own_name = file.rpartition("/")
        stem = without_image_suffix(name) if name else own_name.rpartition(".")[0]
        by_folder = self._by_stem.get(fold(stem), {})
        if found := by_folder.get(folder) or by_folder.get(self._usual_folder.get(folder, "")):
            return found
        if not by_folder:
            return None
        parts = set(folder.split("/"))

        def nearness(other: str) -> tuple[int, int]:
            own = set(other.split("/"))
            return len(own & parts), -len({fold(p) for p in own - parts} - _IMAGE_FOLDERS)

        nearest = self._usual_folder[folder] = max(by_folder, key=nearness)
        return by_folder[nearest]

    def is_all_labelled(self, node: AnyNode) -> bool:
        """Returns whether every image in the node's folder of images has labels that it reads."""
        return len(self.images_of([node])) == len(self._image_folder(Path(node["images"])).files)

    @functools.cached_property
    def _by_stem(self) -> dict[str, dict[str, str]]:
        index: dict[str, dict[str, str]] = {}
        for image in self._images:
            folder, _, name = image.rpartition("/")
            index.setdefault(fold(name.rpartition(".")[0]), {}).setdefault(folder, image)
        return index

    def _list_files(self, written: str) -> Mapping[str, str | None]:
        node = json.loads(written)
        if node["type"] in FILE_FORMATS:
            return {self.real(os.path.abspath(node["annotations"])): None}
        if node["type"] == "YOLO":
            pairs = yolo_files.label_files(
                node["data"], node.get("split", "train"), node.get("images")
            )
            return {self.real(file): self.real(image) for file, image in pairs.items()}
        files = []
        if node["type"] == "VOC":
            files = voc.xml_files(node["root"], node.get("split"), node.get("encoding"))
        elif node["type"] == "DOTA":
            folder, names = dota.label_files(node["root"])
            files = [f"{folder}/{name}" for name in names]
        elif node["type"] == "LabelMe":
            files = [f"{node['root']}/{name}" for name in files_under(node["root"], (".json",))]
        return dict.fromkeys(map(self.real, files))

    def _list_images(self, written: str) -> set[str]:
        node = json.loads(written)
        if node["type"] not in FILE_FORMATS:
            pairs = self.files_of(node).items()
            return {found for f, image in pairs if (found := image or self._image_of(f))}
        file = Path(node["annotations"])
        try:
            names = _labelled_names(node, file, node.get("encoding"))
        except UserError:  # The reader minds the encoding, and most names are the same in any.
            names = _labelled_names(node, file, "latin-1")
        folder = self._image_folder(Path(node.get("images") or file.parent))
        return {self.real(image) for image in map(folder.find, names) if image}

    def _labelled_by(self, file: str, kind: str) -> set[str]:
        if kind in FILE_FORMATS:
            try:
                return self.images_of([self.node_for(file, kind)])
            except UserError:
                return {file}
        if kind in ("YOLO", "DOTA"):
            return set(filter(None, [self.image_for(file)]))
        return set(filter(None, [self._image_of(file)])) if kind in ("VOC", "LabelMe") else set()

    def _image_of(self, file: str) -> str | None:
        """Returns a VOC or LabelMe file's image, or the file itself if that holds the image."""
        found = self.image_for(file)
        if found and (file.endswith(".xml") or os.path.dirname(found) == os.path.dirname(file)):
            return found
        text = head(Path(file)) or ""
        if not self._images or re.search(r'"imageData"\s*:\s*"[^"]', text):
            return file
        written = _WRITTEN_NAME.search(text)
        if found or not written:
            return found
        name = written[1] or written[2]
        beside = os.path.join(os.path.dirname(file), *path_parts(name))
        if os.path.isfile(beside):
            return self.real(beside)
        return self.image_for(file, os.path.basename(beside))


class _Pictures:
    """Holds some image files, and their copies of the same name, as splitting scripts make them."""

    def __init__(self, files: set[str]) -> None:
        self.files = files
        self._by_name: dict[str, list[str]] = {}
        for file in files:
            self._by_name.setdefault(os.path.basename(file), []).append(file)
        self._prints = functools.cache(lambda name: set(map(_fingerprint, self._by_name[name])))

    def __contains__(self, file: str) -> bool:
        name = os.path.basename(file)
        return file in self.files or (
            name in self._by_name and _fingerprint(file) in self._prints(name)
        )


def _fingerprint(file: str) -> object:
    """Returns the size and the middle of a file."""
    try:
        with open(file, "rb") as opened:
            size = os.fstat(opened.fileno()).st_size
            opened.seek(max(size - _COMPARED_BYTES, 0) // 2)
            return size, hash(opened.read(_COMPARED_BYTES))
    except OSError:
        return file


def _labelled_names(node: AnyNode, file: Path, encoding: str | None) -> list[str]:
    if node["type"] == "COCO":
        return coco.labelled_names(file, encoding)
    if node["type"] == "CVAT":
        return cvat.labelled_names(file, encoding, node.get("subset"))
    return table.labelled_names(file, encoding, node.get("columns") or {})
