"""Train a detector."""

import argparse
import filecmp
import itertools
import os
import shlex
import shutil
import signal
from pathlib import Path
from typing import TYPE_CHECKING

from chainer_det.commands import shared
from chainer_det.errors import listing
from chainer_det.files import atomic_write
from chainer_det.runtime.console import tolerating_closed_output
from chainer_det.runtime.world import launched_as

if TYPE_CHECKING:
    from chainer.training import Trainer

    from chainer_det.schema import Config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_config(parser)
    parser.add_argument(
        "--resume",
        metavar="SNAPSHOT",
        help="a snapshot, or `latest`: the newest, or a fresh start if there is none",
    )
    add_launch_flags(parser)


def add_launch_flags(parser: argparse.ArgumentParser) -> None:
    flags = shared.add_legacy_flags(parser)
    flags.add_argument("--result_dir", metavar="DIR", type=Path, help="an existing run folder")


def load_launched(args: argparse.Namespace, latest: bool = False) -> "Config":
    """The config, with its overrides and the flags of `add_launch_flags`."""
    from chainer_det.config.legacy.reading import Launch
    from chainer_det.schema import load_for

    flags = (args.gpus, args.gpu, args.communicator, args.result_dir)
    return load_for(Launch(*flags, launched_as()[1], latest), args.config, args.overrides)


def run(args: argparse.Namespace) -> int:
    with tolerating_closed_output():
        return _train(args)


def _train(args: argparse.Namespace) -> int:
    from chainer_det.builder.trainer import build_trainer

    config = load_launched(args, args.resume == "latest")
    trainer = build_trainer(config, args.resume)
    stop, is_main = trainer.stop_trigger, launched_as()[0] == 0
    was_finished = stop(trainer)
    with stop.request.listening():
        if config.copies and args.resume and Path(args.resume).is_file() and is_main:
            _back_up(args.resume)
        if is_main:
            print(_already_finished(trainer) if was_finished else _plan(trainer), flush=True)
        trainer.run(show_loop_exception_msg=False)
    interrupted = not stop.is_finished(trainer)
    if is_main and not was_finished:
        print(_how_to_resume(trainer) if interrupted else _outcome(trainer), flush=True)
    return 128 + stop.signal if interrupted else 0


def _back_up(snapshot: str) -> None:
    """As chainercmd did, because an old config's snapshots may all have one name."""
    for number in itertools.count(1):
        backup = Path(f"{snapshot}.bak" if number == 1 else f"{snapshot}.{number}.bak")
        if not os.path.lexists(backup):
            with atomic_write(backup) as copy, open(snapshot, "rb") as source:
                shutil.copyfileobj(source, copy)
            return
        if backup.is_file() and filecmp.cmp(backup, snapshot, shallow=False):
            return


def _plan(trainer: "Trainer") -> str:
    from chainer_det.training.timing.timeline import Timeline

    loader, n_ranks = trainer.updater.get_iterator("main"), launched_as()[1]
    device = trainer.updater.get_optimizer("main").target.device
    where = "the CPU" if device.name == "@numpy" else f"GPU {device.device.id}"
    length = (
        f" to iteration {Timeline.of(trainer).length}" if trainer.stop_trigger.is_bounded else ""
    )
    return (
        f"Training{length} on {len(loader.dataset)} images, {loader.order.batch_size} a batch, "
        f"on {where}{f', with {n_ranks} ranks' if n_ranks > 1 else ''}. Run folder: {trainer.out}"
    )


def _already_finished(trainer: "Trainer") -> str:
    return (
        f"This run has already finished, at iteration {trainer.updater.iteration}; there is "
        f"nothing to train. {_how_to_go_on(trainer)}"
    )


def _how_to_go_on(trainer: "Trainer") -> str:
    from chainer_det.training.timing.timeline import Timeline
    from chainer_det.training.timing.triggers import EarlyStoppingTrigger

    early = trainer.stop_trigger.trigger
    if not (isinstance(early, EarlyStoppingTrigger) and early.exhausted):
        has_limit = isinstance(early, EarlyStoppingTrigger)
        return f"To go on, give it a later `{'stop.max_trigger' if has_limit else 'stop'}`."
    at_limit = trainer.updater.iteration >= Timeline.of(trainer).length
    return (
        f"It stopped early, because {early.best.key} did not improve in {early.n_without_gain} "
        f"check(s). To go on, resume with stop.patience={early.n_without_gain + early.patience}"
        f"{' and a later stop.max_trigger' if at_limit else ''}, or with a plain `stop`."
    )


def _how_to_resume(trainer: "Trainer") -> str:
    n_ranks = launched_as()[1]
    launcher = f"mpiexec -n {n_ranks} " if n_ranks > 1 else ""
    config = shlex.quote(str(Path(trainer.out, "config.yaml")))
    return (
        f"Stopped by {signal.Signals(trainer.stop_trigger.signal).name} and saved at iteration "
        f"{trainer.updater.iteration}. To go on:\n"
        f"  {launcher}chainer-det train {config} --resume latest"
    )


def _outcome(trainer: "Trainer") -> str:
    from chainer_det.data.splits import absent_classes
    from chainer_det.runs.folder import BEST_WEIGHTS, LAST_WEIGHTS
    from chainer_det.training.access import extension_entries, extensions_of
    from chainer_det.training.evaluators.base import Evaluating
    from chainer_det.training.evaluators.final_test import FinalTest
    from chainer_det.training.evaluators.pictures import DetectionPictures
    from chainer_det.training.reporting.log_report import find_log
    from chainer_det.training.reporting.reports import PlotReport
    from chainer_det.training.snapshots.saving import BestModel

    stop, out, last = trainer.stop_trigger, Path(trainer.out), find_log(trainer).log[-1]
    verb = "Stopped early" if stop.stopped_early else "Finished"
    lines = [
        f"{verb} at iteration {trainer.updater.iteration}, after {trainer.elapsed_time:.0f} s."
    ]
    best = next((e.iteration for e in extensions_of(trainer, BestModel) if e.weights), None)
    for name in dict.fromkeys([*(evaluator.name for evaluator in stop.evaluators), "test"]):
        of_best = f" (best weights, from iteration {best})" if name == "test" and best else ""
        for key, title in (("map", "mAP"), ("accuracy", "accuracy"), ("loss", "loss")):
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
    if getattr(stop.trigger, "exhausted", False):
        lines.append(_how_to_go_on(trainer))
    return "\n".join(lines)
