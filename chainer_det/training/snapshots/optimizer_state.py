"""An optimizer's state from a file that `chainer.serializers.save_npz` wrote."""

import copy
import logging
from pathlib import Path

import chainer
import numpy as np

from chainer_det.errors import UserError, listing
from chainer_det.models.weights.layout import CHAIN_PREFIXES
from chainer_det.models.weights.npz import Arrays

logger = logging.getLogger(__name__)


def load_state(optimizer: chainer.Optimizer, arrays: Arrays, path: Path) -> None:
    """Every parameter must be in the file, with the same shape and the same kind of state."""
    if not {"t", "epoch"} <= arrays.keys():
        raise UserError(
            f"{path} is not an optimizer that save_npz wrote; "
            "a model belongs in `weights`, and a trainer's snapshot after --resume"
        )
    params = {name[1:]: param for name, param in optimizer.target.namedparams()}
    # The two train chains may hold the model under different names.
    candidates = (
        {ours + key[len(theirs) :]: a for key, a in arrays.items() if key.startswith(theirs)}
        for theirs in CHAIN_PREFIXES
        for ours in CHAIN_PREFIXES
    )
    renamed = max(candidates, key=lambda found: sum(f"{name}/t" in found for name in params))
    states: dict[str, Arrays] = {name: {} for name in params}
    for key, array in renamed.items():
        name, _, part = key.rpartition("/")
        states.get(name, {})[part] = array
    misfits = [f"{n} {why}" for n, param in params.items() if (why := _misfit(param, states[n]))]
    if misfits:
        kind = type(optimizer).__name__
        raise UserError(f"{path} does not fit this {kind} and model: {listing(misfits, 3)}")
    counters = {key: arrays[key] for key in ("t", "epoch")}
    chainer.serializers.NpzDeserializer(renamed | counters, strict=False).load(optimizer)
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
