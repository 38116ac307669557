"""Converts between COCO's run lengths and the small part of an image that an object covers."""

from collections.abc import Sequence
from typing import NamedTuple

import hotcoco
import msgspec
import numpy as np

from chainer_det.structures.boxes import Array, Pair, Size


class RunLengths(msgspec.Struct, omit_defaults=True):
    """The lengths of alternating runs of 0 and 1, column after column."""

    size: tuple[int, int]
    counts: str | list[int]
    corner: Pair | None = None  # Where the pixels start, if they are not the whole image.


class Patch(NamedTuple):
    """A binary mask that is empty outside `pixels`, which start at `top` and `left`."""

    top: int
    left: int
    pixels: Array  # (H, W) bool.

    @classmethod
    def of(cls, runs: RunLengths) -> "Patch":
        """Decodes only the columns that the object covers, and keeps only its rows."""
        counts, height = checked_counts(runs), runs.size[0]
        edges = np.cumsum(counts)[: len(counts) // 2 * 2].reshape(-1, 2)
        edges = edges[edges[:, 1] > edges[:, 0]]
        if not len(edges):
            return NO_PIXELS
        left, right = edges[0, 0] // height, -(-edges[-1, 1] // height)
        lengths = np.diff(edges.ravel(), prepend=left * height, append=right * height)
        pixels = np.repeat(np.arange(len(lengths)) % 2 == 1, lengths).reshape(-1, height)
        top, bottom = np.flatnonzero(pixels.any(axis=0))[[0, -1]]
        y, x = runs.corner or (0, 0)
        return cls(int(top) + y, int(left) + x, pixels[:, top : bottom + 1].T.copy())

    @classmethod
    def of_shapes(
        cls, polygons: Sequence[Array], size: Size, runs: Sequence[RunLengths] = ()
    ) -> "Patch":
        """Covers the (N, 2) polygons by COCO's rule, and the `runs`, which are of `size` too."""
        flat = [polygon[:, ::-1].ravel().tolist() for polygon in polygons]
        parts = [{"size": list(size), "counts": own.counts} for own in runs]
        parts += hotcoco.mask.frPyObjects(flat, *size) if flat else []
        if not parts:
            return NO_PIXELS
        counts = hotcoco.mask.merge(parts)["counts"]
        return cls.of(RunLengths(size, counts.decode() if isinstance(counts, bytes) else counts))

    @classmethod
    def union(cls, patches: Sequence["Patch"]) -> "Patch":
        patches = [patch for patch in patches if patch.pixels.size]
        if len(patches) < 2:
            return patches[0] if patches else NO_PIXELS
        boxes = np.array([patch.box for patch in patches])
        top, left = boxes[:, :2].min(axis=0).tolist()
        pixels = np.zeros(boxes[:, 2:].max(axis=0) - (top, left), bool)
        for patch in patches:
            cls(patch.top - top, patch.left - left, patch.pixels).paint(pixels, True)
        return cls(top, left, pixels)

    @property
    def box(self) -> tuple[int, int, int, int]:
        height, width = self.pixels.shape
        return self.top, self.left, self.top + height, self.left + width

    @property
    def area(self) -> int:
        return int(np.count_nonzero(self.pixels))

    def common_area(self, other: "Patch") -> int:
        top, left = np.maximum(self.box[:2], other.box[:2])
        height, width = (np.minimum(self.box[2:], other.box[2:]) - (top, left)).clip(0)
        ours, theirs = (p.pixels[top - p.top :, left - p.left :] for p in (self, other))
        return int(np.count_nonzero(ours[:height, :width] & theirs[:height, :width]))

    def paint(self, canvas: Array, value: int) -> None:
        """Sets the covered pixels of `canvas`, which must hold the whole patch."""
        top, left, bottom, right = self.box
        canvas[top:bottom, left:right][self.pixels] = value

    def run_lengths(self, size: Size | None = None) -> RunLengths:
        """Encodes the patch with its corner, or as a whole image of `size`, which COCO expects."""
        if size is None:  # A model encodes hundreds of small masks for each image, so this is lean.
            flat = np.concatenate([[False], self.pixels.ravel("F")])
            edges = np.concatenate([[0], (flat[1:] != flat[:-1]).nonzero()[0], [len(flat) - 1]])
            return RunLengths(self.pixels.shape, (edges[1:] - edges[:-1]).tolist(), self[:2])
        height, width = size
        x, y = np.nonzero(np.diff(self.pixels.T, axis=1, prepend=False, append=False))
        # A run that goes on in the next column ends and starts at the same place.
        edges, n_times = np.unique((x + self.left) * height + y + self.top, return_counts=True)
        edges = edges[(n_times == 1) & (edges < height * width)]
        return RunLengths(size, np.diff(edges, prepend=0, append=height * width).tolist())

    def for_coco(self, size: Size) -> dict[str, object]:
        """Returns COCO's `segmentation` for an image of `size`, with compressed run lengths."""
        runs = {"size": list(size), "counts": self.run_lengths(size).counts}
        counts = hotcoco.mask.frPyObjects([runs], *size)[0]["counts"]
        return runs | {"counts": counts.decode() if isinstance(counts, bytes) else counts}


NO_PIXELS = Patch(0, 0, np.zeros((0, 0), bool))


def checked_counts(runs: RunLengths) -> Array:
    """Returns the lengths as numbers. Raises a ValueError unless they fill the size exactly."""
    is_text = isinstance(runs.counts, str)
    counts = _decompressed(str(runs.counts)) if is_text else np.array(runs.counts, np.int64)
    n_pixels, total = runs.size[0] * runs.size[1], counts.sum(dtype=float)
    if (counts < 0).any():
        raise ValueError("its run lengths are garbled")
    if total > n_pixels:
        raise ValueError("its run lengths exceed the image")
    if total < n_pixels:
        raise ValueError("its run lengths add up to fewer pixels than the image has")
    return counts


def _decompressed(text: str) -> Array:
    """Each character holds 5 bits of a signed number, and a bit that says whether more follow."""
    codes = np.frombuffer(text.encode(), np.uint8).astype(np.int64) - ord("0")
    if not len(codes) or codes.min() < 0 or codes.max() > 63 or codes[-1] & 32:
        raise ValueError("its run lengths are garbled")
    ends = np.flatnonzero(codes & 32 == 0)
    n_digits = np.diff(ends, prepend=-1)
    starts = ends - n_digits + 1
    digits = (codes & 31) << 5 * (np.arange(len(codes)) - starts.repeat(n_digits))
    counts = np.add.reduceat(digits, starts) - ((codes[ends] >> 4 & 1) << 5 * n_digits)
    # From the fourth on, a number is the difference from the last run of the same value.
    counts[1::2], counts[2::2] = counts[1::2].cumsum(), counts[2::2].cumsum()
    return counts
