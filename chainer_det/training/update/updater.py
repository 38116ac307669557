"""One training step, the same for one process or many, on a CPU or a GPU."""

import contextlib
import time
from typing import Annotated, Literal

import chainer
import numpy as np
from chainer.dataset import convert
from chainer.types import NdArray

from chainer_det.config.kinds import Count, Function, Range
from chainer_det.data.loading.loader import Batch, Loader
from chainer_det.errors import UserError
from chainer_det.models.train_chain import Converter, TrainChain, converter_of
from chainer_det.runtime.device import upload_early
from chainer_det.runtime.world import Alone, Communicator
from chainer_det.training.update.adaptive_scaling import AdaptiveScaling
from chainer_det.training.update.averaging import MovingAverage
from chainer_det.training.update.loss_scaling import LossScale, LossScaling, ScaleSettings, Scaling
from chainer_det.training.update.step import Step, report_means, scalars_in

Precision = Literal["float32", "mixed16"]
Decay = Annotated[float, Range("above 0 and below 1", 0, 1 - 1e-9, open_low=True)]

_LOSS = "_loss"  # The key under which the loss is read from a GPU together with the reports.


class StandardUpdater(chainer.training.StandardUpdater):
    """Averages gradients and reported values over ranks, and stops at a non-finite loss.

    `converter` is by default the train chain's own, or else Chainer's `concat_examples`.
    `accumulate` batches make one update, which is one iteration. `moving_average` is the decay of
    an average of the weights, which is then what is evaluated and saved.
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
    ) -> None:
        chain = optimizer.target
        super().__init__(iterator, optimizer, converter or converter_of(chain), device)
        self.comm, self.accumulate = comm or Alone(), accumulate
        self.average = MovingAverage(chain, moving_average) if moving_average else None
        self.seconds_busy = 0.0
        self._step = Step(self, self.comm, seed)
        self._uploads_early = not converter and isinstance(chain, TrainChain)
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
        if isinstance(setting, dict):  # As a config holds it.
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
        observation, size = (
            chainer.get_current_reporter().observation,
            len(batch) // self.accumulate,
        )
        losses, reports = [], []
        with whole_batch(chain, batch, self.accumulate):
            for start in range(0, len(batch), size):
                losses.append(self._backpropagate(chain, batch[start : start + size]))
                reports.append(dict(observation))
        # The GPU is still at the backward pass; reading a value would wait for it.
        if chain.xp is not np and self._uploads_early:
            self.get_iterator("main").look_ahead(upload_early)
        parts = [report | {_LOSS: loss.reshape(())} for report, loss in zip(reports, losses)]
        values = list(map(scalars_in, parts))
        loss = sum(part.pop(_LOSS) for part in values) / len(values)
        report_means(values)
        return loss

    def _backpropagate(self, chain: chainer.Link, batch: Batch) -> NdArray:
        scaling = self.scaling
        with scaling.half_precision() if scaling and self._half else contextlib.nullcontext():
            loss = compute_loss(chain, self.converter, batch, self.device)
        if chainer.config.keep_graph_on_report:
            chainer.get_current_reporter().observation.setdefault("main/loss", loss)
        scale = scaling.scale if scaling else 1
        loss.grad = chain.xp.full(loss.shape, scale / self.accumulate, loss.dtype)
        loss.backward()
        return loss.array


def whole_batch(
    chain: chainer.Link, batch: Batch, n_parts: int
) -> contextlib.AbstractContextManager[None]:
    """Lets a train chain look at the whole of a batch that it is about to get in parts."""
    if n_parts > 1 and isinstance(chain, TrainChain):
        return chain.whole_batch(batch, n_parts)
    return contextlib.nullcontext()


def compute_loss(
    chain: chainer.Link, converter: Converter, batch: Batch, device: chainer.backend.Device
) -> chainer.Variable:
    return call_with(chain, convert._call_converter(converter, batch, device))


def call_with(chain: chainer.Link, inputs: object) -> chainer.Variable:
    """`inputs` is what a converter returns."""
    if isinstance(inputs, dict):
        return chain(**inputs)
    return chain(*inputs) if isinstance(inputs, tuple) else chain(inputs)
