"""Compares runs by their scores, their costs and the config keys that differ."""

import logging
import statistics
import time
from collections.abc import Sequence
from pathlib import Path

from chainer_det.config.tree import differing_values, shown
from chainer_det.data.dataset import DetectionDataset
from chainer_det.errors import listing
from chainer_det.inference.detector import Detector
from chainer_det.inference.loading import saved_tree
from chainer_det.reports.scoring import read_log, score_run
from chainer_det.structures.boxes import Size
from chainer_det.tasks.base import Scores

N_TIMED = 7

_TITLES = {
    "iteration": "weights of iteration",
    "finished": "finished",
    "iterations": "iterations reached",
    "training_seconds": "training time",
    "prediction_seconds": "prediction time",
}

logger = logging.getLogger(__name__)


def compare(
    runs: Sequence[str],
    overrides: Sequence[str],
    weights: str,
    split: str,
    insize: int | Size | None,
) -> tuple[list[Scores], dict[str, str]]:
    """Returns each run's scores, costs and own `config` values, and the headline scores' titles.

    Both are empty except on rank 0.
    """
    settings = differing_values([saved_tree(Path(run), overrides) for run in runs])
    rows, images = [], set()
    titles: dict[str, str] = {}
    for i, run in enumerate(runs):
        scored, detector = score_run(run, overrides, weights, split, insize)
        if scored is None:
            continue
        for task in scored.results:
            titles |= task.titles
        titles |= {key: key for key in scored.chain_values}
        last_entry = (read_log(Path(run)) or [{}])[-1]
        costs = {
            "iterations": last_entry.get("iteration"),
            "training_seconds": last_entry.get("elapsed_time"),
            "prediction_seconds": _prediction_seconds(detector, scored.dataset),
        }
        own = {key: values[i] for key, values in settings.items()}
        rows.append({"run": run, **scored.scores, **scored.facts, **costs, "config": own})
        if scored.dataset is not None:
            images.add(frozenset(scored.dataset.fingerprints()["content"].tolist()))
        if absent := scored.facts["classes_without_boxes"]:
            logger.warning(f"{run}: data.{split} has no boxes of {listing(absent, 20)}.")
    if len(images) > 1 or (rows and any(key.startswith(f"data.{split}") for key in settings)):
        logger.warning(f"data.{split} differs, so these scores are not on the same images.")
    return rows, titles


def comparison_table(runs: Sequence[Scores], score_titles: dict[str, str]) -> list[list[object]]:
    titles = score_titles | _TITLES
    rows = [[title, *(_cell(key, run.get(key)) for run in runs)] for key, title in titles.items()]
    for name in dict.fromkeys(name for run in runs for name in run.get("classes", ())):
        own = (run.get("classes", {}).get(name, {}) for run in runs)
        rows.append([f"AP of {name}", *(scores.get("ap") for scores in own)])
    rows = [row for row in rows if any(value is not None for value in row[1:])]
    for key in runs[0]["config"]:
        texts = (shown(run["config"][key]) for run in runs)
        rows.append([key, *(text if len(text) < 50 else f"...{text[-46:]}" for text in texts)])
    return [["", *(run["run"] for run in runs)], *rows]


def _cell(key: str, value: float | None) -> object:
    if value is not None and key == "prediction_seconds":
        return f"{1000 * value:.1f} ms/image"
    if value is not None and key == "training_seconds":
        minutes, seconds = divmod(round(value), 60)
        return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    return value


def _prediction_seconds(detector: Detector, dataset: DetectionDataset | None) -> float | None:
    """Returns the median time for one decoded image, which leaves out any compiling."""
    if dataset is None:
        return None
    detector.use_preset("visualize")
    seconds = []
    with detector.computing():
        for i in range(N_TIMED):
            pixels = dataset.pixels(i * len(dataset) // N_TIMED)
            start = time.perf_counter()
            detector.require_predictor().detect([pixels])
            seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)
