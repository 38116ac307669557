"""Reads and writes NPZ files for `chainer.serializers.load_npz`, atomically and without pickle.

Our own metadata go into the ZIP comment, and a larger attachment between the last array and the
ZIP directory. NumPy sees neither.
"""

import contextlib
import json
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import chainer
import numpy as np

from chainer_det.errors import Diverged, RunError, UserError, listing
from chainer_det.files import atomic_write, first_bytes

Arrays = dict[str, np.ndarray]


class DamagedFile(UserError):
    """The file is cut short, corrupted, or not an NPZ file at all."""


def is_npz(path: Path) -> bool:
    """Tell by the content too, since snapshots and Darknet's files have no fixed suffix."""
    return path.suffix == ".npz" or first_bytes(path).startswith(b"PK")


def arrays_of(thing: chainer.Link | chainer.training.Trainer) -> Arrays:
    """Return what `thing.serialize` stores, except None. On the CPU these are the live arrays."""
    serializer = chainer.serializers.DictionarySerializer()
    thing.serialize(serializer)
    arrays = {key: np.asarray(value) for key, value in serializer.target.items()}
    return {key: array for key, array in arrays.items() if array.shape or array[()] is not None}


def write_npz(
    path: Path,
    arrays: Mapping[str, np.ndarray],
    metadata: Mapping[str, Any],
    attachment: bytes = b"",
) -> None:
    if unsafe := [key for key, array in arrays.items() if array.dtype.hasobject]:
        raise RunError(f"cannot write {path}: {listing(unsafe)} must be arrays, numbers or text")
    with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
        for key, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{key}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
        if attachment:  # A reader finds it by counting back from the ZIP directory.
            metadata = {**metadata, "attachment": [len(attachment), zlib.crc32(attachment)]}
            archive.start_dir += file.write(attachment)
        archive.comment = json.dumps(metadata).encode()


def read_npz(path: Path) -> Arrays:
    """Read every array except the pickled ones, which are never loaded."""
    arrays = {}
    with _opened(path) as archive:
        for name in archive.namelist():
            with archive.open(name) as member:
                if _is_pickled(member):
                    continue
                member.seek(0)
                array = np.lib.format.read_array(member, allow_pickle=False)
                member.read()  # The checksum is tested at the member's end.
                arrays[name.removesuffix(".npy")] = array
    return arrays


def _is_pickled(member: IO[bytes]) -> bool:
    first_version = np.lib.format.read_magic(member) == (1, 0)
    read_header = (
        np.lib.format.read_array_header_1_0
        if first_version
        else np.lib.format.read_array_header_2_0
    )
    return read_header(member)[2].hasobject


def read_metadata(path: Path) -> dict[str, Any]:
    """Return our metadata, which is empty for a file that another program wrote."""
    with _opened(path) as archive:
        metadata = json.loads(archive.comment) if archive.comment.startswith(b"{") else {}
    return metadata


def read_attachment(path: Path) -> bytes | None:
    if "attachment" not in (metadata := read_metadata(path)):
        return None
    with _opened(path) as archive, open(path, "rb") as file:
        length, checksum = metadata["attachment"]
        file.seek(archive.start_dir - length)
        if zlib.crc32(attachment := file.read(length)) != checksum:
            raise ValueError("its record of the training fails its checksum")
    return attachment


def require_finite(arrays: Mapping[str, np.ndarray], path: Path) -> None:
    bad = [k for k, a in arrays.items() if a.dtype.kind == "f" and not np.isfinite(a).all()]
    if bad:
        raise Diverged(
            f"{path.name} was not written, because training has diverged: {listing(bad, 3)} hold "
            "non-finite values. Resume with a lower optimizer.lr or with gradient clipping."
        )


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    if not path.is_file():
        raise UserError(f"{path}: no such file")
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except PermissionError as error:
        raise UserError(f"{path}: cannot be read: {error.strerror}") from error
    except MemoryError:
        raise
    except Exception as error:  # Corrupt headers fail in a dozen ways.
        raise DamagedFile(f"{path}: damaged, or not an NPZ file ({error})") from error
