"""Chooses the images that are most worth labelling next."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from chainer_det.data import fingerprints, likeness
from chainer_det.data.seen import Role
from chainer_det.errors import UserError
from chainer_det.inference.detector import Detector
from chainer_det.inference.result import Classes
from chainer_det.runtime.progress import progress
from chainer_det.structures.threshold import Threshold

# Detections below this share of the threshold are nearly all wrong, and are ignored.
_LOWEST_SHARE = 0.25
_MAX_RARITY = 3  # How much more a detection of the rarest class may count.
# Images whose hashes differ in this many bits do not make each other less worth picking.
_UNRELATED = 96

logger = logging.getLogger(__name__)


def pick_images(
    detector: Detector,
    files: Sequence[Path],
    count: int,
    threshold: Threshold,
    classes: Classes = None,
) -> list[Path]:
    """Return up to `count` files that the run has not seen, the most useful first."""
    prints = fingerprints.of_files([str(file) for file in files])
    seen = detector.stored.seen if detector.stored else None
    is_new = seen.roles_of(prints) == Role.NEW if seen else np.ones(len(files), bool)
    if not is_new.all():
        logger.info(f"Passing over {np.sum(~is_new)} image(s) that the run already has.")
    rows, doubts, n_found = [], [], np.zeros(len(detector.label_names))
    for row in progress(np.flatnonzero(is_new).tolist(), "Choosing images"):
        try:
            found = detector.detect(files[row], _LOWEST_SHARE * threshold.lowest, classes)
        except UserError as error:
            logger.warning(f"Skipped {error}")
            continue
        sureness = _sureness(threshold.levelled(found.scores, found.labels), threshold.value)
        rows.append(row)
        doubts.append(np.bincount(found.labels, np.minimum(sureness, 1 - sureness), len(n_found)))
        n_found += np.bincount(found.labels, sureness, len(n_found))
    if not rows:
        raise UserError("there is no image to pick: the run has seen every one that can be read")
    rarity = np.sqrt((n_found.max() + 1) / (n_found + 1)).clip(max=_MAX_RARITY)
    chosen = choose_apart(np.array(doubts) @ rarity, prints[rows], count)
    return [files[rows[position]] for position in chosen]


def _sureness(scores: np.ndarray, threshold: float) -> np.ndarray:
    """Rescale scores into rough chances of being right, with even odds at the threshold."""
    even = np.interp(scores, [0, np.clip(threshold, 0.01, 0.99), 1], [0, 0.5, 1])
    return even**2 / (even**2 + (1 - even) ** 2)


def choose_apart(worth: np.ndarray, prints: np.ndarray, count: int) -> list[int]:
    """Take the worthiest image again and again, and discount those that look like it."""
    copies = likeness.groups_of(len(prints), likeness.copy_pairs(prints))
    # An image without any detection may hold objects that the model overlooks.
    worth, novelty = worth + 0.1, np.ones(len(worth))
    chosen: list[int] = []
    while len(chosen) < count and novelty.any():
        chosen.append(best := int(np.argmax(worth * novelty)))
        if (look := prints["look"][best]).any():
            apart = likeness.distances(prints["look"], look)
            novelty = np.minimum(novelty, np.interp(apart, [likeness.NEAR, _UNRELATED], [1e-3, 1]))
        novelty[copies == copies[best]] = 0
    return chosen
