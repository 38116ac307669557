"""Scores a run, or a file of detections, on a config's data."""

import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from chainer_det.builder.context import Context
from chainer_det.builder.datasets import build_data
from chainer_det.builder.extensions import chain_evaluator
from chainer_det.builder.model import build_train_chain, without_outdated_chain
from chainer_det.builder.recall import guard_for
from chainer_det.config.components import components_in
from chainer_det.config.tree import Place, Section, copied
from chainer_det.data.dataset import Dataset, DetectionDataset
from chainer_det.data.discovery.nodes import spell_out
from chainer_det.data.separation import SEEN, TRAINED_ON
from chainer_det.data.splits import OTHER_CLASSES, SPLITS, Splits, absent_classes
from chainer_det.errors import UserError
from chainer_det.inference.detector import Detector
from chainer_det.inference.loading import open_detector, run_folder, saved_tree
from chainer_det.inference.onnx_model import OnnxModel, is_export
from chainer_det.models.detector_model import DetectorModel, tasks_of
from chainer_det.models.detr.weights import COCO_IDS
from chainer_det.reports.advice import advise
from chainer_det.reports.reading_results import read_results
from chainer_det.reports.scored_run import ScoredRun
from chainer_det.runs import stored_run
from chainer_det.runs.folder import LAST_WEIGHTS, read_info
from chainer_det.runs.stored_run import StoredRun
from chainer_det.runtime.world import Alone, Communicator
from chainer_det.schema import Config, KeysToScore, checked, load_config
from chainer_det.structures.boxes import Size
from chainer_det.tasks.base import Scores
from chainer_det.tasks.boxes import BOXES, Boxes
from chainer_det.tasks.class_masks import CLASS_MASKS
from chainer_det.tasks.scoring import score_tasks

N_EXAMPLES = 6  # The images whose whole predictions are kept for the report.

logger = logging.getLogger(__name__)


class AbsentSplit(UserError):
    """The config lacks the split that was asked for."""


def score_run(
    source: str | Path,
    overrides: Sequence[str],
    weights: str | Path,
    split: str,
    insize: int | Size | None = None,
) -> tuple[ScoredRun | None, Detector]:
    """Scores a run folder or a config on one split. Only rank 0 gets the scores."""
    source = Path(source)
    tree = saved_tree(source, overrides)
    config = _config_to_score(tree, overrides, split, source)
    context = Context.for_config(config)
    comm = context.comm
    detector = open_detector(source, tree, weights, comm, insize)
    detector.use_preset("evaluate")
    splits = _read_data(config, detector, source, split, comm)
    scored = _score(config, detector, splits.datasets[split], context, split)
    if comm.rank != 0:
        return None, detector
    if scored.boxes:
        is_ready_made, run = _is_ready_made(detector), run_folder(source)
        if is_ready_made or (run and not read_info(run)["label_names"]):
            classes = scored.scores["classes"]
            scored.scores["classes"] = {name: row for name, row in classes.items() if row["boxes"]}
        scored.scores["advice"] = [] if is_ready_made else advise(scored.scores, split)
    scored.facts = _facts(detector.stored, splits, split)
    if file := next(filter(is_export, (source, weights)), None):
        scored.facts |= {"weights": str(file), "iteration": None, "finished": None}
        if not (detector.stored or _is_ready_made(detector)):
            logger.warning(
                f"The run of {file} was not found, so any images that it trained on are scored "
                f"too. To leave them out, give that run, with --weights {file}."
            )
    return scored, detector


def labelled_split(
    source: Path, overrides: Sequence[str], split: str, detector: Detector
) -> DetectionDataset:
    """Returns the images that `eval` would score for this split, with their labels."""
    config = _config_to_score(saved_tree(source, overrides), overrides, split, source)
    dataset = _read_data(config, detector, source, split, Alone()).datasets[split]
    views = (task.labelled(dataset, detector.label_names) for task in detector.tasks)
    view = dataset if isinstance(dataset, DetectionDataset) else next(filter(None, views), None)
    if view is None:
        raise UserError(f"data.{split} does not yield images with labels that this model predicts")
    return view


def _is_ready_made(detector: Detector) -> bool:
    """Tells whether the model has COCO's classes from published weights, as `detr` has."""
    return detector.category_ids == COCO_IDS and not detector.stored


def _read_data(
    config: Config, detector: Detector, source: Path, split: str, comm: Communicator
) -> Splits:
    """Reads the data with the detector's classes, and without the images that it has seen."""
    data, stored, is_ready_made = config["data"], detector.stored, _is_ready_made(detector)
    if is_ready_made or (data["as_is"] and detector.predictor):
        data |= {"as_is": False, "classes": detector.label_names}
    knows_its_rule = isinstance(detector.model, OnnxModel) or (stored and stored.config)
    if knows_its_rule and not run_folder(source):
        rule = vars(detector.image_rule)
        data |= {key: value for key, value in rule.items() if data.get(key) in (None, "auto")}
    guard = guard_for(data, stored, is_own_data=True, trains=False)
    splits = build_data(config, comm, detector.label_names, guard)
    for problem in splits.problems.get(split, ()):
        if problem.kind in (SEEN, TRAINED_ON):
            logger.warning(f"data.{split}: {problem}")
        elif problem.kind == OTHER_CLASSES and is_ready_made:
            mend = "Map a class to one of COCO's with data.rename, as in 'data.rename={van: car}'."
            if len(absent_classes(splits.datasets[split])) == len(detector.label_names):
                raise UserError(f"data.{split} has none of COCO's classes: {problem}\n{mend}")
            logger.warning(f"data.{split}: {problem}\n{mend}")
    return splits


def _score(
    config: Config, detector: Detector, dataset: Dataset, context: Context, split: str
) -> ScoredRun:
    """Scores the model's tasks, and its train chain if the run is validated through that."""
    tasks, is_ours = tasks_of(detector.model), isinstance(dataset, DetectionDataset)
    for task in tasks:
        task.check(dataset, f"data.{split}")
    of_masks = _extension(config, "SemanticSegmentationEvaluator")
    has_own_evaluator = {BOXES, CLASS_MASKS} & set(tasks) and (is_ours or of_masks)
    uses_chain = not (has_own_evaluator or isinstance(detector.model, OnnxModel))
    values = _chain_values(config, detector, dataset, context) if uses_chain else {}
    names = of_masks.get("label_names") or config["data"].get("classes") or ()
    if CLASS_MASKS not in tasks:
        names = detector.label_names
    scored = ScoredRun({})
    try:
        views = (task.labelled(dataset, names) for task in tasks)
        view = dataset if is_ours and tasks else next(filter(None, views), None)
        if isinstance(view, DetectionDataset):
            scored = _score_predictions(config, detector, view, context.comm)
    except UserError as error:
        if not values:
            raise
        logger.warning(f"Only the train chain's values are given: {error}")
    return replace(scored, scores=scored.scores | values, chain_values=values)


def _score_predictions(
    config: Config, detector: Detector, dataset: DetectionDataset, comm: Communicator
) -> ScoredRun:
    boxes = _boxes_as_validated(config)
    tasks = tuple(boxes if task == BOXES else task for task in tasks_of(detector.model))
    shown = {i * len(dataset) // N_EXAMPLES for i in range(N_EXAMPLES)}
    with detector.computing():
        detect = detector.require_predictor().detect
        results, examples = score_tasks(tasks, detect, dataset, comm, shown)
    if comm.rank != 0:
        return ScoredRun({})
    if not isinstance(detector.model, DetectorModel):  # Its `predict` gives either boxes or masks.
        tasks = (boxes,) if examples[0].class_mask is None else (CLASS_MASKS,)
        results = {task: results[task] for task in tasks if task in results}
    if not results:
        raise UserError("the model predicts only masks, and this data has none; set `masks: true`")
    scores: Scores = {"images": len(dataset)}
    for own in results.values():
        scores |= own.scores()
    has_ids = len(dataset.category_ids) == len(dataset.label_names)
    ids = dataset.category_ids if has_ids else detector.category_ids
    return ScoredRun(scores, dataset, tasks, results, examples, category_ids=ids)


def _boxes_as_validated(config: Config) -> Boxes:
    """Takes the settings of the run's VOC evaluator, so that `map` is the figure in its log."""
    node = _extension(config, "DetectionVOCEvaluator")
    return Boxes(**{key: node[key] for key in ("use_07_metric", "iou_thresh") if key in node})


def _extension(config: Config, kind: str) -> Mapping[str, Any]:
    nodes = components_in(config.get("extensions"))
    return next((node for node in nodes if node["type"].endswith(kind)), {})


def keep_threshold(
    scored: ScoredRun, detector: Detector, split: str, overrides: Iterable[str]
) -> bool:
    """Saves the best F1's threshold if it is from a run's own validation data and settings.

    Returns whether it was saved.
    """
    best = scored.scores.get("best_f1")
    is_own = split == "valid" and all(text.startswith("device=") for text in overrides)
    if not (scored.boxes and best and best["f1"] > 0 and is_own):
        return False
    return detector.thresholds.save_best(scored.boxes.threshold)


def score_file(source: str, overrides: Iterable[str], results: Path, split: str) -> ScoredRun:
    """Scores a COCO results file on the data of `source`, a config or a run folder."""
    config, run = load_config(source, overrides), run_folder(Path(source))
    stored = StoredRun.open(run) if run and (run / LAST_WEIGHTS).exists() else None
    _require_split(config["data"], split, source)
    config["data"]["as_is"] = False
    guard = guard_for(config["data"], stored, is_own_data=True, trains=False)
    dataset = build_data(config, Alone(), guard=guard).datasets[split]
    if not isinstance(dataset, DetectionDataset):
        raise UserError(f"data.{split} does not yield (img, bbox, label)")
    reduced = bool(config["data"].get("classes") or config["data"].get("rename"))
    task, found = _boxes_as_validated(config), read_results(results, dataset, reduced)
    boxes = task.results(dataset, [(dataset.record(i), own) for i, own in enumerate(found)])
    scores = {"images": len(dataset), **boxes.scores()}
    return ScoredRun(scores | {"advice": advise(scores, split)}, dataset, (task,), {task: boxes})


def read_log(source: Path) -> list[dict[str, Any]]:
    """Returns the entries of a run's log. A config, or a run without a log, gives none."""
    return stored_run.read_log(run) if (run := run_folder(source)) else []


def _facts(stored: StoredRun | None, splits: Splits, split: str) -> Scores:
    """Says which weights were scored, and what the scores leave out."""
    left_out = (found.count for found in splits.problems.get(split, ()) if found.kind == SEEN)
    return {
        "weights": stored and str(stored.file),
        "iteration": stored and stored.iteration,
        "finished": stored and stored.is_finished,
        "seen_images_left_out": sum(left_out),
        "classes_without_boxes": absent_classes(splits.datasets[split]),
    }


def _take_new_data_whole(data: Section, overrides: Sequence[str], split: str) -> None:
    """Drops the Holdout if an override brings in other data, since nothing is trained on it."""
    keys = {text.partition("=")[0].strip() for text in overrides}
    node = data.get(split)
    is_holdout = isinstance(node, dict) and node.get("type") == "Holdout"
    is_asked_for = any(key.startswith(f"data.{split}") for key in keys)
    if is_holdout and keys & {"data", "data.path", "data.train"} and not is_asked_for:
        data.put(split, data["train"], data.origins["train"])


def _chain_values(config: Config, detector: Detector, dataset: Dataset, context: Context) -> Scores:
    context.label_names, context.model = detector.label_names, detector.model
    context.tiles = detector.tiles
    context.train_chain = build_train_chain(config, context).to_device(context.device)
    evaluator = chain_evaluator(config, context, dataset)
    with detector.computing():
        return {k: None if math.isnan(v) else v for k, v in evaluator.evaluate().items()}


def _require_split(data: Mapping[str, object], split: str, source: object) -> None:
    if not data.get(split):
        raise AbsentSplit(f"{source} has no data.{split}; name one, as in data.{split}=PATH")


def _config_to_score(tree: Section, overrides: Sequence[str], split: str, source: Path) -> Config:
    """Checks the config without the splits that are not needed, whose files may be gone."""
    tree = copied(tree)
    if tree["data"].get("path"):
        tree["data"] = spell_out(tree["data"], Place().child(tree, "data"))
    data = tree["data"]
    _take_new_data_whole(data, overrides, split)
    _require_split(data, split, source)
    holdouts = {
        n for n in SPLITS if isinstance(data.get(n), dict) and data[n].get("type") == "Holdout"
    }
    # Holdouts are cut from the training data, one after the other.
    needed = {"train", *holdouts} if split in {"train", *holdouts} else {split}
    for name in {*SPLITS} - needed:
        data.pop(name, None)
    return without_outdated_chain(checked(tree, KeysToScore, source))
