"""Knows what each of Chainer's optimizers calls its step size, its settings and its momentum."""

import chainer
from chainer import optimizers

from chainer_det.errors import UserError, suggest

_STATE_NAMES = {
    optimizers.MomentumSGD: "v",
    optimizers.CorrectedMomentumSGD: "v",
    optimizers.NesterovAG: "v",
    optimizers.RMSpropGraves: "delta",
    optimizers.Adam: "m",
    optimizers.MSVAG: "m",
}


def step_size_name(optimizer: chainer.Optimizer) -> str | None:
    """Return the name of what a config calls `lr`. Chainer's Adam family calls it `alpha`."""
    if isinstance(optimizer, optimizers.Adam):
        return "alpha"
    return "lr" if hasattr(optimizer, "lr") else None


def attribute_name(optimizer: chainer.Optimizer, name: str) -> str:
    """Return the optimizer's own name for the setting that a config calls `name`."""
    own = step_size_name(optimizer) if name == "lr" else name
    settings = (
        optimizer.hyperparam.get_dict() if hasattr(optimizer, "hyperparam") else vars(optimizer)
    )
    numbers = [key for key, value in settings.items() if type(value) in (int, float)]
    if own is None or (own not in numbers and type(vars(optimizer).get(own)) not in (int, float)):
        hint = "; its step size is `lr`" if name == "alpha" else suggest(name, numbers)
        raise UserError(f"{type(optimizer).__name__} has no setting `{name}`{hint}")
    return own


def momentum_name(optimizer: chainer.Optimizer) -> str:
    for kind, name in _STATE_NAMES.items():
        if isinstance(optimizer, kind):
            return name
    raise UserError(f"reset_momentum: {type(optimizer).__name__} keeps no momentum to reset")


def clear_momentum(optimizer: chainer.Optimizer) -> None:
    name = momentum_name(optimizer)
    for param in optimizer.target.params():
        if param.update_rule.state:
            param.update_rule.state[name].fill(0)
