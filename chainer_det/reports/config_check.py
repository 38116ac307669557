"""Checks a config and its data as training would, without training or downloading anything."""

import math
import tempfile
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import chainer
import numpy as np
from chainer import Link
from chainer.training import Trainer

from chainer_det.builder.context import Context
from chainer_det.builder.estimate import estimate_minutes
from chainer_det.builder.resolving import resolve
from chainer_det.builder.trainer import assemble
from chainer_det.config.components import Component, parameters_of
from chainer_det.data.augment.scene import Scene
from chainer_det.data.dataset import Dataset, DetectionDataset
from chainer_det.data.loading.loader import Loader
from chainer_det.data.tiles import Tiles
from chainer_det.data.validation.problems import Problem
from chainer_det.drawing.boxes import encode_picture
from chainer_det.drawing.curves import plot_curves
from chainer_det.kernels.cpu.boxes import best_overlaps
from chainer_det.kernels.plug import use_kernels
from chainer_det.models.advice import BoxesAtInput, Misfit
from chainer_det.models.detector_model import DetectorModel, tasks_of
from chainer_det.models.train_chain import TrainChain
from chainer_det.outputs import Outputs
from chainer_det.registry import family_of
from chainer_det.runtime.progress import progress
from chainer_det.runtime.streams import stream
from chainer_det.runtime.threads import compute_threads
from chainer_det.runtime.world import Alone
from chainer_det.schema import Config
from chainer_det.structures.boxes import Array, Size, box_areas
from chainer_det.tasks.base import Scores, Task, draw
from chainer_det.tasks.boxes import BOXES
from chainer_det.tasks.class_masks import CLASS_MASKS
from chainer_det.training.timing.schedules import Setting, settings_of
from chainer_det.training.timing.timeline import Timeline
from chainer_det.training.update.optimizer_names import step_size_name

MATCH_IOU = 0.5
MAX_IMAGES_MATCHED = 500
N_PREVIEWS = 12


class FitReport(TypedDict):
    """Says how well the training boxes suit the model."""

    # The share of boxes that no anchor overlaps well, if there are anchors.
    unmatched_share: float | None
    advice: str | None
    too_dense: str | None  # A warning, if an image has more boxes than the model can report.


class SplitReport(NamedTuple):
    n_images: int
    counts: dict[Task, Scores]  # For each task that the split has labels of.
    problems: list[Problem] | None  # None for a user's data that is not looked into.

    def as_json(self) -> Scores:
        report: Scores = {"images": self.n_images}
        for counts in self.counts.values():
            report |= counts
        if self.problems is not None:
            report["problems"] = [vars(problem) for problem in self.problems]
        return report


@dataclass(frozen=True)
class Checked:
    label_names: Sequence[str]
    tasks: Sequence[Task]
    splits: dict[str, SplitReport]
    anchors: FitReport | None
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
    # This uses the CPU, so that a login node can check a config that is meant for GPUs.
    context = Context(Alone(), chainer.get_device("@numpy"))
    with use_kernels("stock", compute_threads(Alone())):
        trainer = assemble(resolved, context, download=False)
    updater = trainer.updater
    chain, loader = updater.get_optimizer("main").target, updater.get_iterator("main")
    loader.batch_after(0)

    tasks = tasks_of(context.model) or (BOXES, CLASS_MASKS)  # A user's chain may learn either.
    described = {
        name: _describe_split(dataset, tasks, splits.problems.get(name, []), splits.label_names)
        for name, dataset in splits.datasets.items()
    }
    anchors = None
    is_detection = isinstance(loader.dataset, DetectionDataset)
    if is_detection and isinstance(chain, TrainChain):
        anchors = _describe_fit(loader.dataset, chain, config["model"], fitted, context.tiles)
    if preview:
        _plot_schedules(trainer, preview, outputs)
        if is_detection:
            _write_previews(loader, tasks, preview, outputs)
        outputs.warn_of_avoided()
    stop, minutes = trainer.stop_trigger, None
    if stop.clock:
        minutes = stop.clock.seconds / 60
    elif stop.is_bounded:
        minutes = estimate_minutes(resolved, Timeline.of(trainer).length * loader.order.batch_size)
    return Checked(splits.label_names, tasks, described, anchors, minutes)


def _describe_split(
    dataset: Dataset, tasks: Sequence[Task], problems: list[Problem], label_names: Sequence[str]
) -> SplitReport:
    """Counts the boxes, the masks, and the labels of the model's other `tasks`."""
    views = {task: task.labelled(dataset, label_names) for task in (BOXES, CLASS_MASKS, *tasks)}
    counts = {task: task.describe(view) for task, view in views.items() if view}
    is_checked = isinstance(dataset, DetectionDataset)
    return SplitReport(len(dataset), counts, problems if is_checked else None)


def _describe_fit(
    dataset: DetectionDataset,
    chain: TrainChain,
    node: Component,
    fitted: Collection[str],
    tiles: Tiles | None,
) -> FitReport:
    """Compares a sample of the training boxes with the model's input and anchors.

    `node` is the config's model, and `fitted` names its settings that `auto` chose.
    """
    indices = np.unique(np.linspace(0, len(dataset) - 1, MAX_IMAGES_MATCHED).astype(int)).tolist()
    by_size, areas = defaultdict(list), []
    for i in indices:
        size, bbox = dataset.record(i).size, dataset.usable_boxes(i)[0]
        if tiles:  # Each box is taken to lie at the centre of a tile.
            size = (min(size[0], tiles.size), min(size[1], tiles.size))
            bbox = bbox + np.tile((size - bbox[:, :2] - bbox[:, 2:]) / 2, 2)
        input_size = chain.encoder.input_size(size)
        by_size[input_size].append(bbox * np.tile(np.divide(input_size, size), 2))
        areas.append(size[0] * size[1])
    at_input = {size: np.vstack(parts).astype(np.float32) for size, parts in by_size.items()}
    bbox, misfits = np.vstack(list(at_input.values())), _count_misfits(at_input, chain)
    share = None if misfits is None else misfits.total() / max(len(bbox), 1)
    misfit = misfits.most_common(1)[0][0] if misfits and share and share > 0.1 else None
    defaults = {name: p.default for name, p in parameters_of(node.entry.target).items()}
    family, advice = family_of(chain.model), None
    if family and len(bbox):
        side, adjustable = math.sqrt(np.median(areas)), defaults.keys() - set(fitted)
        boxes = BoxesAtInput(bbox[:, 2:] - bbox[:, :2], side, misfit, adjustable)
        advice = family.advise((defaults | node) if node.built_in else {}, boxes)
    too_dense = None if tiles else _density_warning(dataset, chain.model, node)
    return {"unmatched_share": share, "advice": advice, "too_dense": too_dense}


def _count_misfits(boxes: Mapping[Size, Array], chain: TrainChain) -> Counter[Misfit] | None:
    """Counts the boxes, given by input size, that fit no anchor. Returns None without anchors."""
    misfits = Counter[Misfit]()
    for input_size, bbox in progress(boxes.items(), "Matching anchors"):
        if (anchors := chain.anchors(input_size)) is None:
            return None
        anchors = anchors.astype(np.float32)
        areas = box_areas(bbox[best_overlaps(bbox, anchors)[1] < MATCH_IOU])
        small, large = areas < box_areas(anchors).min(), areas > box_areas(anchors).max()
        misfits["small"] += int(small.sum())
        misfits["large"] += int(large.sum())
        misfits["shape"] += int((~small & ~large).sum())
    return misfits


def _density_warning(dataset: DetectionDataset, model: Link, node: Component) -> str | None:
    limit = model.detection_limit() if isinstance(model, DetectorModel) else None
    most = max(len(dataset.usable_boxes(i)[0]) for i in range(len(dataset)))
    if limit is None or most <= limit:
        return None
    mend = f"model.max_detections={2 * most}" if node.takes("max_detections") else "`tiles`"
    return f"An image has {most} boxes, but the model stops at {limit} detections: set {mend}."


def _write_previews(loader: Loader, tasks: Sequence[Task], folder: Path, outputs: Outputs) -> None:
    """Draws training images with the labels of `tasks`, both as annotated and as augmented."""
    dataset, encoder = loader.dataset, loader.pipeline.encoder
    assert isinstance(dataset, DetectionDataset)
    for i in np.unique(np.linspace(0, len(dataset) - 1, N_PREVIEWS).astype(int)).tolist():
        rng = stream(loader.order.seed, "sample", 0, i)
        scene = Scene.of(loader.pipeline.augmented(i, rng))
        size = encoder.input_size(scene.size) if encoder else scene.size
        for kind, sample in (
            ("raw", tasks[-1].sample(dataset, i)),
            ("augmented", scene.render(size)),
        ):
            path = outputs.claim_free_name(folder / f"{i:06}_{kind}.png")
            picture = draw(tasks, sample.image, sample, dataset.label_names, enlarge=True)
            outputs.write(path, encode_picture(picture, path.suffix), sync=False)


def _plot_schedules(trainer: Trainer, folder: Path, outputs: Outputs) -> None:
    """Writes `lr.png`, and a plot for each other setting that follows a schedule."""
    optimizer, timeline = trainer.updater.get_optimizer("main"), Timeline.of(trainer)
    step_size = step_size_name(optimizer)
    settings = {step_size: Setting(optimizer, step_size)} if step_size else {}
    length = timeline.length if trainer.stop_trigger.is_bounded else 10_000
    iterations = np.unique(np.linspace(0, length - 1, 2000).astype(int)).tolist()
    for name, setting in (settings | settings_of(optimizer)).items():
        name = "lr" if name == step_size else name
        curve = [(t + 1, setting.value(timeline, t)) for t in iterations]
        path = outputs.claim_free_name(folder / f"{name}.png")
        with tempfile.TemporaryDirectory() as scratch:
            plot = Path(scratch, "plot.png")
            plot_curves({name: curve}, "iteration", plot)
            outputs.write(path, plot.read_bytes(), sync=False)
