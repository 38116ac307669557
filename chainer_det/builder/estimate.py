"""Estimates how long a run will take on this machine, by timing a few of its steps."""

import time
from dataclasses import replace

from chainer_det.builder.context import Context
from chainer_det.builder.resolving import Resolved
from chainer_det.builder.trainer import assemble
from chainer_det.config.tree import copied
from chainer_det.errors import Diverged
from chainer_det.kernels.plug import use_kernels
from chainer_det.runtime.device import select_device
from chainer_det.runtime.threads import compute_threads
from chainer_det.runtime.world import Alone

# A timed step has at most this many images on a CPU, where time is proportional to the batch.
_MOST_IMAGES = 4
_MOST_STEPS, _ENOUGH_SECONDS = 6, 3
_VALIDATION_SHARE = 0.07


def estimate_minutes(resolved: Resolved, n_images: int) -> float | None:
    """Return the minutes for training on `n_images`, or None if they cannot be measured here."""
    config, comm = copied(resolved.config), Alone()
    parts = (config.get(key) for key in ("model", "train_chain", "updater"))
    if config["device"] not in ("auto", "cpu") or not all(p.built_in for p in parts if p):
        return None
    device = select_device(config["device"], comm)
    if device.name == "@numpy":
        config["data"]["batch_size"] = min(config["data"]["batch_size"], _MOST_IMAGES)
    config["data"]["workers"] = 0
    config.update(extensions=None, weights=None, optimizer_state=None, reference_batch_size=None)
    seconds: list[float] = []
    with use_kernels(config["kernels"], compute_threads(comm)):
        trainer = assemble(replace(resolved, config=config), Context(comm, device), is_trial=True)
        # The first step compiles kernels, so it does not count.
        while len(seconds) < _MOST_STEPS and sum(seconds[1:]) < _ENOUGH_SECONDS:
            start = time.perf_counter()
            try:
                with trainer.reporter.scope({}):
                    trainer.updater.update()
            except Diverged:  # Without its pretrained weights, a network may overflow.
                return None
            seconds.append(time.perf_counter() - start)
    per_image = min(seconds[1:]) / trainer.updater.get_iterator("main").order.batch_size
    return (
        n_images * per_image * (1 + _VALIDATION_SHARE * ("valid" in resolved.splits.datasets)) / 60
    )
