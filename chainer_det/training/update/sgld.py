"""Implements stochastic gradient Langevin dynamics (Welling and Teh, 2011)."""

import math

import chainer
from chainer.optimizer import GradientMethod, HyperparameterProxy, UpdateRule

from chainer_det.config.kinds import NonNegative


class SGLD(GradientMethod):
    """Adds normal noise with the variance `2 * lr * temperature` to each step of SGD.

    The weights then sample `exp(-loss / temperature)`. For a loss that is a mean over examples,
    that is the posterior if `temperature` is 1 divided by the number of training examples.
    """

    lr = HyperparameterProxy("lr")
    temperature = HyperparameterProxy("temperature")

    def __init__(self, lr: NonNegative = 0.01, temperature: NonNegative = 1e-4) -> None:
        super().__init__()
        self.hyperparam.lr, self.hyperparam.temperature = lr, temperature

    def create_update_rule(self) -> UpdateRule:
        return _SGLDRule(self.hyperparam)


class _SGLDRule(UpdateRule):
    def update_core(self, param: chainer.Parameter) -> None:
        if param.grad is None:
            return
        lr, temperature = self.hyperparam.lr, self.hyperparam.temperature
        with chainer.using_device(param.device):
            # `Step` seeds this generator from the iteration, and alike on every rank.
            noise = param.xp.random.normal(size=param.shape).astype(param.dtype)
            param.array += math.sqrt(2 * lr * temperature) * noise - lr * param.grad
