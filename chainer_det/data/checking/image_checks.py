"""Checks a dataset's image files: that they are whole, and what reading them loses."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from chainer_det.data.annotations import Annotations
from chainer_det.data.checking.findings import MAX_ERRORS_SHOWN, N_EXAMPLES, Findings
from chainer_det.data.images import ImageRule, Probe, probe
from chainer_det.data.pixel_range import PixelRange
from chainer_det.data.scan_cache import from_arrays, remembered, to_arrays
from chainer_det.errors import UserError
from chainer_det.runtime.progress import progress

SKIPPED = "missing or unreadable images skipped"
N_SAMPLED = 64  # JPEG and PNG images that are decoded. The other formats always are.
MIN_CONTRAST = 16  # Of 255. An image with less is nearly blank.
_MAX_MEASURED = 1 << 18  # Pixels of one image.


@dataclass(frozen=True, slots=True)
class Levels:
    """The values of a decoded image, as stored."""

    file: str
    is_deep: bool
    low: float
    high: float
    contrast: float  # The widest spread of a channel.

    @classmethod
    def of(cls, file: str, values: np.ndarray) -> "Levels":
        is_deep = values.dtype != np.uint8
        finite = values[np.isfinite(values)] if values.dtype.kind == "f" else values
        if not finite.size:
            return cls(file, is_deep, 0, 0, 0)
        step = math.ceil(math.sqrt(values[..., 0].size / _MAX_MEASURED))
        channels = [values[::step, ::step, c] for c in range(values.shape[2])]
        if is_deep:  # A few hot pixels must not pass for content.
            spreads = [np.ptp(np.nanquantile(c, (0.0005, 0.9995))) for c in channels]
        else:
            spreads = [np.ptp(c) for c in channels]
        return cls(file, is_deep, finite.min().item(), finite.max().item(), float(max(spreads)))


def check_images(
    annotations: Annotations, rule: ImageRule, skip_bad: bool, skip_formats: Sequence[str] = ()
) -> tuple[Annotations, list[Levels]]:
    """Fill in unknown sizes. Bad files and sizes that disagree are all listed in one error."""
    files = annotations.files.tolist()
    arrays = remembered(
        ("images", annotations.sources[0], files[0], rule, skip_bad, skip_formats),
        files,
        annotations.sizes.tobytes(),
        lambda: to_arrays(_open_all(annotations, rule, skip_bad, skip_formats), "images"),
    )
    kind = tuple[np.ndarray, np.ndarray, list[Levels], Findings]
    sizes, readable, levels, findings = from_arrays(arrays, kind, "images")
    for finding in findings:
        annotations.findings.add(finding.kind, finding.examples, finding.count)
    annotations = replace(annotations, sizes=sizes)
    return (annotations if readable.all() else annotations.only_images(readable)), levels


def _open_all(
    annotations: Annotations, rule: ImageRule, skip_bad: bool, skip_formats: Sequence[str]
) -> tuple[np.ndarray, np.ndarray, list[Levels], Findings]:
    """Each image's size and whether it is readable, and what the decoded ones hold."""
    sizes, readable = annotations.sizes.copy(), np.ones(len(annotations.files), bool)
    findings = Findings()
    bad, resized, levels = [], [], []
    step, n_deep = math.ceil(len(sizes) / N_SAMPLED), 0
    for index in progress(range(len(sizes)), "Checking images"):
        file = annotations.file(index)
        try:
            found = probe(file, rule)
            if found.format in skip_formats:
                raise UserError(f"{file}: {found.format} is listed in `skip_formats`")
        except UserError as error:
            bad.append(str(error))
            readable[index] = False
            continue
        n_deep += found.is_deep
        is_sampled = index % step == 0 or (found.is_deep and n_deep <= N_SAMPLED)
        values = found.values
        if values is None and (is_sampled or _compresses_like_a_blank(file, found)):
            try:
                values = probe(file, rule, decode=True).values
            except UserError as error:
                findings.add("images that are damaged inside", [str(error)])
        if values is not None:
            levels.append(Levels.of(file, values))
        for loss in found.losses:
            findings.add(loss, [file])
        if all(sizes[index]) and tuple(sizes[index]) != found.size:
            resized.append(_describe_mismatch(annotations, index, found))
        sizes[index] = found.size
    if bad and not readable.any():
        n_more = len(bad) - MAX_ERRORS_SHOWN
        more = [f"... and {n_more} more"] if n_more > 0 else []
        title = "no image can be read; is the image folder right?"
        raise UserError("\n".join([title, *bad[:MAX_ERRORS_SHOWN], *more]))
    if bad and not skip_bad:
        title = f"{len(bad)} image(s) cannot be read; mend them, or set `skip_bad_images: true`:"
        raise UserError("\n".join([title, *bad, *resized]))
    if resized:
        raise UserError("\n".join(resized))
    findings.add(SKIPPED, bad[:N_EXAMPLES], len(bad))
    return sizes, readable, levels, findings


def report_lost_content(levels: list[Levels], pixel_range: PixelRange, findings: Findings) -> None:
    """Add the images that read as nearly blank, or are clipped, under this range."""
    low, high = (0, 0xFFFF) if isinstance(pixel_range, str) else pixel_range
    named_range = f"`data.pixel_range` is [{low:g}, {high:g}]"
    for image in levels:
        example = f"{image.file} has values from {image.low:g} to {image.high:g}"
        if not image.is_deep:
            if image.contrast < MIN_CONTRAST:
                findings.add("images that are nearly blank", [example])
        elif image.low < low or image.high > high:
            findings.add(f"images whose values are clipped, as {named_range}", [example])
        elif image.contrast * 256 / (high - low) < MIN_CONTRAST:
            findings.add(f"images that read as nearly blank or black, as {named_range}", [example])


def _compresses_like_a_blank(file: str, found: Probe) -> bool:
    """A JPEG of one colour takes about 0.016 bytes a pixel, and a PNG less."""
    return os.path.getsize(file) < 2000 + 0.02 * math.prod(found.size)


def _describe_mismatch(annotations: Annotations, index: int, found: Probe) -> str:
    height, width = annotations.sizes[index].tolist()
    cause = "was it resized or turned after labelling?"
    if found.turned and (width, height) == found.size:
        cause = "it was labelled without its EXIF rotation, so set `exif: ignore`"
    return (
        f"{annotations.sources[index]}: gives the size {width}x{height}, but "
        f"{annotations.file(index)} is {found.size[1]}x{found.size[0]}; {cause}"
    )
