"""Checks a dataset's image files: that they are whole, and what reading them loses."""

import contextlib
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from chainer_det.data.annotations import Annotations
from chainer_det.data.images import ImageRule, Probe, checksum, probe
from chainer_det.data.pixel_range import PixelRange
from chainer_det.data.scan_cache import from_arrays, remembered, to_arrays
from chainer_det.data.validation.problems import N_EXAMPLES, Problems, first_errors
from chainer_det.errors import UserError
from chainer_det.runtime.progress import progress

SKIPPED = "missing or unreadable images skipped"
TURNED = "images whose size is given without their EXIF turn; their boxes are read as upright"
N_SAMPLED = 64  # So many 8-bit JPEG and PNG images are decoded, and every other image.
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
    bulk: tuple[float, float]  # The lowest and highest value, without a few hot or dead pixels.

    @classmethod
    def of(cls, file: str, values: np.ndarray) -> "Levels":
        is_deep = values.dtype != np.uint8
        finite = values[np.isfinite(values)] if values.dtype.kind == "f" else values
        if not finite.size:
            return cls(file, is_deep, 0, 0, 0, (0, 0))
        step = math.ceil(math.sqrt(values[..., 0].size / _MAX_MEASURED))
        channels = [values[::step, ::step, c] for c in range(values.shape[2])]
        if is_deep:  # A few hot pixels must not pass for content.
            ends = np.nan_to_num([np.nanquantile(c, (0.0005, 0.9995)) for c in channels])
        else:
            ends = np.array([(c.min(), c.max()) for c in channels], float)
        contrast, bulk = np.ptp(ends, axis=1).max().item(), (ends.min().item(), ends.max().item())
        return cls(file, is_deep, finite.min().item(), finite.max().item(), contrast, bulk)

    def reads_as_blank(self, low: float, high: float) -> bool:
        return self.contrast * 256 / (high - low) < MIN_CONTRAST


@dataclass
class Scan:
    """What opening a dataset's images found. The arrays have a row for each image."""

    sizes: np.ndarray
    checksums: np.ndarray  # -1 for an image that cannot be read.
    levels: list[Levels]  # Of the images that were decoded.
    problems: Problems


def check_images(
    annotations: Annotations, rule: ImageRule, skip_bad: bool, skip_formats: Sequence[str] = ()
) -> tuple[Annotations, Scan]:
    """Fill in unknown sizes. Bad files and sizes that disagree are all listed in one error."""
    files = annotations.files.tolist()
    as_stated, swapped = _images_whose_boxes_fit_one_way(annotations)
    # Label Studio gives the size of the file, but shows the photo upright. Its boxes tell.
    if _any_lacks_turn(annotations, swapped, rule) and not _any_lacks_turn(
        annotations, as_stated, rule
    ):
        rule = replace(rule, exif="force")
    arrays = remembered(
        ("images", annotations.sources[0], files[0], rule, skip_bad, skip_formats),
        files,
        annotations.sizes.tobytes(),
        lambda: to_arrays(_open_all(annotations, rule, skip_bad, skip_formats), "images"),
    )
    scan = from_arrays(arrays, Scan, "images")
    for index in np.flatnonzero(scan.checksums < 0).tolist():
        found = _probe_if_readable(annotations.file(index), rule)
        if found and found.format not in skip_formats:  # The remembered failure was a passing one.
            scan = _open_all(annotations, rule, skip_bad, skip_formats)
            break
    for problem in scan.problems:
        annotations.problems.add(problem.kind, problem.examples, problem.count)
    annotations, readable = replace(annotations, sizes=scan.sizes), scan.checksums >= 0
    scan = replace(scan, sizes=scan.sizes[readable], checksums=scan.checksums[readable])
    return (annotations if readable.all() else annotations.only_images(readable)), scan


def needs_turned_sizes(annotations: Annotations, rule: ImageRule) -> bool:
    """Return whether the stated sizes may cut boxes that fit their image once it is turned."""
    swapped = _images_whose_boxes_fit_one_way(annotations)[1]
    return rule.exif == "force" or _any_lacks_turn(annotations, swapped, rule)


def _any_lacks_turn(annotations: Annotations, images: np.ndarray, rule: ImageRule) -> bool:
    if rule.exif != "apply":
        return False
    files, sizes = [annotations.file(index) for index in images], annotations.sizes[images]

    def scan() -> dict[str, np.ndarray]:
        probes = (_probe_if_readable(file, rule) for file in files)
        return {"any": np.array(any(p and _lacks_turn(s, p) for s, p in zip(sizes, probes)))}

    return bool(remembered(("turns", files[:1]), files, (sizes.tobytes(), rule), scan)["any"])


def _images_whose_boxes_fit_one_way(annotations: Annotations) -> tuple[np.ndarray, np.ndarray]:
    """Return the images with a box that fits only the stated size, and only the swapped size."""
    sizes = annotations.sizes[annotations.image]
    corners = annotations.bbox[:, 2:]
    known = (sizes[:, 0] != 0) & (sizes[:, 1] != 0) & (not annotations.normalized)
    (bottom, right), (height, width) = corners.T, sizes.T * 1.02 + 1
    fits, fits_swapped = (
        (bottom <= height) & (right <= width),
        (bottom <= width) & (right <= height),
    )
    return (
        np.unique(annotations.image[known & fits & ~fits_swapped]),
        np.unique(annotations.image[known & ~fits & fits_swapped]),
    )


def _lacks_turn(stated: np.ndarray, found: Probe) -> bool:
    """Return whether the stated size is the one that the image has before its EXIF turn."""
    return found.turned and tuple(stated[::-1]) == found.size != tuple(stated)


def _probe_if_readable(file: str, rule: ImageRule) -> Probe | None:
    with contextlib.suppress(UserError):
        return probe(file, rule)
    return None


def _open_all(
    annotations: Annotations, rule: ImageRule, skip_bad: bool, skip_formats: Sequence[str]
) -> Scan:
    sizes, checksums = annotations.sizes.copy(), np.full(len(annotations.files), -1, np.int64)
    problems = Problems()
    bad, resized, unturned, levels = [], [], [], []
    step = math.ceil(len(sizes) / N_SAMPLED)
    for index in progress(range(len(sizes)), "Checking images"):
        file = annotations.file(index)
        try:
            found = probe(file, rule)
            if found.format in skip_formats:
                raise UserError(f"{file}: {found.format} is listed in `skip_formats`")
            checksums[index] = checksum(file)
        except UserError as error:
            bad.append(str(error))
            continue
        values = found.values
        is_wanted = found.is_deep or index % step == 0  # The range must hold every deep image.
        if values is None and (is_wanted or _compresses_like_a_blank(file, found)):
            try:
                values = probe(file, rule, decode=True).values
            except UserError as error:
                problems.add("images that are damaged inside", [str(error)])
        if values is not None:
            levels.append(Levels.of(file, values))
        for loss in found.losses:
            problems.add(loss, [file])
        if _lacks_turn(sizes[index], found):
            unturned.append(index)
        elif all(sizes[index]) and tuple(sizes[index]) != found.size:
            mismatch = _describe_mismatch(annotations, index, found.size)
            resized.append(f"{mismatch}; was it resized or turned after labelling?")
        sizes[index] = found.size
    if rule.exif == "force":
        problems.add(TURNED, map(annotations.file, unturned[:N_EXAMPLES]), len(unturned))
    elif unturned:
        resized.append(_ask_about_turn(annotations, unturned))
    if len(bad) == len(sizes):
        raise UserError(f"no image can be read; is the image folder right?\n{first_errors(bad)}")
    if bad and not skip_bad:
        advice = "mend them, or leave them out with `data.skip_bad_images=true`"
        title = f"{len(bad)} image(s) cannot be read; {advice}:"
        raise UserError("\n".join([title, *bad, *resized]))
    if resized:
        raise UserError("\n".join(resized))
    problems.add(SKIPPED, bad[:N_EXAMPLES], len(bad))
    return Scan(sizes, checksums, levels, problems)


def require_visible(levels: list[Levels], pixel_range: PixelRange) -> None:
    """Stop if a few extreme values have widened an automatic range until most images are blank."""
    if isinstance(pixel_range, str):
        return
    low, high = pixel_range
    deep = [image for image in levels if image.is_deep and image.contrast]
    blank = [image for image in deep if image.reads_as_blank(low, high)]
    if len(blank) <= len(deep) / 2:
        return
    first, last = min(i.bulk[0] for i in blank), max(i.bulk[1] for i in blank)
    if last - first < (high - low) / 4:
        widest = max(deep, key=lambda image: image.high - image.low)
        raise UserError(
            f"{len(blank)} of {len(deep)} images would read as nearly blank in the range that "
            f"holds all values; {widest.file} has {widest.low:g} to {widest.high:g}. Set "
            f"`'data.pixel_range=[{first:g},{last:g}]'` to fit those images and clip the rest, or "
            f"`'data.pixel_range=[{low:g},{high:g}]'` to keep all values."
        )


def report_lost_content(levels: list[Levels], pixel_range: PixelRange, problems: Problems) -> None:
    """Add the images that read as nearly blank, or are clipped, under this range."""
    low, high = (0, 0xFFFF) if isinstance(pixel_range, str) else pixel_range
    named_range = f"`data.pixel_range` is [{low:g}, {high:g}]"
    for image in levels:
        example = f"{image.file} has values from {image.low:g} to {image.high:g}"
        if not image.is_deep:
            if image.contrast < MIN_CONTRAST:
                problems.add("images that are nearly blank", [example])
        elif image.low < low or image.high > high:
            problems.add(f"images whose values are clipped, as {named_range}", [example])
        elif image.reads_as_blank(low, high):
            problems.add(f"images that read as nearly blank or black, as {named_range}", [example])


def _compresses_like_a_blank(file: str, found: Probe) -> bool:
    """Compare the file with one of a single colour, which takes 0.016 bytes a pixel or less."""
    return os.path.getsize(file) < 2000 + 0.02 * math.prod(found.size)


def _ask_about_turn(annotations: Annotations, images: list[int]) -> str:
    """Return the error for sizes that lack the EXIF turn, with the settings that fit the boxes."""
    unturned, upright = (
        np.intersect1d(fitting, images) for fitting in _images_whose_boxes_fit_one_way(annotations)
    )
    if len(unturned) and len(upright):
        advice = (
            f"The boxes of {annotations.file(unturned[0])} fit only before the turn, and those of "
            f"{annotations.file(upright[0])} only after it. Correct the annotations."
        )
    elif len(unturned):
        advice = "The boxes fit only before the turn, so set `data.exif=ignore`."
    else:
        advice = (
            "Set `data.exif=force` if the labelling tool showed them upright, as Label Studio "
            "does, or `data.exif=ignore` if it showed them sideways. `check` with `--preview DIR` "
            "then draws the boxes."
        )
    mismatch = _describe_mismatch(annotations, images[0], annotations.sizes[images[0], ::-1])
    return f"{mismatch} after its EXIF turn. This holds for {len(images)} image(s). {advice}"


def _describe_mismatch(
    annotations: Annotations, index: int, size: Sequence[int] | np.ndarray
) -> str:
    height, width = annotations.sizes[index].tolist()
    return (
        f"{annotations.sources[index]}: gives the size {width}x{height}, but "
        f"{annotations.file(index)} is {size[1]}x{size[0]}"
    )
