"""Adds a config's extensions to a trainer, and those that every run has."""

import logging
import sys
from collections.abc import Callable, Mapping, Sized
from typing import Any

import chainer
from chainer.training import Extension, Trainer

from chainer_det.builder.context import Context
from chainer_det.config.components import POSITIONAL, Component, components_in
from chainer_det.data.dataset import Dataset, DetectionDataset
from chainer_det.errors import UserError, errors_at, suggest
from chainer_det.models.detector_model import tasks_of
from chainer_det.runtime.world import Communicator
from chainer_det.schema import Config
from chainer_det.tasks.boxes import BOXES
from chainer_det.tasks.class_masks import CLASS_MASKS
from chainer_det.training.access import TriggerFunction, extension_entries
from chainer_det.training.evaluators.base import Evaluating
from chainer_det.training.evaluators.final_test import FinalTest
from chainer_det.training.evaluators.pictures import DetectionPictures
from chainer_det.training.evaluators.predictions import (
    BestThreshold,
    DetectionEvaluator,
    DetectionVOCEvaluator,
    SemanticSegmentationEvaluator,
)
from chainer_det.training.evaluators.validation_loss import Evaluator
from chainer_det.training.reporting.log_report import LogReport
from chainer_det.training.reporting.reports import PlotReport, PrintReport
from chainer_det.training.snapshots.best_values import watchers_of
from chainer_det.training.snapshots.saving import BestModel, Snapshot
from chainer_det.training.timing.schedules import Schedule
from chainer_det.training.timing.stopping import OrAtEnd
from chainer_det.training.timing.triggers import (
    After,
    DecidedByMain,
    PlannedTrigger,
    Trigger,
    as_trigger,
)
from chainer_det.training.update.adaptive_scaling import AdaptiveScaling
from chainer_det.training.update.averaging import averaged
from chainer_det.training.update.scale_records import ScaleRecords
from chainer_det.training.update.updater import StandardUpdater

logger = logging.getLogger(__name__)


def add_extensions(trainer: Trainer, nodes: Mapping[str, Component], context: Context) -> None:
    comm, added = context.comm, []
    if trainer.stop_trigger.clock:
        trainer.extend(lambda t: t.stop_trigger.read_clock(t), "_clock", priority=sys.maxsize)
    for name, node in nodes.items():
        _require_usable(name, node)
        if _lacks_data(node, context):
            logger.warning(f"{node.place} is left out, because there is no data.valid.")
            continue
        on_all_ranks = node.get("ranks", node.entry.ranks) == "all"
        if on_all_ranks or comm.rank == 0:
            extension = context.build(node)
            if not callable(extension):
                raise UserError(f"{node.place}: an extension must be callable with the trainer")
            keys = {
                key: node[key]
                for key in node.slot.builder_keys
                if key in node and not node.takes(key)
            }
            _extend(trainer, name, extension, context.build(keys), comm if on_all_ranks else None)
            added.append(extension)
            if isinstance(extension, Schedule):
                with errors_at(node.place):
                    extension.attach(context.optimizer)
    scorer = _main_evaluator(added, context.datasets.get("valid"))
    if comm.rank == 0:
        _add_missing(trainer, added, scorer, context)
        if context.finds_threshold and isinstance(scorer, DetectionEvaluator):
            _extend(trainer, "_threshold", BestThreshold(scorer, context.model), {})
    if "test" in context.datasets and "test" not in nodes:
        test = FinalTest(
            scorer or _default_evaluator(context), context.datasets["test"], context.model, comm
        )
        _extend(trainer, "test", test, {})
    _require_reported(trainer, added)


def chain_evaluator(config: Config, context: Context, dataset: Dataset) -> Evaluator:
    """Builds the config's `ScoreEvaluator` or `Evaluator`, or else a plain one, on `dataset`."""
    nodes = list(components_in(config.get("extensions")))
    own = [n for kind in ("ScoreEvaluator", "Evaluator") for n in nodes if n["type"] == kind]
    # Without a trainer, an evaluator cannot ask the updater for its converter.
    converter = (own and own[0].get("converter")) or (config.get("updater") or {}).get("converter")
    options = {"dataset": dataset, "converter": context.build(converter)}
    if own:
        return context.build(own[0], **options)
    return Evaluator(
        train_chain=context.train_chain, comm=context.comm, tiles=context.tiles, **options
    )


def _require_usable(name: str, node: Component) -> None:
    if "/" in name or name == "training" or name.startswith("_"):
        raise UserError(f"{node.place}: choose another name; this one is reserved or has a slash")
    if node.built_in and node.get("ranks", node.entry.ranks) != node.entry.ranks:
        raise UserError(f"{node.place}: {node['type']} always has `ranks: {node.entry.ranks}`")
    kind = node.entry.target
    if isinstance(kind, type) and issubclass(kind, Schedule | LogReport):
        for key in node.keys() & {"after", "call_on"}:
            raise UserError(f"{node.place}: {node['type']} does not take `{key}`")


def _lacks_data(node: Component, context: Context) -> bool:
    wired = "valid" in node.entry.wiring.values() and "dataset" not in node
    asks = "$valid_iterator" in (*node.values(), *node.get(POSITIONAL, ()))
    return (wired or asks) and "valid" not in context.datasets


def _extend(
    trainer: Trainer,
    name: str,
    extension: Extension,
    keys: Mapping[str, Any],
    comm: Communicator | None = None,
) -> None:
    """Adds an extension, with the `keys` that the builder handles, such as `trigger`.

    `comm` is given for an extension that runs on all ranks.
    """
    default: Trigger = getattr(extension, "trigger", (1, "iteration"))
    trigger: TriggerFunction = as_trigger(keys.get("call_on") or keys.get("trigger") or default)
    if comm and not isinstance(trigger, PlannedTrigger):
        trigger = DecidedByMain(trigger, comm)
    if keys.get("after"):
        trigger = After(trigger, keys["after"])
    if isinstance(extension, Snapshot | PlotReport | DetectionPictures | PrintReport):
        trigger = OrAtEnd(trigger, interrupted=isinstance(extension, Snapshot))
    if isinstance(extension, chainer.training.extensions.Evaluator):
        extension.evaluate = _with_average(extension.evaluate, trainer)
    if isinstance(extension, Evaluating | chainer.training.extensions.Evaluator):
        trainer.stop_trigger.evaluators.append(extension)
    first = keys.get("before_training", isinstance(extension, LogReport | PrintReport))
    trainer.extend(extension, name, trigger, keys.get("priority"), call_before_training=first)


def _with_average(
    evaluate: Callable[[], Mapping[str, object]], trainer: Trainer
) -> Callable[[], Mapping[str, object]]:
    def run() -> Mapping[str, object]:
        with averaged(trainer):
            return evaluate()

    return run


def _main_evaluator(added: list[Extension], valid: Sized | None) -> Evaluating | None:
    """Returns the evaluator that picks the best weights: by preference of boxes, then by name."""
    found = [e for e in added if isinstance(e, Evaluating) and e.dataset is valid]
    return min(
        found,
        key=lambda e: (not isinstance(e, DetectionEvaluator), e.name != "validation"),
        default=None,
    )


def _default_evaluator(context: Context) -> Evaluating:
    test, tasks = context.datasets["test"], tasks_of(context.model)
    if tasks == (CLASS_MASKS,):
        return SemanticSegmentationEvaluator(
            test, context.model, context.label_names, context.comm, context.tiles
        )
    if BOXES in tasks and isinstance(test, DetectionDataset):
        return DetectionVOCEvaluator(test, context.model, comm=context.comm, tiles=context.tiles)
    return Evaluator(test, context.train_chain, comm=context.comm, tiles=context.tiles)


def _add_missing(
    trainer: Trainer, added: list[Extension], scorer: Evaluating | None, context: Context
) -> None:
    """Adds what every run has: a log, a last snapshot and, if it is scored, its best weights."""

    def lacks(kind: type) -> bool:
        return not any(isinstance(extension, kind) for extension in added)

    if lacks(LogReport):
        _extend(trainer, "log", LogReport(), {})
    updater = trainer.updater
    if isinstance(updater, StandardUpdater) and isinstance(updater.scaling, AdaptiveScaling):
        _extend(trainer, "_scale_records", ScaleRecords(updater.scaling), {})
    if lacks(Snapshot):
        snapshot = Snapshot(context.run, context.model)
        _extend(trainer, "snapshot", snapshot, {"trigger": (1, "run")})
    if lacks(BestModel) and scorer:
        key = f"{scorer.name}/main/{scorer.main_score}"
        _extend(
            trainer,
            "best",
            BestModel(context.model, key, "auto", context.label_names, context.run),
            {},
        )


def _require_reported(trainer: Trainer, added: list[Extension]) -> None:
    """Refuses a trigger that watches a misspelt key, which would silently never fire."""
    reported = {e.name: e.score_names for e in added if isinstance(e, Evaluating) and e.score_names}
    for watcher in watchers_of(trainer):
        key = watcher.best.key
        source, is_score, name = key.partition("/main/")
        if is_score and source not in extension_entries(trainer):
            raise UserError(
                f"{type(watcher).__name__} watches {key}, but no extension is called {source}"
                f"{suggest(source, reported)}"
            )
        if source in reported and "/" not in name and name not in reported[source]:
            raise UserError(
                f"{type(watcher).__name__} watches {key}, which is not reported"
                f"{suggest(name, reported[source])}"
            )
