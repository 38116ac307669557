"""Defines the field that holds the pixels of each object, as polygons or run lengths."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import cv2
import msgspec
import numpy as np

from chainer_det.structures.affine import Affine, bounds_of, corners_of
from chainer_det.structures.boxes import Array, Size
from chainer_det.structures.instances import Field, Index
from chainer_det.structures.run_lengths import NO_PIXELS, Patch, RunLengths, checked_counts

# COCO's `segmentation`: run lengths, or polygons as x1, y1, x2, y2 and so on. Some tools write a
# single polygon without the outer list. Here the list may hold run lengths too.
Segmentation = list[list[float] | float | RunLengths] | RunLengths | None

FAR = 1e6  # In pixels. No corner of a real polygon lies this far out.
_DECODER = msgspec.json.Decoder(Segmentation)


@dataclass(frozen=True, eq=False)
class Outlines(Field):
    """Keeps each outline as JSON text, and only notes how it is moved and cut.

    Nothing is parsed or drawn until `patch` asks for an object, and then only its part of the
    image. Forked workers share the text of a whole dataset.
    """

    text: Array  # uint8: the rows' `Segmentation`s.
    span: Array  # (R, 2): where in `text` each row starts and ends. It is empty for a blank row.
    matrix: Array  # (R, 2, 3): maps the written (y, x, 1) to the image.
    cuts: Array  # (R, N, 3): a written point is seen if each has a product >= 0 with (y, x, 1).

    @classmethod
    def of(cls, segmentations: Iterable[Segmentation]) -> Self:
        """Encodes each row. For a binary mask, pass `Patch(top, left, pixels).run_lengths()`."""
        return cls.of_json([msgspec.json.encode(own) for own in segmentations])

    @classmethod
    def of_json(cls, texts: Sequence[Any]) -> Self:
        """Takes the JSON text of each row, as bytes or another buffer."""
        edges = np.concatenate([[0], np.fromiter(map(len, texts), int, len(texts)).cumsum()])
        return cls(
            np.frombuffer(b"".join(texts), np.uint8),
            np.column_stack([edges[:-1], edges[1:]]),
            np.tile(Affine().matrix, (len(texts), 1, 1)),
            np.zeros((len(texts), 0, 3)),
        )

    def __len__(self) -> int:
        return len(self.span)

    def __getitem__(self, index: Index) -> Self:
        return type(self)(self.text, self.span[index], self.matrix[index], self.cuts[index])

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles only the text of these rows."""
        own = self.concat([self])
        return type(self), (own.text, own.span, own.matrix, own.cuts)

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        texts = [part.text[start:stop] for part in parts for start, stop in part.span.tolist()]
        cuts, start = np.zeros((len(texts), max(part.cuts.shape[1] for part in parts), 3)), 0
        for part in parts:
            cuts[start : start + len(part), : part.cuts.shape[1]] = part.cuts
            start += len(part)
        matrix = np.concatenate([part.matrix for part in parts])
        return replace(cls.of_json(texts), matrix=matrix, cuts=cuts)

    def blank(self, n: int) -> Self:
        return self.of_json([b""] * n)

    def transformed(self, affine: Affine) -> Self:
        matrix = affine.matrix[:, :2] @ self.matrix
        matrix[:, :, 2] += (affine.dy, affine.dx)
        return replace(self, matrix=matrix)

    def clipped(self, size: Size) -> Self:
        far_sides = -self.matrix
        far_sides[:, :, 2] += size
        return replace(self, cuts=np.concatenate([self.cuts, self.matrix, far_sides], axis=1))

    def merged(self) -> Self:
        bounds = self.bounds()
        if np.isnan(bounds).all():
            return self[:1]
        height, width = np.ceil(np.nanmax(bounds[:, 2:], axis=0)).clip(1).astype(int).tolist()
        return self.of([self.patch(range(len(self)), (height, width)).run_lengths()])

    def bounds(self) -> Array:
        rows = map(self.points, range(len(self)))
        return np.reshape([bounds_of(p) if len(p) else [np.nan] * 4 for p in rows], (-1, 4))

    def tolist(self) -> list[Any]:
        """Each row is a list of polygons as x1, y1, x2, y2 and so on, or None if it is blank.

        Run lengths are traced along the outer edges of their pixels, so holes are filled.
        """
        rows = map(self.polygons, range(len(self)))
        return [[p[:, ::-1].round(3).ravel().tolist() for p in row] or None for row in rows]

    def check(self, row: int, size: Size) -> bool:
        """Returns whether a row has an outline. Raises a ValueError if it cannot fit the image."""
        polygons, bitmaps = self._parts(row)
        if any(np.abs(self._moved(row, polygon)).max() > FAR for polygon in polygons):
            raise ValueError("a polygon lies far outside the image")
        for runs in bitmaps:
            if runs.corner is None and runs.size != size:
                raise ValueError(
                    f"its size is {runs.size[1]}x{runs.size[0]}, "
                    f"but the image is {size[1]}x{size[0]}"
                )
            checked_counts(runs)
        return bool(polygons or bitmaps)

    def has(self, row: int) -> bool:
        return any(self._parts(row))

    def patch(self, rows: int | Iterable[int], size: Size) -> Patch:
        """Returns the pixels that one object, or any of several, covers in an image of `size`."""
        rows = list(rows) if isinstance(rows, Iterable) else [rows]
        is_unmoved = (self.matrix[rows] == Affine().matrix).all() and not self.cuts.size
        seen, in_place, patches = [], [], []
        for row in rows:
            polygons, bitmaps = self._parts(row)
            seen += polygons if is_unmoved else self._seen(row, polygons)
            for runs in bitmaps:
                if is_unmoved and runs.size == size and runs.corner is None:
                    in_place.append(runs)
                else:
                    patches.append(self._resampled(row, Patch.of(runs), size))
        return Patch.union([Patch.of_shapes(seen, size, in_place), *patches])

    def polygons(self, row: int) -> list[Array]:
        """Returns the (N, 2) corners of each part of an object, in the image."""
        polygons, bitmaps = self._parts(row)
        return self._seen(row, polygons + [p for runs in bitmaps for p in _traced(Patch.of(runs))])

    def one_polygon(self, row: int) -> Array:
        """Returns an object as (N, 2) corners. Lines without width lead to its parts and holes."""
        polygons, bitmaps = self._parts(row)
        polygons += [p for runs in bitmaps for p in _traced(Patch.of(runs), cv2.RETR_LIST)]
        joined, *others = sorted(self._seen(row, polygons), key=len)[::-1] or [np.zeros((0, 2))]
        for other in others:
            at = np.square(joined - other[0]).sum(axis=1).argmin()
            joined = np.concatenate([joined[: at + 1], other, other[:1], joined[at:]])
        return joined

    def points(self, row: int) -> Array:
        """Returns the (N, 2) corners of all parts of an object, in the image."""
        return np.concatenate([np.zeros((0, 2)), *self.polygons(row)])

    def _parts(self, row: int) -> tuple[list[Array], list[RunLengths]]:
        start, stop = self.span[row]
        written = _DECODER.decode(self.text[start:stop].data or b"null")
        if isinstance(written, RunLengths):
            return [], [written]
        parts = written or []
        lists = [part for part in parts if isinstance(part, list)]
        lists.append([part for part in parts if isinstance(part, float)])
        if any(len(part) % 2 for part in lists):
            raise ValueError("a polygon has an odd number of coordinates")
        polygons = [np.array(part).reshape(-1, 2)[:, ::-1] for part in lists if len(part) > 4]
        return polygons, [part for part in parts if isinstance(part, RunLengths)]

    def _moved(self, row: int, points: Array) -> Array:
        return points @ self.matrix[row, :, :2].T + self.matrix[row, :, 2]

    def _seen(self, row: int, polygons: list[Array]) -> list[Array]:
        cut = (cut_polygon(polygon, self.cuts[row]) for polygon in polygons)
        return [self._moved(row, polygon) for polygon in cut if len(polygon) > 2]

    def _resampled(self, row: int, written: Patch, size: Size) -> Patch:
        """Each pixel of the image takes the written pixel under its centre."""
        (yy, yx, dy), (xy, xx, dx) = self.matrix[row].tolist()
        if (yy, yx, xy, xx, dy % 1, dx % 1) == (1, 0, 0, 1, 0, 0) and not self.cuts.size:
            shifted = Patch(written.top + int(dy), written.left + int(dx), written.pixels)
            top, left, bottom, right = shifted.box
            if 0 <= top < bottom <= size[0] and 0 <= left < right <= size[1]:
                return shifted
        box = bounds_of(self._moved(row, corners_of(np.array([written.box]))[0]))
        top, left = np.floor(box[:2]).clip(0, size).astype(int).tolist()
        bottom, right = np.ceil(box[2:]).clip(0, size).astype(int).tolist()
        if not written.pixels.size or top == bottom or left == right:
            return NO_PIXELS
        # From a pixel's (row, column, 1) in the result to the written point under its centre.
        back = np.linalg.inv(np.vstack([self.matrix[row], (0, 0, 1)]))
        back = back @ np.array([[1, 0, top + 0.5], [0, 1, left + 0.5], [0, 0, 1]])
        to_pixel = back[:2] - [[0, 0, written.top + 0.5], [0, 0, written.left + 0.5]]
        pixels = cv2.warpAffine(
            written.pixels.view(np.uint8),
            to_pixel[::-1, [1, 0, 2]],
            (right - left, bottom - top),
            flags=cv2.INTER_NEAREST | cv2.WARP_INVERSE_MAP,
        ).view(bool)
        y, x = np.ogrid[: bottom - top, : right - left]
        for a, b, c in self.cuts[row] @ back:
            if min(a * y[-1, 0], 0) + min(b * x[0, -1], 0) + c < 0:  # It cuts off a corner.
                pixels &= a * y + c >= -b * x
        return Patch(top, left, pixels)


def cut_polygon(polygon: Array, cuts: Array) -> Array:
    """Keeps the part on the inner side of each line, as Sutherland and Hodgman do."""
    for cut in cuts[(polygon @ cuts[:, :2].T + cuts[:, 2] < 0).any(axis=0)]:
        depth = polygon @ cut[:2] + cut[2]
        following, next_depth = np.roll(polygon, -1, axis=0), np.roll(depth, -1)
        crosses = (depth < 0) != (next_depth < 0)
        share = depth / np.where(crosses, depth - next_depth, 1)
        crossings = polygon + share[:, None] * (following - polygon)
        polygon = np.stack([polygon, crossings], axis=1)[np.column_stack([depth >= 0, crosses])]
    return polygon


def _traced(patch: Patch, mode: int = cv2.RETR_EXTERNAL) -> list[Array]:
    """Returns a polygon along the outer edges of each connected group of pixels.

    With the mode `RETR_LIST`, each hole gets one too.
    """
    if not patch.pixels.size:
        return []
    # OpenCV goes through the centres of pixels. At twice the size, those round to the edges.
    doubled = patch.pixels.view(np.uint8).repeat(2, axis=0).repeat(2, axis=1)
    contours, _ = cv2.findContours(doubled, mode, cv2.CHAIN_APPROX_SIMPLE)
    return [(c[:, 0, ::-1] + 1) // 2 + np.array(patch[:2], float) for c in contours]
