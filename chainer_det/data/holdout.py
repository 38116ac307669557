"""Sets a part of the training data aside, so that nothing in it resembles what is trained on."""

import hashlib
import math
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Literal

import numpy as np

from chainer_det.config.kinds import Natural, Range
from chainer_det.data import likeness
from chainer_det.data.seen import Role
from chainer_det.data.views import Joined

MAX_GAP = 30  # Frames. A shorter clip leaves out a twentieth of its length.


@dataclass
class Pool:
    """The images that a Holdout chooses from, each with its name and the classes that it shows."""

    names: Sequence[str]
    prints: np.ndarray
    classes: Sequence[frozenset[int]]
    dataset: Joined | None = None

    @cached_property
    def clips(self) -> list[np.ndarray]:
        return likeness.clips_among(self.names, self.prints)

    @cached_property
    def copies(self) -> np.ndarray:
        return likeness.groups_of(len(self.names), likeness.copy_pairs(self.prints))

    @cached_property
    def near_pairs(self) -> np.ndarray:
        return likeness.close_pairs(self.prints, likeness.NEAR)

    @cached_property
    def groups(self) -> list[np.ndarray]:
        """Returns groups of images that belong in one split: copies, near copies and frames."""
        links = (np.stack([clip[:-1], clip[1:]]) for clip in self.clips)
        pairs = (likeness.copy_pairs(self.prints), self.near_pairs, *links)
        group = likeness.groups_of(len(self.names), *pairs)
        order = np.argsort(group, kind="stable")
        return np.split(order, np.flatnonzero(np.diff(group[order])) + 1)

    def only(self, images: np.ndarray) -> "Pool":
        chosen = images.tolist()
        names, classes = [self.names[i] for i in chosen], [self.classes[i] for i in chosen]
        return Pool(names, self.prints[images], classes, self.dataset and self.dataset.only(images))

    def count_classes(self, images: np.ndarray) -> Counter[int]:
        return Counter(label for i in images.tolist() for label in self.classes[i])


class Holdout:
    """Validation data set aside from the training data.

    Copies, nearly equal pictures and the frames of a clip stay on one side, and every class stays
    in training. With `keep_together: copies` or `nothing`, the file names alone decide.
    """

    def __init__(
        self,
        fraction: Annotated[float, Range("above 0 and below 1", 0, 0.99, open_low=True)] = 0.2,
        seed: Natural = 0,
        keep_together: Literal["similar", "copies", "nothing"] = "similar",
    ) -> None:
        self.fraction, self.seed, self.keep_together = fraction, seed, keep_together

    def choose(self, pool: Pool, roles: np.ndarray, role: Role, n_wanted: int) -> None:
        """Give `role` to NEW images in `roles`, until about `n_wanted` have it."""
        choice = _Choice(pool, roles, role, self.fraction)
        hashes = self._hashes(pool.names)
        groups = sorted(pool.groups, key=lambda group: min(hashes[i] for i in group.tolist()))
        for group in groups:  # New relatives of held-out images join them.
            if set(roles[group].tolist()) == {role, Role.NEW}:
                choice.take(group[roles[group] == Role.NEW])
        free = [group for group in groups if (roles[group] == Role.NEW).all()]
        choice.cover_classes(free, 2 * n_wanted)
        for group in free:
            if choice.n_held + len(group) / 2 < n_wanted and roles[group[0]] == Role.NEW:
                choice.take(group)
        is_apart = ~_neighbours(pool, roles == Role.TRAIN)[0]
        for group in sorted(groups, key=len, reverse=True):
            if choice.n_held < n_wanted / 2:
                rest = group[(roles[group] == Role.NEW) & is_apart[group]]
                any(map(choice.take, _cuts(pool, rest, n_wanted - choice.n_held)))
        _leave_gaps(pool, roles, role)

    def choose_by_name(self, pool: Pool, roles: np.ndarray, role: Role) -> None:
        """Hold out whole pictures, ordered by a hash of their names, up to the fraction."""
        free = np.flatnonzero(roles == Role.NEW)
        pictures = np.arange(len(free))
        if self.keep_together == "copies":
            grouped = likeness.groups_of(len(free), likeness.copy_pairs(pool.prints[free]))
            pictures = grouped if grouped.any() else pictures
        n_wanted = min(max(round(self.fraction * len(free)), 1), len(free) - 1)
        n_copies, chosen, n_held = Counter(pictures.tolist()), [], 0
        hashes = self._hashes([pool.names[i] for i in free.tolist()])
        for picture in [i for i in np.argsort(hashes).tolist() if i in n_copies][:-1]:
            if not n_held or n_held + n_copies[picture] / 2 < n_wanted:
                chosen.append(picture)
                n_held += n_copies[picture]
        roles[free[np.isin(pictures, chosen)]] = role

    def _hashes(self, names: Sequence[str]) -> list[str]:
        texts = (os.fsencode(f"{self.seed} {os.path.basename(name)}") for name in names)
        return [hashlib.sha256(text).hexdigest() for text in texts]


class _Choice:
    """Holds images out, as long as training keeps its share of every class."""

    def __init__(self, pool: Pool, roles: np.ndarray, role: Role, fraction: float) -> None:
        self._pool, self._roles, self._role = pool, roles, role
        trained = np.flatnonzero(np.isin(roles, (Role.TRAIN, Role.NEW)))
        self.n_held, self._n_trained = int(np.sum(roles == role)), len(trained)
        self._held = pool.count_classes(np.flatnonzero(roles == role))
        self._trained = pool.count_classes(trained)
        counts = (self._trained + self._held).items()
        self._least = {label: math.ceil(0.6 * (1 - fraction) * n) for label, n in counts}

    def take(self, images: np.ndarray) -> bool:
        counts = self._pool.count_classes(images)
        starves = any(self._trained[label] - n < self._least[label] for label, n in counts.items())
        if starves or len(images) >= self._n_trained:
            return False
        self._roles[images] = self._role
        self.n_held, self._n_trained = self.n_held + len(images), self._n_trained - len(images)
        self._held.update(counts)
        self._trained.subtract(counts)
        return True

    def cover_classes(self, groups: Sequence[np.ndarray], most: int) -> None:
        """Take a group for each class that has none held out, the rarest class first."""
        showing: dict[int, list[np.ndarray]] = {}
        for group in groups:
            for label in self._pool.count_classes(group):
                showing.setdefault(label, []).append(group)
        for label in sorted(showing, key=lambda label: (self._trained[label], label)):
            for group in showing[label]:
                if self._held[label]:
                    break
                if self.n_held + len(group) <= most:
                    self.take(group)


def _cuts(pool: Pool, group: np.ndarray, n_wanted: int) -> Iterator[np.ndarray]:
    """Yield runs of a group that is too large to hold out: its end, its start and its middle."""
    if not (length := min(n_wanted, len(group) // 2)):
        return
    members = set(group.tolist())
    frames = [i for clip in pool.clips for i in clip.tolist() if i in members]
    ordered = np.array([*sorted(members - set(frames), key=pool.names.__getitem__), *frames])
    for start in (len(group) - length, 0, (len(group) - length) // 2):
        run = ordered[start : start + length]
        yield group[np.isin(pool.copies[group], pool.copies[run])]


def _neighbours(pool: Pool, images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Mark what is near the marked `images`: in looks or in time, and then in time alone."""
    in_time = np.zeros(len(images), bool)
    for clip in pool.clips:
        width = min(math.ceil(len(clip) / 20), MAX_GAP)
        in_time[clip] = np.convolve(images[clip], np.ones(2 * width + 1))[width:-width] > 0
    first, second = pool.near_pairs
    near = in_time.copy()
    near[first[images[second]]] = near[second[images[first]]] = True
    return near, in_time


def _leave_gaps(pool: Pool, roles: np.ndarray, role: Role) -> None:
    """Keep the neighbours of held-out images out of training, unless too little would remain."""
    is_near, is_gap = _neighbours(pool, roles == role)
    is_new, is_trained = roles == Role.NEW, np.isin(roles, (Role.TRAIN, Role.NEW))
    classes = pool.count_classes(np.flatnonzero(is_trained)).keys()
    # Under a fixed camera, most pictures are near each other. Only the frames' order counts then.
    for gap, share in ((is_near & is_new, 0.25), (is_gap & is_new, 0.5)):
        kept = pool.count_classes(np.flatnonzero(is_trained & ~gap)).keys()
        if gap.sum() <= share * is_trained.sum() and kept == classes:
            roles[gap] = Role.GAP
            return
