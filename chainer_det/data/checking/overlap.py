"""Finds copies of one picture: identical files, and Roboflow's augmented versions."""

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence

import numpy as np

from chainer_det.data.dataset import DetectionDataset
from chainer_det.data.scan_cache import remembered

# Roboflow exports `photo.jpg` as `photo_jpg.rf.<hash>.jpg`, once for each augmented version.
_ROBOFLOW_NAME = re.compile(r"(.+?)[._-]rf[._-](?:[0-9a-f]{32}|(?<=\.rf\.)\w+)")


def files_of(dataset: DetectionDataset) -> list[str | None]:
    return [dataset.record(i).file for i in range(len(dataset))]


def picture_numbers(files: Sequence[str | None]) -> list[int]:
    """For each file, the position of the first that shows the same picture."""
    named = [file or "" for file in files]
    name = ("copies", named[:1], named[-1:])
    return remembered(name, named, None, lambda: {"first": np.array(_compare(files))})[
        "first"
    ].tolist()


def _compare(files: Sequence[str | None]) -> list[int]:
    first = list(range(len(files)))

    def root(i: int) -> int:
        while first[i] != i:
            first[i] = first[first[i]]
            i = first[i]
        return i

    named = {i: file for i, file in enumerate(files) if file}

    def refine(groups: Iterable[list[int]], key: Callable[[str], Hashable]) -> list[list[int]]:
        parts = defaultdict(list)
        for number, group in enumerate(groups):
            for i in group:
                parts[number, key(named[i])].append(i)
        return [part for (_, value), part in parts.items() if value is not None and len(part) > 1]

    identical = [list(named)]
    # Cheapest first, so that only likely copies are read whole.
    for key in (os.path.getsize, _middle_digest, _digest):
        identical = refine(identical, key)
    for group in identical + refine([list(named)], _roboflow_source):
        roots = {root(i) for i in group}
        lowest = min(roots)
        for i in roots:
            first[i] = lowest
    return [root(i) for i in range(len(files))]


def shared_images(first: Sequence[str | None], second: Sequence[str | None]) -> list[str]:
    """The files of `second` that show a picture of `first`, under any name."""
    numbers = picture_numbers([*first, *second])[len(first) :]
    return [file for file, number in zip(second, numbers) if file and number < len(first)]


def _roboflow_source(file: str) -> str | None:
    found = _ROBOFLOW_NAME.match(os.path.basename(file))
    return found[1] if found else None


def _middle_digest(file: str) -> bytes:
    with open(file, "rb") as content:
        content.seek(os.path.getsize(file) // 2)
        return hashlib.sha256(content.read(4096)).digest()


def _digest(file: str) -> bytes:
    with open(file, "rb") as content:
        return hashlib.file_digest(content, "sha256").digest()
