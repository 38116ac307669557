"""Applies the config's `parameters`: rules for hooks, freezing and step sizes."""

import fnmatch
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, TypeVar

import chainer
from chainer.training import Trainer

from chainer_det.config.kinds import InSlot, NonNegative
from chainer_det.errors import UserError, listing, nearest
from chainer_det.models.layers.batch_norm import fix_statistics_of_frozen, set_trainable
from chainer_det.training.timing.timeline import Deadline, Iteration, Span, Timeline
from chainer_det.training.update.optimizer_names import attribute_name

T = TypeVar("T")
Hook = Annotated[Callable[..., None], InSlot("hook")]


@dataclass(frozen=True)
class Rule:
    """`match` holds shell patterns over paths such as `/extractor/conv1_1/W`.

    `settings` replaces the optimizer's own, such as AdamW's `weight_decay_rate`. `freeze` holds
    from `after` to `until`; with `cycle`, those count from the start of each cycle.
    """

    match: str | Sequence[str]
    hooks: Sequence[Hook] | None = None
    freeze: bool | None = None
    lr_scale: NonNegative | None = None
    settings: Mapping[str, float] | None = None
    after: Deadline | None = None
    until: Deadline | None = None
    cycle: Span | None = None
    optional: bool | None = None  # Whether a pattern may match nothing.

    def holds_at(self, timeline: Timeline, iteration: Iteration) -> bool:
        """Return whether `freeze` governs the update that follows `iteration`."""
        start = timeline.start_of_cycle(iteration, *self.cycle) if self.cycle else 0
        return (
            self.after is None or iteration >= timeline.iteration_at(*self.after, since=start)
        ) and (self.until is None or iteration < timeline.iteration_at(*self.until, since=start))

    def matches(self, path: str) -> bool:
        """A link's path matches all under it, and the leading slash may be left out."""
        patterns = [self.match] if isinstance(self.match, str) else self.match
        return any(
            fnmatch.fnmatchcase(spelling, pattern + ending)
            for pattern in patterns
            for spelling in (path, path[1:])
            for ending in ("", "/*")
        )


def named_parameters(chain: chainer.Link, model: chainer.Link) -> dict[str, chainer.Parameter]:
    """Return the parameters by their paths from the model, or else from the train chain."""
    in_model = {id(param): path for path, param in model.namedparams()}
    return {in_model.get(id(param), path): param for path, param in chain.namedparams()}


def apply_rules(
    optimizer: chainer.Optimizer, model: chainer.Link, rules: Mapping[str, Rule]
) -> None:
    """For each of hooks, settings and lr_scale, the last matching rule that sets it wins.

    The keys of `rules` are their places in the config, for error messages.
    """
    params = named_parameters(optimizer.target, model)
    for where, rule in rules.items():
        _check(where, rule, params)
    for path, param in params.items():
        matching = [rule for rule in rules.values() if rule.matches(path)]
        for rule in matching:
            for name, value in (rule.settings or {}).items():
                setattr(param.update_rule.hyperparam, attribute_name(optimizer, name), value)
        for number, hook in enumerate(_last(rule.hooks for rule in matching) or ()):
            param.update_rule.add_hook(hook, hook_name(hook, number))
        scale = _last(rule.lr_scale for rule in matching)
        if scale is not None:
            name = attribute_name(optimizer, "lr")
            param.update_rule.hyperparam = _Scaled(param.update_rule.hyperparam, name, scale)


class Freezer(chainer.training.Extension):
    """Freezes what the rules say for the coming update. The last matching rule that holds wins."""

    priority = chainer.training.PRIORITY_READER - 50

    def __init__(self, chain: chainer.Link, model: chainer.Link, rules: Iterable[Rule]) -> None:
        self._chain, self._params = chain, named_parameters(chain, model)
        self._rules = [rule for rule in rules if rule.freeze is not None]
        self._built_frozen = {
            path
            for path, param in self._params.items()
            if not (param.requires_grad and param.update_rule.enabled)
        }
        self._holding: list[Rule] | None = None

    def initialize(self, trainer: Trainer) -> None:
        self(trainer)

    def __call__(self, trainer: Trainer) -> None:
        timeline, iteration = Timeline.of(trainer), trainer.updater.iteration
        now = timeline.convert(iteration, timeline.original)
        holding = [rule for rule in self._rules if rule.holds_at(timeline.original, now)]
        if holding == self._holding or (iteration and iteration >= timeline.length):
            return
        self._holding = holding
        for path, param in self._params.items():
            freezes = (rule.freeze for rule in holding if rule.matches(path))
            frozen = _last([path in self._built_frozen, *freezes])
            set_trainable(param, not frozen)
            param.update_rule.enabled = not frozen
        if not any(param.requires_grad for param in self._params.values()):
            when = f" at iteration {iteration}" if iteration else ""
            raise UserError(
                f"parameters: every parameter is frozen{when}, so there is nothing to train"
            )
        fix_statistics_of_frozen(self._chain)


def hook_name(hook: Hook, number: int) -> str:
    """Return a numbered name, since Chainer refuses two hooks of one name."""
    return f"{number}:{getattr(hook, 'name', type(hook).__name__)}"


class _Scaled(chainer.optimizer.Hyperparameter):
    """Follows its parent, and so the schedules, with one value multiplied."""

    def __init__(self, parent: chainer.optimizer.Hyperparameter, name: str, scale: float) -> None:
        super().__init__(parent)
        self._scaled = (name, scale)

    def __getattr__(self, name: str) -> float:
        value = super().__getattr__(name)
        return value * self._scaled[1] if name == self._scaled[0] else value


def _last(values: Iterable[T | None]) -> T | None:
    return next((value for value in reversed(list(values)) if value is not None), None)


def _check(where: str, rule: Rule, params: Mapping[str, chainer.Parameter]) -> None:
    for pattern in [rule.match] if isinstance(rule.match, str) else rule.match:
        if not rule.optional and not any(map(Rule(pattern).matches, params)):
            links = {path[: path.rindex("/")] for path in params}
            near = nearest(pattern, [*params, *links])
            hint = f"; did you mean {near}?" if near else f"; paths look like {listing(params, 4)}"
            raise UserError(f"{where}: {pattern!r} matches no parameter{hint}")
    if rule.freeze is None and (rule.after or rule.until or rule.cycle):
        raise UserError(f"{where}: after, until and cycle say when `freeze` holds; set that too")
    if rule.cycle and not (rule.after or rule.until):
        raise UserError(f"{where}: say which part of each cycle is meant, with after or until")
    if "lr" in (rule.settings or ()):
        raise UserError(f"{where}: use lr_scale, which follows the schedule, not settings.lr")
    for hook in rule.hooks or ():
        if not getattr(hook, "call_for_each_param", False):
            raise UserError(
                f"{where}: {type(hook).__name__} acts on the whole model; "
                "list it under the top-level key `hooks`"
            )
