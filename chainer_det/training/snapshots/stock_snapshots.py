"""Snapshots that a stock Chainer trainer wrote, converted to our layout."""

import json
import logging
from fractions import Fraction

import numpy as np
from chainer.training import Trainer

from chainer_det.errors import listing
from chainer_det.models.weights.layout import CHAIN_PREFIXES
from chainer_det.models.weights.npz import Arrays, arrays_of
from chainer_det.training.reporting.log_report import LogEntry

MODEL, OPTIMIZER = "updater/model:main/", "updater/optimizer:main/"
_ITERATOR = "updater/iterator:main/"

logger = logging.getLogger(__name__)


def adapt(arrays: Arrays, trainer: Trainer) -> Arrays:
    """The weights, the optimizer's state and the position in the run."""
    chain, loader = (
        trainer.updater.get_optimizer("main").target,
        trainer.updater.get_iterator("main"),
    )
    wanted = arrays_of(chain).keys()

    def renamed(theirs: str, ours: str) -> Arrays:
        """The two train chains may hold the model under different names."""
        result = {}
        for key, array in arrays.items():
            part = next((p for p in (MODEL, OPTIMIZER) if key.startswith(p + theirs)), None)
            counter = key in (f"{OPTIMIZER}t", f"{OPTIMIZER}epoch")
            result[part + ours + key[len(part + theirs) :] if part and not counter else key] = array
        return result

    candidates = (renamed(theirs, ours) for theirs in CHAIN_PREFIXES for ours in CHAIN_PREFIXES)
    best = max(candidates, key=lambda found: sum(MODEL + key in found for key in wanted))
    adapted = {key: array for key, array in best.items() if not key.startswith(_ITERATOR)}
    n_samples, iteration = loader.order.n_samples, int(arrays["updater/iteration"])
    position = iteration * loader.order.batch_size
    if f"{_ITERATOR}current_position" in arrays:
        # A ChainerMN rank's iterator covers only its shard, which is as long as its `order`.
        shard = len(arrays.get(f"{_ITERATOR}order", range(n_samples)))
        within = Fraction(int(arrays[f"{_ITERATOR}current_position"]), shard)
        position = round((int(arrays[f"{_ITERATOR}epoch"]) + within) * n_samples)
    adapted[f"{_ITERATOR}position"] = np.array(position)
    adapted[f"{_ITERATOR}iteration"] = np.array(iteration)
    return adapted


def log_entries(arrays: Arrays) -> list[LogEntry]:
    logs = (str(array) for key, array in arrays.items() if key.endswith("/_log"))
    return json.loads(next(logs, "[]"))


def report_losses(arrays: Arrays) -> None:
    stateful = {key.split("/")[1] for key in arrays if key.startswith("extensions/")}
    stateful -= {key.split("/")[1] for key in arrays if key.endswith("/_log")}
    logger.warning(
        "This is a stock Chainer snapshot: weights, optimizer state, iteration and log are "
        "restored. The order of the data, the random state and the triggers' records could not "
        "be restored, and start afresh"
        + (f", as does the state of {listing(sorted(stateful))}" if stateful else "")
        + ". Schedules follow the config from this iteration."
    )
