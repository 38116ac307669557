"""Defines extensions that report values from inside the model and the optimizer."""

import functools
from collections.abc import Sequence
from types import SimpleNamespace

import chainer
from chainer.training import Extension, Trainer, extensions

from chainer_det.config.kinds import Function
from chainer_det.errors import UserError, suggest
from chainer_det.runs.file_names import literal
from chainer_det.training.update.optimizer_names import attribute_name


def observe_value(
    optimizer: chainer.Optimizer,
    observation_key: str | None = None,
    attr: str | None = None,
    target_func: Function | None = None,
) -> Extension:
    """Reports the optimizer's setting `attr`, or what `target_func(trainer)` returns."""
    if (attr is None) == (target_func is None) or not (attr or observation_key):
        raise ValueError("give either attr, or target_func with an observation_key")
    name = attr and attribute_name(optimizer, attr)
    extension = extensions.observe_value(
        observation_key or attr, (lambda _: getattr(optimizer, name)) if name else target_func
    )
    extension.trigger = (1, "iteration")
    return extension


def observe_lr(optimizer: chainer.Optimizer, observation_key: str = "lr") -> Extension:
    """Reports the step size. The log has it as `lr` even without this."""
    return observe_value(optimizer, observation_key, "lr")


class ParameterStatistics(chainer.training.Extension):
    """Reports Chainer's statistics of weights and gradients, as they are when the trigger fires.

    `links` are dotted paths below the model. By default, the whole model is reported.
    """

    trigger = (1, "epoch")
    priority = chainer.training.PRIORITY_WRITER

    def __init__(
        self,
        model: chainer.Link,
        links: Sequence[str] = (),
        report_params: bool = True,
        report_grads: bool = True,
        prefix: str | None = None,
        skip_nan_params: bool = False,
    ) -> None:
        found = [_link_at(model, path) for path in links] or [model]
        # Chainer's extension fails on frozen parameters, and a resume loses its running means.
        with_grads = [
            SimpleNamespace(name=link.name, namedparams=functools.partial(_with_grads, link))
            for link in found
        ]
        options = (prefix, lambda _: True, skip_nan_params)
        self._parts = [
            extensions.ParameterStatistics(found, "default", report_params, False, *options),
            extensions.ParameterStatistics(with_grads, "default", False, report_grads, *options),
        ]

    def __call__(self, trainer: Trainer) -> None:
        for part in self._parts:
            part(trainer)


class DumpGraph(extensions.DumpGraph):
    """Writes the first iteration's computational graph for Graphviz."""

    def __init__(self, root_name: str = "main/loss", filename: str = "cg.dot") -> None:
        super().__init__(root_name, filename)
        self.output_templates = [literal(filename)]

    def __call__(self, trainer: Trainer) -> None:
        if self._root_name not in trainer.observation:
            hint = suggest(self._root_name, trainer.observation)
            raise UserError(f"extensions.{self.name}: {self._root_name} is not reported{hint}")
        super().__call__(trainer)

    def finalize(self) -> None:
        if chainer.config.keep_graph_on_report:
            chainer.config.keep_graph_on_report = bool(self._original_flag)


def _with_grads(link: chainer.Link) -> list[tuple[str, chainer.Parameter]]:
    return [(path, p) for path, p in link.namedparams() if p.requires_grad and p.grad is not None]


def _link_at(link: chainer.Link, path: str) -> chainer.Link:
    for name in filter(None, map(str.strip, path.split("."))):
        children = {child.name: child for child in link.children()}
        if name not in children:
            raise ValueError(f"links: {path} is not in the model{suggest(name, children)}")
        link = children[name]
    return link
