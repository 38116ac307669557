"""Datasets made of other datasets."""

import bisect
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from chainer_det.data.dataset import DetectionDataset
from chainer_det.data.names import ClassKey, name_key
from chainer_det.structures.boxes import Array
from chainer_det.structures.instances import Column, Instances
from chainer_det.structures.samples import VOID, Record, Sample

DROPPED = -1


class Joined(DetectionDataset):
    """Datasets one after another, with their classes matched by name to `label_names`.

    `rename` applies first. Boxes of other classes are left out. All objects get `fields`, which
    are by default those of any part.
    """

    def __init__(
        self,
        parts: Sequence[DetectionDataset],
        label_names: Sequence[str],
        rename: Mapping[str, str | None] | None = None,
        key: ClassKey = name_key,
        fields: Mapping[str, Column] | None = None,
    ) -> None:
        self.fields = fields_of_all(parts) if fields is None else fields
        self.available_fields = frozenset().union(*(part.available_fields for part in parts))
        self.label_names = tuple(label_names)
        self._parts, self.has_masks = parts, any(part.has_masks for part in parts)
        self._starts = [0, *itertools.accumulate(map(len, parts))]
        positions = {key(name): label for label, name in enumerate(label_names)}
        self._labels = []
        ids: dict[str, int | str] = {}
        for part in parts:
            names = renamed(part.label_names, rename or {}, key)
            labels = [positions.get(key(name or ""), DROPPED) for name in names]
            self._labels.append(np.array(labels, np.int32))
            for name, label in zip(part.label_names, labels):
                if label != DROPPED and name in part.category_ids:
                    ids.setdefault(self.label_names[label], part.category_ids[name])
        # Ids from different files may clash, and then none of them means anything.
        self.category_ids = ids if len(set(ids.values())) == len(ids) else {}

    def __len__(self) -> int:
        return self._starts[-1]

    def record(self, i: int) -> Record:
        part, labels, index = self._find(i)
        record = part.record(index)
        if not self.fields and (labels[record.label] == record.label).all():
            return record
        return record.with_instances(self._adopted(record.instances, labels))

    def pixels(self, i: int) -> Array:
        part, _, index = self._find(i)
        return part.pixels(index)

    def usable_instances(self, i: int) -> Instances:
        part, labels, index = self._find(i)
        return self._adopted(part.usable_instances(index), labels)

    def mask(self, i: int) -> Array | None:
        part, labels, index = self._find(i)
        return relabelled(part.mask(index), labels)

    def sample(self, i: int) -> Sample:
        part, labels, index = self._find(i)
        sample = part.sample(index)
        instances, mask = self._adopted(sample.instances, labels), sample.class_mask
        sample = replace(sample, instances=instances, class_mask=relabelled(mask, labels))
        return self._with_mask(sample)

    def dropped_classes(self) -> Iterator[str]:
        """Yield the class of each box that is left out."""
        for part, labels in zip(self._parts, self._labels):
            for i in range(len(part)) if DROPPED in labels else ():
                label = part.record(i).label
                yield from (part.label_names[n] for n in label[labels[label] == DROPPED])

    def fingerprints(self) -> Array:
        return np.concatenate([part.fingerprints() for part in self._parts])

    def _adopted(self, instances: Instances, labels: Array) -> Instances:
        """Gives a part's objects our labels and fields. `labels` has each old label's new one."""
        label = labels[instances.label]
        instances, is_kept = instances.replace(label=label), label != DROPPED
        if self.fields:
            instances = Instances.concat([Instances.empty(**self.fields), instances])
        return instances if is_kept.all() else instances[is_kept]

    def _find(self, i: int) -> tuple[DetectionDataset, Array, int]:
        i = range(len(self))[i]
        number = bisect.bisect_right(self._starts, i) - 1
        return self._parts[number], self._labels[number], i - self._starts[number]


class Subset(DetectionDataset):
    def __init__(self, whole: DetectionDataset, indices: Array) -> None:
        self._whole, self._indices = whole, indices
        self.label_names, self.category_ids = whole.label_names, whole.category_ids
        self.has_masks = whole.has_masks
        self.fields, self.available_fields = whole.fields, whole.available_fields

    def __len__(self) -> int:
        return len(self._indices)

    def record(self, i: int) -> Record:
        return self._whole.record(int(self._indices[i]))

    def pixels(self, i: int) -> Array:
        return self._whole.pixels(int(self._indices[i]))

    def usable_instances(self, i: int) -> Instances:
        return self._whole.usable_instances(int(self._indices[i]))

    def mask(self, i: int) -> Array | None:
        return self._whole.mask(int(self._indices[i]))

    def sample(self, i: int) -> Sample:
        return self._whole.sample(int(self._indices[i]))

    def fingerprints(self) -> Array:
        return self._whole.fingerprints()[self._indices]


class WithUniqueIds(Subset):
    """Joined files may each have an image `7`. The later ones become `7#2`, `7#3` and so on."""

    def __init__(self, whole: DetectionDataset) -> None:
        super().__init__(whole, np.arange(len(whole)))
        self._ids: list[int | str] = []
        counts: Counter[str] = Counter()
        for i in range(len(whole)):
            id = whole.record(i).id
            counts[str(id)] += 1
            self._ids.append(id if counts[str(id)] == 1 else f"{id}#{counts[str(id)]}")

    def record(self, i: int) -> Record:
        return replace(super().record(i), id=self._ids[i])


def renamed(
    names: Sequence[str], rename: Mapping[str, str | None], key: ClassKey
) -> list[str | None]:
    """Returns the new name of each class, or None for one that is dropped."""
    by_key = {key(old): new for old, new in rename.items()}
    return [by_key.get(key(name), name) for name in names]


def fields_of_all(datasets: Iterable[DetectionDataset]) -> dict[str, Column]:
    """Returns the fields that any of the datasets has, each without rows."""
    return Instances.concat([Instances.empty(**dataset.fields) for dataset in datasets]).fields


def relabelled(mask: Array | None, labels: Array) -> Array | None:
    """`labels` has each old label's new one. A class that is dropped becomes background."""
    if mask is None:
        return None
    return np.array([0, *(labels + 1), VOID], mask.dtype)[mask]
