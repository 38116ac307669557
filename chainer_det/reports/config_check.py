"""Checks a config and its data as training would, without training or downloading anything."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import chainer

from chainer_det.builder.context import Context
from chainer_det.builder.estimate import estimate_minutes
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
from chainer_det.schema import Config
from chainer_det.tasks.base import Task
from chainer_det.tasks.boxes import BOXES
from chainer_det.tasks.class_masks import CLASS_MASKS
from chainer_det.training.timing.timeline import Timeline


@dataclass(frozen=True)
class Checked:
    label_names: Sequence[str]
    tasks: Sequence[Task]
    splits: dict[str, data_check.SplitReport]
    anchors: data_check.FitReport | None
    minutes: float | None  # How long training would take here.

    def as_json(self) -> dict[str, Any]:
        report: dict[str, Any] = {"classes": list(self.label_names), "valid": None}
        report |= {name: split.as_json() for name, split in self.splits.items()}
        return (
            report | ({"anchors": self.anchors} if self.anchors else {}) | {"minutes": self.minutes}
        )


def check_config(config: Config, preview: Path | None = None) -> Checked:
    """Raise what training would raise at its start. `preview` is a folder for pictures."""
    outputs = Outputs("check")
    if preview:
        outputs.require_writable(preview)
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
    if preview:
        data_check.plot_schedules(trainer, preview, outputs)
        if is_detection:
            data_check.write_previews(loader, tasks, preview, outputs)
        outputs.warn_of_avoided()
    stop, minutes = trainer.stop_trigger, None
    if stop.clock:
        minutes = stop.clock.seconds / 60
    elif stop.is_bounded:
        minutes = estimate_minutes(resolved, Timeline.of(trainer).length * loader.order.batch_size)
    return Checked(splits.label_names, tasks, described, anchors, minutes)
