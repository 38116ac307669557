"""`report.html`: how a run trained, where it fails, and what to do next."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import jinja2
import numpy as np

from chainer_det.drawing.curves import Points
from chainer_det.drawing.embedded import Chart, chart
from chainer_det.drawing.masks import palette
from chainer_det.reports import report_pictures
from chainer_det.reports.scores import ScoredBoxes, ScoredRun, Scores
from chainer_det.reports.tables import describe_facts, describe_threshold, score_tables

FILENAME, TRAIN_FILENAME = "report.html", "report_train.html"
MAX_CURVES, MAX_CONFUSED = 20, 40  # How many classes are shown, commonest first.


def render_report(run: ScoredRun, title: str, log: Sequence[Mapping[str, float]]) -> str:
    """The text of the page. `log` holds the entries of the run's LogReport."""
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    return templates.get_template("report.html.jinja").render(
        title=title,
        facts=describe_facts(run.facts),
        scores=run.scores,
        tables=score_tables(run.scores),
        training_charts=_training_charts(log),
        boxes=_box_sections(run.boxes, run.scores) if run.boxes else None,
        masks=_mask_section(run),
    )


def _box_sections(boxes: ScoredBoxes, scores: Scores) -> dict[str, object]:
    names = boxes.dataset.label_names
    by_count = np.argsort(-boxes.analysis.n_boxes, kind="stable").tolist()
    labels = [i for i in by_count if names[i] in scores["classes"]]
    confused = sorted(labels[:MAX_CONFUSED])
    cells = np.ix_([*confused, -1], [*confused, -1])  # The last row and column are "nothing".
    return {
        "n_classes": len(labels),
        "max_curves": MAX_CURVES,
        "max_confused": MAX_CONFUSED,
        "threshold": boxes.threshold,
        "best_f1": describe_threshold(scores["best_f1"]),
        "limit_notice": boxes.limit_notice,
        "precision_charts": _precision_charts(boxes, labels[:MAX_CURVES]),
        "confused_names": [names[i] for i in confused],
        "confusion": boxes.analysis.confusion(boxes.threshold)[cells].tolist(),
        "worst_images": report_pictures.worst_images(boxes),
        "crops": report_pictures.label_error_crops(boxes),
    }


def _mask_section(run: ScoredRun) -> dict[str, object] | None:
    if run.dataset is None or not run.masks:
        return None
    names, scored = run.dataset.mask_names, run.scores.get("mask_classes")
    colours = {
        name: f"rgb{tuple(colour)}"
        for name, colour in list(zip(names, palette(len(names)).tolist()))[1:]
        if scored is None or name in scored
    }
    return {"colours": colours, "pictures": report_pictures.mask_pictures(run.dataset, run.masks)}


def _training_charts(log: Sequence[Mapping[str, float]]) -> list[Chart]:
    keys = dict.fromkeys(key for entry in log for key in entry)
    groups = {
        "loss": [key for key in keys if "loss" in key and "main/" in key],
        "learning rate": [key for key in keys if key == "lr"],
        "mAP": [key for key in keys if key.endswith(("/main/map", "/main/ap50"))],
        "accuracy, F1": [key for key in keys if key.endswith(("main/accuracy", "/main/f1"))],
        "mIoU": [key for key in keys if key.endswith("/main/miou")],
    }
    charts = []
    for title, names in groups.items():
        curves = {n: [(e["iteration"], e[n]) for e in log if e.get(n) is not None] for n in names}
        if curves := {name: points for name, points in curves.items() if points}:
            charts.append(chart(curves, "iteration", title))
    return charts


def _precision_charts(boxes: ScoredBoxes, labels: list[int]) -> list[Chart]:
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
    """At most 1,500 points, dense at the start, where a curve changes fastest."""
    chosen = np.unique(np.geomspace(1, len(x), 1500).astype(int).clip(1, len(x))) - 1
    return list(zip(x[chosen].tolist(), y[chosen].tolist()))
