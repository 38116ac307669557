"""Decides the lowest score that a detection needs, and says where that value comes from."""

from pathlib import Path
from typing import Literal

from chainer_det.config.kinds import Share
from chainer_det.errors import UserError
from chainer_det.runs.stored_run import StoredRun
from chainer_det.runs.thresholds import save_threshold
from chainer_det.structures.threshold import Threshold

ThresholdSetting = Share | Literal["best"] | None

DEFAULT = 0.5


def require_valid(setting: ThresholdSetting, name: str) -> None:
    if setting not in (None, "best") and (isinstance(setting, str) or not 0 <= setting <= 1):
        raise UserError(f"{name} must be between 0 and 1, or `best`; got {setting}")


class Thresholds:
    """Chooses the score threshold for a set of weights. `run` is the folder that was opened."""

    def __init__(
        self,
        stored: StoredRun | None = None,
        run: Path | None = None,
        configured: ThresholdSetting | Threshold = None,
    ) -> None:
        self.stored, self._run, self._configured = stored, run, configured
        self.best = stored.best_threshold(run) if stored else None

    def save_best(self, value: Threshold) -> bool:
        """Keep the threshold with the best F1 in the run folder, and return whether it is there."""
        if not (self._run and self.stored):
            return False
        save_threshold(self._run, self.stored.arrays, value)
        self.best = self.stored.best_threshold(self._run)
        return self.best is not None

    def in_force(self, requested: ThresholdSetting) -> Threshold:
        """Return the requested threshold, or else the config's, the saved best or 0.5."""
        setting = self._configured if requested is None else requested
        setting = "best" if setting is None else setting
        if isinstance(setting, Threshold):
            return setting
        if setting != "best":
            require_valid(setting, "threshold")
            return Threshold(setting, (), "from the config" if requested is None else "as given")
        if self.best is not None:
            return self.best._replace(source="the best F1 on the validation data")
        if requested is None:
            return Threshold(DEFAULT, (), "the default, as no best is saved for these weights")
        if self._run is None:
            raise UserError("these weights have no best threshold; give a number")
        raise UserError(
            f"{self._run} has no best threshold for these weights; run `chainer-det eval` on it "
            "with the same --weights, or give a number"
        )
