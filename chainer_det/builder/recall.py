"""Works out which images a run has seen, if its files do not record that."""

import logging
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from chainer_det.builder.datasets import build_data
from chainer_det.config.checker import check
from chainer_det.config.tree import Place
from chainer_det.data.holdout import Holdout, Pool
from chainer_det.data.seen import Role, SeenImages
from chainer_det.data.separation import ROLES, Guard
from chainer_det.errors import UserError
from chainer_det.registry import SLOTS
from chainer_det.runs.snapshot_files import Saved
from chainer_det.runs.stored_run import StoredRun
from chainer_det.runtime.world import Alone
from chainer_det.schema import DataKeys
from chainer_det.training.snapshots.best_values import digest_of

_N_GAPS = 3

logger = logging.getLogger(__name__)


def guard_for(
    data: Mapping[str, Any], stored: StoredRun | None, is_own_data: bool, trains: bool = True
) -> Guard:
    """Return the guard that keeps the images that `stored` has seen out of the scored splits.

    `is_own_data` says that `data` is what `stored` was trained on, even if it has moved.
    """
    needs_record = is_own_data and bool(_holdouts(data))
    return Guard(
        lambda pool: recall_images(stored, pool, needs_record),
        data.get("overlap") or "drop_from_train",
        trains,
    )


def recall_images(stored: StoredRun | None, current: Pool | None, assume_seen: bool) -> SeenImages:
    """Return the weights' record, or else repeat the split that their run made.

    If that fails, the images at hand count as trained on with `assume_seen`, and else as new.
    """
    if stored is None or stored.seen or not stored.metadata:
        return (stored and stored.seen) or SeenImages()
    saved = stored.snapshot
    own = _pool_of(saved) if saved else None
    if saved and (holdouts := _holdouts(saved.experiment["config"]["data"])):
        for pool in filter(None, (own, current)):
            for earlier in _earlier_states(pool, saved):
                if seen := _split_again(earlier, holdouts, saved):
                    return seen
    if doubtful := own or (current if assume_seen else None):
        return SeenImages.of({Role.TRAIN: doubtful.prints}, {})
    logger.warning(
        f"{stored.file} does not record its training images, and they are not where its run had "
        "them. Scores on any of those images would be too high."
    )
    return SeenImages()


def _holdouts(data: Mapping[str, Any]) -> dict[str, Holdout]:
    nodes = {split: data.get(split) for split in ("valid", "test")}
    return {
        split: Holdout(**{key: value for key, value in node.items() if key != "type"})
        for split, node in nodes.items()
        if isinstance(node, dict) and node.get("type") == "Holdout"
    }


def _pool_of(saved: Saved) -> Pool | None:
    """Read the training data where the run found it. Returns None if that is gone."""
    config, pools = saved.experiment["config"], []

    def keep(pool: Pool | None) -> SeenImages:
        pools.append(pool)
        return SeenImages()

    data = {**config["data"], "valid": None, "test": None, "augment": None}
    try:
        needed = {"seed": config["seed"], "data": check(data, DataKeys, SLOTS, Place())}
        build_data(needed, Alone(), saved.experiment["label_names"] or None, guard=Guard(keep))
    except UserError:
        return None
    return pools[0]


def _earlier_states(pool: Pool, saved: Saved) -> Iterator[Pool]:
    """Yield the pool, and then what it may have been before images were added."""
    yield pool
    if all(map(os.path.isfile, pool.names)):
        stats = list(map(os.stat, pool.names))
        for times in np.array([(stat.st_mtime, stat.st_ctime) for stat in stats]).T:
            ordered = np.unique(times)
            pauses = ordered[np.argsort(-np.diff(ordered))[:_N_GAPS]]
            for moment in (saved.path.stat().st_mtime, *pauses):
                if 1 < len(older := np.flatnonzero(times <= moment)) < len(times):
                    yield pool.only(older)


def _split_again(pool: Pool, holdouts: Mapping[str, Holdout], saved: Saved) -> SeenImages | None:
    """Return the split of `pool`, if it agrees with what the snapshot knows of the run's."""
    roles = np.full(len(pool.names), Role.NEW, np.uint8)
    for split, holdout in holdouts.items():
        holdout.choose_by_name(pool, roles, ROLES[split])
    roles[roles == Role.NEW] = Role.TRAIN
    agrees = np.sum(roles == Role.TRAIN) == saved.arrays["updater/iterator:main/n_samples"]
    digest = (saved.experiment["scored_data"] or {}).get("valid")
    if (
        digest
        and "valid" in holdouts
        and (held := pool.only(np.flatnonzero(roles == Role.VALID))).dataset
    ):
        # Corrected labels change the digest too. Renaming a file would have changed its time.
        written = saved.path.stat().st_ctime
        are_untouched = all(
            os.path.isfile(f) and os.stat(f).st_ctime <= written for f in pool.names
        )
        agrees = digest_of(held.dataset) == digest or (agrees and are_untouched)
    if not agrees:
        return None
    parts = {role: pool.prints[roles == role] for role in ROLES.values()}
    return SeenImages.of(parts, {split: [h.fraction, h.seed] for split, h in holdouts.items()})
