"""The classes of whole images: from a folder for each, from boxes, or from a user's labels."""

from typing import Unpack

import numpy as np

from chainer_det.config.kinds import InputPath
from chainer_det.data.annotated import AnnotatedImages, Options
from chainer_det.data.annotations import AnnotationList
from chainer_det.data.dataset import Dataset, DetectionDataset
from chainer_det.data.formats.parsing.finding_files import files_under, require_folder
from chainer_det.data.images import SUFFIXES
from chainer_det.data.validation.problems import setting
from chainer_det.errors import UserError, listing
from chainer_det.structures.boxes import Array

_SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "test", "testing"}


class ClassFolders(AnnotatedImages):
    """Each folder in `root` is a class, and holds its images at any depth.

    An image has one box, which covers it, so classes are matched and renamed as a detector's are.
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


def classes_in(dataset: DetectionDataset, i: int) -> Array:
    """The labels of image `i`'s boxes, each once. A crowd counts too."""
    record = dataset.record(i)
    return np.union1d(dataset.usable_boxes(i)[1], record.label[record.crowd])


def require_one_class_each(dataset: Dataset, where: str) -> None:
    if not isinstance(dataset, DetectionDataset):
        return
    unfit = [i for i in range(len(dataset)) if len(classes_in(dataset, i)) != 1]
    if unfit:
        names = listing((dataset.record(i).name for i in unfit), 3)
        raise UserError(
            f"{where}: {len(unfit)} images have several classes or none: {names}. "
            "Leave those images out, or set model.multi_label=true"
        )


def as_target(label: object, n_classes: int, multi_label: bool) -> Array:
    """A user's label, which is a class's number or has a share for each class."""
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
