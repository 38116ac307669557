"""Writes `report.html`, which shows how a run trained, where it fails, and what to do next."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import jinja2
import numpy as np

from chainer_det.drawing.curves import Points
from chainer_det.drawing.embedded import Chart, chart
from chainer_det.drawing.masks import palette
from chainer_det.reports import report_pictures
from chainer_det.reports.scored_run import ScoredRun, describe_threshold
from chainer_det.structures.boxes import Array
from chainer_det.structures.threshold import Threshold
from chainer_det.tasks.base import Scores, Table, Task, score_table
from chainer_det.tasks.boxes import Boxes, BoxResults
from chainer_det.tasks.class_masks import CLASS_MASKS
from chainer_det.tasks.shapes import ShapeTask

FILENAME, TRAIN_FILENAME = "report.html", "report_train.html"
MAX_CURVES, MAX_CONFUSED = 20, 40  # How many classes are shown, commonest first.
LEAST_SCORE_SHOWN = 0.05  # The examples of a model without boxes show answers from this score.


def render_report(run: ScoredRun, title: str, log: Sequence[Mapping[str, float]]) -> str:
    """Returns the text of the page. `log` holds the entries of the run's LogReport."""
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    tables = run.tables()
    shapes = next((task for task in run.tasks if isinstance(task, ShapeTask)), None)
    return templates.get_template("report.html.jinja").render(
        title=title,
        facts=run.describe_facts(),
        scores=run.scores,
        chain_values=tables.get(None),
        training_charts=_training_charts(log, run.tasks),
        boxes=run.boxes and _box_sections(run.boxes, run.scores, tables[run.tasks[0]], shapes),
        sections=[_section(run, t, tables.get(t)) for t in run.tasks if not isinstance(t, Boxes)],
    )


def _box_sections(
    boxes: BoxResults, scores: Scores, by_class: Table, shapes: ShapeTask | None
) -> dict[str, object]:
    names = boxes.dataset.label_names
    by_count = np.argsort(-boxes.analysis.n_boxes, kind="stable").tolist()
    labels = [i for i in by_count if names[i] in scores["classes"]]
    misses = boxes.analysis.misses(boxes.threshold)
    return {
        "by_class": by_class,
        "by_size": score_table(
            "size", {"boxes": "boxes", "ap50": "AP50", "ap": "AP"}, scores["sizes"]
        ),
        "errors": score_table("error", {"count": "count", "ap50": "AP50 lost"}, scores["errors"]),
        "best_f1": describe_threshold(boxes.best_f1),
        "limit_notice": boxes.coco.limit_notice,
        "precision_charts": _precision_charts(boxes, labels[:MAX_CURVES]),
        "n_curves": min(len(labels), MAX_CURVES),
        "n_classes": len(labels),
        "confusion": _confusion(boxes.confusion(), names, labels),
        "n_objects": int(boxes.analysis.n_boxes.sum()),
        "causes": Counter(miss.cause for miss in misses),
        "missed": report_pictures.missed_objects(boxes, misses),
        "worst_images": report_pictures.worst_images(boxes, shapes),
        "crops": report_pictures.label_error_crops(boxes),
    }


def _section(run: ScoredRun, task: Task, table: Table | None) -> dict[str, object]:
    """Gathers the part of the page for any task but boxes. Without labels, it has no `table`."""
    assert run.dataset is not None
    colours, confusion = {}, None
    if task == CLASS_MASKS:
        names, scored = run.dataset.mask_names, run.scores.get("mask_classes")
        named = list(zip(names, palette(len(names)).tolist()))[1:]
        colours = {name: f"rgb{tuple(rgb)}" for name, rgb in named if not scored or name in scored}
    if table and (counts := run.results[task].confusion()) is not None:
        names = run.dataset.label_names
        by_count = np.argsort(-counts.sum(axis=1)[: len(names)], kind="stable").tolist()
        confusion = _confusion(counts, names, by_count)
    threshold = run.boxes.threshold if run.boxes else Threshold(LEAST_SCORE_SHOWN)
    examples = {i: found.above(threshold) for i, found in run.examples.items()}
    return {
        "title": task.name.replace("_", " ").capitalize(),
        "table": table,
        "colours": colours,
        "confusion": confusion,
        "pictures": report_pictures.examples(task, run.dataset, examples, bool(table)),
    }


def _confusion(counts: Array, names: Sequence[str], by_count: list[int]) -> dict[str, object]:
    """Keeps the commonest classes, and the last row and column if they count misses."""
    labels, has_nothing = sorted(by_count[:MAX_CONFUSED]), len(counts) > len(names)
    kept = labels + [-1] * has_nothing
    return {
        "names": [names[i] for i in labels],
        "has_nothing": has_nothing,
        "n_classes": len(by_count),
        "counts": counts[np.ix_(kept, kept)].tolist(),
    }


def _training_charts(log: Sequence[Mapping[str, float]], tasks: Sequence[Task]) -> list[Chart]:
    keys = dict.fromkeys(key for entry in log for key in entry)
    scores = {"mAP": ["map", "ap50"], "accuracy, F1": ["accuracy", "f1"]}
    for task in tasks:
        if not any(task.main_score in names for names in scores.values()):
            scores[task.titles[task.main_score]] = list(task.titles)
    groups = {
        "loss": [key for key in keys if "loss" in key and "main/" in key],
        "learning rate": [key for key in keys if key == "lr"],
    }
    for title, names in scores.items():
        groups[title] = [key for key in keys if key.rpartition("main/")[2] in names]
    charts = []
    for title, names in groups.items():
        curves = {n: [(e["iteration"], e[n]) for e in log if e.get(n) is not None] for n in names}
        if curves := {name: points for name, points in curves.items() if points}:
            charts.append(chart(curves, "iteration", title))
    return charts


def _precision_charts(boxes: BoxResults, labels: list[int]) -> list[Chart]:
    analysis, names = boxes.analysis, boxes.dataset.label_names
    by_class, whole = {names[i]: analysis.curve(i) for i in labels}, analysis.curve()
    curves = {
        name: _thinned(c.recall, c.precision) for name, c in by_class.items() if len(c.recall)
    }
    if not curves:
        return []
    measures = {"F1": whole.f1, "precision": whole.precision, "recall": whole.recall}
    by_threshold = {name: _thinned(whole.threshold, values) for name, values in measures.items()}
    return [
        chart(curves, "recall", "precision", unit_square=True),
        chart(by_threshold, "score threshold", "all classes", unit_square=True),
    ]


def _thinned(x: np.ndarray, y: np.ndarray) -> Points:
    """Keeps at most 1,500 points, most densely at the start, where a curve changes fastest."""
    chosen = np.unique(np.geomspace(1, len(x), 1500).astype(int).clip(1, len(x))) - 1
    return list(zip(x[chosen].tolist(), y[chosen].tolist()))
