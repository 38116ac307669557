"""Turns what the user names (files, folders, a camera or a URL) into sources of frames."""

import logging
import mimetypes
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from chainer_det.data.formats.parsing.finding_files import files_under
from chainer_det.data.frames import Frame, Location, is_video, public_name
from chainer_det.data.images import SUFFIXES
from chainer_det.errors import UserError, listing
from chainer_det.structures.boxes import Array

if TYPE_CHECKING:
    from chainer_det.data.video import Video

_SCHEMES = ("rtsp", "rtsps", "rtmp", "rtmps", "http", "https", "rtp", "tcp", "udp")
# Formats of cameras and instruments that `mimetypes` does not know on every system.
_OTHER_MEDIA = (
    *(".heic", ".heif", ".avif", ".jxl", ".jp2", ".psd", ".tga", ".exr", ".hdr", ".dcm", ".fits"),
    *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2", ".raw", ".svs", ".czi"),
)

logger = logging.getLogger(__name__)


def locate(given: str | int | os.PathLike[str]) -> Location:
    """Tells a file or folder from a URL and a camera. A number that names a file is that file."""
    if isinstance(given, int):
        return given
    if os.path.exists(given):
        camera = re.fullmatch(r"/dev/video(\d+)", os.path.realpath(given))
        return int(camera[1]) if camera else Path(given)
    if isinstance(given, str) and given.isdecimal():
        return int(given)
    if isinstance(given, str) and "://" in given:
        if given.partition("://")[0] not in _SCHEMES:
            raise UserError(f"{public_name(given)}: a URL must start with {listing(_SCHEMES, 20)}")
        return given
    raise UserError(f"{given}: no such file or folder")


def find_media(
    inputs: Sequence[Location], is_output: Callable[[Path, Path], bool] = lambda *_: False
) -> dict[Location, str]:
    """Returns each image and video, with its path from the input that holds it.

    `is_output` takes a folder and a file in it, and says whether to pass over the file.
    """
    names: dict[Location, str] = {}
    for given in inputs:
        if isinstance(given, Path) and given.is_dir():
            found = (name for name in _media_under(given) if not is_output(given, given / name))
            names |= {given / name: name for name in found}
        elif isinstance(given, Path):
            names[given] = given.name
        elif len(inputs) > 1:
            raise UserError(f"{public_name(given)} may never end, so it must be the only input")
        else:
            names[given] = "stream.mp4" if isinstance(given, str) else f"camera{given}.mp4"
    if not names:
        raise UserError(f"no image or video in {', '.join(map(str, inputs))}")
    return names


def _media_under(folder: Path) -> Iterator[str]:
    unsupported = defaultdict(list)
    for name in files_under(folder, ("",)):
        suffix = Path(name).suffix.lower()
        kind = mimetypes.guess_type(f"file{suffix}", strict=False)[0] or ""
        if suffix in SUFFIXES or is_video(Path(name)):
            yield name
        elif suffix in _OTHER_MEDIA or kind.startswith(("image/", "video/")):
            unsupported[suffix].append(folder / name)
    for suffix, files in unsupported.items():
        logger.warning(
            f"Skipped {listing(files)}: {suffix} is not a supported format; "
            "convert images to JPEG or PNG, and videos to MP4."
        )


class Images:
    """Image files as a source of frames. Those of a `folder` are a sequence, and get numbers."""

    is_live, n_dropped, rate = False, 0, 30

    def __init__(self, files: Sequence[Path], reader: "Reader", folder: Path | None = None) -> None:
        self._files, self._reader, self._is_sequence = files, reader, folder is not None
        self.name = str(folder or "Detecting")
        self.length = len(files[:: reader.every])

    def __iter__(self) -> Iterator[Frame]:
        for number in range(0, len(self._files), self._reader.every):
            file = self._files[number]
            try:
                pixels = self._reader.read_pixels(file)
            except UserError as error:
                self._reader.skip(error)
            else:
                yield Frame(pixels, str(file), number if self._is_sequence else None)


Source: TypeAlias = "Images | Video"


@dataclass
class Reader:
    """Opens sources that yield every `every`th frame. It names and skips an unreadable file."""

    read_pixels: Callable[[Path], Array]
    every: int = 1
    should_stop: Callable[[], object] = bool
    is_strict: bool = False  # An unreadable file then raises `UserError`.
    skipped: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not isinstance(self.every, int) or self.every < 1:
            raise UserError(f"`every` must be a whole number from 1; got {self.every}")

    def sources(self, media: Iterable[Location], as_sequences: bool) -> Iterator[Source]:
        """Yields the images, as one source or as a sequence for each folder, then each video."""
        folders: dict[Path | None, list[Path]] = defaultdict(list)
        videos = []
        for item in media:
            if isinstance(item, Path) and not is_video(item):
                folders[item.parent if as_sequences else None].append(item)
            else:
                videos.append(item)
        for folder, files in folders.items():
            yield Images(sorted(files, key=_by_numbers) if folder else files, self, folder)
        for location in videos:
            from chainer_det.data.video import Video  # Images do without PyAV's slow import.

            try:
                video = Video(location, self.every, self.should_stop)
            except UserError as error:
                self.skip(error)
                continue
            with video:
                yield video

    def skip(self, error: UserError) -> None:
        if self.is_strict:
            raise error
        logger.warning(f"Skipped {error}")
        self.skipped.append(str(error))


def _by_numbers(file: Path) -> list[str | int]:
    """Sorts `frame9` before `frame10`."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", file.name))]
