"""Writes a command's output files, and never replaces a file that the command did not write.

Each folder that is written to has a hidden manifest with one JSON line for each file written: the
command, the file's name and its SHA-256. A file is the command's own while all three match, so the
folder can be moved or copied, and a file that was edited becomes the user's. The line is appended
before the file gets its name, so a kill at any moment leaves no file unlisted.
"""

import contextlib
import itertools
import json
import logging
import os
import stat
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from chainer_det.errors import RunError, UserError, listing
from chainer_det.files import PARTIAL_SUFFIX, atomic_write, partial_name, sha256_of

MANIFEST = ".chainer_det_outputs"
MAX_NAME_BYTES = 255

# For each file name, the commands that wrote it, with the digests of what they wrote.
_Manifest = dict[str, set[tuple[str, str]]]

logger = logging.getLogger(__name__)


class Outputs:
    """Claim each path before the work, with `claim` or `claim_free_name`. Write it afterwards."""

    def __init__(self, command: str) -> None:
        self._command = command
        self._manifests: dict[Path, _Manifest] = {}
        self._writable: set[Path] = set()
        self._claimed: set[str] = set()
        self._last_number: dict[Path, int] = {}
        self._avoided: list[Path] = []
        self.staged: list[Path] = []

    def claim(self, path: Path) -> None:
        """Raise `UserError` unless `path` can be written and is free or this command's own."""
        self.require_writable(path.parent)
        if not self._may_write(path):
            raise UserError(
                f"{path} exists, and is not a file that `{self._command}` wrote and that is "
                "unchanged since; move or delete it, or choose another --out"
            )
        self._claimed.add(os.path.realpath(path))

    def claim_all(self, path: Path) -> None:
        """Claim a file, or everything in a folder that this command fills alone."""
        for file in _files_in(path):
            self.claim(file)

    def claim_free_name(self, path: Path) -> Path:
        """Claim and return `path`, or else the first free one of `name_2`, `name_3`, ..."""
        self.require_writable(path.parent)
        numbers = itertools.count(self._last_number.get(path, 0) + 1)
        while True:
            number = self._last_number[path] = next(numbers)
            candidate = with_ending(path, f"_{number}" if number > 1 else "")
            if (real := os.path.realpath(candidate)) in self._claimed:
                continue
            if self._may_write(candidate):
                self._claimed.add(real)
                return candidate
            self._avoided.append(candidate)

    def protect(self, path: Path) -> None:
        """Keep `claim_free_name` away from an input, even one that this command wrote earlier."""
        self._claimed.add(os.path.realpath(path))

    def warn_of_avoided(self) -> None:
        """Name the existing files that made `claim_free_name` choose another name."""
        if self._avoided:
            logger.warning(
                f"Keeping {listing(self._avoided)}, which `{self._command}` did not write or "
                "which changed since. The new output gets a numbered name; move or delete the "
                "existing file to free its name."
            )
            self._avoided.clear()

    def require_writable(self, folder: Path) -> None:
        """Raise `UserError` unless files can be made in `folder`, which need not exist yet."""
        if folder in self._writable:
            return
        existing = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
        if not os.path.isdir(existing):
            raise UserError(f"cannot write in {folder}: {existing} is not a folder")
        try:
            with contextlib.suppress(FileNotFoundError):
                os.stat(folder)  # Fails for a name that is too long.
            tempfile.TemporaryFile(dir=existing).close()
        except OSError as error:
            raise UserError(f"cannot write in {folder}: {error.strerror}") from error
        self._writable.add(folder)

    def is_own(self, path: Path) -> bool:
        """Return whether this command wrote the file `path`, and nothing has changed it since."""
        try:
            if not stat.S_ISREG(path.lstat().st_mode):
                return False
            versions = self._manifest(path.parent).get(path.name, ())
            return bool(versions) and (self._command, sha256_of(path)) in versions
        except OSError:
            return False

    @contextlib.contextmanager
    def open(self, path: Path, sync: bool = True) -> Iterator[BinaryIO]:
        """Open a file that gets its name only if the block ends without an error."""
        with atomic_write(path, sync) as file:
            yield file
            file.flush()
            self._record(partial_name(path), path)

    def write(self, path: Path, content: bytes, sync: bool = True) -> None:
        with self.open(path, sync) as file:
            file.write(content)

    @contextlib.contextmanager
    def stage(self, path: Path) -> Iterator[BinaryIO]:
        """Open a file that stays hidden until `commit`, which then needs no disk space."""
        self.staged.append(path)
        with writing_to(path):
            with open(partial_name(path), "wb") as file:
                yield file
            self._list(path, sha256_of(partial_name(path)))

    def commit(self, parts: Sequence[Path]) -> None:
        """Delete what the files and folders `parts` hold, and give the staged files their names."""
        earlier = [file for part in parts for file in _files_in(part) if os.path.lexists(file)]
        for file in earlier:
            self._require_unchanged(file)
        try:
            for file in earlier:
                file.unlink()
            while self.staged:
                os.replace(partial_name(self.staged[-1]), self.staged[-1])
                self.staged.pop()
            for part in parts:  # A killed command leaves its staged files behind.
                for file in part.glob(f".*{PARTIAL_SUFFIX}"):
                    file.unlink()
        except OSError as error:
            raise RunError(f"cannot replace {error.filename}: {error.strerror}") from error

    def discard(self, start: int = 0) -> None:
        """Delete the staged files from this position on."""
        for path in self.staged[start:]:
            with contextlib.suppress(OSError):
                partial_name(path).unlink()
        del self.staged[start:]

    def move_in(self, finished: Path, path: Path) -> None:
        """Rename a whole file that a library has written in the same folder."""
        self._record(finished, path)
        os.replace(finished, path)

    def remove_if_own(self, path: Path) -> None:
        """Delete an outdated output, unless it is claimed or protected."""
        if os.path.realpath(path) not in self._claimed and self.is_own(path):
            with contextlib.suppress(OSError):
                path.unlink()

    def _may_write(self, path: Path) -> bool:
        try:
            path.lstat()
        except FileNotFoundError:
            return True
        except OSError as error:
            raise UserError(f"cannot write {path}: {error.strerror}") from error
        return self.is_own(path)

    def _require_unchanged(self, path: Path) -> None:
        if not self._may_write(path):
            raise RunError(f"cannot write {path}: something else has written it in the meantime")

    def _record(self, finished: Path, path: Path) -> None:
        self._require_unchanged(path)
        self._list(path, digest := sha256_of(finished))
        self._manifest(path.parent)[path.name].add((self._command, digest))

    def _list(self, path: Path, digest: str) -> None:
        if (self._command, digest) not in self._manifest(path.parent).get(path.name, ()):
            with open(path.with_name(MANIFEST), "a", encoding="ascii") as manifest:
                # The line break comes first, to end a line that a full disk has cut short.
                manifest.write("\n" + json.dumps([path.name, self._command, digest]))

    def _manifest(self, folder: Path) -> _Manifest:
        if folder not in self._manifests:
            manifest = self._manifests[folder] = defaultdict(set)
            with contextlib.suppress(OSError), open(folder / MANIFEST, "rb") as lines:
                for line in lines:
                    with contextlib.suppress(ValueError, TypeError):
                        name, command, digest = json.loads(line)
                        manifest[name].add((command, digest))
        return self._manifests[folder]


@contextlib.contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Make the folder of `path`, and turn a failed write into a message that names the file."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror}") from error


@contextlib.contextmanager
def locked(folder: Path, command: str) -> Iterator[None]:
    """Keep a second command out of `folder`. No file is made, since the folder may be a dataset."""
    with contextlib.ExitStack() as held:
        import fcntl  # Windows lacks it, and must get as far as the message that says so.

        try:
            is_new = not folder.exists()
            folder.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(folder, os.O_RDONLY)
            held.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if is_new:
                held.callback(_remove_if_empty, folder)
        except BlockingIOError:
            raise UserError(
                f"another `{command}` is writing in {folder}; choose another --out"
            ) from None
        except OSError:
            pass  # Some network file systems cannot lock. Other faults show at the first write.
        yield


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


def with_ending(path: Path, ending: str) -> Path:
    """Put `ending` before the suffix of `path`, and cut the stem if the name gets too long."""
    stem, tail = path.stem, ending + path.suffix
    while stem and len(os.fsencode(stem + tail)) > MAX_NAME_BYTES:
        stem = stem[:-1]
    return path.with_name(stem + tail)


def _files_in(path: Path) -> list[Path]:
    """Return a folder's entries that are not hidden, or else `path` itself."""
    return sorted(path.glob("[!.]*")) if path.is_dir() and not path.suffix else [path]
