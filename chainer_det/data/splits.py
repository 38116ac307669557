"""Joins the datasets that a config names into splits that share one list of classes."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import chainer

from chainer_det.data.annotated import AnnotatedImages
from chainer_det.data.dataset import Dataset, DetectionDataset
from chainer_det.data.formats.chainercv_names import chainercv_label_names
from chainer_det.data.holdout import Holdout, Pool
from chainer_det.data.names import ClassKey, key_keeping_apart, merge_spellings, name_key
from chainer_det.data.seen import SeenImages
from chainer_det.data.separation import Guard, Separation, pool_of, separate, take
from chainer_det.data.user_dataset import UserDataset, yields_boxes
from chainer_det.data.validation.problems import N_EXAMPLES, OWN_KEY, Problem, Problems
from chainer_det.data.views import Joined, fields_of_all, renamed
from chainer_det.errors import UserError, suggest
from chainer_det.runtime.world import Alone, Communicator, on_main

Rename = Mapping[str, str | None]

SPLITS = ("train", "valid", "test")
OTHER_CLASSES = "boxes left out, since their class is not among those trained"


Source = Dataset | Holdout


@dataclass
class Splits:
    datasets: dict[str, Any] = field(default_factory=dict)
    problems: dict[str, list[Problem]] = field(default_factory=dict)
    label_names: tuple[str, ...] = ()
    seen: SeenImages = field(default_factory=SeenImages)  # The record after this training.
    settings: Mapping[str, Any] = field(default_factory=dict)  # They rebuild these same splits.


def combine(
    sources: Mapping[str, Sequence[Source]],
    classes: Sequence[str] | None = None,
    rename: Rename | None = None,
    label_names: Sequence[str] | None = None,
    as_is: bool = False,
    merge_listed_spellings: bool = False,
    masks: bool = False,
    guard: Guard | None = None,
    comm: Communicator | None = None,
) -> Splits:
    """Check and join each split's datasets. `train` sets the classes, unless `label_names` does.

    Examples that are not `(img, bbox, label)`, or that are to stay `as_is`, are not looked into.
    With `masks`, a fourth array from a user's dataset is its class mask.
    """
    splits, rename = Splits(), rename or {}
    holdouts = {name: found for name, parts in sources.items() if (found := _holdout(name, parts))}
    given = {
        name: [part for part in parts if not isinstance(part, Holdout)]
        for name, parts in sources.items()
        if name not in holdouts
    }
    for name, parts in given.items():
        if not parts or not all(map(len, parts)):
            raise UserError(f"data.{name}: a dataset is empty")
    if not as_is and all(yields_boxes(part) for parts in given.values() for part in parts):
        wrapped = {n: [_wrap(p, n, classes, masks) for p in parts] for n, parts in given.items()}
        spelt_out = ([*(classes or ()), *rename], filter(None, rename.values()), label_names or ())
        key = name_key if merge_listed_spellings else key_keeping_apart(*spelt_out)
        _join(splits, wrapped, classes, rename, label_names, key)
    else:
        splits.label_names = tuple(classes or ())
        for name, parts in given.items():
            alone = len(parts) == 1 and not isinstance(parts[0], DetectionDataset)
            splits.datasets[name] = (
                parts[0] if alone else chainer.datasets.ConcatenatedDataset(*parts)
            )
            splits.label_names = splits.label_names or tuple(getattr(parts[0], "label_names", ()))
            splits.label_names = splits.label_names or chainercv_label_names(parts[0]) or ()
    _separate(splits, given, holdouts, guard or Guard(), comm or Alone())
    for name, dataset in splits.datasets.items():
        is_joined = len(given["train" if name in holdouts else name]) > 1
        if is_joined and isinstance(dataset, Joined):
            dataset.make_ids_unique()
    return splits


def absent_classes(dataset: Dataset) -> list[str]:
    """Return the classes that have no box to score."""
    if not isinstance(dataset, DetectionDataset):
        return []
    records = map(dataset.record, range(len(dataset)))
    labels = {label for r in records for label in r.label[r.is_scored].tolist()}
    return [name for label, name in enumerate(dataset.label_names) if label not in labels]


def _holdout(name: str, parts: Sequence[Source]) -> Holdout | None:
    found = next((part for part in parts if isinstance(part, Holdout)), None)
    if found and (name == "train" or len(parts) > 1):
        raise UserError(f"data.{name}: Holdout is for validation data, and stands alone")
    return found


def _separate(
    splits: Splits,
    given: Mapping[str, Sequence[Dataset]],
    holdouts: Mapping[str, Holdout],
    guard: Guard,
    comm: Communicator,
) -> None:
    """Cut the Holdouts from `train`, and leave out what must not be scored or trained on."""

    def pool(name: str) -> Pool | None:
        if isinstance(dataset := splits.datasets[name], Joined):
            return pool_of(dataset)
        if all(isinstance(part, DetectionDataset) for part in given[name]):  # Under `as_is`.
            parts = cast(Sequence[DetectionDataset], given[name])
            return pool_of(Joined(parts, [n for part in parts for n in part.label_names]))
        return pool_of(dataset) if holdouts and name == "train" else None

    def decide() -> Separation:
        pools = {name: found for name in given if (found := pool(name))}
        return separate(pools, holdouts, guard)

    separation, whole = on_main(comm, decide), dict(splits.datasets)
    splits.seen = separation.seen
    for name, kept in sorted(separation.kept.items(), key=lambda item: SPLITS.index(item[0])):
        splits.datasets[name] = take(whole["train" if name in holdouts else name], kept)
    for name, problem in separation.problems:
        splits.problems.setdefault(name, []).append(problem)


def _wrap(
    dataset: Dataset, split: str, classes: Sequence[str] | None, masks: bool
) -> DetectionDataset:
    if isinstance(dataset, DetectionDataset):
        return dataset
    names = getattr(dataset, "label_names", None)
    if names is None:
        # `classes` either chooses some of ChainerCV's classes, or names all in label order.
        stock = chainercv_label_names(dataset) or ()
        chooses = set(map(name_key, classes or ())) < set(map(name_key, stock))
        names = stock if chooses else classes
    if names is None:
        raise UserError(
            f"data.{split}: {type(dataset).__name__} has no `label_names`; "
            "add them, or list them in label order as data.classes"
        )
    return UserDataset(dataset, names, masks)


def _join(
    splits: Splits,
    sources: Mapping[str, Sequence[DetectionDataset]],
    classes: Sequence[str] | None,
    rename: Rename,
    label_names: Sequence[str] | None,
    key: ClassKey,
) -> None:
    errors = []
    for name, parts in sources.items():
        problems = Problems()
        for position, part in enumerate(parts):
            own_key = f"data.{name}.{position}" if len(parts) > 1 else f"data.{name}"
            # Only where it matters, since a subclass may have set its own `label_names`.
            if isinstance(part, AnnotatedImages) and key is not name_key:
                part.merge_classes(key)
            try:
                for problem in part.verify():
                    kind = problem.kind.replace(OWN_KEY, own_key)
                    problems.add(kind, problem.examples, problem.count)
            except UserError as error:
                errors.append(f"data.{name}: {error}".replace(OWN_KEY, own_key))
        splits.problems[name] = list(problems)
    if errors:
        raise UserError("\n".join(errors))

    if label_names is None:
        problems = Problems()
        everywhere = [n for parts in sources.values() for part in parts for n in part.label_names]
        _require_known(rename, everywhere, "data.rename")
        met = [n for part in sources["train"] for n in renamed(part.label_names, rename, key) if n]
        _require_known(classes or (), met, "data.classes")
        label_names, _ = merge_spellings(classes or met, problems, key)
        splits.problems["train"] += problems
        if not label_names:
            raise UserError("data.train: the dataset has no boxes, so there are no classes")
    splits.label_names = tuple(label_names)
    fields = fields_of_all(part for parts in sources.values() for part in parts)
    for name, parts in sources.items():
        if name != "train":
            for part in parts:
                _match_classes(splits, name, part, rename, classes, key)
        splits.datasets[name] = joined = Joined(parts, label_names, rename, key, fields)
        dropped = Counter(joined.dropped_classes())
        if dropped:
            examples = [f"{count} of {label}" for label, count in dropped.most_common(N_EXAMPLES)]
            splits.problems[name].append(Problem(OTHER_CLASSES, dropped.total(), examples))


def _require_known(names: Iterable[str], known: Sequence[str], where: str) -> None:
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
    key: ClassKey,
) -> None:
    """Refuse classes that training does not know, unless `classes` leaves them out on purpose."""
    known = {key(name): name for name in splits.label_names}
    names = renamed(part.label_names, rename, key)
    respelt = [name for name in names if name and known.get(key(name), name) != name]
    problems = Problems()
    merge_spellings([*splits.label_names, *respelt], problems, key)
    splits.problems[split] += problems
    unknown = {i: name for i, name in enumerate(names) if name and key(name) not in known}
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
