"""Finds the class names of ChainerCV's detection datasets, which do not carry them."""

from pathlib import Path

import msgspec
from chainer import datasets
from chainercv.chainer_experimental.datasets import sliceable
from chainercv.chainer_experimental.datasets.sliceable.sliceable_dataset import SlicedDataset
from chainercv.datasets import COCOBboxDataset, VOCBboxDataset, voc_bbox_label_names

from chainer_det.data.formats.parsing.json_file import parse_json


class _Category(msgspec.Struct):
    id: int | str
    name: str


class _Categories(msgspec.Struct):
    categories: list[_Category]


def chainercv_label_names(dataset: object) -> tuple[str, ...] | None:
    """Returns the names for ChainerCV's VOC or COCO dataset, even sliced or joined, or None."""
    if isinstance(dataset, SlicedDataset | datasets.SubDataset):
        return chainercv_label_names(dataset._dataset)
    if isinstance(dataset, sliceable.ConcatenatedDataset | datasets.ConcatenatedDataset):
        names = set(map(chainercv_label_names, dataset._datasets))
        return names.pop() if len(names) == 1 else None
    # People subclass these two for classes of their own, and then read the labels themselves.
    reads_labels = getattr(type(dataset), "_get_annotations", None)
    if isinstance(dataset, VOCBboxDataset) and reads_labels is VOCBboxDataset._get_annotations:
        return voc_bbox_label_names
    if isinstance(dataset, COCOBboxDataset) and reads_labels is COCOBboxDataset._get_annotations:
        return _coco_names(dataset)
    return None


def _coco_names(dataset: COCOBboxDataset) -> tuple[str, ...] | None:
    """Reads the names from the dataset's file, since ChainerCV keeps only their ids."""
    own = f"instances_{Path(dataset.img_root).name}.json"
    files = Path(dataset.data_dir, "annotations").glob("instances_*.json")
    for file in sorted(files, key=lambda file: (file.name != own, file)):
        categories = parse_json(file, None, _Categories, "COCO annotations").categories
        if [category.id for category in categories] == dataset.cat_ids:
            return tuple(category.name for category in categories)
    return None
