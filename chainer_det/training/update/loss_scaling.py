"""Keeps small gradients from vanishing in float16, and overflows away from the weights."""

import abc
import contextlib
import logging
from dataclasses import dataclass
from typing import Literal

import chainer
from chainer.types import NdArray

from chainer_det.config.kinds import Count, Positive
from chainer_det.errors import Diverged
from chainer_det.kernels.half import half_precision
from chainer_det.kernels.many_arrays import all_finite, divide

Method = Literal["dynamic", "adaptive"]


@dataclass(frozen=True)
class ScaleSettings:
    """`interval` counts the iterations before a dynamic scale doubles, or adaptive ones change."""

    type: Method
    interval: Count | None = None


LossScale = Method | Positive | ScaleSettings

FIRST_SCALE = 2.0**14
GROWTH_INTERVAL = 1000
MAX_SKIPPED = 30

logger = logging.getLogger(__name__)


class Scaling(abc.ABC):
    scale = 1.0  # The whole loss is multiplied by this.
    _n_skipped = 0

    def half_precision(self) -> contextlib.AbstractContextManager[None]:
        """Return the context in which one forward pass computes in float16."""
        return half_precision()

    @abc.abstractmethod
    def unscale(self, chain: chainer.Link) -> bool:
        """Undo the scale. Return False after an overflow, when the update must be skipped."""

    def serialize(self, serializer: chainer.AbstractSerializer) -> None:
        self._n_skipped = serializer("n_skipped", self._n_skipped)

    def _overflowed(self, chain: chainer.Link, message: str, mend: str) -> bool:
        """Return whether a gradient is not finite. End the run if that keeps happening."""
        overflowed = not all_finite(_gradients(chain))
        self._n_skipped = self._n_skipped + 1 if overflowed else 0
        if self._n_skipped >= MAX_SKIPPED:
            raise Diverged(f"{message}, for {MAX_SKIPPED} iterations in a row; {mend}")
        return overflowed


class LossScaling(Scaling):
    """A dynamic scale halves at each overflow, and doubles after `interval` steps without one."""

    def __init__(self, setting: Literal["dynamic"] | float, interval: int | None = None) -> None:
        self._dynamic, self._interval = setting == "dynamic", interval or GROWTH_INTERVAL
        self.scale = FIRST_SCALE if isinstance(setting, str) else float(setting)
        self._n_sound = 0

    def unscale(self, chain: chainer.Link) -> bool:
        chainer.report({"loss_scale": self.scale})
        mend = "use precision=float32" if self._dynamic else "lower it, or use loss_scale=dynamic"
        message = f"gradients overflow at a loss_scale of {self.scale:g}"
        if self._overflowed(chain, message, mend):
            self._n_sound = 0
            if self._dynamic:
                self.scale /= 2
            elif self._n_skipped == 1:
                logger.warning(f"{message}, so this update is skipped; {mend}.")
            return False
        divide(_gradients(chain), self.scale)
        self._n_sound += 1
        if self._dynamic and self._n_sound >= self._interval:
            self.scale, self._n_sound = 2 * self.scale, 0
        return True

    def serialize(self, serializer: chainer.AbstractSerializer) -> None:
        if self._dynamic:
            self.scale = serializer("scale", self.scale)
        self._n_sound = serializer("n_sound", self._n_sound)
        super().serialize(serializer)


def _gradients(chain: chainer.Link) -> list[NdArray]:
    return [p.grad for p in chain.params(include_uninit=False) if p.grad is not None]
