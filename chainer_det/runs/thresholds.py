"""Keeps the score thresholds with the best F1 in a run folder, by the digest of their weights."""

import hashlib
import json
import logging
from pathlib import Path

import numpy as np

from chainer_det.errors import RunError, UserError
from chainer_det.files import read_text, write_text
from chainer_det.models.weights.npz import Arrays
from chainer_det.runs.migrate import FORMAT, THRESHOLDS_FORMAT, require_known_format

THRESHOLDS = "thresholds.json"

logger = logging.getLogger(__name__)


def read_threshold(run: Path, weights: Arrays) -> float | None:
    saved = _read(run / THRESHOLDS)
    return saved.get(_digest(weights)) if saved else None


def save_threshold(run: Path, weights: Arrays, threshold: float) -> None:
    _add(run, {_digest(weights): threshold})


def copy_thresholds(source: Path, run: Path) -> None:
    if thresholds := _read(source / THRESHOLDS):
        _add(run, thresholds)


def _add(run: Path, thresholds: dict[str, float]) -> None:
    """Save the thresholds. A failure only warns, since a run on a read-only disk may be scored."""
    try:
        saved = _read(run / THRESHOLDS) | thresholds
        content = {FORMAT: THRESHOLDS_FORMAT, "best_f1_by_weights": saved}
        write_text(run / THRESHOLDS, json.dumps(content, indent=2) + "\n")
    except (RunError, UserError) as error:
        logger.warning(f"The best threshold was not saved: {error}")


def _read(path: Path) -> dict[str, float]:
    if not path.exists():
        return {}
    try:
        content = json.loads(read_text(path, 100))
        require_known_format(path, content[FORMAT], THRESHOLDS_FORMAT)
        return {digest: float(value) for digest, value in content["best_f1_by_weights"].items()}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path}: damaged ({error!r}); delete it, and run `eval`") from error


def _digest(weights: Arrays) -> str:
    digest = hashlib.sha256()
    for name in sorted(weights):
        if weights[name].dtype.kind == "f":
            digest.update(np.ascontiguousarray(weights[name]).data)
    return digest.hexdigest()
