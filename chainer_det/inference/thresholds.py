"""The lowest score that a detection needs, and where that value comes from."""

from pathlib import Path
from typing import Literal, NamedTuple

import chainer

from chainer_det.config.kinds import Share
from chainer_det.errors import UserError
from chainer_det.models.weights.npz import arrays_of
from chainer_det.training.runs.saved_thresholds import THRESHOLDS, read_threshold, save_threshold

ThresholdSetting = Share | Literal["best"] | None

DEFAULT = 0.5


class Threshold(NamedTuple):
    value: float
    source: str

    def __str__(self) -> str:
        return f"Threshold {self.value:g} ({self.source})."


def require_valid(setting: ThresholdSetting, name: str) -> None:
    if setting not in (None, "best") and (isinstance(setting, str) or not 0 <= setting <= 1):
        raise UserError(f"{name} must be between 0 and 1, or `best`; got {setting}")


class Thresholds:
    """Those of one model's weights. `run` is their run folder, if they have one."""

    def __init__(
        self, model: chainer.Link, run: Path | None = None, configured: ThresholdSetting = None
    ) -> None:
        self._model, self._run, self._configured = model, run, configured
        self._best: float | None = None  # Kept, since finding it reads all the weights.

    def save_best(self, value: float) -> None:
        """Keep the threshold with the best F1 on the validation data, if there is a run folder."""
        if self._run:
            save_threshold(self._run, arrays_of(self._model), value)
            self._best = value

    def best(self) -> float | None:
        if self._best is None and self._run and (self._run / THRESHOLDS).exists():
            self._best = read_threshold(self._run, arrays_of(self._model))
        return self._best

    def in_force(self, requested: ThresholdSetting) -> Threshold:
        """The requested threshold, or else the config's, or else the saved best, or else 0.5."""
        setting = self._configured if requested is None else requested
        setting = "best" if setting is None else setting
        if setting != "best":
            require_valid(setting, "threshold")
            return Threshold(setting, "from the config" if requested is None else "as given")
        if (best := self.best()) is not None:
            return Threshold(best, "the best F1 on the validation data")
        if requested is None:
            return Threshold(DEFAULT, "the default, until `eval` finds the best for these weights")
        if self._run is None:
            raise UserError("only a run folder keeps a best threshold; give a number")
        raise UserError(
            f"{self._run} has no best threshold for these weights; run `chainer-det eval` on it "
            "with the same --weights, or give a number"
        )
