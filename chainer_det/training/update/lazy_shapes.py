"""Gives lazily shaped parameters their shapes, so that weights can be loaded and shared."""

import contextlib
from collections.abc import Callable

import chainer
import numpy as np

from chainer_det.models.layers.batch_norm import keeping_statistics
from chainer_det.runtime.streams import seed_global_generators, stream


def has_lazy_parameters(chain: chainer.Link) -> bool:
    return any(param.array is None for param in chain.params())


def trace_shapes(
    chain: chainer.Link, forward: Callable[[], object], seed: int, needs_all: bool
) -> None:
    """Run `forward` in test mode, and then in training mode if that failed.

    With `needs_all`, layers that only training uses are shaped too. Otherwise they can wait for
    the first update.
    """
    seed_global_generators(stream(seed, "lazy weights"), on_gpu=chain.xp is not np)
    # A model may work only in training mode. A real fault is raised again below.
    with contextlib.suppress(Exception):
        with chainer.using_config("train", False), chainer.no_backprop_mode():
            forward()
        if not (needs_all and has_lazy_parameters(chain)):
            return
    with chainer.using_config("train", True), keeping_statistics(chain):
        forward()
