"""Finds the files that annotations name, however other machines and tools have spelt them."""

import functools
import os
import re
import unicodedata
from pathlib import Path
from urllib.parse import unquote

from chainer_det.data.images import SUFFIXES, has_common_suffix, is_image_name
from chainer_det.errors import UserError, listing
from chainer_det.files import read_text

MAX_LIST_MEGABYTES = 500


def fold(name: str) -> str:
    """Returns a key that is equal for names that Windows and macOS take for the same."""
    return unicodedata.normalize("NFC", name).casefold()


def path_parts(text: str) -> list[str]:
    return [part for part in re.split(r"[\\/]+", text.strip()) if part not in ("", ".")]


def child(folder: Path, *names: str) -> Path | None:
    """Returns the first of `names` that is in `folder`: as spelt, or else in another case."""
    return Listing(folder).child(*names)


class Listing:
    """Lists a folder once, so that several names can be looked up in it quickly."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        try:
            self._present = sorted(os.listdir(folder), reverse=True)
        except OSError:
            self._present = []
        self._folded = {fold(name): name for name in self._present}

    def child(self, *names: str) -> Path | None:
        for name in names:
            if fold(name) in self._folded:
                return self._folder / (name if name in self._present else self._folded[fold(name)])
        return None

    def with_suffix(self, suffix: str) -> list[Path]:
        names = (name for name in reversed(self._present) if name.lower().endswith(suffix))
        return [self._folder / name for name in names if not name.startswith(".")]


def files_under(folder: Path, suffixes: tuple[str, ...]) -> list[str]:
    """Returns sorted relative paths, without hidden files and the forks in macOS archives."""
    found, seen = [], set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        seen.add(os.path.realpath(parent))
        folders[:] = [
            name
            for name in folders
            if not name.startswith((".", "__MACOSX"))
            and os.path.realpath(os.path.join(parent, name)) not in seen
        ]
        relative = os.path.relpath(parent, folder)
        prefix = "" if relative == "." else f"{relative}/"
        found += [prefix + n for n in names if n.lower().endswith(suffixes) and n[0] != "."]
    return sorted(found)


def read_lines(path: Path, encoding: str | None = None) -> list[tuple[int, str]]:
    """Returns the numbered lines that are not blank."""
    lines = enumerate(read_text(path, MAX_LIST_MEGABYTES, encoding).split("\n"), 1)
    return [(number, line.strip()) for number, line in lines if line.strip()]


def require_folder(path: str | Path) -> Path:
    path = Path(path).expanduser().absolute()
    if not path.is_dir():
        raise UserError(f"{path}: {'not a folder' if path.exists() else 'no such folder'}")
    return path


def without_image_suffix(name: str) -> str:
    return name.rsplit(".", 1)[0] if is_image_name(name) else name


class ImageFolder:
    """Finds an image by its path, or else by as much of the path's end as matches one file."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._prefix = os.path.join(folder, "")

    @functools.cached_property
    def files(self) -> list[str]:
        return files_under(self.folder, SUFFIXES)

    def resolve(self, name: str) -> str:
        """Returns the image's path, or where it was expected."""
        return self.find(name) or os.path.join(self.folder, name.strip().replace("\\", "/"))

    def find(self, name: str) -> str | None:
        if name in self._exact:
            return self._prefix + name
        if os.path.isfile(path := os.path.join(self.folder, name.strip().replace("\\", "/"))):
            return os.path.normpath(path) if os.path.isfile(os.path.normpath(path)) else path
        if not self.files:
            return None
        return self._by_ending(name) or (self._by_ending(unquote(name)) if "%" in name else None)

    @functools.cached_property
    def _exact(self) -> set[str]:
        return set(self.files)

    @functools.cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        index: dict[str, list[str]] = {}
        for file in self.files:
            index.setdefault(fold(os.path.basename(file).rsplit(".", 1)[0]), []).append(file)
        return index

    def _by_ending(self, name: str) -> str | None:
        """Finds the file that shares most of the path. Exact spelling, then suffix, break ties."""
        spelt = path_parts(name) or [""]
        wanted = [fold(part) for part in spelt]
        fits: dict[str, tuple[int, ...]] = {}
        # `scan.dcm` may also be the stem of `scan.dcm.png`.
        stems = [without_image_suffix(wanted[-1])]
        if not has_common_suffix(wanted[-1]):
            stems.append(wanted[-1])
        for file in (file for stem in stems for file in self._by_stem.get(stem, ())):
            parts = fold(file).split("/")
            folders = list(zip(parts[-2::-1], wanted[-2::-1]))
            # `b/1.jpg` is not `a/1.jpg`, but either may be `1.jpg`.
            if all(ours == theirs for ours, theirs in folders):
                own = file.rsplit(".", 1)[0].split("/")
                fits[file] = (
                    len(folders) + (len(parts) == len(wanted)),
                    own[-1] in (without_image_suffix(spelt[-1]), spelt[-1]),
                    parts[-1] == wanted[-1],
                    sum(ours == theirs for ours, theirs in zip(own[-2::-1], spelt[-2::-1])),
                    has_common_suffix(file),
                    file.endswith(spelt[-1]),
                )
        best_fit = max(fits.values(), default=None)
        best = [file for file, fit in fits.items() if fit == best_fit]
        if len(best) > 1:
            raise UserError(f"the image {name} could be any of {listing(best)} in {self.folder}")
        return self._prefix + best[0] if best else None
