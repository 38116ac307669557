"""Computes fingerprints, which recognise an image that was renamed, saved again or resized.

Runs store them, so how they are computed is part of the format of weights files.
"""

import functools
import hashlib
import os
import re
import time
from collections.abc import Sequence

import numpy as np
from PIL import Image

from chainer_det.data import images
from chainer_det.data.scan_cache import STATE, have_settled, states_of
from chainer_det.errors import UserError
from chainer_det.files import cache_folder, read_cache_entry, write_cache_entry
from chainer_det.runtime.progress import progress

# `content` digests the bytes, and `source` the name of the photo that Roboflow augmented. `look`
# has 256 bits, of which similar pictures share most. Zeros mean that there is none.
FINGERPRINT = np.dtype([("content", "<u8"), ("source", "<u8"), ("look", "<u8", 4)])

# Roboflow exports `photo.jpg` as `photo_jpg.rf.<hash>.jpg`, once for each augmented version.
_ROBOFLOW_NAME = re.compile(r"(.+?)[._-]rf[._-](?:[0-9a-f]{32}|(?<=\.rf\.)\w+)")
_SIDE = 16  # Of the thumbnail that gives the look.
_FILE = np.dtype([("path", "<u8"), ("state", STATE)])
_CACHED = np.dtype([("file", _FILE), ("print", FINGERPRINT)])
_WORTH_CACHING = 0.5  # Seconds.


def digest(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little")


def roboflow_source(file: str) -> str | None:
    found = _ROBOFLOW_NAME.match(os.path.basename(file))
    return found[1] if found else None


def of_content(content: bytes, pixels: np.ndarray | None = None) -> np.ndarray:
    """Return the fingerprint of an image that has no file. `pixels` are HWC uint8 RGB."""
    found = np.zeros((), FINGERPRINT)
    found["content"] = digest(content)
    if pixels is not None:
        found["look"] = _look(Image.fromarray(pixels))
    return found


def of_files(files: Sequence[str]) -> np.ndarray:
    """Return each file's fingerprint. The user's cache keeps those of unchanged files."""
    folders = {file.rpartition(os.sep)[0] for file in files}
    name = digest(os.fsencode(f"{min(folders)} {max(folders)} {min(files)}"))
    path = cache_folder() / "chainer_det" / "fingerprints" / f"{name:x}"
    cached = np.frombuffer(read_cache_entry(path, repr(_CACHED).encode()) or b"", _CACHED)
    rows, started = np.zeros(len(files), _CACHED), time.time()
    rows["file"]["path"] = [digest(os.fsencode(file)) for file in files]
    rows["file"]["state"] = states_of(files)
    known = dict(zip(_keys(cached), range(len(cached))))
    found = np.array([known.get(key, -1) for key in _keys(rows)])
    rows[found >= 0] = cached[found[found >= 0]]
    for i in progress(np.flatnonzero(found < 0).tolist(), "Recognising images"):
        try:
            rows["print"][i] = _of_file(files[i])
        except OSError as error:
            raise UserError(f"{files[i]}: cannot be read: {error.strerror}") from error
    settled = have_settled(rows["file"]["state"], started)
    if (found[settled] < 0).any() and time.time() - started > _WORTH_CACHING:
        write_cache_entry(path, repr(_CACHED).encode(), rows[settled].tobytes())
    return rows["print"].copy()


def _keys(rows: np.ndarray) -> list[bytes]:
    return rows["file"].copy().view(f"V{_FILE.itemsize}").tolist()


def _of_file(file: str) -> np.ndarray:
    found = np.zeros((), FINGERPRINT)
    with open(file, "rb") as content:
        checksum = hashlib.file_digest(content, "sha256").digest()
    found["content"] = int.from_bytes(checksum[:8], "little")
    if source := roboflow_source(file):
        found["source"] = digest(os.fsencode(source))
    try:
        with images.opened(file) as image:
            found["look"] = _look(image)
    except UserError:  # The check of the images reports a damaged one.
        pass
    return found


def _look(image: Image.Image) -> np.ndarray:
    """Hash a thumbnail by the signs of fixed random projections (SimHash)."""
    orientation = 1 if image.format == "TIFF" else images.orientation_of(image)
    reduced = image.draft(None, (8 * _SIDE, 8 * _SIDE))
    is_deep = image.mode == "F" or image.mode.startswith("I")
    small = image.convert("F" if is_deep else "RGB").resize(
        (_SIDE, _SIDE), Image.Resampling.BILINEAR, reduced[1] if reduced else None
    )
    if is_deep:
        values = np.nan_to_num(np.asarray(small), posinf=0, neginf=0)[..., None].repeat(3, axis=2)
        values *= 255 if values.max() <= 1 else 1
    else:
        values = images.turn(np.asarray(small), orientation).astype(np.float32)
    pattern = (values - values.mean(axis=(0, 1))).ravel()
    if pattern.std() < 1:  # Only noise would decide the bits of a blank image.
        return np.zeros(4, np.uint64)
    return np.packbits(_projections() @ pattern > 0).view("<u8")


@functools.cache
def _projections() -> np.ndarray:
    """Unlike NumPy's generators, SHAKE gives the same numbers in every release."""
    stream = hashlib.shake_128(b"look").digest(256 * 3 * _SIDE**2 // 8)
    return np.unpackbits(np.frombuffer(stream, np.uint8)).reshape(256, -1) * np.float32(2) - 1
