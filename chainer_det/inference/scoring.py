"""Scores a run on its validation data."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from chainer_det.build import build_data, build_world
from chainer_det.config.checker import check
from chainer_det.config.components import components_in
from chainer_det.config.tree import Origin, Place, Section
from chainer_det.data.dataset import DetectionDataset
from chainer_det.errors import UserError
from chainer_det.inference.detector import open_detector, saved_tree
from chainer_det.inference.results import result_rows
from chainer_det.metrics.coco import coco_scores
from chainer_det.metrics.voc import mean_of_known, voc_average_precision
from chainer_det.registry import SLOTS
from chainer_det.schema import Keys
from chainer_det.training.evaluators import detect_all


@dataclass
class Evaluation:
    scores: dict[str, Any]
    results: Iterable[dict[str, Any]]


def evaluate(run: Path, overrides: Iterable[str], weights: str, split: str) -> Evaluation | None:
    """None on all ranks but the first."""
    tree = saved_tree(run, overrides)
    config = _with_only(split, tree, run)
    comm = build_world(config)["comm"]
    detector = open_detector(run, tree, weights, comm)
    detector.use_preset("evaluate")
    names = detector.label_names
    dataset = build_data(config, comm, names).datasets[split]
    if not isinstance(dataset, DetectionDataset):
        raise UserError(f"data.{split} does not yield (img, bbox, label)")
    detections = detect_all(detector, dataset, comm)
    if comm.rank != 0:
        return None

    truths = [dataset.record(i) for i in range(len(dataset))]
    voc = _voc_settings(config)
    voc_ap = voc_average_precision(truths, detections, len(names), **voc)
    coco = coco_scores(truths, detections, len(names))
    classes = {
        name: {
            "boxes": sum(int((~t.difficult & ~t.crowd & (t.label == i)).sum()) for t in truths),
            "voc_ap": _number(voc_ap[i]),
            "ap50": _number(coco.class_ap50[i]),
            "ap": _number(coco.class_ap[i]),
        }
        for i, name in enumerate(names)
    }
    summary = {key: _number(v) for key, v in {"map": mean_of_known(voc_ap), **coco.summary}.items()}
    ids = dataset.category_ids if len(dataset.category_ids) == len(names) else detector.category_ids
    return Evaluation(
        {"images": len(dataset), **summary, "classes": classes},
        (r for t, d in zip(truths, detections) for r in result_rows(t.id, t.file, d, names, ids)),
    )


def _with_only(split: str, tree: Section, run: Path) -> Any:
    """Check the config without the datasets that are not needed, which may be gone."""
    data = tree["data"]
    if not data.get(split):
        raise UserError(
            f"{run} has no data.{split}; name one, as in 'data.{split}={{type: VOC, root: DIR}}'"
        )
    held_out = isinstance(data[split], dict) and data[split].get("type") == "Holdout"
    needed = {split, "train"} if held_out else {split}
    if "train" not in needed:
        data.put("train", {"type": "Shapes"}, Origin("unused"))  # The key is required.
    for name in {"valid", "test"} - needed:
        data.pop(name, None)
    config = check(tree, Keys, SLOTS, Place("", Origin(str(run))))
    if "train" not in needed:
        del config["data"]["train"]
    return config


def _voc_settings(config: Section) -> dict[str, Any]:
    """Those of the run's own evaluator, so that `map` is the figure in its log."""
    for node in components_in(config.get("extensions")):
        if node["type"] == "DetectionVOCEvaluator":
            return {key: node[key] for key in ("use_07_metric", "iou_thresh") if key in node}
    return {}


def _number(value: float) -> float | None:
    return None if math.isnan(value) else float(value)
