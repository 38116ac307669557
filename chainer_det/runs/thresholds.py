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
from chainer_det.structures.threshold import Threshold

THRESHOLDS = "thresholds.json"
_COMMON, _BY_LABEL = "best_f1_by_weights", "best_f1_of_classes_by_weights"

logger = logging.getLogger(__name__)


def read_threshold(run: Path, weights: Arrays) -> Threshold | None:
    saved = _read(run / THRESHOLDS)
    return saved.get(_digest(weights)) if saved else None


def save_threshold(run: Path, weights: Arrays, threshold: Threshold) -> None:
    _add(run, {_digest(weights): threshold})


def copy_thresholds(source: Path, run: Path) -> None:
    if thresholds := _read(source / THRESHOLDS):
        _add(run, thresholds)


def _add(run: Path, thresholds: dict[str, Threshold]) -> None:
    """Save the thresholds. A failure only warns, since a run on a read-only disk may be scored."""
    try:
        saved = _read(run / THRESHOLDS) | thresholds
        content = {
            FORMAT: THRESHOLDS_FORMAT,
            _COMMON: {digest: own.value for digest, own in saved.items()},
            _BY_LABEL: {digest: own.by_label for digest, own in saved.items() if own.by_label},
        }
        write_text(run / THRESHOLDS, json.dumps(content, indent=2) + "\n")
    except (RunError, UserError) as error:
        logger.warning(f"The best threshold was not saved: {error}")


def _read(path: Path) -> dict[str, Threshold]:
    if not path.exists():
        return {}
    try:
        content = json.loads(read_text(path, 100))
        require_known_format(path, content[FORMAT], THRESHOLDS_FORMAT)
        by_label = content.get(_BY_LABEL, {})
        return {
            digest: Threshold(float(value), tuple(map(float, by_label.get(digest, ()))))
            for digest, value in content[_COMMON].items()
        }
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path}: damaged ({error!r}); delete it, and run `eval`") from error


def _digest(weights: Arrays) -> str:
    digest = hashlib.sha256()
    for name in sorted(weights):
        if weights[name].dtype.kind == "f":
            digest.update(np.ascontiguousarray(weights[name]).data)
    return digest.hexdigest()
