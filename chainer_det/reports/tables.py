"""Scores as rows of text, for the terminal and the report. Each table starts with its heading."""

from collections.abc import Mapping

from chainer_det.errors import listing
from chainer_det.reports.scores import Scores

Table = list[list[str]]


def score_tables(scores: Scores) -> dict[str, Table]:
    """Those that apply of "classes", "sizes", "errors" and "masks"."""
    tables = {}
    if "classes" in scores:
        columns = {"boxes": "boxes", "voc_ap": "VOC AP", "ap50": "AP50", "ap": "AP"}
        whole = scores | (scores["best_f1"] or {}) | {"voc_ap": scores["map"]}
        whole["boxes"] = sum(own["boxes"] for own in scores["classes"].values())
        tables["classes"] = _table(
            "class",
            columns | {"precision": "precision", "recall": "recall"},
            scores["classes"],
            {f"all ({scores['images']} images)": whole},
        )
        del columns["voc_ap"]
        tables["sizes"] = _table("size", columns, scores["sizes"])
        tables["errors"] = _table(
            "error", {"count": "count", "ap50": "AP50 lost"}, scores["errors"]
        )
    if "miou" in scores:
        whole = {"iou": scores["miou"], "accuracy": scores["mean_class_accuracy"]}
        n_pixels = sum(own["pixels"] for own in scores["mask_classes"].values())
        tables["masks"] = _table(
            "mask class",
            {"pixels": "pixels", "iou": "IoU", "accuracy": "accuracy"},
            scores["mask_classes"],
            {
                "mean of classes (mIoU)": whole,
                "all pixels": {"pixels": n_pixels, "accuracy": scores["pixel_accuracy"]},
            },
        )
    return tables


def describe_facts(facts: Scores) -> list[str]:
    """Return sentences on which weights were scored, and on what the scores leave out."""
    sentences = []
    if facts.get("weights"):
        at = "" if facts["iteration"] is None else f", from iteration {facts['iteration']}"
        state = " The run is unfinished." if facts["finished"] is False else ""
        sentences.append(f"Scores of {facts['weights']}{at}.{state}")
    if count := facts.get("seen_images_left_out"):
        sentences.append(f"Left out {count} image(s) that these weights have trained on.")
    if absent := facts.get("classes_without_boxes"):
        sentences.append(f"Not scored, for lack of boxes in this data: {listing(absent, 20)}.")
    return sentences


def describe_threshold(best: Mapping[str, float] | None) -> str:
    if not best:
        return "Nothing was detected."
    return (
        "The best F1 is {f1:.3f}, at a score threshold of {threshold:.2f}: "
        "precision {precision:.3f}, recall {recall:.3f}."
    ).format(**best)


def _table(corner: str, columns: Mapping[str, str], *groups: Mapping[str, Scores]) -> Table:
    rows = [
        [name, *(_cell(own.get(key)) for key in columns)] for g in groups for name, own in g.items()
    ]
    return [[corner, *columns.values()], *rows]


def _cell(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.3f}" if isinstance(value, float) else str(value)
