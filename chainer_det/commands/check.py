"""Check a config and its data. Trains and downloads nothing."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from chainer_det.commands import shared
from chainer_det.commands.train import add_launch_flags, load_launched

if TYPE_CHECKING:
    from chainer_det.reports.data_check import FitReport, SplitReport
    from chainer_det.tasks.base import Task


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
    import chainer

    from chainer_det.builder.context import Context
    from chainer_det.builder.resolving import resolve
    from chainer_det.builder.trainer import assemble
    from chainer_det.data.dataset import DetectionDataset
    from chainer_det.kernels.plug import use_kernels
    from chainer_det.models.detector_model import tasks_of
    from chainer_det.models.train_chain import TrainChain
    from chainer_det.outputs import Outputs
    from chainer_det.reports import data_check
    from chainer_det.runtime.threads import compute_threads
    from chainer_det.runtime.world import Alone
    from chainer_det.tasks.boxes import BOXES
    from chainer_det.tasks.class_masks import CLASS_MASKS

    config = load_launched(args)
    outputs = Outputs("check")
    if args.preview:
        outputs.require_writable(args.preview)
    fitted = [key for key, value in config["model"].items() if value == "auto"]
    resolved = resolve(config, Alone())
    config, splits = resolved.config, resolved.splits
    # On the CPU, so that a login node can check a config that is meant for GPUs.
    context = Context(Alone(), chainer.get_device("@numpy"))
    with use_kernels("stock", compute_threads(Alone())):
        trainer = assemble(resolved, context, download=False)
    updater = trainer.updater
    chain, loader = updater.get_optimizer("main").target, updater.get_iterator("main")
    loader.batch_after(0)

    tasks = tasks_of(context.model) or (BOXES, CLASS_MASKS)  # A user's chain may learn either.
    described = {
        name: data_check.describe_split(
            dataset, tasks, splits.problems.get(name, []), splits.label_names
        )
        for name, dataset in splits.datasets.items()
    }
    anchors = None
    is_detection = isinstance(loader.dataset, DetectionDataset)
    if is_detection and isinstance(chain, TrainChain):
        anchors = data_check.describe_fit(
            loader.dataset, chain, config["model"], fitted, context.tiles
        )
    if args.preview:
        data_check.plot_schedules(trainer, args.preview, outputs)
        if is_detection:
            data_check.write_previews(loader, tasks, args.preview, outputs)
        outputs.warn_of_avoided()
        print(f"The pictures are in {args.preview}.")
    if args.json:
        report: dict[str, object] = {"classes": list(splits.label_names), "valid": None}
        report |= {name: split.as_json() for name, split in described.items()}
        shared.print_json(args, {**report, "anchors": anchors} if anchors else report)
    else:
        print(_as_text(described, tasks, anchors))


def _as_text(
    splits: "dict[str, SplitReport]", tasks: "Sequence[Task]", anchors: "FitReport | None"
) -> str:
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
    return "\n".join([*lines, "The config and the data can be trained on."])
