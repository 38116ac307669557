"""Remembers what a scan of many files found, in the user's cache folder, until a file changes."""

import functools
import hashlib
import io
import json
import os
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import cv2
import msgspec
import numpy as np
import PIL

from chainer_det.data.annotations import Annotations
from chainer_det.files import cache_folder, read_cache_entry, write_cache_entry
from chainer_det.structures.instances import Field

T = TypeVar("T")
Arrays = dict[str, np.ndarray]
Found = TypeVar("Found", Arrays, Annotations)
File = str | bytes | Path

MIN_FILES = 2000  # Fewer are scanned in about a second.
SETTLING_SECONDS = 2  # Some file systems round times so far that a second change may not show.
STATE = np.dtype([("ctime", "<i8"), ("mtime", "<f8"), ("size", "<i8"), ("inode", "<u8")])
_STRUCTURE = "<annotations>"


def remembered(
    name: object,
    files: Sequence[File],
    settings: object,
    scan: Callable[[], Found],
    checksums: np.ndarray | None = None,
) -> Found:
    """Return `scan()`, which must depend only on `files` and on the `repr` of `settings`.

    Each `name` has one entry, so the cache does not grow as a dataset is edited. An entry is an
    NPZ file without pickle. The files' `checksums`, if at hand, save looking at each file.
    """
    if len(files) < MIN_FILES:
        return scan()
    started, states = time.time(), states_of(files) if checksums is None else checksums
    key = _digest(_version(), repr(settings), b"\0".join(map(os.fsencode, files)), states.tobytes())
    path = cache_folder() / "chainer_det" / "scans" / _digest(repr(name)).hex()
    if entry := read_cache_entry(path, key):
        arrays: Any = dict(np.load(io.BytesIO(entry), allow_pickle=False))
        found: Any = _unpacked(arrays) if _STRUCTURE in arrays else arrays
        return found
    result = scan()
    if checksums is not None or have_settled(states, started).all():
        content = io.BytesIO()
        arrays = result if isinstance(result, dict) else _packed(result)
        np.savez(content, **arrays)
        write_cache_entry(path, key, content.getvalue())
    return result


def to_arrays(value: object, name: str = _STRUCTURE) -> Arrays:
    """Flatten a dataclass: its arrays stay arrays, and the rest becomes JSON under `name`."""
    arrays: Arrays = {}

    def set_aside(array: np.ndarray) -> str:
        arrays[key := f"{name}.{len(arrays)}"] = array
        return key

    text = json.dumps(msgspec.to_builtins(value, enc_hook=set_aside))
    return arrays | {name: np.frombuffer(text.encode(), np.uint8)}


def from_arrays(arrays: Arrays, kind: type[T], name: str = _STRUCTURE) -> T:
    """Undo `to_arrays`."""
    structure = json.loads(arrays[name].tobytes())
    return msgspec.convert(structure, kind, dec_hook=lambda _, key: arrays[key])


def _packed(annotations: Annotations) -> Arrays:
    """Stores each field, which is an array or a dataclass, under `<class>:<name>`."""
    arrays = to_arrays(replace(annotations, fields={}))
    for name, column in annotations.fields.items():
        arrays |= to_arrays(column, f"{type(column).__name__}:{name}")
    return arrays


def _unpacked(arrays: Arrays) -> Annotations:
    annotations = from_arrays(arrays, Annotations)
    kinds: dict[str, type[Any]] = {kind.__name__: kind for kind in Field.__subclasses__()}
    kinds["ndarray"] = np.ndarray
    for key in arrays:
        kind, _, name = key.partition(":")
        if name.isidentifier():
            annotations.fields[name] = from_arrays(arrays, kinds[kind], key)
    return annotations


def states_of(files: Iterable[File]) -> np.ndarray:
    """Returns each file's times, size and inode. No tool can set the ctime."""
    states = []
    for file in files:
        try:
            found = os.stat(file)
            states.append((found.st_ctime_ns, found.st_mtime, found.st_size, found.st_ino))
        except (OSError, ValueError):
            states.append((0, 0, -1, 0))
    return np.array(states, STATE)


def have_settled(states: np.ndarray, now: float) -> np.ndarray:
    return states["ctime"] / 1e9 < now - SETTLING_SECONDS


def _digest(*parts: str | bytes) -> bytes:
    return hashlib.sha256(b"".join(hashlib.sha256(os.fsencode(p)).digest() for p in parts)).digest()


@functools.cache
def _version() -> bytes:
    """Other code may read the same files differently."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    libraries = PIL.__version__, cv2.__version__, np.__version__
    return _digest(*libraries, *(file.read_bytes() for file in sources))
