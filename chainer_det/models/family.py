"""Holds all that the rest of the package knows about one kind of model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import chainer

from chainer_det.config.components import Entry
from chainer_det.models.advice import BoxesAtInput
from chainer_det.models.auto import INPUT_SIDES, Settings, TrainingBoxes
from chainer_det.models.weights.layout import ClassRows
from chainer_det.onnx.graph import Graph, Value
from chainer_det.tasks.base import Task


@dataclass(frozen=True, kw_only=True)
class Family:
    name: str
    tasks: tuple[type[Task], ...]  # Each model lists those of them that it has, in its own `tasks`.
    models: Mapping[str, Entry]
    train_chains: Mapping[str, Entry]
    # The chain for each base class of models. A user's subclass of ChainerCV's gets it too.
    default_chains: Mapping[type, type]
    # The arrays with a row for each class. They are also looked for in a user's model.
    class_rows: tuple[ClassRows, ...] = ()
    # Replaces each `auto` in its first argument. Its last holds the settings of the model whose
    # weights must still fit, and is empty if there is none.
    fit_auto: Callable[[Settings, TrainingBoxes, Settings], None] = lambda *_: None
    n_epochs: Callable[[Settings, int], int]  # Says what `stop: auto` is, for this many images.
    # Gives the side of a square as large as the input, or as the largest that `auto` chooses.
    input_side: Callable[[Settings], float] = lambda _: INPUT_SIDES[1]
    # Gives the advice that `check` prints on how the boxes suit the model.
    advise: Callable[[Settings, BoxesAtInput], str | None] = lambda *_: None
    # Builds the graph from an image (3, H, W) to the `onnx_outputs` of the model's tasks.
    onnx_graph: Callable[[Graph, chainer.Link, Value], list[Value]]
    smallest_model: str  # In YAML, for 64-pixel images. The contract test trains it.
