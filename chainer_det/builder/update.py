"""Builds what a training step needs: the loader, the optimizer with its rules, and the updater."""

import contextlib
import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import chainer
import numpy as np

from chainer_det.builder.context import Context
from chainer_det.config.components import Component
from chainer_det.data.loading.loader import Loader
from chainer_det.data.loading.pipeline import Transform, Until
from chainer_det.data.loading.sampling import Sampling
from chainer_det.errors import UserError, errors_at
from chainer_det.models.layers.batch_norm import keeping_statistics
from chainer_det.models.train_chain import converter_of, pipeline_for
from chainer_det.models.weights.npz import read_npz
from chainer_det.runtime.streams import seed_global_generators, stream
from chainer_det.runtime.world import on_main
from chainer_det.schema import Config
from chainer_det.training.snapshots import stock_files
from chainer_det.training.timing.stopping import Stop
from chainer_det.training.timing.timeline import Deadline, Timeline
from chainer_det.training.update.parameters import Rule, apply_rules, hook_name
from chainer_det.training.update.step import supervise
from chainer_det.training.update.updater import StandardUpdater, compute_loss


def build_loader(config: Config, context: Context, stop: Stop, sampling: Sampling | None) -> Loader:
    data, comm = config["data"], context.comm

    def build_step(node: Component) -> Transform | Until:
        step, until = context.build(node), node.get("until")
        if until is None or node.takes("until"):
            return step
        return Until(step, lambda: _last_iteration(stop.timeline(loader.order), until))

    steps = [build_step(node) for node in data.get("augment") or ()]
    pipeline = pipeline_for(context.train_chain, context.datasets["train"], steps, context.tiles)
    batch_size = data["batch_size"] * n_accumulated(config)
    loader = Loader(
        pipeline,
        batch_size,
        config["seed"],
        data["workers"],
        comm.rank,
        comm.size,
        data["shuffle"],
        sampling,
    )
    return loader


def build_rules(config: Config, context: Context) -> dict[str, Rule]:
    return {
        str(config.where("parameters", name)): Rule(**context.build(rule))
        for name, rule in (config.get("parameters") or {}).items()
    }


def build_optimizer(
    config: Config, context: Context, rules: Mapping[str, Rule]
) -> chainer.Optimizer:
    optimizer = context.build(config["optimizer"])
    optimizer.setup(context.train_chain)
    for number, hook in enumerate(context.build(config.get("hooks") or [])):
        optimizer.add_hook(hook, hook_name(hook, number))
    apply_rules(optimizer, context.model, rules)
    return optimizer


def load_optimizer_state(config: Config, context: Context) -> None:
    path = Path(config["optimizer_state"])
    with errors_at(config.where("optimizer_state")):
        if not config.get("weights"):
            raise UserError("needs `weights` too: the model that was saved with it")
        arrays = on_main(context.comm, lambda: read_npz(path))
        stock_files.load_optimizer_state(context.optimizer, arrays, path)


def build_updater(config: Config, context: Context) -> chainer.training.Updater:
    node = config.get("updater")
    if not node:
        wired = ("iterator", "optimizer", "device", "comm", "seed", "precision", "loss_scale")
        return StandardUpdater(**{name: getattr(context, name) for name in wired})
    if not node.built_in and (context.precision != "float32" or context.loss_scale):
        raise UserError(f"{node.place}: precision and loss_scale need the built-in updater")
    updater = context.build(node)
    if not node.built_in:
        supervise(updater, context.comm, context.seed)
    return updater


def n_accumulated(config: Config) -> int:
    node = config.get("updater")
    return node.get("accumulate", 1) if node and node.built_in else 1


def shape_lazy_parameters(config: Config, context: Context, fresh: bool) -> None:
    """Run the chain on one batch if a parameter has no shape yet, so that weights can be loaded."""
    chain = context.train_chain
    assert chain is not None and context.iterator

    def has_lazy_parameters() -> bool:
        return any(param.array is None for param in chain.params())

    if not has_lazy_parameters():
        return
    # Only an updater knows its converter, and the real one needs the finished model.
    trial = build_updater(config, replace(context, optimizer=chainer.optimizers.SGD().setup(chain)))
    converter = getattr(trial, "converter", converter_of(chain))
    batch = context.iterator.batch_after(0)
    # Otherwise, the layers that only training uses can wait for the first update.
    needs_all = not fresh or context.comm.size > 1 or bool(config.get("weights"))
    seed_global_generators(stream(config["seed"], "lazy weights"), on_gpu=chain.xp is not np)
    # A model may work only in training mode. A real fault is raised again below.
    with contextlib.suppress(Exception):
        with chainer.using_config("train", False), chainer.no_backprop_mode():
            compute_loss(chain, converter, batch, chain.device)
        if not (needs_all and has_lazy_parameters()):
            return
    with chainer.using_config("train", True), keeping_statistics(chain):
        compute_loss(chain, converter, batch, chain.device)


def _last_iteration(timeline: Timeline, until: Deadline) -> int:
    return math.ceil(timeline.from_original(timeline.original.iteration_at(*until)))
