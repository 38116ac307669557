"""Adds to an export the dataset nodes that read the labelled images it leaves out."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from chainer_det.data.discovery.folders import FILE_FORMATS, Export, Node, split_of
from chainer_det.data.discovery.inventory import Inventory, Unread
from chainer_det.data.discovery.yolo_layouts import yolo_description_in
from chainer_det.data.formats.parsing.finding_files import fold
from chainer_det.data.formats.voc import IMAGE_FOLDERS
from chainer_det.errors import UserError


def nodes_for(unread: Mapping[str, Unread], export: Export, inventory: Inventory) -> Export:
    """Returns nodes that read these files, by split. A file that no node can read is passed over.

    A node may have to read other images of its folder too. Those of `valid` and `test` leave the
    training data when it is built.
    """
    splits = {file: unread[file].split for file in unread}
    held = inventory.images_of(n for split in ("valid", "test") for n in export.get(split, []))
    held.update(*(unread[file].images for file in unread if splits[file] != "train"))
    trained = [inventory.images_of([node]) for node in export.get("train", [])]
    added: Export = {}
    covered: set[str] = set()
    tried: set[tuple[str, str]] = set()

    def flaws(node: Node) -> tuple[bool, bool]:
        images = inventory.images_of([node])
        return any(part & images and part - images for part in trained), bool(images & held)

    # A file for many images may make a smaller one needless.
    for file in sorted(unread, key=lambda file: -len(unread[file].images)):
        kind, _, images = unread[file]
        group = (kind, file if kind in FILE_FORMATS else os.path.dirname(file))
        if images <= covered or group in tried:
            continue
        tried.add(group)
        with contextlib.suppress(UserError):
            if kind in FILE_FORMATS:
                added.setdefault(splits[file], []).append(inventory.node_for(file, kind))
            elif nodes := list(_folder_nodes(file, kind, min(images), export, inventory)):
                added.setdefault(splits[file], []).append(min(reversed(nodes), key=flaws))
            covered |= inventory.images_of(added.get(splits[file], [])[-1:])
    return added


def joined(export: Export, added: Export, inventory: Inventory) -> Export:
    """Returns both, without the nodes whose images an added node reads anyway."""
    both = dict(export)
    for split, nodes in added.items():
        with contextlib.suppress(UserError):
            images = inventory.images_of(nodes)
            both[split] = [
                node
                for node in export.get(split, [])
                if node["type"] != "Holdout" and not inventory.images_of([node]) <= images
            ]
        both[split] = [*(n for n in both.get(split, []) if n["type"] != "Holdout"), *nodes]
    return both


def _folder_nodes(
    file: str, kind: str, image: str, export: Export, inventory: Inventory
) -> Iterator[Node]:
    """Yields nodes for the file's own folder, and then for each that holds more such folders."""
    labels, images = (Path(inventory.as_seen(path)).parent for path in (file, image))
    description = _yolo_description(labels, export, inventory.root) if kind == "YOLO" else ""
    is_own = True
    while description is not None:
        node = _folder_node(kind, labels, images, description)
        read = inventory.files_of(node)
        if file not in read and kind == "VOC":
            node = {"type": kind, "root": str(labels), "images": str(images)}
            read = inventory.files_of(node)
        if file in read and (is_own or _is_uniform(node, labels, images, inventory)):
            yield node
        is_mirrored = labels.name == images.name and (kind != "LabelMe" or labels == images)
        is_last = split_of(labels.name) != "train" or inventory.root not in labels.parents
        if is_last or not is_mirrored:
            return
        labels, images, is_own = labels.parent, images.parent, False


def _folder_node(kind: str, labels: Path, images: Path, description: str) -> Node:
    if kind == "YOLO":
        return {"type": kind, "data": description, "images": str(images)}
    is_usual = labels.parent == images.parent and fold(images.name) in map(fold, IMAGE_FOLDERS)
    if kind == "VOC" and is_usual and labels != images and labels.name == "Annotations":
        return {"type": kind, "root": str(labels.parent)}
    if kind == "LabelMe" and labels == images:
        return {"type": kind, "root": str(labels)}
    return {"type": kind, "root": str(labels), "images": str(images)}


def _is_uniform(node: Node, labels: Path, images: Path, inventory: Inventory) -> bool:
    """Returns whether all subfolders are laid out alike. YOLO takes unlabelled images as empty."""
    if node["type"] == "YOLO":
        return inventory.is_all_labelled(node)
    return all(
        os.path.dirname(inventory.as_seen(inventory.image_for(file) or ""))
        == os.path.dirname(f"{images}{inventory.as_seen(file).removeprefix(str(labels))}")
        for file in inventory.files_of(node)
    )


def _yolo_description(labels: Path, export: Export, root: Path) -> str | None:
    folders = [labels, *(parent for parent in labels.parents if parent.is_relative_to(root))]
    if nearest := next(filter(None, map(yolo_description_in, folders)), None):
        return str(nearest)
    return next((n["data"] for nodes in export.values() for n in nodes if "data" in n), None)
