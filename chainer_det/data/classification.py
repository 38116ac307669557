"""Gives whole images their classes: from their folder, their boxes or a user's labels."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Unpack, cast

import numpy as np

from chainer_det.config.kinds import InputPath
from chainer_det.data.annotated import AnnotatedImages, Options
from chainer_det.data.annotations import AnnotationList
from chainer_det.data.dataset import Dataset, DetectionDataset, PairDataset
from chainer_det.data.formats.parsing.finding_files import files_under, require_folder
from chainer_det.data.images import SUFFIXES, to_pixels
from chainer_det.data.validation.problems import setting
from chainer_det.errors import UserError, listing
from chainer_det.structures.boxes import Array
from chainer_det.structures.samples import Sample

_SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "test", "testing"}


class ClassFolders(AnnotatedImages):
    """Each folder in `root` is a class, and holds its images at any depth.

    The class is stored as one object, so that it is matched, renamed and split as a detector's is.
    """

    def __init__(self, root: InputPath, **options: Unpack[Options]) -> None:
        root, found = require_folder(root), AnnotationList()
        folders, nested = set(), set()
        for file in files_under(root, SUFFIXES):
            folder, is_inside, rest = file.partition("/")
            if is_inside:
                folders.add(folder)
                nested.update([folder] if "/" in rest else [])
                found.add_box(found.add_image(root / file, file, root), (0, 0, 1, 1), folder, 0)
            else:
                found.problems.add("images left out, as they are in no class's folder", [file])
        if not folders:
            raise UserError(f"{root} has no folders with images; it needs one for each class")
        splits = sorted(folder for folder in folders if folder.lower() in _SPLIT_NAMES)
        if len(splits) == len(folders) or len(nested.intersection(splits)) > 1:
            choices = (f"  {setting('root', root / split)}" for split in splits)
            problem = f"{root} holds splits ({listing(splits)}) instead of classes. Choose one:"
            raise UserError("\n".join([problem, *choices]))
        annotations = found.finish()
        annotations.normalized = True
        super().__init__(annotations, **options)


class LabelledImages(PairDataset):
    """Wraps a user's dataset of `(img, label)`."""

    def __init__(self, dataset: Dataset, label_names: Sequence[str], multi_label: bool) -> None:
        super().__init__(dataset)
        self.label_names, self._multi_label = tuple(label_names), multi_label

    def _convert(self, i: int, example: object) -> Sample:
        return as_sample(example, len(self.label_names), self._multi_label, self._where(i))


def image_labels(dataset: DetectionDataset, i: int) -> Array:
    """Returns a number from 0 to 1 for each class. Among boxes, a crowd's class counts too."""
    if isinstance(dataset, LabelledImages):
        return cast(Array, dataset.sample(i).image_labels)
    record, shares = dataset.record(i), np.zeros(len(dataset.label_names), np.float32)
    shares[record.label[record.crowd | ~record.difficult]] = 1
    return shares


def labelled_sample(dataset: DetectionDataset, i: int) -> Sample:
    return replace(dataset.sample(i), image_labels=image_labels(dataset, i))


def as_sample(example: object, n_classes: int, multi_label: bool, where: str) -> Sample:
    """Converts a user's `(img, label)`. An error names the example as `where`."""
    try:
        if not isinstance(example, tuple | list) or len(example) != 2:
            raise UserError("a classifier's dataset and transforms must return (img, label)")
        shares = _as_shares(example[1], n_classes, multi_label)
        return Sample(to_pixels(np.asarray(example[0])), image_labels=shares)
    except UserError as error:
        raise UserError(f"{where}: {error}") from None


def _as_shares(label: object, n_classes: int, multi_label: bool) -> Array:
    """Checks a user's label, which is a class's number or has a share for each class."""
    values = np.asarray(label)
    if values.ndim == 0 and values.dtype.kind in "iu" and 0 <= values < n_classes:
        return (np.arange(n_classes) == values).astype(np.float32)
    is_vector = values.shape == (n_classes,) and values.dtype.kind in "fiub"
    if not (is_vector and ((values >= 0) & (values <= 1)).all()):
        raise UserError(
            f"a label must be a whole number from 0 to {n_classes - 1}, or {n_classes} numbers "
            f"from 0 to 1, not {label!r:.80}"
        )
    if not multi_label and abs(values.sum() - 1) > 0.01:
        raise UserError(
            f"the soft label {label!r:.80} does not add up to 1; "
            "for several classes in an image, set model.multi_label=true"
        )
    return values.astype(np.float32)
