"""Reads users' files within limits, and writes ours so that a crash loses nothing."""

import codecs
import contextlib
import errno
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, TypeVar

import webencodings

from chainer_det.errors import RunError, UserError

MEGABYTE = 1 << 20
PARTIAL_SUFFIX = ".partial"
T = TypeVar("T")


def read_bytes(path: Path, limit_mb: int) -> bytes:
    limit = limit_mb * MEGABYTE
    with reading(path) as file:
        size = os.fstat(file.fileno()).st_size
        # A pipe or a device has no size to check beforehand.
        content = file.read(size or limit + 1) if size <= limit else b""
    if max(size, len(content)) > limit:
        raise UserError(f"{path}: larger than the limit of {limit_mb} MB for such a file")
    return content


def first_bytes(path: Path, count: int = 8) -> bytes:
    with reading(path) as file:
        return file.read(count)


@contextlib.contextmanager
def reading(path: str | Path) -> Iterator[BinaryIO]:
    """Open a user's file, and turn a failure into a message that names it."""
    try:
        with open(path, "rb") as file:
            yield file
    except OSError as error:
        raise UserError(f"{path}: cannot be read: {error.strerror}") from error


def decode(content: bytes, path: Path, encoding: str | None = None) -> str:
    """Return the text, with `\\n` line ends.

    A byte-order mark wins over `encoding`, which is UTF-8 by default.
    """
    encoding = encoding or "utf-8"
    try:
        fallback = webencodings.Encoding(encoding, codecs.lookup(encoding))
        text, _ = webencodings.decode(content, fallback, errors="strict")
    except LookupError as error:
        raise UserError(f"{path}: unknown encoding {encoding!r}") from error
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UserError(
            f"{path}:{line}: not in the {encoding} encoding; save the file as UTF-8"
        ) from error
    if "\0" in text:  # A class list in such an encoding would otherwise give wrong names.
        raise UserError(f"{path}: not text, or UTF-16 without a byte-order mark; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path, limit_mb: int, encoding: str | None = None) -> str:
    return decode(read_bytes(path, limit_mb), path, encoding)


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))


def usable_folders(preferred: Path) -> Iterator[Path]:
    """Yield a cache's folder, and then a temporary one for when that is full or read-only."""
    with contextlib.suppress(OSError):
        preferred.mkdir(mode=0o700, parents=True, exist_ok=True)
    yield preferred
    try:
        folder = Path(tempfile.gettempdir(), f"chainer_det-{preferred.name}-{os.getuid()}")
        folder.mkdir(mode=0o700, exist_ok=True)
        owner = folder.lstat().st_uid
    except OSError:
        return
    if owner == os.getuid():  # Another user could put code there.
        yield folder


def through_cache(preferred: Path, fetch: Callable[[Path], T]) -> T:
    """Call `fetch` with a cache's folder, or with a temporary one if that is full or read-only."""
    for folder in usable_folders(preferred):
        try:
            return fetch(folder)
        except OSError as error:
            if not _is_unwritable(error):
                raise
            failure = error
    raise failure


def _is_unwritable(error: OSError) -> bool:
    """Return whether the place is full or closed to us, so that another folder may do."""
    full = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
    return error.errno in (*full, errno.EROFS, errno.EACCES, errno.EPERM, errno.ENOTDIR)


def read_cache_entry(path: Path, key: bytes) -> bytes | None:
    """Return what was written under this key, or None if the entry is absent, stale or damaged."""
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    return entry[32:] if entry[:32] == _checksum(key, entry[32:]) else None


def write_cache_entry(path: Path, key: bytes, content: bytes) -> bool:
    return _try_to_write(path, _checksum(key, content) + content)


def cached_copy(preferred: Path, name: str, content: bytes) -> Path:
    """Return a file in a cache that holds `content`. A damaged one is written again."""
    for folder in usable_folders(preferred):
        with contextlib.suppress(OSError):
            if (folder / name).read_bytes() == content:
                return folder / name
        if _try_to_write(folder / name, content):
            return folder / name
    raise RunError(f"cannot write {preferred / name}, nor a temporary file; is the disk full?")


def _checksum(key: bytes, content: bytes) -> bytes:
    return hashlib.sha256(key + hashlib.sha256(content).digest()).digest()


def _try_to_write(path: Path, content: bytes) -> bool:
    """Write through a temporary name, since several processes may write the same entry at once."""
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            Path(folder, "entry").write_bytes(content)
            os.replace(Path(folder, "entry"), path)
    except OSError:
        return False
    return True


def partial_name(path: Path) -> Path:
    """Return the name under which `path` is written until it is complete."""
    name = os.fsencode(path.name)
    # File systems allow 255 bytes, so a long name has no room for the suffix.
    stem = path.name if len(name) < 200 else hashlib.sha256(name).hexdigest()
    return path.with_name(f".{stem}{PARTIAL_SUFFIX}")


@contextlib.contextmanager
def atomic_write(path: Path, sync: bool = True) -> Iterator[BinaryIO]:
    """Replace `path` in one step, or not at all. `sync` makes that hold over a power cut too."""
    partial = partial_name(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(partial, "wb") as file:
            yield file
            if sync:
                file.flush()
                os.fsync(file.fileno())
        os.replace(partial, path)
        if sync:
            _sync_folder(path.parent)
    except OSError as error:
        raise RunError(
            f"cannot write {path}: {cause_of(error)}. Earlier files are intact."
        ) from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_text(path: Path, text: str, sync: bool = True) -> None:
    with atomic_write(path, sync) as file:
        file.write(text.encode("utf-8", "backslashreplace"))


def copy_file(source: Path, target: Path) -> None:
    with reading(source) as original, atomic_write(target) as copy:
        shutil.copyfileobj(original, copy)


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def cause_of(error: OSError) -> str:
    """Return the reason why a write failed, for a message."""
    is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
    return f"the disk is full ({error.strerror})" if is_full else error.strerror or str(error)


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # Some network file systems cannot sync a folder.
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
