"""Reads a COCO results list, and matches its rows to the images and classes of a dataset."""

import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np

from chainer_det.data.dataset import DetectionDataset
from chainer_det.data.formats.parsing.finding_files import fold, path_parts
from chainer_det.data.formats.parsing.json_file import parse_json
from chainer_det.data.names import key_keeping_apart
from chainer_det.errors import UserError, listing
from chainer_det.structures.instances import Instances
from chainer_det.structures.samples import Record

logger = logging.getLogger(__name__)


class _Row(msgspec.Struct, gc=False):
    image_id: int | str
    category_id: int | str
    bbox: tuple[float, float, float, float]
    score: float
    file_name: str | None = None
    category_name: str | None = None


def read_results(path: Path, dataset: DetectionDataset, reduced: bool = False) -> list[Instances]:
    """Returns each image's detections. File and class names are matched before ids.

    `reduced` says that the config leaves classes out, so rows of unknown classes are dropped.
    """
    rows = parse_json(path, None, list[_Row], "a COCO results list")
    records = [dataset.record(i) for i in range(len(dataset))]
    images, key = _ImageIndex(records), key_keeping_apart(dataset.label_names)
    by_name = {key(name): i for i, name in enumerate(dataset.label_names)}
    ids = dataset.category_ids or {name: i for i, name in enumerate(dataset.label_names)}
    by_category = {str(id): by_name[key(name)] for name, id in ids.items()}
    found: list[list[tuple[float, ...]]] = [[] for _ in records]
    for number, row in enumerate(rows):
        where, (x, y, width, height) = f"{path}: [{number}]", row.bbox
        image = images.find(row, where)
        named = row.category_name is not None
        label = (
            by_name.get(key(row.category_name or ""))
            if named
            else by_category.get(str(row.category_id))
        )
        if label is None and not reduced:
            known = listing((f"{id} ({name})" for name, id in ids.items()), 20)
            name = row.category_name or row.category_id
            raise UserError(f"{where}: the data has no class {name!r}, only {known}")
        if min(width, height) < 0 or not math.isfinite(sum(row.bbox) + row.score):
            raise UserError(
                f"{where}: expected a finite score, and x, y, width, height: {row.bbox}"
            )
        if label is not None:
            found[image].append((y, x, y + height, x + width, label, row.score))
    if (
        rows
        and not dataset.category_ids
        and not any(r.category_name or r.category_id in (0, "0") for r in rows)
    ):
        logger.warning(f"{path}: no category_id is 0, though this data's classes count from 0.")
    if n_dropped := len(rows) - sum(map(len, found)):
        logger.warning(f"{path}: {n_dropped} detections are of classes that the config leaves out.")
    tables = (np.array(part).reshape(-1, 6) for part in found)
    return [
        Instances(t[:, :4].astype(np.float32), t[:, 4].astype(np.int32), score=t[:, 5])
        for t in tables
    ]


class _ImageIndex:
    """Finds a row's image by its file name, or by its id if it has none."""

    def __init__(self, records: Sequence[Record]) -> None:
        self._ids = [str(record.id) for record in records]
        self._by_id = {id: i for i, id in enumerate(self._ids)}
        self._paths = [path_parts(record.name) for record in records]
        self._by_ending: dict[tuple[str, ...], list[int]] = defaultdict(list)
        for i, parts in enumerate(self._paths):
            folded = tuple(map(fold, parts))
            for start in range(len(folded)):
                self._by_ending[folded[start:]].append(i)

    def find(self, row: _Row, where: str) -> int:
        id = str(row.image_id)
        if not row.file_name:
            if id not in self._by_id:
                raise UserError(
                    f"{where}: the data has no single image {row.image_id!r}; "
                    f"its ids are {listing(self._ids, 3)}"
                )
            return self._by_id[id]
        found = self._with_longest_ending(path_parts(row.file_name))
        if len(found) == 1:
            return found[0]
        if self._by_id.get(id) in found:
            return self._by_id[id]
        files = listing(("/".join(self._paths[i][-3:]) for i in found or self._by_id.values()), 3)
        problem = "could be any of" if found else "is not among the data's images, such as"
        raise UserError(f"{where}: the file {row.file_name!r} {problem} {files}")

    def _with_longest_ending(self, parts: list[str]) -> list[int]:
        """Returns the images that share most of this path's end. An exact spelling wins."""
        for start in range(len(parts)):
            ending = parts[start:]
            if found := self._by_ending.get(tuple(map(fold, ending))):
                return (
                    [i for i in found if self._paths[i][-len(ending) :] == ending]
                    or [i for i in found if self._paths[i][-1] == ending[-1]]
                    or found
                )
        return []
