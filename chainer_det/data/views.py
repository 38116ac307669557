"""Joins datasets into one with a common list of classes, and selects images from it."""

import bisect
import copy
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Self

import numpy as np

from chainer_det.data.dataset import DetectionDataset
from chainer_det.data.names import ClassKey, name_key
from chainer_det.structures.boxes import Array
from chainer_det.structures.instances import Column, Instances
from chainer_det.structures.samples import VOID, Record, Sample

DROPPED = -1


class Joined(DetectionDataset):
    """Puts datasets one after another, and matches their classes by name to `label_names`.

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
        self._selected = np.arange(self._starts[-1])  # Positions among all images of the parts.
        self._new_ids: dict[int, str] = {}  # By such a position.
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
        return len(self._selected)

    def only(self, indices: Array) -> Self:
        """Returns a dataset of these images alone."""
        subset = copy.copy(self)
        subset._selected = self._selected[indices]
        return subset

    def make_ids_unique(self) -> None:
        """Joined files may each have an image `7`. The later ones become `7#2`, `7#3` and so on."""
        counts: Counter[str] = Counter()
        new_ids = {}
        for i, position in enumerate(self._selected.tolist()):
            counts[id := str(self.record(i).id)] += 1
            if counts[id] > 1:
                new_ids[position] = f"{id}#{counts[id]}"
        self._new_ids = new_ids

    def record(self, i: int) -> Record:
        part, labels, index = self._find(i)
        record = part.record(index)
        if new_id := self._new_ids.get(int(self._selected[i])):
            record = replace(record, id=new_id)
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
        """Yields the class of each box that is left out of the parts."""
        for part, labels in zip(self._parts, self._labels):
            for i in range(len(part)) if DROPPED in labels else ():
                label = part.record(i).label
                yield from (part.label_names[n] for n in label[labels[label] == DROPPED])

    def fingerprints(self) -> Array:
        return np.concatenate([part.fingerprints() for part in self._parts])[self._selected]

    def _adopted(self, instances: Instances, labels: Array) -> Instances:
        """Gives a part's objects our labels and fields. `labels` has each old label's new one."""
        label = labels[instances.label]
        instances, is_kept = instances.replace(label=label), label != DROPPED
        if self.fields:
            instances = Instances.concat([Instances.empty(**self.fields), instances])
        return instances if is_kept.all() else instances[is_kept]

    def _find(self, i: int) -> tuple[DetectionDataset, Array, int]:
        """Returns the part that has image `i`, that part's new labels, and its own index."""
        i = int(self._selected[i])
        number = bisect.bisect_right(self._starts, i) - 1
        return self._parts[number], self._labels[number], i - self._starts[number]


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
    """Gives a class mask the new `labels`. A class that is dropped becomes background."""
    if mask is None:
        return None
    return np.array([0, *(labels + 1), VOID], mask.dtype)[mask]
