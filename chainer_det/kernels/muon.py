"""Muon (Jordan et al., 2024): Adam, except that matrices move along an orthogonalised momentum.

A gradient is dominated by a few directions. Giving all the same size trains layers in fewer steps.
"""

import collections
import functools
from collections.abc import Sequence
from typing import Self

import chainer
import numpy as np
from chainer import Parameter
from chainer.optimizer import HyperparameterProxy
from chainer.optimizers.adam import AdamRule
from chainer.types import NdArray

from chainer_det.kernels.cpu.pool import parallel_for
from chainer_det.runtime.threads import available_threads, serial_blas

# Each round takes a singular value s to a s + b s^3 + c s^5, which brings it towards 1.
_POLYNOMIAL, _N_ROUNDS = (3.4445, -4.775, 2.0315), 4
_LARGE = 100_000
_ADAM_STEP = 0.2  # The typical size of a value of Adam's step, in units of `alpha`.


class Muon(chainer.optimizers.Adam):
    """Moves filters and other matrices along their orthogonalised momentum, and all else by Adam.

    A matrix moves `matrix_scale` times as fast as by Adam, and `beta1` is its momentum. With 0 it
    uses Adam. Layers with a bias have 0, since a network's outputs are among those, and those that
    a batch norm follows are not. Orthogonalising takes time, so a matrix of more than 100,000
    values moves only once in `interval` iterations, and then so much further.
    """

    matrix_scale = HyperparameterProxy("matrix_scale")
    interval = HyperparameterProxy("interval")

    def __init__(
        self,
        alpha: float = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.99,
        eps: float = 1e-8,
        weight_decay_rate: float = 0,
        matrix_scale: float = 3,
        interval: int = 2,
    ) -> None:
        super().__init__(alpha, beta1, beta2, eps, weight_decay_rate=weight_decay_rate)
        self.matrix_scale, self.interval = matrix_scale, interval

    def setup(self, link: chainer.Link) -> Self:
        super().setup(link)
        for layer in link.links():
            if isinstance(getattr(layer, "b", None), Parameter) and hasattr(layer, "W"):
                layer.W.update_rule.hyperparam.matrix_scale = 0
        return self

    def create_update_rule(self) -> "MuonRule":
        return MuonRule(self.hyperparam)


class MuonRule(AdamRule):
    def takes_as_matrix(self, param: Parameter) -> bool:
        return param.array is not None and param.ndim > 1 and self.hyperparam.matrix_scale > 0

    def interval_of(self, param: Parameter) -> int:
        return max(round(self.hyperparam.interval), 1) if param.size > _LARGE else 1

    def update_core(self, param: Parameter) -> None:
        if not self.takes_as_matrix(param):
            super().update_core(param)
        elif param.grad is not None:
            move_matrices([(self, param)])


def move_matrices(pairs: Sequence[tuple[MuonRule, Parameter]]) -> None:
    """Those with the same shorter side go through the rounds together, which saves launches."""
    device, groups = pairs[0][1].device, collections.defaultdict(list)
    on_cpu = device.xp is np
    for number, (rule, param) in enumerate(sorted(pairs, key=lambda pair: -pair[1].size)):
        # A CPU's threads take turns through the matrices, from the largest down.
        thread = number % available_threads() if on_cpu else 0
        groups[thread, min(len(param), param.size // len(param))].append((rule, param))

    def work(start: int, stop: int) -> None:
        for (thread, _), group in groups.items():
            if start <= thread < stop:
                _move_alike(group)

    with chainer.using_device(device), serial_blas():
        parallel_for(available_threads() if on_cpu else 1, work)


def _move_alike(pairs: Sequence[tuple[MuonRule, Parameter]]) -> None:
    due = [(rule, param, x) for rule, param in pairs if (x := _direction(rule, param)) is not None]
    if not due:
        return
    xp = pairs[0][1].xp
    for (rule, param, x), factor in zip(due, _whitening(xp.stack([x @ x.T for _, _, x in due]))):
        settings, interval = rule.hyperparam, rule.interval_of(param)
        rate = settings.alpha * settings.matrix_scale * _ADAM_STEP * x.shape[1] ** 0.5
        step = (factor * (rate * interval)) @ x
        if settings.weight_decay_rate:
            param.array *= 1 - settings.weight_decay_rate * interval
        param.array -= (step if len(step) == len(param) else step.T).reshape(param.shape)


def _direction(rule: MuonRule, param: Parameter) -> NdArray | None:
    """Updates the momentum. If a step is due, returns its direction as a wide matrix."""
    settings, momentum = rule.hyperparam, rule.state["m"]
    momentum *= settings.beta1
    momentum += param.grad
    if rule.t % (interval := rule.interval_of(param)):
        return None
    x = param.grad + settings.beta1 * momentum if interval == 1 else momentum
    x = x.reshape(len(x), -1)
    return x.T if len(x) > x.shape[1] else x


def _whitening(grams: NdArray) -> NdArray:
    """For each `x @ x.T`, returns a matrix P such that `P @ x` is nearly orthogonal.

    The rounds of Newton and Schulz work on this small square, and not on `x` itself.
    """
    xp, (a, b, c) = chainer.backend.get_array_module(grams), _POLYNOMIAL
    # The first division keeps the squares of tiny values from vanishing.
    scale = abs(grams).max(axis=(1, 2), keepdims=True) + 1e-30
    scale *= xp.sqrt(xp.square(grams / scale).sum(axis=(1, 2), keepdims=True)) + 1e-6
    grams, diagonal = grams / scale, a * xp.eye(grams.shape[1], dtype=grams.dtype)
    steps: list[NdArray] = []
    for _ in range(_N_ROUNDS):
        if steps:
            grams = steps[-1] @ grams @ steps[-1]
        steps.append(c * (grams @ grams) + b * grams + diagonal)
    return functools.reduce(xp.matmul, steps) / xp.sqrt(scale)
