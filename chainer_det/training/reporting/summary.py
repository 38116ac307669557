"""Runs a training, and prints its plan before and its outcome after."""

import shlex
import signal
from pathlib import Path

from chainer.training import Trainer

from chainer_det.data.splits import absent_classes
from chainer_det.errors import listing
from chainer_det.models.detector_model import tasks_of
from chainer_det.runs.folder import BEST_WEIGHTS, LAST_WEIGHTS
from chainer_det.runtime.world import launched_as
from chainer_det.tasks.shapes import ShapeTask
from chainer_det.training.access import extension_entries, extensions_of
from chainer_det.training.evaluators.base import Evaluating
from chainer_det.training.evaluators.final_test import FinalTest
from chainer_det.training.evaluators.pictures import DetectionPictures
from chainer_det.training.reporting.log_report import find_log
from chainer_det.training.reporting.reports import PlotReport
from chainer_det.training.snapshots.saving import BestModel
from chainer_det.training.timing.timeline import Timeline
from chainer_det.training.timing.triggers import EarlyStoppingTrigger


def plan(trainer: Trainer) -> str:
    loader, n_ranks = trainer.updater.get_iterator("main"), launched_as()[1]
    device = trainer.updater.get_optimizer("main").target.device
    where = "the CPU" if device.name == "@numpy" else f"GPU {device.device.id}"
    length = (
        f" to iteration {Timeline.of(trainer).length}" if trainer.stop_trigger.is_bounded else ""
    )
    if trainer.stop_trigger.has_budget:
        length = f" for {trainer.stop_trigger.clock.seconds / 60:g} minutes in all,"
    return (
        f"Training{length} on {len(loader.dataset)} images, {loader.order.batch_size} a batch, "
        f"on {where}{f', with {n_ranks} ranks' if n_ranks > 1 else ''}. Run folder: {trainer.out}"
    )


def already_finished(trainer: Trainer) -> str:
    return (
        f"This run has already finished, at iteration {trainer.updater.iteration}; there is "
        f"nothing to train. {_how_to_go_on(trainer)}"
    )


def _how_to_go_on(trainer: Trainer) -> str:
    early = trainer.stop_trigger.trigger
    if not trainer.stop_trigger.is_out_of_patience:
        has_limit = isinstance(early, EarlyStoppingTrigger)
        return f"To go on, give it a later `{'stop.max_trigger' if has_limit else 'stop'}`."
    at_limit = trainer.updater.iteration >= Timeline.of(trainer).length
    return (
        f"It stopped early, because {early.best.key} did not improve in {early.n_without_gain} "
        f"check(s). To go on, resume with stop.patience={early.n_without_gain + early.patience}"
        f"{' and a later stop.max_trigger' if at_limit else ''}, or with a plain `stop`."
    )


def how_to_resume(trainer: Trainer) -> str:
    n_ranks = launched_as()[1]
    launcher = f"mpiexec -n {n_ranks} " if n_ranks > 1 else ""
    config = shlex.quote(str(Path(trainer.out, "config.yaml")))
    return (
        f"Stopped by {signal.Signals(trainer.stop_trigger.signal).name} and saved at iteration "
        f"{trainer.updater.iteration}. To go on:\n"
        f"  {launcher}chainer-det train {config} --resume latest"
    )


def outcome(trainer: Trainer) -> str:
    stop, out, last = trainer.stop_trigger, Path(trainer.out), find_log(trainer).log[-1]
    verb = "Stopped early" if stop.stopped_early else "Finished"
    lines = [
        f"{verb} at iteration {trainer.updater.iteration}, after {trainer.elapsed_time:.0f} s."
    ]
    tasks = tasks_of(getattr(trainer.updater.get_optimizer("main").target, "model", None))
    titles = {
        key: title for t in tasks if isinstance(t, ShapeTask) for key, title in t.titles.items()
    }
    titles = {"map": "mAP", **titles, "miou": "mIoU", "accuracy": "accuracy", "loss": "loss"}
    best = next((e.iteration for e in extensions_of(trainer, BestModel) if e.weights), None)
    for name in dict.fromkeys([*(evaluator.name for evaluator in stop.evaluators), "test"]):
        of_best = f" (best weights, from iteration {best})" if name == "test" and best else ""
        for key, title in titles.items():
            if (score := last.get(f"{name}/main/{key}")) is not None:
                lines.append(f"  {name} {title}: {score:.3f}{of_best}")
    for name, entry in extension_entries(trainer).items():
        if not isinstance(entry.extension, Evaluating | FinalTest):
            continue
        if absent := absent_classes(entry.extension.dataset):
            lines.append(f"  not in the {name} score, for lack of boxes: {listing(absent, 20)}")
    places = [("weights", LAST_WEIGHTS), ("best weights", BEST_WEIGHTS)]
    places += [("plot", e.filename) for e in extensions_of(trainer, PlotReport)]
    places.append(("pictures of detections", DetectionPictures.FOLDER))
    lines += [f"  {title}: {out / name}" for title, name in places if (out / name).exists()]
    if stop.is_out_of_patience:
        lines.append(_how_to_go_on(trainer))
    return "\n".join(lines)


def run_and_report(trainer: Trainer) -> int:
    """Train, and print the outcome. Return the signal that cut the run short, or 0."""
    stop, is_main = trainer.stop_trigger, launched_as()[0] == 0
    was_finished = stop(trainer)
    with stop.request.listening():
        if is_main:
            print(already_finished(trainer) if was_finished else plan(trainer), flush=True)
        trainer.run(show_loop_exception_msg=False)
    interrupted = not stop.is_finished(trainer)
    if is_main and not was_finished:
        print(how_to_resume(trainer) if interrupted else outcome(trainer), flush=True)
    return stop.signal if interrupted else 0
