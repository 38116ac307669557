"""Weight decay and the steps of both momentum SGDs and Adam, all in place."""

from types import NotImplementedType

import chainer
import numpy as np
from chainer.optimizer_hooks import WeightDecay
from chainer.optimizers.adam import AdamRule
from chainer.optimizers.corrected_momentum_sgd import CorrectedMomentumSGDRule
from chainer.optimizers.momentum_sgd import MomentumSGDRule

from chainer_det.kernels.cpu import elementwise
from chainer_det.kernels.cpu.replacements.supported import supported
from chainer_det.structures.boxes import Array


def _updatable(*arrays: Array | None) -> bool:
    """Whether a kernel can change each of them in place."""
    return all(a is not None and supported(a) and a.flags.carray for a in arrays)


def weight_decay(
    hook: WeightDecay, rule: chainer.UpdateRule, param: chainer.Parameter
) -> NotImplementedType | None:
    if param._loss_scale is not None or not _updatable(param.array, param.grad):
        return NotImplemented
    elementwise.decay_weights(param.array, param.grad, hook.rate)
    return None


def momentum_sgd(
    rule: MomentumSGDRule | CorrectedMomentumSGDRule, param: chainer.Parameter
) -> NotImplementedType | None:
    if param.grad is None or not _updatable(param.array, param.grad, rule.state["v"]):
        return NotImplemented
    corrected = isinstance(rule, CorrectedMomentumSGDRule)
    step = elementwise.corrected_momentum_step if corrected else elementwise.momentum_step
    step(param.array, param.grad, rule.state["v"], rule.hyperparam.lr, rule.hyperparam.momentum)
    return None


def adam(rule: AdamRule, param: chainer.Parameter) -> NotImplementedType | None:
    settings = rule.hyperparam
    if param.grad is None or settings.amsgrad or settings.adabound:
        return NotImplemented
    arrays = (param.array, param.grad, rule.state["m"], rule.state["v"])
    if not _updatable(*arrays):
        return NotImplemented
    rule._check_eps(np.float32)
    betas, decay = (settings.beta1, settings.beta2), settings.eta * settings.weight_decay_rate
    elementwise.adam_step(arrays, settings.eta * rule.alpha_t, betas, settings.eps, decay)
    return None
