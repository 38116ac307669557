"""Checks a user's ChainerCV-style dataset, and gives it the methods of the built-in ones."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from chainer_det.data.dataset import Dataset, DetectionDataset, usable_in
from chainer_det.data.fingerprints import FINGERPRINT, of_content
from chainer_det.data.images import to_pixels
from chainer_det.data.masks.label_maps import checked_mask
from chainer_det.data.validation.cleaning import CLIPPED, EMPTY
from chainer_det.data.validation.problems import ErrorList, Problem, Problems
from chainer_det.errors import UserError
from chainer_det.runtime.progress import progress
from chainer_det.runtime.streams import seed_host_generators, stream
from chainer_det.structures.boxes import clip_boxes
from chainer_det.structures.instances import Instances
from chainer_det.structures.samples import SCORING_FIELDS, Record, Sample

_Example = tuple[np.ndarray, Record, np.ndarray | None]  # Pixels, annotations and mask.


def yields_boxes(dataset: Dataset) -> bool:
    if isinstance(dataset, DetectionDataset):
        return True
    example = dataset[0]
    if not isinstance(example, tuple | list) or len(example) < 3 or np.ndim(example[0]) != 3:
        return False
    return np.size(example[1]) == 0 or np.shape(example[1])[1:] == (4,)


class UserDataset(DetectionDataset):
    """Wraps a dataset of `(img, bbox, label)`, with `difficult` or ChainerCV's keys after them.

    A fourth array of the image's size is its class mask, if `masks` are wanted or the dataset says
    that it `has_masks`. Otherwise it is dropped, as a user's own chain may take only three.
    """

    def __init__(self, dataset: Dataset, label_names: Sequence[str], masks: bool = False) -> None:
        self._dataset = dataset
        self.has_masks = bool(getattr(dataset, "has_masks", False))
        if masks and not self.has_masks:
            self.has_masks = len(example := dataset[0]) > 3 and np.ndim(example[3]) > 1
        self.label_names = tuple(map(str, label_names))
        self._records: dict[int, Record] = {}
        self._prints: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self._dataset)

    def record(self, i: int) -> Record:
        if i not in self._records:
            self._records[i] = self._read(i, Problems())[1]
        return self._records[i]

    def pixels(self, i: int) -> np.ndarray:
        return self._read(i, Problems())[0]

    def mask(self, i: int) -> np.ndarray | None:
        return self._read(i, Problems())[2] if self.has_masks else None

    def sample(self, i: int) -> Sample:
        # One call, since the dataset may transform image and boxes at random.
        pixels, record, mask = self._read(i, Problems())
        return self._with_mask(Sample(pixels, usable_in(record), mask))

    def fingerprints(self) -> np.ndarray:
        return super().fingerprints() if self._prints is None else self._prints

    def verify(self) -> list[Problem]:
        problems, errors = Problems(), ErrorList()
        self._prints = np.zeros(len(self), FINGERPRINT)
        for i in progress(range(len(self)), "Checking examples"):
            seed_host_generators(stream(0, "verify", i))
            with errors.collecting():
                pixels, self._records[i], _ = self._read(i, problems)
                self._prints[i] = of_content(pixels.tobytes(), pixels)
        errors.raise_any()
        return list(problems)

    def _read(self, i: int, problems: Problems) -> _Example:
        where = f"{type(self._dataset).__name__}[{i}]"
        try:
            return self._convert(i, self._dataset[i], where, problems)
        except Exception as error:
            cause = error if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
            raise UserError(f"{where}: {cause}") from error

    def _convert(
        self, i: int, example: Sequence[ArrayLike], where: str, problems: Problems
    ) -> _Example:
        pixels = to_pixels(np.asarray(example[0]))
        bbox = np.asarray(example[1], np.float32).reshape(-1, 4)
        label = np.asarray(example[2], np.int32).reshape(-1)
        if len(bbox) != len(label):
            raise UserError(f"{len(bbox)} boxes but {len(label)} labels")
        if ((label < 0) | (label >= len(self.label_names))).any():
            raise UserError(f"labels run from 0 to {len(self.label_names) - 1}, got {label}")
        if not np.isfinite(bbox).all() or (bbox[:, 2:] < bbox[:, :2]).any():
            raise UserError("boxes must be finite (y_min, x_min, y_max, x_max), not sizes")
        if bbox.size and bbox.max() <= 1 and (bbox % 1).any():
            raise UserError("the boxes look normalised (0 to 1) where pixels belong")
        size = (pixels.shape[0], pixels.shape[1])
        clipped, has_area = clip_boxes(bbox, size)
        problems.add(CLIPPED, [where], int((has_area & (clipped != bbox).any(axis=1)).sum()))
        problems.add(EMPTY, [where], int((~has_area).sum()))

        keys = getattr(self._dataset, "keys", None)
        names = keys[3:] if isinstance(keys, tuple) else ("difficult",)
        fields, mask = {}, None
        for position, item in enumerate(example[3:]):
            if position == 0 and self.has_masks:
                mask = None if item is None else checked_mask(item, size, len(self.mask_names))
                continue
            name = names[position].replace("crowded", "crowd") if position < len(names) else ""
            values = np.asarray(item if name in SCORING_FIELDS else None)
            if values.shape == label.shape and (name == "area" or values.dtype == bool):
                fields[name] = values
            elif name not in SCORING_FIELDS or values.size:
                problems.add(
                    f"examples whose item {position + 4} is dropped; only (img, bbox, label) "
                    "reach the train chain, unless you set `data.as_is: true`",
                    [where],
                )
        return pixels, Record.of(None, i, size, Instances(clipped, label, **fields)[has_area]), mask
