"""Train a detector."""

import argparse
import shlex
import shutil
import signal
from pathlib import Path
from typing import Any

from chainer_det.commands import shared
from chainer_det.files import atomic_write
from chainer_det.runtime.world import launched_as


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_config(parser)
    parser.add_argument(
        "--resume",
        metavar="SNAPSHOT",
        help="a snapshot, or `latest`: the newest, or a fresh start if there is none",
    )
    flags = shared.add_legacy_flags(parser)
    flags.add_argument("--result_dir", metavar="DIR", type=Path, help="an existing run folder")


def run(args: argparse.Namespace) -> int:
    from chainer_det.build import build_trainer
    from chainer_det.config.legacy.reading import Launch
    from chainer_det.schema import load_for

    flags = (args.gpus, args.gpu, args.communicator, args.result_dir)
    launch = Launch(*flags, launched_as()[1], args.resume == "latest")
    config = load_for(launch, args.config, args.overrides)
    trainer = build_trainer(config, args.resume)
    if config.copies and args.resume and Path(args.resume).is_file() and launched_as()[0] == 0:
        # As chainercmd did: an old config's snapshots may all have one name.
        with (
            atomic_write(Path(f"{args.resume}.bak")) as backup,
            open(args.resume, "rb") as snapshot,
        ):
            shutil.copyfileobj(snapshot, backup)
    stop, speaks = trainer.stop_trigger, launched_as()[0] == 0
    was_finished = stop(trainer)
    if speaks:
        print(_already_finished(trainer) if was_finished else _plan(trainer), flush=True)
    trainer.run(show_loop_exception_msg=False)
    interrupted = not stop.is_finished(trainer)
    if speaks and not was_finished:
        print(_how_to_resume(trainer) if interrupted else _outcome(trainer), flush=True)
    return 128 + stop.signal if interrupted else 0


def _plan(trainer: Any) -> str:
    from chainer_det.training.timeline import Timeline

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


def _already_finished(trainer: Any) -> str:
    return (
        f"This run has already finished, at iteration {trainer.updater.iteration}; there is "
        "nothing to train. To go on, give it a later `stop`."
    )


def _how_to_resume(trainer: Any) -> str:
    n_ranks = launched_as()[1]
    launcher = f"mpiexec -n {n_ranks} " if n_ranks > 1 else ""
    config = shlex.quote(str(Path(trainer.out, "config.yaml")))
    return (
        f"Stopped by {signal.Signals(trainer.stop_trigger.signal).name} and saved at iteration "
        f"{trainer.updater.iteration}. To go on:\n"
        f"  {launcher}chainer-det train {config} --resume latest"
    )


def _outcome(trainer: Any) -> str:
    from chainer_det.training.evaluators import DetectionPictures
    from chainer_det.training.log_report import find_log
    from chainer_det.training.reports import PlotReport
    from chainer_det.training.run_folder import BEST_WEIGHTS, LAST_WEIGHTS

    stop, out, last = trainer.stop_trigger, Path(trainer.out), find_log(trainer).log[-1]
    verb = "Stopped early" if stop.stopped_early else "Finished"
    lines = [
        f"{verb} at iteration {trainer.updater.iteration}, after {trainer.elapsed_time:.0f} s."
    ]
    for name in dict.fromkeys([*(evaluator.name for evaluator in stop.evaluators), "test"]):
        for key, title in (("map", "mAP"), ("accuracy", "accuracy"), ("loss", "loss")):
            if (score := last.get(f"{name}/main/{key}")) is not None:
                lines.append(f"  {name} {title}: {score:.3f}")
    extensions = [entry.extension for entry in trainer._extensions.values()]
    places = [("weights", LAST_WEIGHTS), ("best weights", BEST_WEIGHTS)]
    places += [("plot", e.filename) for e in extensions if isinstance(e, PlotReport)]
    places.append(("pictures of detections", DetectionPictures.FOLDER))
    lines += [f"  {title}: {out / name}" for title, name in places if (out / name).exists()]
    return "\n".join(lines)
