"""Loads what a stock Chainer script saved: a trainer's snapshot, or an optimizer's state."""

import copy
import json
import logging
from fractions import Fraction
from pathlib import Path

import chainer
import numpy as np
from chainer.training import Trainer

from chainer_det.errors import UserError, listing
from chainer_det.models.weights.layout import CHAIN_PREFIXES
from chainer_det.models.weights.npz import Arrays, arrays_of
from chainer_det.training.reporting.log_report import LogEntry

MODEL, OPTIMIZER = "updater/model:main/", "updater/optimizer:main/"
_COUNTERS = ("t", "epoch", f"{OPTIMIZER}t", f"{OPTIMIZER}epoch")  # They are not of the model.
_ITERATOR = "updater/iterator:main/"

logger = logging.getLogger(__name__)


def adapt_snapshot(arrays: Arrays, trainer: Trainer) -> Arrays:
    """Return the snapshot with the weights, the optimizer and the position in our layout."""
    updater = trainer.updater
    wanted, loader = arrays_of(updater.get_optimizer("main").target), updater.get_iterator("main")
    renamed = _rename_for_our_chain(arrays, (MODEL, OPTIMIZER), [MODEL + key for key in wanted])
    adapted = {key: array for key, array in renamed.items() if not key.startswith(_ITERATOR)}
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


def _rename_for_our_chain(arrays: Arrays, folders: tuple[str, ...], wanted: list[str]) -> Arrays:
    """Rename the model in each of `folders`, since two train chains may call it differently."""

    def renamed(theirs: str, ours: str) -> Arrays:
        result = {}
        for key, array in arrays.items():
            for folder in folders:
                if key.startswith(folder + theirs) and key not in _COUNTERS:
                    key = folder + ours + key.removeprefix(folder + theirs)
            result[key] = array
        return result

    candidates = (renamed(theirs, ours) for theirs in CHAIN_PREFIXES for ours in CHAIN_PREFIXES)
    return max(candidates, key=lambda found: sum(key in found for key in wanted))


def log_entries(arrays: Arrays) -> list[LogEntry]:
    logs = (str(array) for key, array in arrays.items() if key.endswith("/_log"))
    return json.loads(next(logs, "[]"))


def warn_of_lost_state(arrays: Arrays) -> None:
    stateful = {key.split("/")[1] for key in arrays if key.startswith("extensions/")}
    stateful -= {key.split("/")[1] for key in arrays if key.endswith("/_log")}
    logger.warning(
        "This is a stock Chainer snapshot: weights, optimizer state, iteration and log are "
        "restored. The order of the data, the random state and the triggers' records could not "
        "be restored, and start afresh"
        + (f", as does the state of {listing(sorted(stateful))}" if stateful else "")
        + ". Schedules follow the config from this iteration."
    )


def load_optimizer_state(optimizer: chainer.Optimizer, arrays: Arrays, path: Path) -> None:
    """Load an optimizer from a file that `chainer.serializers.save_npz` wrote.

    Every parameter must be in the file, with the same shape and the same kind of state.
    """
    if not {"t", "epoch"} <= arrays.keys():
        raise UserError(
            f"{path} is not an optimizer that save_npz wrote; "
            "a model belongs in `weights`, and a trainer's snapshot after --resume"
        )
    params = {name[1:]: param for name, param in optimizer.target.namedparams()}
    renamed = _rename_for_our_chain(arrays, ("",), [f"{name}/t" for name in params])
    states: dict[str, Arrays] = {name: {} for name in params}
    for key, array in renamed.items():
        name, _, part = key.rpartition("/")
        states.get(name, {})[part] = array
    misfits = [f"{n} {why}" for n, param in params.items() if (why := _misfit(param, states[n]))]
    if misfits:
        kind = type(optimizer).__name__
        raise UserError(f"{path} does not fit this {kind} and model: {listing(misfits, 3)}")
    chainer.serializers.NpzDeserializer(renamed, strict=False).load(optimizer)
    for rule in (param.update_rule for param in params.values()):
        if isinstance(rule, chainer.optimizers.msvag.MSVAGRule):  # Chainer does not save this.
            rule.beta_power = rule.hyperparam.beta ** (rule.t + 1)
    logger.info(f"optimizer_state: {path}: loaded, as it was after {optimizer.t} updates")


def _misfit(param: chainer.Parameter, state: Arrays) -> str | None:
    if "t" not in state:
        return "is not in the file"
    stored = {name: array for name, array in state.items() if name != "t"}
    if not (stored or state["t"]):  # It has never been updated.
        return None
    if stored.keys() != (wanted := _state_names(param.update_rule)):
        return f"has the state {sorted(stored)} instead of {sorted(wanted)}"
    for array in stored.values():
        if array.shape != param.shape:
            return f"has the shape {array.shape} instead of {param.shape}"
        if not np.isfinite(array).all():
            return "holds non-finite values"
    return None


def _state_names(rule: chainer.optimizer.UpdateRule) -> set[str]:
    trial = copy.copy(rule)
    trial._state = {}
    trial.init_state(chainer.Variable(np.zeros(1, np.float32)))
    return set(trial.state)
