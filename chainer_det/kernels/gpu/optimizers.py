"""Replacements for the optimizer's loops over parameters, with one launch for all of them."""

from collections.abc import Sequence
from types import NotImplementedType

import numpy as np
from chainer import GradientMethod, Optimizer, Parameter
from chainer.backends import cuda
from chainer.optimizer_hooks import GradientClipping, WeightDecay
from chainer.optimizers.adam import AdamRule
from chainer.optimizers.momentum_sgd import MomentumSGDRule

from chainer_det.kernels.gpu import many

_ALIGNMENT = 64  # In values. CuPy's own arrays start on such a boundary too.


def zero_missing_gradients(optimizer: GradientMethod) -> NotImplementedType | None:
    """Hooks expect a gradient on frozen parameters too. Here all share one block of zeros."""
    if optimizer.target.xp is np:
        return NotImplemented
    missing = [param for param in optimizer.target.params(False) if param.grad is None]
    if not many.can_take(param.array for param in missing):
        return NotImplemented if missing else None
    starts = np.cumsum([0, *(p.size + -p.size % _ALIGNMENT for p in missing)]).tolist()
    with missing[0].array.device:
        zeros = cuda.cupy.zeros(starts[-1], np.float32)
    for param, start in zip(missing, starts):
        param.grad = zeros[start : start + param.size].reshape(param.shape)
    return None


def clip_gradients(hook: GradientClipping, optimizer: Optimizer) -> NotImplementedType | None:
    params = list(optimizer.target.params(False))
    if not _suit(params):
        return NotImplemented
    rows = [(param.grad,) for param in params]
    with params[0].array.device:
        norm = cuda.cupy.sqrt(many.square(rows).sum())
        many.scale(rows, shared=(np.float32(hook.threshold) / norm).clip(None, 1))
    return None


def call_hook(optimizer: Optimizer, hook: WeightDecay) -> NotImplementedType | None:
    if type(hook) is not WeightDecay or not _suit(params := list(optimizer.target.params(False))):
        return NotImplemented
    many.decay([(param.array, param.grad) for param in params], [(hook.rate,)] * len(params))
    return None


def update(optimizer: GradientMethod, *args: object, **kwargs: object) -> NotImplementedType | None:
    """As Chainer's, for gradients that are computed already."""
    if args or kwargs or optimizer.target.xp is np or optimizer._loss_scale is not None:
        return NotImplemented
    optimizer.reallocate_cleared_grads()
    optimizer.call_hooks("pre")
    optimizer.t += 1
    together = []
    for param in optimizer.target.params():
        if _has_plain_rule(param) and _suit([param]):
            together.append(param)
        else:
            param.update()
    if _suit(together):
        _update_together(together)
    else:  # They are on several GPUs.
        for param in together:
            param.update()
    optimizer.reallocate_cleared_grads()
    optimizer.call_hooks("post")
    return None


def _suit(params: Sequence[Parameter]) -> bool:
    """Chainer's GPU code gives some gradients in another order, so those are copied first."""
    for param in params:
        if param._loss_scale is not None or not isinstance(param.grad, cuda.ndarray):
            return False
        if not param.grad.flags.c_contiguous:
            param.grad = param.grad.copy()
    return many.can_take(array for param in params for array in (param.array, param.grad))


def _has_plain_rule(param: Parameter) -> bool:
    rule = param.update_rule
    if type(rule) not in (AdamRule, MomentumSGDRule) or not rule.enabled:
        return False
    if type(rule) is AdamRule and (rule.hyperparam.amsgrad or rule.hyperparam.adabound):
        return False
    if not all(array.flags.c_contiguous for array in (rule.state or {}).values()):
        return False
    before, after = rule._hookable._pre_update_hooks, rule._hookable._post_update_hooks
    return not after and all(type(hook) is WeightDecay for hook in before.values())


def _update_together(params: Sequence[Parameter]) -> None:
    work: dict[many.Operation, list[tuple[tuple[cuda.ndarray, ...], tuple[float, ...]]]] = {
        operation: [] for operation in (many.decay, many.momentum_step, many.adam_step)
    }
    for param in params:
        rule, arrays = param.update_rule, (param.array, param.grad)
        rule.t += 1
        rule._init_states(param)
        settings, state = rule.hyperparam, rule.state
        if rate := sum(hook.rate for hook in rule._hookable._pre_update_hooks.values()):
            work[many.decay].append((arrays, (rate,)))
        if type(rule) is AdamRule:
            rule._check_eps(np.float32)
            step, decay = settings.eta * rule.alpha_t, settings.eta * settings.weight_decay_rate
            numbers = (step, 1 - settings.beta1, 1 - settings.beta2, settings.eps, decay)
            work[many.adam_step].append(((*arrays, state["m"], state["v"]), numbers))
        else:
            row = (*arrays, state["v"])
            work[many.momentum_step].append((row, (settings.lr, settings.momentum)))
    for operation, items in work.items():
        if items:
            operation(*zip(*items))
