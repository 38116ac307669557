"""Chooses the run folder and the snapshot, and loads the snapshot into a trainer."""

import logging
from collections.abc import Sequence
from pathlib import Path

import chainer
from chainer.training import Trainer

from chainer_det.config.tree import differing_values, shown
from chainer_det.errors import UserError, listing
from chainer_det.models.weights.npz import arrays_of
from chainer_det.runs.folder import CONFIG, INFO, JSONObject, RunFolder, read_info
from chainer_det.runs.snapshot_files import Saved, read_latest, read_snapshot
from chainer_det.training.access import HasState, extension_entries, extensions_of
from chainer_det.training.reporting.log_report import LogReport
from chainer_det.training.snapshots import stock_files
from chainer_det.training.snapshots.saving import class_name
from chainer_det.training.snapshots.stock_files import MODEL, OPTIMIZER

LATEST = "latest"

logger = logging.getLogger(__name__)


def open_run(
    out: Path | None, runs: Path, resume: str | Path | None
) -> tuple[RunFolder, Saved | None]:
    """Lock the folder to train in, and read the snapshot to go on from.

    Without `out`, new runs go under `runs`.
    """
    saved = None
    if resume == LATEST and out is None:
        out = max((file.parent for file in runs.glob(f"*/{INFO}")), default=None)
    elif resume not in (None, LATEST):
        path = Path(str(resume))
        saved = read_latest(path) if path.is_dir() else read_snapshot(path)
        if saved is None:
            raise UserError(f"{path} holds no snapshot")
        out = out or saved.path.parent
    run = RunFolder(out) if out else RunFolder.new_under(runs)
    run.lock()
    try:
        return run, _choose_snapshot(run, saved, resume == LATEST)
    except BaseException:
        run.release()
        raise


def _choose_snapshot(run: RunFolder, saved: Saved | None, latest: bool) -> Saved | None:
    has_info = (run.path / INFO).exists()
    if (run.path / CONFIG).exists() and not has_info:
        raise UserError(
            f"out: {run.path} has a {CONFIG} that is not a run's; choose another folder"
        )
    if latest:
        saved = read_latest(run.path)
        if saved is None:
            logger.info(f"There is no snapshot in {run.path}; starting afresh.")
            return None
    if saved and (
        saved.path.parent.samefile(run.path)
        or (has_info and read_info(run.path)["id"] == saved.run_id)
    ):
        run.id = saved.run_id
    elif has_info and run.results():
        raise UserError(
            f"{run.path} already holds a run. Continue it with `--resume latest`, "
            "or set another `out`."
        )
    return saved


def require_compatible(saved: Saved, config: JSONObject, label_names: Sequence[str]) -> None:
    """Refuse another type of model or optimizer, other classes or another task, before building."""
    if not saved.experiment:
        return
    old, old_names = saved.experiment["config"], saved.experiment["label_names"]
    problems = [
        f"{key}.type: {old[key]['type']} -> {config[key]['type']}"
        for key in ("model", "optimizer")
        if old[key]["type"].rpartition(":")[2] != config[key]["type"].rpartition(":")[2]
    ]
    if list(label_names) != old_names:
        problems.append(f"the classes: {listing(old_names, 30)} -> {listing(label_names, 30)}")
    tasks = [own.get("task") or "boxes" for own in (old, config)]
    points = [(own["model"].get("keypoints") or {}).get("names") for own in (old, config)]
    if tasks[0] != tasks[1]:
        problems.append(f"task: {tasks[0]} -> {tasks[1]}")
    elif tasks[0] == "keypoints" and points[0] != points[1]:
        problems.append(f"the keypoints: {shown(points[0])} -> {shown(points[1])}")
    _refuse(saved, problems)


def restore(trainer: Trainer, saved: Saved, config: JSONObject) -> None:
    """Load the snapshot, and say what the config has changed since."""
    is_stock = not saved.experiment
    arrays = stock_files.adapt_snapshot(saved.arrays, trainer) if is_stock else saved.arrays
    changes = {
        key: f"{key}: {shown(old)} -> {shown(new)}"
        for key, (old, new) in differing_values(
            [saved.experiment.get("config", config), config]
        ).items()
    }
    optimizer = trainer.updater.get_optimizer("main")
    ours = {key: array.shape for key, array in arrays_of(optimizer.target).items()}
    theirs = {k.removeprefix(MODEL): a.shape for k, a in arrays.items() if k.startswith(MODEL)}
    if ours != theirs:
        shapes = [
            f"{key} {old or 'absent'} -> {new or 'absent'}"
            for key, (old, new) in differing_values([theirs, ours]).items()
        ]
        edits = [text for key, text in changes.items() if key.startswith(("model.", "train_chain"))]
        _refuse(saved, [*edits, f"the model's shape: {listing(shapes, 3)}"])

    logger.info(f"Resuming from {saved.path} at iteration {saved.iteration}.")
    if changes:
        logger.info("\n  ".join(["The config has changed since:", *changes.values()]))
    state = chainer.serializers.NpzDeserializer(arrays, strict=False)
    trainer.updater.serialize(state["updater"])
    for path, param in optimizer.target.namedparams():
        rule, prefix = param.update_rule, f"{OPTIMIZER}{path[1:]}/"
        stored = {key.removeprefix(prefix) for key in arrays if key.startswith(prefix)} - {"t"}
        if rule.t > 0 and (rule.state is None or (is_stock and stored != set(rule.state))):
            edits = [text for key, text in changes.items() if key.startswith("optimizer.")]
            _refuse(saved, [*edits, "the kind of state that the optimizer keeps"])
    trainer.stop_trigger.serialize(state["stop_trigger"])
    trainer._snapshot_elapsed_time = state("_snapshot_elapsed_time", 0.0)
    trainer.stop_trigger.resume_clock(trainer)
    if not is_stock:
        _restore_extensions(trainer, state, saved.experiment["extensions"])
        return
    stock_files.warn_of_lost_state(arrays)
    for log in extensions_of(trainer, LogReport):
        log.start_from(stock_files.log_entries(arrays))


def _restore_extensions(
    trainer: Trainer, state: chainer.Deserializer, old_classes: dict[str, str]
) -> None:
    """Give each extension the state saved under its name.

    A renamed extension gets the state of a removed one of the same class.
    """
    gone = {
        kind: name for name, kind in old_classes.items() if name not in extension_entries(trainer)
    }
    for name, entry in extension_entries(trainer).items():
        kind = class_name(entry.extension)
        old_name = name if old_classes.get(name) == kind else gone.pop(kind, None)
        for part, folder in (
            (entry.extension, "extensions"),
            (entry.trigger, "extension_triggers"),
        ):
            if old_name and isinstance(part, HasState):
                part.serialize(state[folder][old_name])


def _refuse(saved: Saved, problems: list[str]) -> None:
    if problems:
        raise UserError(
            "\n  ".join([f"cannot resume {saved.path}, because this has changed:", *problems])
            + f"\nTo start a new run from what still fits, use `weights: {saved.path}` and a new "
            "`out` instead of --resume."
        )
