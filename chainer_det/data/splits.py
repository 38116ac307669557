"""From the datasets that a config names to training and validation data with one class list."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

import chainer
import numpy as np

from chainer_det.config.kinds import Natural, Range
from chainer_det.data.dataset import DetectionDataset
from chainer_det.data.findings import N_EXAMPLES, Finding, Findings
from chainer_det.data.foreign import Foreign, yields_boxes
from chainer_det.data.names import merge_spellings, name_key
from chainer_det.data.overlap import shared_images
from chainer_det.data.views import Joined, Subset, renamed
from chainer_det.errors import UserError, suggest

Rename = Mapping[str, str | None]

SPLITS = ("train", "valid", "test")


class Holdout:
    """Validation data set aside from the training data.

    The choice goes by file name, so it stays nearly the same when images are added.
    """

    def __init__(
        self,
        fraction: Annotated[float, Range("above 0 and below 1", 0, 0.99, open_low=True)] = 0.2,
        seed: Natural = 0,
    ) -> None:
        self.fraction, self.seed = fraction, seed

    def split(self, dataset: Any) -> tuple[Any, Any]:
        """The rest, and the part held out."""
        if len(dataset) < 2:
            raise UserError("Holdout needs at least two training images")
        detection = isinstance(dataset, DetectionDataset)
        names = (
            os.path.basename(dataset.record(i).name) if detection else i
            for i in range(len(dataset))
        )
        order = np.argsort(
            [hashlib.sha256(os.fsencode(f"{self.seed} {n}")).hexdigest() for n in names]
        )
        n_held = min(max(round(self.fraction * len(dataset)), 1), len(dataset) - 1)
        rest, held = np.sort(order[n_held:]), np.sort(order[:n_held])
        if detection:
            return Subset(dataset, rest), Subset(dataset, held)
        return chainer.datasets.split_dataset(dataset, len(rest), np.concatenate([rest, held]))


@dataclass
class Splits:
    datasets: dict[str, Any] = field(default_factory=dict)
    findings: dict[str, list[Finding]] = field(default_factory=dict)
    label_names: tuple[str, ...] = ()


def combine(
    sources: Mapping[str, Sequence[Any]],
    classes: Sequence[str] | None = None,
    rename: Rename | None = None,
    label_names: Sequence[str] | None = None,
    as_is: bool = False,
) -> Splits:
    """Check and join each split's datasets. `train` sets the classes, unless `label_names` does.

    Examples that are not `(img, bbox, label)`, or that are to stay `as_is`, are not looked into.
    """
    splits, rename = Splits(), rename or {}
    holdouts = {name: parts[0] for name, parts in sources.items() if _is_holdout(name, parts)}
    sources = {name: parts for name, parts in sources.items() if name not in holdouts}
    for name, parts in sources.items():
        if not parts or not all(map(len, parts)):
            raise UserError(f"data.{name}: a dataset is empty")
    if not as_is and all(yields_boxes(part) for parts in sources.values() for part in parts):
        wrapped = {n: [_wrap(part, n, classes) for part in parts] for n, parts in sources.items()}
        _join(splits, wrapped, classes, rename, label_names)
    else:
        splits.label_names = tuple(classes or ())
        for name, parts in sources.items():
            alone = len(parts) == 1 and not isinstance(parts[0], DetectionDataset)
            splits.datasets[name] = (
                parts[0] if alone else chainer.datasets.ConcatenatedDataset(*parts)
            )
            splits.label_names = splits.label_names or tuple(getattr(parts[0], "label_names", ()))
    train = splits.datasets.get("train")
    for name, other in splits.datasets.items():
        if name != "train" and isinstance(train, DetectionDataset):
            shared = shared_images(train, other)
            if shared:
                kind = "images that are in the training data too"
                splits.findings[name].append(Finding(kind, len(shared), shared[:N_EXAMPLES]))
    for name, holdout in holdouts.items():
        splits.datasets["train"], splits.datasets[name] = holdout.split(splits.datasets["train"])
    return splits


def _is_holdout(name: str, parts: Sequence[Any]) -> bool:
    found = any(isinstance(part, Holdout) for part in parts)
    if found and (name == "train" or len(parts) > 1):
        raise UserError(f"data.{name}: Holdout is for validation data, and stands alone")
    return found


def _wrap(dataset: Any, split: str, classes: Sequence[str] | None) -> DetectionDataset:
    if isinstance(dataset, DetectionDataset):
        return dataset
    names = getattr(dataset, "label_names", classes)
    if names is None:
        raise UserError(
            f"data.{split}: {type(dataset).__name__} has no `label_names`; "
            "add them, or list them in label order as data.classes"
        )
    return Foreign(dataset, names)


def _join(
    splits: Splits,
    sources: Mapping[str, Sequence[DetectionDataset]],
    classes: Sequence[str] | None,
    rename: Rename,
    label_names: Sequence[str] | None,
) -> None:
    errors = []
    for name, parts in sources.items():
        findings = Findings()
        for part in parts:
            try:
                for finding in part.verify():
                    findings.add(finding.kind, finding.examples, finding.count)
            except UserError as error:
                errors.append(f"data.{name}: {error}")
        splits.findings[name] = list(findings)
    if errors:
        raise UserError("\n".join(errors))

    if label_names is None:
        findings = Findings()
        everywhere = [n for parts in sources.values() for part in parts for n in part.label_names]
        _require_known(rename, everywhere, "data.rename")
        met = [n for part in sources["train"] for n in renamed(part.label_names, rename) if n]
        _require_known(classes or (), met, "data.classes")
        label_names, _ = merge_spellings(classes or met, findings)
        splits.findings["train"] += findings
        if not label_names:
            raise UserError("data.train: the dataset has no boxes, so there are no classes")
    splits.label_names = tuple(label_names)
    for name, parts in sources.items():
        if name != "train":
            for part in parts:
                _match_classes(splits, name, part, rename, classes)
        splits.datasets[name] = Joined(parts, label_names, rename)


def _require_known(names: Any, known: Sequence[str], where: str) -> None:
    keys = set(map(name_key, known))
    unknown = [name for name in names if name_key(name) not in keys]
    if unknown:
        lines = (
            f"{where}: the data has no class {name!r}{suggest(name, known)}" for name in unknown
        )
        raise UserError("\n".join(lines))


def _match_classes(
    splits: Splits,
    split: str,
    part: DetectionDataset,
    rename: Rename,
    classes: Sequence[str] | None,
) -> None:
    """Refuse classes that training does not know, unless `classes` leaves them out on purpose."""
    known = {name_key(name): name for name in splits.label_names}
    names = renamed(part.label_names, rename)
    respelt = [name for name in names if name and known.get(name_key(name), name) != name]
    findings = Findings()
    merge_spellings([*splits.label_names, *respelt], findings)
    splits.findings[split] += findings
    unknown = {i: name for i, name in enumerate(names) if name and name_key(name) not in known}
    if unknown and not classes:
        used = {label for i in range(len(part)) for label in part.record(i).label.tolist()}
        lines = [
            f"data.{split}: the class {name!r} is unknown to training"
            f"{suggest(name, splits.label_names)}"
            for label, name in unknown.items()
            if label in used
        ]
        if lines:
            mend = "Map it with data.rename, or name the classes to keep in data.classes."
            raise UserError("\n".join([*lines, mend]))
