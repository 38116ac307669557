"""Builds a stock Chainer trainer from a config, top to bottom. Every rank runs all of it."""

import contextlib
import functools
import logging
import os
from collections.abc import Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any

from chainer.training import Trainer

from chainer_det.builder.context import Context
from chainer_det.builder.extensions import add_extensions
from chainer_det.builder.model import (
    build_model,
    build_train_chain,
    load_initial_weights,
)
from chainer_det.builder.resolving import Resolved, resolve
from chainer_det.builder.unused_settings import refuse_unused
from chainer_det.builder.update import (
    build_loader,
    build_optimizer,
    build_rules,
    build_updater,
    load_optimizer_state,
    n_accumulated,
    shape_lazy_parameters,
)
from chainer_det.config.paths import expand
from chainer_det.data.loading.loader import require_divisible
from chainer_det.data.splits import Splits, absent_classes
from chainer_det.data.tiles import tiles_from
from chainer_det.errors import listing
from chainer_det.kernels.plug import use_kernels
from chainer_det.models.layers.batch_norm import share_statistics
from chainer_det.models.weights.fitting import assign
from chainer_det.models.weights.npz import arrays_of
from chainer_det.runs.folder import RunFolder, saved_form, sources_to_copy
from chainer_det.runs.snapshot_files import Saved
from chainer_det.runtime.console import tolerating_closed_output
from chainer_det.runtime.failure import guard_job
from chainer_det.runtime.threads import compute_threads
from chainer_det.runtime.world import Communicator, on_main
from chainer_det.schema import Config, checked, is_saved_config
from chainer_det.training.scope import Scope
from chainer_det.training.snapshots import resume as resuming
from chainer_det.training.snapshots.best_values import digests_of_scored_data, forget_outdated
from chainer_det.training.snapshots.preparing import output_templates, prepare_folder
from chainer_det.training.timing.clock import SECONDS, Pace
from chainer_det.training.timing.schedules import rescale_for_batch
from chainer_det.training.timing.stopping import Budget, Stop
from chainer_det.training.update.parameters import Freezer

logger = logging.getLogger(__name__)


def build_trainer(config: Mapping[str, Any], resume: str | Path | None = None) -> Trainer:
    """Return a trainer that is ready to `run()`. `resume` is a snapshot's path, or "latest"."""
    guard_job()
    config = checked(config)
    context = Context.for_config(config)
    comm = context.comm
    require_divisible(config["data"]["batch_size"], comm.size)
    kernels = functools.partial(use_kernels, config["kernels"], compute_threads(comm))
    with contextlib.ExitStack() as on_failure, kernels():
        run, saved = open_run(config, resume, comm)
        on_failure.callback(run.release)
        context.run = run
        resolved = resolve(config, comm, saved)
        config, splits = resolved.config, resolved.splits
        for name, problems in splits.problems.items():
            for problem in problems:
                logger.warning(f"data.{name}: {problem}")
        if absent := absent_classes(splits.datasets.get("valid", ())):
            logger.warning(
                f"data.valid has no example of {listing(absent, 20)}, so the scores, the best "
                "weights and the best threshold take no account of that."
            )
        if saved:
            resuming.require_compatible(saved, saved_form(config), splits.label_names)
        trainer = assemble(resolved, context, saved)
        run.seen = splits.seen
        run.experiment = {
            "config": saved_form(config),
            "label_names": list(splits.label_names),
            "scored_data": digests_of_scored_data(config, splits),
        }
        if saved:
            resuming.restore(trainer, saved, run.experiment["config"])
        if saved and saved.experiment:
            nodes = config.get("extensions") or {}
            forget_outdated(trainer, saved.experiment, run.experiment, nodes)
        if not trainer.stop_trigger(trainer):
            on_main(comm, lambda: _start_run(run, trainer, saved, config, splits))
        if trainer.stop_trigger.has_budget and comm.rank == 0:
            trainer.extend(functools.partial(_save_pace, run=run), "_pace", priority=-90)
        listening = trainer.stop_trigger.request.listening
        lock = on_failure.pop_all()  # From here on, the end of training releases the folder.
        scope = Scope(lambda: lock, kernels, tolerating_closed_output, listening)
        trainer.extend(scope, name="_scope")
    return trainer


def open_run(
    config: Config, resume: str | Path | None, comm: Communicator
) -> tuple[RunFolder, Saved | None]:
    out = Path(expand(config["out"])) if config.get("out") else None
    if out is None and resume == resuming.LATEST and config.file and is_saved_config(config.file):
        out = config.file.parent
    opened: list[RunFolder] = []

    def open_on_main() -> tuple[Path, Saved | None]:
        run, saved = resuming.open_run(out, Path("runs", config.name), resume)
        opened.append(run)
        return run.path, saved

    path, saved = on_main(comm, open_on_main)
    return opened[0] if opened else RunFolder(path), saved


def assemble(
    resolved: Resolved,
    context: Context,
    saved: Saved | None = None,
    download: bool = True,
    is_trial: bool = False,
) -> Trainer:
    """Build the model, the optimizer, the updater and the extensions. This writes no file.

    A trial, which only times steps, keeps its random weights and may have unused settings.
    """
    comm, fresh = context.comm, saved is None and not is_trial
    config, splits = resolved.config, resolved.splits
    context.task, context.tiles = config.get("task"), tiles_from(config.get("tiles"))
    context.finds_threshold = config.get("threshold") == "best"
    context.label_names, context.datasets = splits.label_names, splits.datasets
    context.seed, context.precision = config["seed"], config["precision"]
    context.loss_scale = config.get("loss_scale")
    context.valid_batch_size = config["data"].get("valid_batch_size") or context.valid_batch_size
    model = context.model = build_model(config["model"], context)
    chain = context.train_chain = build_train_chain(config, context)
    batch_size = config["data"]["batch_size"] * n_accumulated(config)
    batch_ratio = Fraction(batch_size, config.get("reference_batch_size") or batch_size)
    stop = _build_stop(config, context)
    if fresh:
        refuse_unused(config, context, stop)
    loader = context.iterator = build_loader(config, context, stop, resolved.sampling)
    stop.order = loader.order
    shape_lazy_parameters(config, context, fresh)
    if fresh:
        on_main(comm, lambda: load_initial_weights(config, resolved.start, context, download))
    if fresh and comm.size > 1:
        assign(chain, on_main(comm, lambda: arrays_of(chain)))
    chain.to_device(context.device)
    share_statistics(chain, comm)
    rules = build_rules(config, context)
    context.optimizer = build_optimizer(config, context, rules)
    if fresh and config.get("optimizer_state"):
        load_optimizer_state(config, context)
    # A trainer creates its folder, and only rank 0 is sure to have the disk that it lies on.
    out = str(context.run.path) if comm.rank == 0 else os.devnull
    trainer = Trainer(build_updater(config, context), stop, out)
    add_extensions(trainer, config.get("extensions") or {}, context)
    freezer = Freezer(chain, model, rules.values())
    trainer.extend(freezer, "_freezer")
    freezer(trainer)
    if batch_ratio != 1:
        rescale_for_batch(trainer, batch_ratio)
    return trainer


def _build_stop(config: Config, context: Context) -> Stop:
    stop, budget = context.build(config["stop"]), None
    if isinstance(stop, list) and stop[1] in SECONDS:
        pace = Pace(**config["pace"]) if config.get("pace") else None
        budget = Budget(stop[0] * SECONDS[stop[1]], context.started, context.datasets, pace)
    return Stop(stop, context.comm, config.get("reference_batch_size"), budget)


def _save_pace(trainer: Trainer, run: RunFolder) -> None:
    """Add to the saved config what the clock decided, so that training from it repeats the run."""
    if (stop := trainer.stop_trigger).is_finished(trainer):
        plans = [[start, float(share), length] for start, share, length in stop.clock.plans[1:]]
        pace = {"seconds": stop.clock.seconds, "plans": plans}
        run.write_config(run.experiment["config"] | {"pace": pace})


def _start_run(
    run: RunFolder, trainer: Trainer, saved: Saved | None, config: Config, splits: Splits
) -> None:
    prepare_folder(run, trainer, saved, sources_to_copy(config))
    category_ids = getattr(splits.datasets["train"], "category_ids", {})
    run.describe(config, category_ids, output_templates(trainer))
