"""Weights from a run folder, a snapshot or an NPZ file."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import chainer

from chainer_det.config.inheritance import load_tree
from chainer_det.config.tree import plain
from chainer_det.errors import UserError
from chainer_det.models.weights import npz
from chainer_det.models.weights.fitting import load_what_fits
from chainer_det.models.weights.layout import WeightLayout
from chainer_det.training.runs.migrate import upgrade_config
from chainer_det.training.runs.run_folder import CONFIG, INFO, LAST_WEIGHTS, read_info
from chainer_det.training.runs.snapshots import read_snapshot

logger = logging.getLogger(__name__)


def read_weights(path: Path) -> tuple[npz.Arrays, Sequence[str] | None]:
    """The arrays and, where the file knows them, the class names."""
    if path.suffix == ".safetensors":
        raise UserError(f"{path}: timm's weights belong in model.pretrained")
    if path.is_dir():
        read_info(path)
        path = path / LAST_WEIGHTS
    metadata = npz.read_metadata(path)
    if "snapshot_format" in metadata:
        saved = read_snapshot(path)
        return saved.arrays, saved.experiment["label_names"]
    npz.require_known_format(path, metadata.get("weights_format", 0), npz.WEIGHTS_FORMAT)
    names = metadata.get("label_names")
    if metadata and names is None and (path.parent / INFO).exists():
        names = read_info(path.parent)["label_names"]
    return npz.read_npz(path), names


def config_beside(weights: str | None) -> dict[str, Any]:
    """The config of the run that wrote `weights`, if they still lie in its folder."""
    if weights:
        for folder in (Path(weights), Path(weights).parent):
            if (folder / INFO).is_file() and (folder / CONFIG).is_file():
                config = plain(load_tree(folder / CONFIG))
                upgrade_config(config, folder / CONFIG, is_saved=True)
                return config
    return {}


def start_from(
    path: Path, model: chainer.Link, layout: WeightLayout, label_names: Sequence[str]
) -> None:
    arrays, their_names = read_weights(path)
    try:
        fit = load_what_fits(model, arrays, layout, their_names, label_names)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    unnamed = "" if their_names else "\n  the file has no class names, so classes go by position"
    logger.info(f"weights: {path}: {fit.describe()}{unnamed}")
