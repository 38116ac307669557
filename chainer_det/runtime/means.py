"""Averages arrays over the ranks."""

from types import SimpleNamespace
from typing import TYPE_CHECKING, cast

import chainer
import numpy as np
from chainer.backends.cuda import to_cpu
from chainer.types import NdArray

from chainer_det.runtime.world import Communicator

if TYPE_CHECKING:
    from chainermn.communicators.mpi_communicator_base import MpiCommunicatorBase


def average_gradients(chain: chainer.Link, comm: Communicator) -> None:
    """Average the gradients, in one buffer for each dtype. Frozen parameters are left out."""
    if comm.size == 1:
        return
    learning = {
        path: param for path, param in sorted(chain.namedparams(False)) if param.requires_grad
    }
    for param in learning.values():
        # Each rank must send the same arrays, and ChainerMN takes them to be contiguous.
        if param.grad is None:
            param.grad = param.xp.zeros(param.shape, param.dtype)
        elif not param.grad.flags.c_contiguous:
            param.grad = param.grad.copy()
    if chain.xp is not np:  # The communicators for GPUs pack by themselves.
        comm.multi_node_mean_grad(SimpleNamespace(namedparams=learning.items))
        return
    for dtype in dict.fromkeys(param.dtype for param in learning.values()):
        params = [param for param in learning.values() if param.dtype == dtype]
        packed = np.concatenate([param.grad.ravel() for param in params])
        average_on_host(packed, comm)
        for param, part in zip(params, np.split(packed, np.cumsum([p.size for p in params]))):
            param.grad = part.reshape(param.shape)


def average_on_host(array: NdArray, comm: Communicator) -> None:
    """Average `array` in place.

    It goes through the host, since few MPI libraries can read a GPU.
    """
    on_host = to_cpu(array)
    cast("MpiCommunicatorBase", comm)._multi_node_mean(None, on_host)
    if on_host is not array:
        array.set(on_host)
