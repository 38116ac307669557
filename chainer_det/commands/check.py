"""Check a config and its data. Trains and downloads nothing."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from chainer_det.commands import shared
from chainer_det.commands.train import add_launch_flags, load_launched

if TYPE_CHECKING:
    from chainer_det.reports.config_check import Checked


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_config(parser)
    shared.add_json(parser)
    parser.add_argument(
        "--preview",
        metavar="DIR",
        type=Path,
        help="draw samples and the learning rate into this folder",
    )
    add_launch_flags(parser)


def run(args: argparse.Namespace) -> None:
    from chainer_det.reports.config_check import check_config

    checked = check_config(load_launched(args), args.preview)
    if args.preview:
        print(f"The pictures are in {args.preview}.")
    if args.json:
        shared.print_json(args, checked.as_json())
    else:
        print(_as_text(checked))


def _as_text(checked: "Checked") -> str:
    splits, tasks, anchors = checked.splits, checked.tasks, checked.anchors
    lines = []
    for name, split in splits.items():
        counted = [task for task in tasks if task in split.counts]
        parts = [part for task in counted for part in task.explain(split.as_json(), name)]
        first = f"images {parts.pop(0)}" if parts else "examples"
        lines.append(f"{name}: {split.n_images} {first}")
        lines += [f"  {p}" if isinstance(p, str) else shared.table(p, "  ") for p in parts]
        for problem in split.problems or ():
            lines.append(f"  warning: {problem.kind}: {problem.count}, such as")
            lines += [f"    {example}" for example in problem.examples]
    if anchors and anchors["unmatched_share"] is not None:
        lines.append(
            f"anchors: {anchors['unmatched_share']:.1%} of training boxes have none with an IoU "
            "of 0.5 or more."
        )
    if anchors:
        lines += [f"warning: {text}" for text in (anchors["advice"], anchors["too_dense"]) if text]
    if checked.minutes is not None:
        lines.append(
            f"Training takes about {max(checked.minutes, 1):,.0f} minute(s) on this machine."
        )
    return "\n".join([*lines, "The config and the data can be trained on."])
