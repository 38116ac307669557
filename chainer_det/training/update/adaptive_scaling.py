"""Gives each layer its own loss scale, which follows the size of that layer's gradient."""

import contextlib
import copy
import functools
import json
import math
import time
from collections import Counter, defaultdict

import chainer
import numpy as np
from chainer import FunctionNode, Variable
from chainer.types import NdArray

from chainer_det.kernels.half import ChooseScale, half_precision
from chainer_det.kernels.plug import NodeInputs
from chainer_det.runtime.world import Communicator, all_gather
from chainer_det.training.update.loss_scaling import Scaling
from chainer_det.training.update.scale_rule import Statistics, choose_for_layer

INTERVAL = 100
# Rank 0 fills these tables whenever the scales are chosen.
COLUMNS = {
    "loss_scale.csv": "iter,label,key,val",
    "grad_stats.csv": "iter,label,index,size,nonzero,min,max,mean,std,norm",
    "sanity_check.csv": "iter,id,loss_scale,nnz_ls,nnz_fp16,nnz_fp32,nuf_ls,nuf_fp16",
}
Row = tuple[str | float, ...]


class AdaptiveScaling(Scaling):
    """Chooses all scales every `interval` iterations, and after an overflow.

    In such an iteration each rank and each accumulated batch uses its own choice. The lowest is
    then kept on all ranks, so a snapshot holds everything.
    """

    def __init__(
        self, updater: chainer.training.Updater, comm: Communicator, interval: int | None = None
    ) -> None:
        self._updater, self._comm, self._interval = updater, comm, interval or INTERVAL
        self.scales: dict[str, float] = {}
        self._chosen: dict[str, float] = {}  # The scales that this iteration has chosen.
        self._recorded: set[str] = set()
        # `ScaleRecords` takes these after each iteration.
        self.rows: dict[str, list[Row]] = defaultdict(list)
        self.seconds = {"calc_stat": 0.0, "total": 0.0}

    def half_precision(self) -> contextlib.AbstractContextManager[None]:
        chain = self._updater.get_optimizer("main").target
        paths = {id(param.node): path for path, param in chain.namedparams()}
        n_calls = Counter[str]()

        def scaler(node: FunctionNode, inputs: NodeInputs) -> ChooseScale:
            x, W = map(chainer.as_variable, inputs[:2])
            name = _layer_name(W, paths) or node.label
            n_calls[name] += 1
            label = name if n_calls[name] == 1 else f"{name}#{n_calls[name]}"
            if label in self.scales:
                return lambda gradient: self.scales[label]
            return functools.partial(
                self._choose, label, n_calls.total() - 1, copy.copy(node), x, W.array
            )

        return half_precision(scaler)

    def unscale(self, chain: chainer.Link) -> bool:
        for chosen in all_gather(self._comm, self._chosen):
            for label, scale in chosen.items():
                self.scales[label] = min(scale, self.scales.get(label, math.inf))
        self._chosen, self._recorded = {}, set()
        if scales := self.scales.values():
            chainer.report({"loss_scale/min": min(scales), "loss_scale/max": max(scales)})
        message = "gradients overflow under loss_scale=adaptive"
        overflowed = self._overflowed(chain, message, "use precision=float32")
        if overflowed or (self._updater.iteration + 1) % self._interval == 0:
            self.scales = {}
        return not overflowed

    def serialize(self, serializer: chainer.AbstractSerializer) -> None:
        super().serialize(serializer)
        text = json.dumps(self.scales, sort_keys=True).encode()
        if isinstance(serializer, chainer.Serializer):
            serializer("layers", np.frombuffer(text, np.int8))
        elif (saved := serializer("layers", None)) is not None:
            self.scales = json.loads(saved.tobytes())

    def _choose(
        self, label: str, index: int, node: FunctionNode, x: Variable, W: NdArray, gradient: NdArray
    ) -> float:
        started = time.perf_counter()
        statistics = Statistics.of(gradient)
        # Such a gradient says nothing about the next, so the choice waits for that.
        if not (statistics.nonzero and math.isfinite(statistics.norm)):
            return 1.0
        choice = choose_for_layer(statistics, x.array, W)
        self._chosen[label] = min(choice.final, self._chosen.get(label, math.inf))
        self.seconds["calc_stat"] += time.perf_counter() - started
        if self._comm.rank == 0 and label not in self._recorded:
            self._recorded.add(label)
            where = (self._updater.iteration + 1, label)
            self.rows["loss_scale.csv"] += [(*where, *item) for item in choice._asdict().items()]
            self.rows["grad_stats.csv"].append((*where, index, *statistics[:7]))
            if x.requires_grad:
                counts = _count_survivors(node, x.array, W, gradient, choice.final)
                self.rows["sanity_check.csv"].append((*where, choice.final, *counts))
        self.seconds["total"] += time.perf_counter() - started
        return choice.final


def _layer_name(W: Variable, paths: dict[int, str]) -> str | None:
    """Return the path of the link whose parameter `W` is, or is computed from."""
    node = W.node
    while id(node) not in paths and node.creator_node:
        node = node.creator_node.inputs[0]
    path = paths.get(id(node))
    return path and (path.removesuffix("/W") or path)


def _count_survivors(
    node: FunctionNode, x: NdArray, W: NdArray, gradient: NdArray, scale: float
) -> tuple[float, ...]:
    """Count non-zeros in the gradient of `x`: in float16 with and without `scale`, and in float32.

    The last two results are the percentages of all values that the two float16 passes lose.
    """

    def count(output_gradient: NdArray, dtype: type) -> int:
        source = Variable(x.astype(dtype))
        with chainer.force_backprop_mode():
            outputs = copy.copy(node).apply((source, W.astype(dtype)))
        (result,) = chainer.grad(outputs, [source], [Variable(output_gradient.astype(dtype))])
        return int((result.array != 0).sum())

    scaled, unscaled = count(gradient * scale, np.float16), count(gradient, np.float16)
    exact = count(gradient, np.float32)
    return scaled, unscaled, exact, *(100 * (exact - n) / x.size for n in (scaled, unscaled))
