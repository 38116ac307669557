"""A dataset of image files and their annotations. Each format's reader subclasses it."""

from typing import Literal, TypedDict, Unpack

import numpy as np

from chainer_det.data.annotations import Annotations
from chainer_det.data.cleaning import Inverted, check_images, clean
from chainer_det.data.dataset import DetectionDataset, Record
from chainer_det.data.findings import Finding
from chainer_det.data.images import read_pixels
from chainer_det.errors import UserError


class Options(TypedDict, total=False):
    """What every format takes."""

    skip_bad_images: bool
    exif: Literal["apply", "ignore"]
    inverted_boxes: Inverted
    use_difficult: bool


class AnnotatedImages(DetectionDataset):
    def __init__(self, notes: Annotations, **options: Unpack[Options]) -> None:
        if unknown := options.keys() - Options.__annotations__.keys():
            raise TypeError(f"{type(self).__name__} takes no argument {unknown.pop()}")
        self._exif = options.get("exif", "apply") == "apply"
        self._use_difficult = options.get("use_difficult", False)
        skip_bad = options.get("skip_bad_images", False)
        if not len(notes.files):
            raise UserError("the dataset has no images")
        # Opening every image can wait for `verify`, unless sizes or the length depend on it.
        self._verified = skip_bad or not notes.sizes.all()
        if self._verified:
            notes = check_images(notes, self._exif, skip_bad)
        self._notes = notes = clean(notes, options.get("inverted_boxes", "error"))
        self._first_box = np.searchsorted(notes.image, np.arange(len(notes.files) + 1))
        self.label_names = tuple(notes.label_names)
        self.category_ids = dict(zip(notes.label_names, notes.category_ids or ()))

    def __len__(self) -> int:
        return len(self._notes.files)

    def record(self, i: int) -> Record:
        notes, i = self._notes, range(len(self))[i]
        height, width = notes.sizes[i].tolist()
        columns = (notes.bbox, notes.label, notes.difficult, notes.crowd, notes.area)
        boxes = (column[self._boxes(i)].copy() for column in columns)
        return Record(notes.file(i), notes.ids[i], (height, width), *boxes)

    def pixels(self, i: int) -> np.ndarray:
        return read_pixels(self._notes.file(i), self._exif)

    def usable_boxes(self, i: int) -> tuple[np.ndarray, np.ndarray]:
        notes, boxes = self._notes, self._boxes(i)
        keep = ~notes.crowd[boxes] & (self._use_difficult | ~notes.difficult[boxes])
        return notes.bbox[boxes][keep], notes.label[boxes][keep]

    def verify(self) -> list[Finding]:
        if not self._verified:
            check_images(self._notes, self._exif, skip_bad=False)
            self._verified = True
        return list(self._notes.findings)

    def _boxes(self, i: int) -> slice:
        i = range(len(self))[i]
        return slice(self._first_box[i], self._first_box[i + 1])
