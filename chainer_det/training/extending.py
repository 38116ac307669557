"""Adds a config's extensions to a trainer, and those that every run has."""

import logging
from collections.abc import Mapping
from typing import Any

import chainer

from chainer_det.config.components import Component, instantiate
from chainer_det.errors import UserError, suggest
from chainer_det.runtime.world import Communicator
from chainer_det.training.evaluators import DetectionEvaluator, DetectionPictures
from chainer_det.training.log_report import LogReport
from chainer_det.training.reports import PlotReport
from chainer_det.training.schedules import Schedule
from chainer_det.training.snapshots import BestModel, Snapshot
from chainer_det.training.stopping import OrAtEnd
from chainer_det.training.triggers import DecidedByMain, PlannedTrigger, as_trigger

logger = logging.getLogger(__name__)


def add_extensions(
    trainer: Any, nodes: Mapping[str, Component], context: Mapping[str, Any]
) -> None:
    comm, added = context["comm"], []
    for name, node in nodes.items():
        if "/" in name or name == "training" or name.startswith("_"):
            raise UserError(
                f"{node.place}: choose another name; this one is reserved or has a slash"
            )
        if node.built_in and node.get("ranks", node.entry.ranks) != node.entry.ranks:
            raise UserError(f"{node.place}: {node['type']} always has `ranks: {node.entry.ranks}`")
        if (
            "valid" in node.entry.wiring.values()
            and "dataset" not in node
            and context["valid"] is None
        ):
            logger.warning(f"{node.place} is left out, because there is no data.valid.")
            continue
        on_all_ranks = node.get("ranks", node.entry.ranks) == "all"
        if on_all_ranks or comm.rank == 0:
            extension = instantiate(node, context)
            if not callable(extension):
                raise UserError(f"{node.place}: an extension must be callable with the trainer")
            trigger = None if node.takes("trigger") else instantiate(node.get("trigger"), context)
            priority = None if node.takes("priority") else node.get("priority")
            _extend(trainer, name, extension, trigger, priority, comm if on_all_ranks else None)
            added.append(extension)
            if isinstance(extension, Schedule):
                _attach(extension, node, context["optimizer"])
    if comm.rank == 0:
        _add_missing(trainer, added, context)
    _require_reported(trainer, added)


def _extend(
    trainer: Any,
    name: str,
    extension: Any,
    trigger: Any = None,
    priority: int | None = None,
    comm: Communicator = None,
) -> None:
    """`comm` is given for an extension that runs on all ranks."""
    trigger = as_trigger(trigger or getattr(extension, "trigger", (1, "iteration")))
    if comm and not isinstance(trigger, PlannedTrigger):
        trigger = DecidedByMain(trigger, comm)
    if isinstance(extension, Snapshot | PlotReport | DetectionPictures):
        trigger = OrAtEnd(trigger, interrupted=isinstance(extension, Snapshot))
    if isinstance(extension, DetectionEvaluator | chainer.training.extensions.Evaluator):
        trainer.stop_trigger.evaluators.append(extension)
    trainer.extend(extension, name, trigger, priority)


def _attach(schedule: Schedule, node: Component, optimizer: Any) -> None:
    try:
        schedule.attach(optimizer)
    except UserError as error:
        raise UserError(f"{node.place}: {error}") from None


def _add_missing(trainer: Any, added: list[Any], context: Mapping[str, Any]) -> None:
    """Every run has a log, a last snapshot and, if it is scored, its best weights."""

    def lacks(kind: type) -> bool:
        return not any(isinstance(extension, kind) for extension in added)

    if lacks(LogReport):
        _extend(trainer, "log", LogReport())
    if lacks(Snapshot):
        _extend(trainer, "snapshot", Snapshot(context["run"], context["model"]), (1, "run"))
    scorers = [extension.name for extension in added if isinstance(extension, DetectionEvaluator)]
    if lacks(BestModel) and scorers:
        key = f"{'validation' if 'validation' in scorers else scorers[0]}/main/map"
        _extend(trainer, "best", BestModel(context["model"], key, "max", context["label_names"]))


def _require_reported(trainer: Any, added: list[Any]) -> None:
    """A trigger that watches a misspelt key would silently never fire."""
    evaluators = {e.name: e for e in added if isinstance(e, DetectionEvaluator)}
    triggers = [trainer.stop_trigger, *(entry.trigger for entry in trainer._extensions.values())]
    for watcher in (*added, *triggers):
        while not hasattr(watcher, "record") and hasattr(watcher, "trigger"):
            watcher = watcher.trigger
        key = getattr(getattr(watcher, "record", None), "key", "")
        source, is_score, name = key.partition("/main/")
        if is_score and source not in trainer._extensions:
            raise UserError(
                f"{type(watcher).__name__} watches {key}, but no extension is called {source}"
                f"{suggest(source, evaluators)}"
            )
        if source in evaluators and "/" not in name and name not in evaluators[source].score_names:
            raise UserError(
                f"{type(watcher).__name__} watches {key}, which is not reported"
                f"{suggest(name, evaluators[source].score_names)}"
            )
