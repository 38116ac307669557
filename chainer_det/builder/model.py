"""Builds the model and its train chain, and loads the weights that a run starts from."""

import logging
from pathlib import Path

import chainer
import numpy as np

from chainer_det.builder.context import Context
from chainer_det.config.components import Component
from chainer_det.config.tree import copied
from chainer_det.errors import UserError, errors_at
from chainer_det.models.backbones.base import Backbone
from chainer_det.models.detector_model import DetectorModel, tasks_of
from chainer_det.models.weights.fitting import load_what_fits
from chainer_det.models.weights.layout import WeightLayout
from chainer_det.models.weights.npz import is_npz
from chainer_det.registry import FAMILIES, default_chain
from chainer_det.runs.stored_run import StoredRun
from chainer_det.runtime.streams import seed_global_generators, stream
from chainer_det.schema import Config

logger = logging.getLogger(__name__)


def build_model(node: Component, context: Context) -> chainer.Link:
    """Build the model with random weights. `load_initial_weights` may then replace them."""
    seed_global_generators(stream(context.seed, "initial weights"), context.device.xp is not np)
    n_classes = len(context.label_names)
    if node.built_in and node.get("n_fg_class", n_classes) not in (n_classes, "$n_fg_class"):
        raise UserError(
            f"{node.place}: n_fg_class is {node['n_fg_class']}, but the data has {n_classes} "
            "classes; leave it out"
        )
    model = context.build(node, **({"pretrained": None} if node.built_in else {}))
    if not isinstance(model, chainer.Link):
        raise UserError(f"{node.place}: must build a chainer.Link, not a {type(model).__name__}")
    if hasattr(model, "use_preset"):
        model.use_preset("evaluate")
    if not hasattr(model, "lowest_score"):  # A user's model is scored at the threshold it has now.
        model.lowest_score = getattr(model, "score_thresh", None) or 0
    return model


def build_train_chain(config: Config, context: Context) -> chainer.Link:
    model = context.model
    assert model is not None
    node = config.get("train_chain")
    suited = default_chain(type(model))
    for task in tasks_of(model):
        for split, dataset in context.datasets.items():
            task.check(dataset, f"data.{split}")
    if node and suited and _is_of_another_family(node, suited):
        raise UserError(f"{node.place}: {type(model).__name__} needs {suited.__name__}")
    if node:
        chain = context.build(node)
        held = set(map(id, chain.params())) if isinstance(chain, chainer.Link) else set()
        if not held >= set(map(id, model.params())):
            raise UserError(
                f"{config.where('train_chain')}: must be a chainer.Chain that takes `$model` and "
                "registers it within init_scope()"
            )
        return chain
    if suited:
        return suited(model, comm=context.comm)
    raise UserError(
        f"{config.where('model')}: {type(model).__name__} is not a built-in detector, "
        "so the config needs a `train_chain` that computes its loss"
    )


def without_outdated_chain(config: Config) -> Config:
    """Drop an inherited train chain if a later file or an override chose another family."""
    node = config.get("train_chain")
    if not node or not isinstance(target := config["model"].entry.target, type):
        return config
    is_older = (
        config.where("train_chain", "type").origin.layer
        < config.where("model", "type").origin.layer
    )
    if is_older and _is_of_another_family(node, default_chain(target)):
        config = copied(config)
        config["train_chain"] = None
    return config


def _is_of_another_family(node: Component, suited: type | None) -> bool:
    chains = {chain for family in FAMILIES for chain in family.default_chains.values()}
    return suited is not None and node.entry.target in chains - {suited}


def stored_start(config: Config) -> StoredRun | None:
    """Open the run or the NPZ file that a new run starts from, if it starts from one."""
    key, source = (
        ("weights", config["weights"]) if config.get("weights") else ("model", _pretrained(config))
    )
    if key == "model" and not (source and Path(source).is_file() and is_npz(Path(source))):
        return None
    with errors_at(config.where(key)):
        return StoredRun.open(Path(str(source)))


def load_initial_weights(
    config: Config, start: StoredRun | None, context: Context, download: bool
) -> None:
    """Load the config's `weights`, or else a built-in model's `pretrained`.

    `start` is what `stored_start` returned. Without `download`, `pretrained` is only checked.
    """
    model, names, source = context.model, context.label_names, _pretrained(config)
    assert model is not None
    if start and config.get("weights"):
        with errors_at(config.where("weights")):
            arrays, theirs = start.arrays, start.label_names
            with errors_at(start.file):
                fit = load_what_fits(model, arrays, _weight_layout(model), theirs, names)
        unnamed = "" if theirs else "\n  the file has no class names, so classes go by position"
        logger.info(f"weights: {start.file}: {fit.describe()}{unnamed}")
    elif source:
        with errors_at(config.where("model")):
            if download:
                model.load_pretrained(source, names)
            else:
                model.check_pretrained(source)
    elif any(isinstance(link, Backbone) and link.needs_weights for link in model.links()):
        logger.warning("model.pretrained is null, but this backbone cannot learn by itself.")


def _pretrained(config: Config) -> str | None:
    return config["model"].get("pretrained") if config["model"].built_in else None


def _weight_layout(model: chainer.Link) -> WeightLayout:
    if isinstance(model, DetectorModel):
        return model.weight_layout
    return WeightLayout(class_rows=tuple(rows for f in FAMILIES for rows in f.class_rows))
