"""One training step, the same for one process or many, on a CPU or a GPU."""

import math
import time
from collections.abc import Callable
from typing import Any

import chainer
import numpy as np
from chainer.dataset import convert

from chainer_det.errors import RunError, listing
from chainer_det.runtime.streams import seed_global_generators, stream
from chainer_det.runtime.world import Alone, Communicator, all_gather


class StandardUpdater(chainer.training.StandardUpdater):
    """Averages gradients and reported values over ranks, and stops at a non-finite loss.

    `converter` is by default the train chain's own, or else Chainer's `concat_examples`.
    """

    def __init__(
        self,
        iterator: Any,
        optimizer: Any,
        converter: Callable[..., Any] | None = None,
        device: Any = None,
        comm: Communicator = None,
        seed: int = 0,
    ) -> None:
        converter = converter or getattr(optimizer.target, "converter", convert.concat_examples)
        super().__init__(iterator, optimizer, converter, device)
        self.comm, self.seed = comm or Alone(), seed
        self.seconds_busy = 0.0

    def update_core(self) -> None:
        started = time.perf_counter()
        iterator, optimizer = self.get_iterator("main"), self.get_optimizer("main")
        chain = optimizer.target
        on_gpu = chain.xp is not np
        batch = iterator.next()
        chain.cleargrads()
        seed_global_generators(stream(self.seed, "step", self.iteration, self.comm.rank), on_gpu)
        # A divergence gets one message from the check below, not pages of NumPy's warnings.
        with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
            self._share_and_check(self._backpropagate(chain, batch))
            self._average_gradients(chain)
            # Hooks that add noise must add the same on every rank.
            seed_global_generators(stream(self.seed, "update", self.iteration), on_gpu)
            optimizer.update()
        if iterator.is_new_epoch:
            optimizer.new_epoch(auto=True)
        self.seconds_busy += time.perf_counter() - started

    def serialize(self, serializer: chainer.AbstractSerializer) -> None:
        super().serialize(serializer)
        # MSVAG keeps this number outside the state that Chainer saves.
        for path, param in self.get_optimizer("main").target.namedparams():
            rule = param.update_rule
            if isinstance(rule, chainer.optimizers.msvag.MSVAGRule):
                rule.beta_power = serializer["beta_power"](path, rule.beta_power)

    def _backpropagate(self, chain: chainer.Link, batch: list[Any]) -> float:
        loss = compute_loss(chain, self.converter, batch, self.device)
        loss.backward()
        return float(loss.array)

    def _share_and_check(self, loss: float) -> None:
        observation = chainer.get_current_reporter().observation
        own = {"main/loss": loss} | scalars_in(observation)
        everyone = all_gather(self.comm, (loss, own))
        failed = [rank for rank, (loss, _) in enumerate(everyone) if not math.isfinite(loss)]
        if failed:
            self._raise_divergence(failed[0], everyone[failed[0]][1])
        for key in dict.fromkeys(key for _, values in everyone for key in values):
            reported = [values[key] for _, values in everyone if key in values]
            observation[key] = sum(reported) / len(reported)

    def _raise_divergence(self, rank: int, values: dict[str, float]) -> None:
        names = all_gather(
            self.comm, self.get_iterator("main").names_in_batch_after(self.iteration)
        )
        terms = [f"{key} = {value}" for key, value in values.items() if not math.isfinite(value)]
        where = f" on rank {rank}" if self.comm.size > 1 else ""
        raise RunError(
            f"the loss is not finite at iteration {self.iteration + 1}{where}: {listing(terms)}.\n"
            f"The batch: {listing(names[rank], 64)}\n"
            "The update was not applied. If these images are sound, lower optimizer.lr, "
            "add a Warmup, or add GradientClipping to `hooks`, and resume."
        )

    def _average_gradients(self, chain: chainer.Link) -> None:
        if self.comm.size == 1:
            return
        for param in chain.params(include_uninit=False):
            # ChainerMN needs the same set of gradients on each rank, and contiguous ones.
            if param.requires_grad and param.grad is None:
                param.grad = chain.xp.zeros(param.shape, param.dtype)
            elif param.requires_grad and not param.grad.flags.c_contiguous:
                param.grad = chain.xp.ascontiguousarray(param.grad)
        self.comm.multi_node_mean_grad(chain)


def compute_loss(chain: chainer.Link, converter: Any, batch: list[Any], device: Any) -> Any:
    inputs = convert._call_converter(converter, batch, device)
    if isinstance(inputs, dict):
        return chain(**inputs)
    return chain(*inputs) if isinstance(inputs, tuple) else chain(inputs)


def scalars_in(observation: dict[str, Any]) -> dict[str, float]:
    values = {key: getattr(value, "array", value) for key, value in observation.items()}
    return {
        key: float(value)
        for key, value in values.items()
        if isinstance(value, int | float) or getattr(value, "ndim", None) == 0
    }
