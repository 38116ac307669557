"""Train a detector."""

import argparse
import filecmp
import itertools
import os
from pathlib import Path
from typing import TYPE_CHECKING

from chainer_det.commands import shared
from chainer_det.files import copy_file
from chainer_det.runtime.console import tolerating_closed_output
from chainer_det.runtime.world import launched_as

if TYPE_CHECKING:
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
    """Load the config, with its overrides and the flags of `add_launch_flags`."""
    from chainer_det.config.legacy.reading import Launch
    from chainer_det.schema import load_for

    flags = (args.gpus, args.gpu, args.communicator, args.result_dir)
    return load_for(Launch(*flags, launched_as()[1], latest), args.config, args.overrides)


def run(args: argparse.Namespace) -> int:
    from chainer_det.builder.trainer import build_trainer
    from chainer_det.training.reporting.summary import run_and_report

    with tolerating_closed_output():
        config = load_launched(args, args.resume == "latest")
        trainer = build_trainer(config, args.resume)
        if config.copies and args.resume and Path(args.resume).is_file() and launched_as()[0] == 0:
            _back_up(args.resume)
        stopped_by = run_and_report(trainer)
    return 128 + stopped_by if stopped_by else 0


def _back_up(snapshot: str) -> None:
    """Copy the snapshot as chainercmd did, since an old config may give all snapshots one name."""
    for number in itertools.count(1):
        backup = Path(f"{snapshot}.bak" if number == 1 else f"{snapshot}.{number}.bak")
        if not os.path.lexists(backup):
            copy_file(Path(snapshot), backup)
            return
        if backup.is_file() and filecmp.cmp(backup, snapshot, shallow=False):
            return
