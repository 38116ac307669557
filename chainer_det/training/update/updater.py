"""Runs one training step, in the same way for one process or many, on a CPU or a GPU."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Literal

import chainer
import numpy as np
from chainer.dataset import convert
from chainer.types import NdArray

from chainer_det.config.kinds import Count, Function, Range
from chainer_det.data.loading.loader import Batch, Loader
from chainer_det.errors import UserError
from chainer_det.kernels.replay import Replayer
from chainer_det.models.layers.batch_norm import keeping_statistics
from chainer_det.models.train_chain import (
    Converter,
    Normalisers,
    TrainChain,
    WholeBatch,
    converter_of,
    normalisers_of,
)
from chainer_det.runtime.device import upload_early
from chainer_det.runtime.world import Alone, Communicator
from chainer_det.training.update.adaptive_scaling import AdaptiveScaling
from chainer_det.training.update.averaging import MovingAverage
from chainer_det.training.update.loss_scaling import LossScale, LossScaling, ScaleSettings, Scaling
from chainer_det.training.update.step import Step, report_means, scalars_in

Precision = Literal["float32", "mixed16"]
Decay = Annotated[float, Range("above 0 and below 1", 0, 1 - 1e-9, open_low=True)]
Forward = Callable[[], chainer.Variable]

_LOSS = "_loss"  # The key under which the loss is read from a GPU together with the reports.


class StandardUpdater(chainer.training.StandardUpdater):
    """Averages gradients and reported values over ranks, and stops at a non-finite loss.

    `converter` is by default the train chain's own, or else Chainer's `concat_examples`.
    `accumulate` batches make one update, which is one iteration. `moving_average` is the decay of
    an average of the weights, which is then what is evaluated and saved. With `replay`, a built-in
    model's passes are recorded once their shapes repeat, which changes only the speed.
    """

    def __init__(
        self,
        iterator: Loader,
        optimizer: chainer.Optimizer,
        converter: Function | None = None,
        device: chainer.backend.Device | None = None,
        comm: Communicator | None = None,
        seed: int = 0,
        accumulate: Count = 1,
        moving_average: Decay | None = None,
        precision: Precision = "float32",
        loss_scale: LossScale | None = None,
        replay: bool = True,
    ) -> None:
        chain = optimizer.target
        super().__init__(iterator, optimizer, converter or converter_of(chain), device)
        self.comm, self.accumulate = comm or Alone(), accumulate
        self.average = MovingAverage(chain, moving_average) if moving_average else None
        self.seconds_busy = 0.0
        self._step = Step(self, self.comm, seed)
        self._uploads_early = not converter and isinstance(chain, TrainChain)
        self.replayer = Replayer(chain, replay) if isinstance(chain, TrainChain) else None
        self._half = precision == "mixed16"
        self.scaling = (
            self._scaling_for(loss_scale or "dynamic") if loss_scale or self._half else None
        )

    def update_core(self) -> None:
        started = time.perf_counter()
        iterator, optimizer = self.get_iterator("main"), self.get_optimizer("main")
        chain, batch = optimizer.target, iterator.next()
        chain.cleargrads()
        self._step.begin()
        # A divergence gets one message, not pages of NumPy's warnings.
        with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
            self._step.before_update(self._gradients(chain, batch))
            if self.scaling is None or self.scaling.unscale(chain):
                optimizer.update()
            if self.average:
                self.average.update(self.iteration)
        if iterator.is_new_epoch:
            optimizer.new_epoch(auto=True)
        self.seconds_busy += time.perf_counter() - started

    def serialize(self, serializer: chainer.AbstractSerializer) -> None:
        super().serialize(serializer)
        for name, part in (("average", self.average), ("loss_scaling", self.scaling)):
            if part:
                part.serialize(serializer[name])
        # MSVAG keeps this number outside the state that Chainer saves.
        for path, param in self.get_optimizer("main").target.namedparams():
            rule = param.update_rule
            if isinstance(rule, chainer.optimizers.msvag.MSVAGRule):
                rule.beta_power = serializer["beta_power"](path, rule.beta_power)

    def _scaling_for(self, setting: LossScale) -> Scaling:
        interval = None
        if isinstance(setting, dict):  # A config holds it in this form.
            setting = ScaleSettings(**setting)
        if isinstance(setting, ScaleSettings):
            interval, setting = setting.interval, setting.type
        if setting != "adaptive":
            return LossScaling(setting, interval)
        if not self._half:
            raise UserError("loss_scale: adaptive scales float16 layers; set precision=mixed16 too")
        return AdaptiveScaling(self, self.comm, interval)

    def _gradients(self, chain: chainer.Link, batch: Batch) -> float:
        """Returns the loss, and leaves the mean of the parts' reports in the observation."""
        observation, losses, reports = chainer.get_current_reporter().observation, [], []
        for forward in self._forward_passes(chain, batch):
            with self.replayer.step() if self.replayer else contextlib.nullcontext():
                losses.append(self._backpropagate(chain, forward))
            reports.append(dict(observation))
        # The GPU is still at the backward pass; reading a value would wait for it.
        if chain.xp is not np and self._uploads_early:
            self.get_iterator("main").look_ahead(upload_early)
        parts = [report | {_LOSS: loss.reshape(())} for report, loss in zip(reports, losses)]
        values = list(map(scalars_in, parts))
        loss = sum(part.pop(_LOSS) for part in values) / len(values)
        report_means(values)
        return loss

    def _forward_passes(self, chain: chainer.Link, batch: Batch) -> Iterator[Forward]:
        """Yields a forward pass for each part of the batch. Their mean loss is the batch's."""
        size = len(batch) // self.accumulate
        parts = [batch[start : start + size] for start in range(0, len(batch), size)]
        # A user's own `forward` gives a mean, so its parts can only count the same.
        if len(parts) == 1 or getattr(type(chain), "forward", None) is not TrainChain.forward:
            for part in parts:
                yield functools.partial(compute_loss, chain, self.converter, part, self.device)
            return
        is_own = self.converter == chain.converter
        converter = chain.converter_for_parts(batch) if is_own else self.converter
        inputs = [convert._call_converter(converter, part, self.device) for part in parts]
        whole = WholeBatch.of(self._normalisers(chain, inputs), self.comm)

        def forward(part: tuple) -> chainer.Variable:
            return chain.share_of_loss(chain.terms(*part), whole)

        yield from (functools.partial(forward, part) for part in inputs)
        chain.finish_batch()

    def _normalisers(self, chain: TrainChain, inputs: Sequence[tuple]) -> list[Normalisers]:
        known = [each for part in inputs if (each := chain.known_normalisers(*part))]
        if known:
            return known
        # Each part's graph is dropped at once, so that accumulation still saves its memory.
        found = []
        with keeping_statistics(chain):
            for part in inputs:
                with self._precision():
                    found.append(normalisers_of(chain.terms(*part)))
        self._step.begin()  # Dropout then draws the same again.
        return found

    def _precision(self) -> contextlib.AbstractContextManager[None]:
        """Returns the context that sets the precision of one forward pass."""
        scaling = self.scaling
        return scaling.half_precision() if scaling and self._half else contextlib.nullcontext()

    def _backpropagate(self, chain: chainer.Link, forward: Forward) -> NdArray:
        with self._precision():
            loss = forward()
        if chainer.config.keep_graph_on_report:
            chainer.get_current_reporter().observation.setdefault("main/loss", loss)
        scale = self.scaling.scale if self.scaling else 1
        loss.grad = chain.xp.full(loss.shape, scale / self.accumulate, loss.dtype)
        loss.backward()
        return loss.array


def compute_loss(
    chain: chainer.Link, converter: Converter, batch: Batch, device: chainer.backend.Device
) -> chainer.Variable:
    return call_with(chain, convert._call_converter(converter, batch, device))


def call_with(chain: chainer.Link, inputs: object) -> chainer.Variable:
    """Call the chain with what a converter has returned: a tuple, a dict or one array."""
    if isinstance(inputs, dict):
        return chain(**inputs)
    return chain(*inputs) if isinstance(inputs, tuple) else chain(inputs)
