"""Tells which formats a folder holds, from the beginnings of a few of its files."""

import functools
import json
import math
import os
import re
from pathlib import Path

import webencodings

from chainer_det.data.formats.parsing.finding_files import fold
from chainer_det.data.formats.parsing.rows import Rows
from chainer_det.data.formats.table_columns import find_columns
from chainer_det.errors import UserError

Node = dict[str, str]  # A dataset as a config gives it: its `type` and arguments.
Export = dict[str, list[Node]]  # One way to read a path: the nodes of each split.

WHOLE = "whole"  # The only split of an export that is not divided.
FILE_FORMATS = ("COCO", "CVAT", "CSV")  # These have one file for all images.
FOLDER_FORMATS = ("VOC", "LabelMe", "DOTA")  # These have a file for each image.
N_SAMPLED = 30  # Of a folder's files of one suffix, and of its subfolders.
HEAD_BYTES = 1 << 18
TABLES = (".csv", ".tsv")
YOLO_DESCRIPTION = "YOLO description"
UNKNOWN = "unknown"

_SPLITS = {
    "train": "train",
    "training": "train",
    "trainval": "trainval",
    "val": "valid",
    "valid": "valid",
    "validation": "valid",
    "test": "test",
    "testing": "test",
}
SPLIT_WORD = re.compile(f"(?<![a-z])({'|'.join(_SPLITS)})(?![a-z])")
_BARE_SPLIT = re.compile(rf"{SPLIT_WORD.pattern}([\W\d_]|set|data|images)*")

_XML_ROOT = r"\A(?:\s|<[?!][^<]*>)*+<(?:\w+:)?"
_BOX_HEADINGS = r"(?i).*\bx_?min\b.*\by_?max\b"
_YAML_SIGNS = {YOLO_DESCRIPTION: r"\b(names|nc)[\"']?\s*:"}
# By suffix, what the beginning of each format's files shows. The first match counts.
_SIGNS = {
    ".json": {
        "COCO": r'(?s)\A[^{\[]*\{.*?"(images|annotations)"\s*:\s*\[',
        "LabelMe": r'(?s)\A\s*\{.*?"(shapes|imagePath|imageData)"\s*:',
    },
    ".xml": {"VOC": rf"(?i){_XML_ROOT}annotation\b", "CVAT": rf"{_XML_ROOT}annotations\b"},
    ".txt": {
        "DOTA": r"\A(?:\s|\w+:.*)*+([-\d.]+[ \t]+){8}[^\W\d]",
        "YOLO": r"\A(?:\s|#.*)*+(\Z|[\d.]+([ \t]+[-+\d.,eE]+){4})",
    },
    ".yaml": _YAML_SIGNS,
    ".yml": _YAML_SIGNS,
    ".data": {YOLO_DESCRIPTION: r"(?mi)^[ \t]*(names|classes)\s*="},
}


def split_in(name: str) -> str | None:
    """Returns the split that a name such as `instances_val2017` speaks of."""
    splits = {_SPLITS[word] for word in SPLIT_WORD.findall(name.lower())}
    return splits.pop() if len(splits) == 1 else None


def split_of(name: str) -> str:
    """Returns the split for images that are in no other: `train`, unless the name says."""
    split = split_in(name)
    return split if split in ("valid", "test") else "train"


def head(path: Path) -> str | None:
    """Returns the beginning of a file, or None if it cannot be read."""
    try:
        if not path.is_file():  # Opening a pipe would wait.
            return None
        with open(path, "rb") as file:
            return webencodings.decode(file.read(HEAD_BYTES), "utf-8", errors="replace")[0]
    except OSError:
        return None


def format_of(path: Path) -> str | None:
    suffix = path.suffix.lower()
    if suffix in TABLES:
        # The reader explains a damaged table, which its headings may still give away.
        is_table = first_image(path) is not None or re.match(_BOX_HEADINGS, head(path) or "")
        return "CSV" if is_table else None
    text = head(path)
    if text is None or (not text.strip() and split_in(path.stem)):  # An empty list is no label.
        return None
    signs = _SIGNS.get(suffix, {})
    return next((name for name, sign in signs.items() if re.search(sign, text)), None)


def first_image(path: Path) -> str | None:
    """Returns the name of an image near the beginning of a COCO, CVAT or CSV file, if any."""
    try:
        if path.suffix.lower() in TABLES and path.is_file():
            rows = Rows(path, "latin-1")  # Any bytes pass; the reader minds the encoding.
            header, columns = find_columns(rows, {}, strict=False)
            below = (cells for _, cells in rows.below(header))
            name = "".join(next(below, [])[columns["image"] :][:1])
            return name.encode("latin-1", "replace").decode(errors="replace")
        text = head(path) or ""
        if written := re.search(r'"file_name"\s*:\s*("(?:[^"\\]|\\.)*")', text):
            return json.loads(written[1])
    except (UserError, json.JSONDecodeError):
        return None
    written = re.search(r'<image\s[^<>]*?\bname="([^"]*)"', text)
    return written[1] if written else None


class Folder:
    """A folder that is listed once, without its hidden entries."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @functools.cached_property
    def _entries(self) -> list[os.DirEntry[str]]:
        try:
            with os.scandir(self.path) as entries:
                return [e for e in entries if not e.name.startswith((".", "__MACOSX"))]
        except OSError:
            return []

    @functools.cached_property
    def subfolders(self) -> list["Folder"]:
        # Only a link needs a look at its target, and `os.path.isdir` allows for a broken one.
        names = (
            entry.name
            for entry in self._entries
            if (os.path.isdir(entry) if entry.is_symlink() else entry.is_dir())
        )
        return [Folder(self.path / name) for name in sorted(names)]

    def named(self, *names: str) -> list["Folder"]:
        """Returns the subfolders of these names in any letter case, in the order of `names`."""
        return [f for name in names for f in self.subfolders if fold(f.path.name) == fold(name)]

    def split_folders(self) -> list[tuple[str, "Folder"]]:
        """Returns each subfolder with a name such as `valid` or `train2017`, with its split."""
        found = [(split, f) for f in self.subfolders if (split := split_in(f.path.name))]
        return found if len(found) <= N_SAMPLED else []

    def divisions(self) -> list[tuple[str, "Folder"]]:
        """Returns the `split_folders`, unless `train` is only one of several classes or sites."""
        found = self.split_folders()
        if {split for split, _ in found} != {"train"} or len(found) == len(self.subfolders):
            return found
        is_bare = all(_BARE_SPLIT.fullmatch(folder.path.name.lower()) for _, folder in found)
        others = [folder for folder in self.subfolders if not split_in(folder.path.name)]
        kinds = [kind for kind in ("VOC", "LabelMe") if found[0][1].holds(kind, depth=0)]
        n_alike = sum(f.holds(kind, depth=0) for f in others[:N_SAMPLED] for kind in kinds)
        return [] if n_alike > is_bare else found

    @functools.cached_property
    def files(self) -> dict[str, list[Path]]:
        """Returns the folder's own annotation files by format. Of many, it opens only a sample."""
        by_suffix: dict[str, list[str]] = {suffix: [] for suffix in (*_SIGNS, *TABLES)}
        for entry in self._entries:
            by_suffix.get("." + entry.name.rpartition(".")[2].lower(), []).append(entry.name)
        found: dict[str, list[Path]] = {}
        for names in filter(None, map(sorted, by_suffix.values())):
            likely = [name for name in names if re.search("(?i)train|val|test|annot|coco", name)]
            spread = names[:: math.ceil(len(names) / N_SAMPLED)]
            for name in sorted({*likely[:N_SAMPLED], *spread}):
                file = self.path / name
                found.setdefault(format_of(file) or UNKNOWN, []).append(file)
        return found

    def holds(self, kind: str, depth: int = 3) -> bool:
        """Returns whether files of this format lie here, or in the first few folders below."""
        below = self.subfolders[:3] if depth else []
        return kind in self.files or any(folder.holds(kind, depth - 1) for folder in below)
