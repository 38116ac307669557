"""Freezes batch normalisation, or shares its statistics between ranks.

Freezing rules and ranks also apply to a user's finished model, into which no other link can be
injected. So its links change class in place, which keeps their names and all references to them.
"""

import contextlib
import copy
import functools
import operator
from collections.abc import Iterator
from typing import Any

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
from chainer.types import NdArray

from chainer_det.kernels.fused import can_fuse, fused_layer
from chainer_det.kernels.replay import computed
from chainer_det.runtime.means import average_on_host
from chainer_det.runtime.world import Communicator, multi_node_batch_norm


class FixedStatisticsBatchNorm(L.BatchNormalization):
    """Uses its stored statistics in training too."""

    def forward(self, x: chainer.Variable, **kwargs: bool) -> chainer.Variable:
        with chainer.using_config("train", False):
            return super().forward(x, **kwargs)


def set_trainable(param: chainer.Parameter, trainable: bool) -> None:
    """Freeze or unfreeze a parameter. Backprop skips layers that feed only frozen parameters."""
    param._requires_grad = param.node._requires_grad = trainable


def fix_statistics_of_frozen(model: chainer.Link) -> None:
    """Make each batch norm keep its statistics for as long as its parameters are frozen."""
    for link in model.links():
        kind = vars(link).get("learning_class", type(link))
        if kind is L.BatchNormalization or getattr(kind, "shares_statistics", False):
            params = list(link.params())
            frozen = params and not any(param.requires_grad for param in params)
            link.__class__ = FixedStatisticsBatchNorm if frozen else kind
            if frozen:
                link.learning_class = kind


@contextlib.contextmanager
def keeping_statistics(chain: chainer.Link) -> Iterator[None]:
    """A forward pass within the block leaves the running statistics as they were."""
    kept = [
        (link, name, copy.copy(getattr(link, name)))
        for link in chain.links()
        for name in link._persistent
        if getattr(link, name) is not None
    ]
    # This flag covers the batch norms whose statistics do not exist yet.
    with chainer.using_config("in_recomputing", True):
        yield
    for link, name, value in kept:
        if isinstance(value, chainer.get_array_types()):
            getattr(link, name)[...] = value  # A new array would void every recording.
        else:
            setattr(link, name, value)


def share_statistics(model: chainer.Link, comm: Communicator) -> None:
    """Make every batch norm that is still learning see the global batch."""
    for link in model.links() if comm.size > 1 else ():
        if type(link) is L.BatchNormalization:
            link.__class__ = _shared_batch_norm()
            nccl = type(comm).__name__ == "PureNcclCommunicator"
            link.comm = comm if nccl else _ThroughHost(comm)
            link._communication_backend = "nccl" if nccl else "mpi"


class _ThroughHost:
    """Stands in for the communicator of ChainerMN's batch norm, and keeps GPU memory from MPI."""

    def __init__(self, comm: Communicator) -> None:
        self._comm, self.size = comm, comm.size

    def _multi_node_mean(self, _: None, array: NdArray) -> None:
        average_on_host(array, self._comm)


@functools.cache
def _shared_batch_norm() -> type:
    base: Any = multi_node_batch_norm()

    class SharedBatchNorm(base):
        shares_statistics = True

        def __call__(self, x: chainer.Variable, finetune: bool = False) -> chainer.Variable:
            if x.dtype == np.float16 and self.avg_var.dtype == np.float32:
                x = F.cast(x, np.float32)  # ChainerMN squares it, which could overflow.
            if not chainer.config.train or finetune:
                return super().__call__(x, finetune)
            kept = computed(functools.partial(operator.mul, self.decay), self.avg_var)
            y = super().__call__(x)
            # ChainerMN unbiases the variance by one rank's count, but the global count is right.
            local = x.size // self.avg_var.size
            total = local * self.comm.size
            correction = total / (total - 1) * max(local - 1, 1) / local
            computed(functools.partial(_scale_change, correction), kept, self.avg_var)
            return y

    return SharedBatchNorm


def _scale_change(factor: float, before: NdArray, now: NdArray) -> NdArray:
    now[...] = before + (now - before) * factor
    return now


def normalised_convolution(
    x: chainer.Variable, conv: L.Convolution2D, norm: L.BatchNormalization, relu: bool
) -> chainer.Variable:
    """Apply a `conv` without bias, `norm` and any ReLU. In prediction, they are one pass."""
    if not chainer.config.train and can_fuse(x, conv, norm):
        return fused_layer(x, conv.W, conv, norm, None, relu)
    return F.relu(norm(conv(x))) if relu else norm(conv(x))
