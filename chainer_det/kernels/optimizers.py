"""Replacements for the optimizer's loops over parameters, with one call for all of them.

They serve a CPU and a GPU. Clipping and weight decay that come last among the hooks are applied in
the step itself, which saves a pass over the gradients.
"""

import itertools
from collections.abc import Hashable, Sequence
from types import ModuleType, NotImplementedType

import chainer
import numpy as np
from chainer import GradientMethod, Optimizer, Parameter, UpdateRule
from chainer.optimizer import Hyperparameter
from chainer.optimizer_hooks import GradientClipping, WeightDecay
from chainer.optimizers.adam import AdamRule, _learning_rate
from chainer.optimizers.corrected_momentum_sgd import CorrectedMomentumSGDRule
from chainer.optimizers.momentum_sgd import MomentumSGDRule
from chainer.types import NdArray

from chainer_det.kernels.cpu import many as cpu_many
from chainer_det.kernels.gpu import many as gpu_many
from chainer_det.kernels.muon import MuonRule, move_matrices

_ADAMS = (AdamRule, MuonRule)
_STATES = dict.fromkeys(_ADAMS, "mv") | {MomentumSGDRule: "v", CorrectedMomentumSGDRule: "v"}


def operations_for(arrays: Sequence[object]) -> ModuleType | None:
    """Returns `cpu/many.py` or `gpu/many.py`, if one of them can take all these arrays."""
    many = cpu_many if arrays and isinstance(arrays[0], np.ndarray) else gpu_many
    return many if many.can_take(arrays) else None


def clip_gradients(hook: GradientClipping, optimizer: Optimizer) -> NotImplementedType | None:
    params = list(optimizer.target.params(False))
    grads = list(map(_dense_gradient, params))
    if not (many := operations_for(grads)):
        return NotImplemented
    with chainer.using_device(params[0].device):
        many.scale([(grad,) for grad in grads], shared=_clipping_factor(many, grads, hook))
    return None


def call_hook(optimizer: Optimizer, hook: WeightDecay) -> NotImplementedType | None:
    if type(hook) is not WeightDecay:
        return NotImplemented
    params = list(optimizer.target.params(False))
    rows = [(param.array, _dense_gradient(param)) for param in params]
    many = operations_for([array for row in rows for array in row])
    if not many or any(param._loss_scale is not None for param in params):
        return NotImplemented
    many.decay(rows, shared=hook.rate)
    return None


def update(optimizer: GradientMethod, *args: object, **kwargs: object) -> NotImplementedType | None:
    """As Chainer's, for gradients that are computed already. A frozen parameter may keep None."""
    if args or kwargs or optimizer._loss_scale is not None:
        return NotImplemented
    params, hooks = list(optimizer.target.params()), optimizer._hookable._pre_update_hooks.values()
    *first_hooks, clipping, decay = _split_hooks(list(hooks))
    if first_hooks:
        optimizer.reallocate_cleared_grads()
    for hook in first_hooks:
        optimizer.call_hook(hook)
    if not _step_together(optimizer, params, clipping, decay):
        optimizer.reallocate_cleared_grads()
        for hook in filter(None, (clipping, decay)):
            optimizer.call_hook(hook)
        optimizer.t += 1
        for param in params:
            if not (_has_plain_rule(param) and _step([param], [], None, 0)):
                param.update()
    if optimizer._hookable._post_update_hooks:
        optimizer.reallocate_cleared_grads()
        optimizer.call_hooks("post")
    return None


def _split_hooks(hooks: list[object]) -> list[object]:
    """Returns the hooks, with a last clipping and then a last weight decay, or None for either."""
    decay = hooks.pop() if hooks and type(hooks[-1]) is WeightDecay else None
    clipping = hooks.pop() if hooks and type(hooks[-1]) is GradientClipping else None
    return [*hooks, clipping, decay]


def _step_together(
    optimizer: GradientMethod,
    params: Sequence[Parameter],
    clipping: GradientClipping | None,
    decay: WeightDecay | None,
) -> bool:
    learning, others = [], []
    for param in params:
        if param.update_rule is not None and param.update_rule.enabled:
            learning.append(param)
        elif param.grad is not None:
            others.append(_dense_gradient(param))
    if len({type(param.update_rule) for param in learning}) != 1:
        return False
    if not all(map(_has_plain_rule, learning)):
        return False
    if not _step(learning, others, clipping, decay.rate if decay else 0):
        return False
    optimizer.t += 1
    return True


def _has_plain_rule(param: Parameter) -> bool:
    rule = param.update_rule
    if type(rule) not in _STATES or not rule.enabled or param._loss_scale is not None:
        return False
    before, after = rule._hookable._pre_update_hooks, rule._hookable._post_update_hooks
    if before and _is_matrix(param):
        return False
    return not after and (not before or all(type(h) is WeightDecay for h in before.values()))


def _is_matrix(param: Parameter) -> bool:
    return type(param.update_rule) is MuonRule and param.update_rule.takes_as_matrix(param)


def _step(
    params: Sequence[Parameter],
    other_grads: Sequence[NdArray],
    clipping: GradientClipping | None,
    decay: float,
) -> bool:
    """Updates parameters with one kind of rule. Returns False, and changes nothing, if it cannot.

    `other_grads` count in the norm that is clipped.
    """
    kind, rows = type(params[0].update_rule), []
    for param in params:
        rule, x = param.update_rule, param.array
        if x is None or x.dtype != np.float32:
            return False
        if not rule.state or type(rule.state["v"]) is not type(x):  # It is new, or just loaded.
            rule._init_states(param)
        if len(rule.state) != len(_STATES[kind]):  # AMSGrad has more.
            return False
        if param.grad is None:
            param.grad = param.xp.zeros_like(x)
        rows.append((x, _dense_gradient(param), *map(rule.state.get, _STATES[kind])))
    many = operations_for([*(array for row in rows for array in row), *other_grads])
    known: dict[Hashable, tuple[float, ...] | None] = {}
    numbers = []
    for rule in (param.update_rule for param in params):
        key = (rule.t, _origin(rule.hyperparam))
        if key not in known:
            known[key] = _numbers(rule)
        if not many or (of_rule := known[key]) is None:
            return False
        own_decay = sum([hook.rate for hook in rule._hookable._pre_update_hooks.values()])
        numbers.append((decay + own_decay, *of_rule))
    assert many
    with chainer.using_device(params[0].device):
        grads = [*(row[1] for row in rows), *other_grads]
        factor = _clipping_factor(many, grads, clipping) if clipping else 1
        is_matrix = list(map(_is_matrix, params))
        if matrices := list(itertools.compress(params, is_matrix)):
            many.scale([(param.grad,) for param in matrices], shared=factor)
            if decay:
                many.decay([(param.array, param.grad) for param in matrices], shared=decay)
        if plain := [index for index, flag in enumerate(is_matrix) if not flag]:
            step = many.adam_step if kind in _ADAMS else many.momentum_step
            step([rows[i] for i in plain], [numbers[i] for i in plain], factor)
    for param in params:
        param.update_rule.t += 1
    if matrices:
        move_matrices([(param.update_rule, param) for param in matrices])
    return True


def _numbers(rule: UpdateRule) -> tuple[float, ...] | None:
    """Returns the numbers of the rule's next step, as its kernel takes them."""
    settings = rule.hyperparam
    if type(rule) is MomentumSGDRule:
        return settings.momentum, settings.lr, 1
    if type(rule) is CorrectedMomentumSGDRule:
        return settings.momentum, 1, settings.lr
    if settings.amsgrad or settings.adabound:
        return None
    rule._check_eps(np.float32)
    step = settings.eta * _learning_rate(settings, rule.t + 1)
    decay = settings.eta * settings.weight_decay_rate
    return step, 1 - settings.beta1, 1 - settings.beta2, settings.eps, decay


def _origin(settings: Hyperparameter) -> Hashable:
    """Is equal for settings with equal values. Reading those through their parents is slow."""
    own = vars(settings)
    if own["_parent"] is None:
        return id(settings)
    if len(own) == 1 and type(settings) is Hyperparameter:
        return _origin(own["_parent"])
    items = (item for item in own.items() if item[0] != "_parent")
    return id(type(settings)), tuple(items), _origin(own["_parent"])


def _clipping_factor(many: ModuleType, grads: Sequence[NdArray], hook: GradientClipping) -> NdArray:
    """On a GPU, it stays there."""
    norm = many.square([(grad,) for grad in grads], shared=1).sum() ** 0.5
    return (np.float32(hook.threshold) / norm).clip(None, 1)


def _dense_gradient(param: Parameter) -> NdArray | None:
    """Some of Chainer's functions give a gradient in another order, so that is copied."""
    grad = param.grad
    if grad is not None and not grad.flags.c_contiguous:
        param.grad = grad = grad.copy()
    return grad
