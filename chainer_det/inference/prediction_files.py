"""Finds the images and videos that `predict` is given, and a name for each one's picture."""

import logging
import mimetypes
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from chainer_det.data.formats.parsing.finding_files import files_under
from chainer_det.data.images import SUFFIXES
from chainer_det.data.video import VIDEO_SUFFIXES, is_video
from chainer_det.errors import UserError, listing
from chainer_det.outputs import Outputs

# Formats of cameras and instruments that `mimetypes` does not know on every system.
_OTHER_MEDIA = (
    *(".heic", ".heif", ".avif", ".jxl", ".jp2", ".psd", ".tga", ".exr", ".hdr", ".dcm", ".fits"),
    *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2", ".raw", ".svs", ".czi"),
    *(".mts", ".m2ts", ".flv", ".3gp", ".ogv", ".h264"),
)

logger = logging.getLogger(__name__)


def find_media(
    inputs: Sequence[Path], targets: Mapping[str, Path], outputs: Outputs
) -> dict[Path, str]:
    """Each image or video, and its name relative to the input that it was found in.

    `targets` are the folders that will be written, by their option.
    """
    names: dict[Path, str] = {}
    for path in inputs:
        if not os.path.exists(path):
            raise UserError(f"{path}: no such file or folder")
        for option, out in targets.items():
            if (path if path.is_dir() else path.parent).resolve() == out.resolve():
                raise UserError(
                    f"{option} {out} holds the images themselves; choose another folder"
                )
        if path.is_dir():
            names |= {path / name: name for name in _media_under(path, targets.values(), outputs)}
        else:
            names[path] = path.name
    if not names:
        raise UserError(f"no image or video in {', '.join(map(str, inputs))}")
    for file in names:
        outputs.protect(file)
    return names


def plan_pictures(names: Mapping[Path, str], out: Path, outputs: Outputs) -> dict[Path, Path]:
    """Each image or video, and the path in `out` that is claimed for its picture."""
    pictures = {
        file: outputs.claim_free_name((out / name).with_suffix(_picture_suffix(file)))
        for file, name in names.items()
    }
    outputs.warn_of_avoided()
    return pictures


def _media_under(folder: Path, targets: Iterable[Path], outputs: Outputs) -> Iterator[str]:
    """Relative paths, without the images that an earlier `predict` wrote into `targets`."""
    outs = [out for out in map(Path.resolve, targets) if not folder.resolve().is_relative_to(out)]
    unsupported = defaultdict(list)
    for name in files_under(folder, ("",)):
        file = folder / name
        suffix = file.suffix.lower()
        if suffix in SUFFIXES or suffix in VIDEO_SUFFIXES:
            is_in_out = any(map(file.parent.resolve().is_relative_to, outs))
            if not (is_in_out and outputs.is_own(file)):
                yield name
        elif _is_media(suffix):
            unsupported[suffix].append(file)
    for suffix, files in unsupported.items():
        logger.warning(
            f"Skipped {listing(files)}: {suffix} is not a supported format; "
            "convert images to JPEG or PNG, and videos to MP4."
        )


def _is_media(suffix: str) -> bool:
    kind = mimetypes.guess_type(f"file{suffix}", strict=False)[0] or ""
    return suffix in _OTHER_MEDIA or kind.startswith(("image/", "video/"))


def _picture_suffix(file: Path) -> str:
    if is_video(file):
        return ".mp4"
    return ".png" if file.suffix.lower() == ".png" else ".jpg"
