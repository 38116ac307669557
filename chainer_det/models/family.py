"""All that the rest of the package knows about one kind of detector."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import chainer

from chainer_det.config.components import Entry
from chainer_det.models.advice import BoxesAtInput
from chainer_det.models.auto import Settings, TrainingBoxes
from chainer_det.models.weights.layout import ClassRows
from chainer_det.onnx.graph import Graph, Value


@dataclass(frozen=True)
class Family:
    name: str
    models: Mapping[str, Entry]
    train_chains: Mapping[str, Entry]
    # The chain for each base class of models. A user's subclass of ChainerCV's gets it too.
    default_chains: Mapping[type, type]
    class_rows: tuple[ClassRows, ...]  # Also tried on a user's model, which may use these names.
    # Replaces each `auto` among the first settings. The last are those of the model whose weights
    # must still fit, and are empty if there is none.
    fit_auto: Callable[[Settings, TrainingBoxes, Settings], None]
    n_epochs: Callable[[Settings, int], int]  # What `stop: auto` is, for this many images.
    # The side of a square with as many pixels as the input, or as the largest that `auto` chooses.
    input_side: Callable[[Settings], float]
    advise: Callable[[Settings, BoxesAtInput], str | None]  # What `check` says.
    # From an image (3, H, W) to its boxes, labels and scores.
    onnx_graph: Callable[[Graph, chainer.Link, Value], list[Value]]
    smallest_model: str  # In YAML, for 64-pixel images. The contract test trains it.
