"""Keeps the images that are scored apart from those that the weights train or have trained on."""

import functools
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import chainer
import numpy as np

from chainer_det.data import fingerprints
from chainer_det.data.dataset import Dataset
from chainer_det.data.holdout import Holdout, Pool
from chainer_det.data.likeness import copies_of
from chainer_det.data.seen import Role, SeenImages
from chainer_det.data.validation.problems import N_EXAMPLES, Problem
from chainer_det.data.views import Joined
from chainer_det.errors import UserError
from chainer_det.runtime.progress import progress
from chainer_det.runtime.streams import seed_host_generators, stream

T = TypeVar("T")
Overlap = Literal["drop_from_train", "drop_from_valid", "allow"]

ROLES = {"train": Role.TRAIN, "valid": Role.VALID, "test": Role.TEST}
SEEN = "images left out, since the weights have trained on them or on copies"
TRAINED_ON = "images that are scored although they are trained on"
_ON_PURPOSE = "To score images that are trained on, on purpose, set data.overlap=allow."


@dataclass(frozen=True)
class Guard:
    """Says which earlier images the splits must be kept apart from, and how."""

    # Returns the record of the weights at hand. It gets the first split's images, if any.
    recall: Callable[[Pool | None], SeenImages] = lambda _: SeenImages()
    overlap: Overlap = "drop_from_train"
    trains: bool = True  # If not, a Holdout that the weights know does not grow with the data.


@dataclass
class Separation:
    """`kept` lists the images of each split by position. A Holdout's are positions in `train`."""

    kept: dict[str, np.ndarray] = field(default_factory=dict)
    problems: list[tuple[str, Problem]] = field(default_factory=list)
    seen: SeenImages = field(default_factory=SeenImages)  # The record after this training.

    def report(self, split: str, kind: str, pool: Pool, images: np.ndarray) -> None:
        if len(found := np.flatnonzero(images)):
            examples = [pool.names[i] for i in found[:N_EXAMPLES]]
            self.problems.append((split, Problem(kind, len(found), examples)))


class _OnDemand(Sequence[T]):
    """Computes an item when it is first asked for. Only a Holdout that chooses needs them all."""

    def __init__(self, length: int, item: Callable[[int], T]) -> None:
        self._positions, self._item = range(length), functools.cache(item)

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, i: Any) -> Any:
        return self._item(self._positions[i])


def pool_of(dataset: Dataset) -> Pool:
    """Returns the images of a split with their fingerprints. A user's examples are all read."""
    if isinstance(dataset, Joined):
        n_images = len(dataset)
        names = _OnDemand(n_images, lambda i: dataset.record(i).name)
        classes = _OnDemand(n_images, lambda i: frozenset(dataset.usable_boxes(i)[1].tolist()))
        return Pool(names, dataset.fingerprints(), classes, dataset)
    prints = np.zeros(len(dataset), fingerprints.FINGERPRINT)
    for i in progress(range(len(dataset)), "Recognising examples"):
        seed_host_generators(stream(0, "verify", i))
        example = dataset[i]
        first = example[0] if isinstance(example, tuple) else example
        content = first.tobytes() if isinstance(first, np.ndarray) else pickle.dumps(first)
        prints[i] = fingerprints.of_content(content)
    return Pool(list(map(str, range(len(dataset)))), prints, [frozenset()] * len(dataset))


def take(dataset: Dataset, positions: np.ndarray) -> Dataset:
    if len(positions) == len(dataset):
        return dataset
    if isinstance(dataset, Joined):
        return dataset.only(positions)
    order = np.concatenate([positions, np.setdiff1d(np.arange(len(dataset)), positions)])
    return chainer.datasets.SubDataset(dataset, 0, len(positions), order)


def separate(
    pools: Mapping[str, Pool], holdouts: Mapping[str, Holdout], guard: Guard
) -> Separation:
    """Decide which images each split keeps."""
    result, train, overlap = Separation(), pools.get("train"), guard.overlap
    seen = guard.recall(next(iter(pools.values()), None))
    for split in ("valid", "test"):
        if split in pools:
            result.kept[split] = _unseen(split, pools, seen, overlap, result)
    parts = {ROLES[split]: pools[split].prints[kept] for split, kept in result.kept.items()}
    if parts.keys() >= {Role.VALID, Role.TEST}:
        shared = copies_of(parts[Role.VALID], pools["test"].prints)
        result.report("test", "images that are in the validation data too", pools["test"], shared)
    if train is not None:
        roles = np.full(len(train.names), Role.NEW, np.uint8)
        # Unless it is trained on or cut up, `train` only names the classes.
        is_used = guard.trains or bool(holdouts)
        for split in result.kept if overlap == "drop_from_train" and is_used else ():
            shared = copies_of(parts[ROLES[split]], train.prints)
            result.report("train", f"images left out, since data.{split} has them", train, shared)
            roles[shared] = Role.GAP
        if not (roles == Role.NEW).any():
            raise UserError(f"data.train: every image is scored too. {_ON_PURPOSE}")
        free = roles == Role.NEW
        if holdouts:
            roles = _hold_out(train, roles, holdouts, seen, overlap, guard.trains)
            gap = (roles == Role.GAP) & free
            result.report("train", "images left out, as a gap before the held-out ones", train, gap)
            parts[Role.GAP] = train.prints[gap]
        roles[roles == Role.NEW] = Role.TRAIN
        for split in ("train", *holdouts):
            result.kept[split] = np.flatnonzero(roles == ROLES[split])
            parts[ROLES[split]] = train.prints[result.kept[split]]
    settings = {split: [holdout.fraction, holdout.seed] for split, holdout in holdouts.items()}
    result.seen = seen.followed_by(SeenImages.of(parts, settings))
    return result


def _unseen(
    split: str, pools: Mapping[str, Pool], seen: SeenImages, overlap: Overlap, result: Separation
) -> np.ndarray:
    """Return the positions of the images of `split` that may be scored."""
    pool = pools[split]
    is_seen = seen.roles_of(pool.prints) <= Role.GAP
    if "train" in pools and overlap != "drop_from_train":
        is_seen |= copies_of(pools["train"].prints, pool.prints)
    if overlap == "allow":
        result.report(split, TRAINED_ON, pool, is_seen)
        return np.arange(len(is_seen))
    if is_seen.all():
        raise UserError(
            f"data.{split}: the weights train or have trained on all {len(is_seen)} images, such "
            f"as {pool.names[0]}. Give other images with data.{split}=PATH. {_ON_PURPOSE}"
        )
    result.report(split, SEEN, pool, is_seen)
    return np.flatnonzero(~is_seen)


def _hold_out(
    pool: Pool,
    free: np.ndarray,
    holdouts: Mapping[str, Holdout],
    seen: SeenImages,
    overlap: Overlap,
    trains: bool,
) -> np.ndarray:
    """Return each image's role. What was held out stays so, and only unseen images join it."""
    roles = np.where(free == Role.NEW, seen.roles_of(pool.prints), free)
    is_recorded, n_new = (roles != free).any(), int(np.sum(roles == Role.NEW))
    is_released = ~np.isin(roles, (Role.TRAIN, Role.GAP, Role.NEW))
    for split, holdout in holdouts.items():
        if seen.holdouts.get(split) in (None, [holdout.fraction, holdout.seed]):
            is_released &= roles != ROLES[split]
    roles[is_released] = Role.NEW
    for split, holdout in holdouts.items():
        role = ROLES[split]
        n_held = int(np.sum(roles == role))
        if holdout.keep_together != "similar" and not is_recorded:
            holdout.choose_by_name(pool, roles, role)
        elif not n_held and not trains and len(seen.rows) and not is_released.any():
            roles[roles == Role.NEW] = role  # Nothing trains, so nothing needs to be kept back.
        elif not n_held or (trains and n_new):
            n_images = n_held + np.isin(roles, (Role.TRAIN, Role.NEW)).sum()
            # New images are mostly for training, however many of the old ones were trained on.
            most = n_held + is_released.sum() + holdout.fraction * n_new
            holdout.choose(pool, roles, role, max(round(min(holdout.fraction * n_images, most)), 1))
        if (roles == role).any():
            continue
        if is_recorded and overlap == "allow":
            return _hold_out(pool, free, holdouts, SeenImages(), overlap, trains)
        advice = f"Give other images with data.{split}=PATH, or go without by data.{split}=null."
        if is_recorded and not n_new:
            raise UserError(
                f"data.{split}: Holdout has no image that the weights are known not to have "
                f"trained on. {advice} {_ON_PURPOSE}"
            )
        raise UserError(
            f"data.{split}: Holdout needs at least two different pictures of a class, so that "
            f"training keeps one. {advice}"
        )
    if not np.isin(roles, (Role.TRAIN, Role.NEW)).any() and trains:
        # All that is left was held out before, so it can be split afresh.
        return _hold_out(pool, free, holdouts, SeenImages(), overlap, trains)
    return roles
