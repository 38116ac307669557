"""Decides for each call of a train chain's method whether to run it, record it or replay it."""

import contextlib
import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import chainer
from chainer import FunctionNode, Parameter, Variable
from chainer.types import NdArray

from chainer_det.kernels import plug
from chainer_det.kernels.half import apply_in_half
from chainer_det.kernels.replay.model_state import ModelState
from chainer_det.kernels.replay.recorder import Recorder, array_of
from chainer_det.kernels.replay.tape import Pass, free_early, leaves, mapped
from chainer_det.runtime.per_thread import PerThread

T = TypeVar("T")
MAX_RECORDINGS = 64  # A recording holds no feature maps, so it is small.
# Chainer's settings that decide which functions a link applies.
_SETTINGS = ("train", "dtype", "in_recomputing", "lazy_grad_sum", "use_cudnn", "use_ideep")

_active: "PerThread[Replayer | None]" = PerThread(None)

logger = logging.getLogger(__name__)


def replayed(method: Callable[..., T], *inputs: Variable | NdArray) -> T:
    """Returns `method(*inputs)`. In a training step, that is replayed once the shapes repeat.

    It is a method of the train chain that only applies Chainer's functions, and returns Variables
    in any tuples, lists or dicts. It must not look at values, and must change nothing. Arrays that
    it makes must be `constant` or `computed`; with any other, it is never replayed.
    """
    replayer = _active.get()
    return replayer.call(method, inputs) if replayer else method(*inputs)


class _Run(NamedTuple):
    """A forward pass that has been computed, in whichever way."""

    tree: Any  # What the method returned, with a `_Place` for each Variable.
    arrays: Sequence[NdArray]
    needs_grad: Sequence[bool]
    # From the gradients of those that need one, to those of the inputs and then the parameters.
    backward: Callable[[Sequence[NdArray]], Sequence[NdArray | None]]


class _Place:
    def __init__(self, index: int) -> None:
        self.index = index


class _Recording(NamedTuple):
    tree: Any
    needs_grad: Sequence[bool]
    constants: list[object]
    forward: Pass
    backward: Pass

    def replay(self, inputs: Sequence[NdArray]) -> _Run:
        values = self.constants.copy()
        arrays = self.forward.run(values, inputs)
        return _Run(self.tree, arrays, self.needs_grad, lambda gys: self.backward.run(values, gys))


class Replayer:
    """Keeps the recordings of one chain. `n_replays` counts the calls that were replayed."""

    def __init__(self, chain: chainer.Link, records: bool = True) -> None:
        self.n_replays = 0
        self._chain, self._records, self._state = chain, records, _state_of(chain)
        # True for a call that was seen once, and False for one that cannot be replayed.
        self._recordings: dict[Hashable, _Recording | bool] = {}
        self._gradients: list[tuple[Parameter, NdArray]] = []

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """For one forward and backward pass. The parameters get their gradients at its end."""
        if self._state.has_changed():
            self._state, self._recordings = _state_of(self._chain), {}
        try:
            with _active.set(self if self._state.is_built_in else None):
                yield
            for param, grad in self._gradients:
                param._set_grad_without_check(grad if param.grad is None else param.grad + grad)
        finally:
            self._gradients = []

    def call(self, method: Callable[..., T], inputs: Sequence[Variable | NdArray]) -> T:
        if id(getattr(method, "__self__", None)) != id(self._chain) or _is_watched():
            return method(*inputs)
        key, arrays = _key(method, inputs), list(map(chainer.as_array, inputs))
        known = self._recordings.pop(key, None)
        self._recordings[key] = self._records if known is None else known
        if len(self._recordings) > MAX_RECORDINGS:
            del self._recordings[next(iter(self._recordings))]
        with _active.set(None), chainer.using_device(self._chain.device):
            if isinstance(known, _Recording):
                self.n_replays += 1
                run = known.replay(arrays)
            else:
                run = self._run(
                    method, inputs, key, Recorder(self._state.arrays) if known else None
                )
        # Whichever way it ran, it is one node of the graph, so gradients add up in the same order.
        sources = [x for x in inputs if getattr(x, "requires_grad", False)]
        node = _Segment(run, len(sources), self._keep_gradients)
        joined = iter(
            plug.apply_directly(node, sources or [Variable(arrays[0], requires_grad=True)])
        )
        outputs = [
            next(joined) if needs else Variable(array, requires_grad=False)
            for array, needs in zip(run.arrays, run.needs_grad)
        ]
        return mapped(run.tree, lambda x: outputs[x.index] if isinstance(x, _Place) else x)

    def _learning(self) -> list[Parameter]:
        return [param for param in self._state.params if param.requires_grad]

    def _keep_gradients(self, grads: Sequence[NdArray | None]) -> None:
        """The outer backward pass may use the same parameters, and would overwrite their `grad`."""
        pairs = zip(self._learning(), grads, strict=True)
        self._gradients += [(param, grad) for param, grad in pairs if grad is not None]

    def _run(
        self, method: Any, inputs: Sequence[Any], key: Hashable, recorder: Recorder | None
    ) -> _Run:
        """Runs the method in Chainer, as a graph of its own."""
        record = recorder.record if recorder else lambda function, _: function()
        # With views, the recorder tells two inputs apart even if they are one array today.
        own = [
            Variable(x.array.view(), requires_grad=x.requires_grad)
            if isinstance(x, Variable)
            else x.view()
            for x in inputs
        ]
        outputs: dict[int, Variable] = {}
        tree = None

        def place(leaf: object) -> object:
            if not isinstance(leaf, Variable):
                return leaf
            outputs[id(leaf)] = leaf
            return _Place(list(outputs).index(id(leaf)))

        def forward() -> list[NdArray]:
            nonlocal tree
            tree = mapped(method(*own), place)
            return [y.array for y in outputs.values()]

        def backward(arrays: Sequence[NdArray]) -> list[NdArray | None]:
            gys = [Variable(gy.view()) for gy in arrays]
            found: list[NdArray | None] = []

            def differentiate() -> list[NdArray | None]:
                ys = [y for y in outputs.values() if y.requires_grad]
                xs = [x for x in own if getattr(x, "requires_grad", False)] + self._learning()
                found.extend(map(array_of, chainer.grad(ys, xs, gys)))
                return found

            record(differentiate, [gy.array for gy in gys])
            outputs.clear()
            if recorder:
                self._recordings[key] = _finish(recorder, tree, needs_grad, method.__name__)
            return found

        reported = dict(_observation())
        record(forward, list(map(chainer.as_array, own)))
        if recorder and any(reported.get(k) is not v for k, v in _observation().items()):
            recorder.refusal = "it reports values"
        needs_grad = [y.requires_grad and y.dtype.kind == "f" for y in outputs.values()]
        run = _Run(tree, [y.array for y in outputs.values()], needs_grad, backward)
        if not any(needs_grad):
            backward([])  # Nothing else would finish the recording.
        return run


class _Segment(FunctionNode):
    """Stands for a whole method in the graph. If no input needs a gradient, it gets a dummy."""

    def __init__(self, run: _Run, n_sources: int, keep: Callable[[Sequence], None]) -> None:
        self._outputs = tuple(y for y, needs in zip(run.arrays, run.needs_grad) if needs)
        self._kinds = [(y.shape, y.dtype) for y in self._outputs]
        self._backward, self._n_sources, self._keep = run.backward, n_sources, keep

    def forward(self, inputs: tuple[NdArray, ...]) -> tuple[NdArray, ...]:
        return self.__dict__.pop("_outputs")

    def backward(
        self, indexes: tuple[int, ...], grads: Sequence[Variable | None]
    ) -> list[Variable | None]:
        xp = next((gy.xp for gy in grads if gy is not None), None)
        if xp is None:
            return [None] * len(indexes)
        # An output that the loss ignores today gets zeros, so that one recording serves all days.
        arrays = [
            xp.zeros(*kind) if gy is None else gy.array for gy, kind in zip(grads, self._kinds)
        ]
        found = self.__dict__.pop("_backward")(arrays)
        self._keep(found[self._n_sources :])
        return [None if gx is None else Variable(gx) for gx in found[: self._n_sources]] or [None]


def _finish(
    recorder: Recorder, tree: object, needs_grad: Sequence[bool], name: str
) -> _Recording | bool:
    refusal = recorder.refusal
    if not all(leaf is None or isinstance(leaf, _Place) for leaf in leaves(tree)):
        refusal = "it returns more than Variables"
    if refusal:
        logger.debug(f"the train chain's `{name}` is not replayed: {refusal}")
        return False
    free_early(recorder.passes)
    return _Recording(tree, needs_grad, recorder.constants, *recorder.passes)


def _state_of(chain: chainer.Link) -> ModelState:
    """Links beside the model may change at every step. Using their arrays prevents a replay."""
    return ModelState(chain, [chain, *chain.model.links()])


def _is_watched() -> bool:
    """Whether something expects Chainer's own graph, or changes it in a way of its own."""
    config = chainer.config
    return bool(
        not (plug.uses_fast_kernels() and config.enable_backprop)
        or plug.is_observed()
        or plug.function_wrapper() not in (None, apply_in_half)
        or chainer._get_link_hooks()
        or config.keep_graph_on_report
        or config.debug
    )


def _key(method: Any, inputs: Sequence[Variable | NdArray]) -> tuple[Any, ...]:
    kinds = ((type(x), x.shape, x.dtype, getattr(x, "requires_grad", None)) for x in inputs)
    settings = (getattr(chainer.config, name) for name in _SETTINGS)
    return method.__func__, plug.function_wrapper(), tuple(kinds), tuple(settings)


def _observation() -> dict[str, object]:
    reporters = chainer.reporter._get_reporters()
    return reporters[-1].observation if reporters else {}
