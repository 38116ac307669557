"""Extensions that copy the log to experiment trackers."""

import datetime
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import chainer
import numpy as np

from chainer_det.config.kinds import Natural
from chainer_det.data.dataset import DetectionDataset
from chainer_det.errors import import_extra
from chainer_det.training.evaluators import DetectionPictures
from chainer_det.training.log_report import LogEntry, find_log
from chainer_det.training.run_folder import RunFolder
from chainer_det.training.stopping import is_last


class TensorBoard(chainer.training.Extension):
    """Writes the log's values, and detections on `n_images` at each evaluation, to `logdir`."""

    def __init__(
        self, model: Any, valid: Any, logdir: str = "tensorboard", n_images: Natural = 4
    ) -> None:
        self._library, self._logdir = import_extra("tensorboardX", "tensorboard"), logdir
        draws = n_images and isinstance(valid, DetectionDataset) and hasattr(model, "predict")
        self._pictures = DetectionPictures(valid, model, n_images) if draws else None
        self._writer: Any = None
        self._n_written = 0

    def initialize(self, trainer: Any) -> None:
        folder, iteration = Path(trainer.out, self._logdir), trainer.updater.iteration
        # A new folder gets the whole log. In an old one, steps after the snapshot are dropped.
        resumed = folder.exists() and iteration > 0
        self._n_written = len(find_log(trainer).log) if resumed else 0
        self._writer = self._library.SummaryWriter(
            str(folder), purge_step=iteration + 1 if resumed else 0, filename_suffix=f".{iteration}"
        )

    def __call__(self, trainer: Any) -> None:
        log, iteration = find_log(trainer).log, trainer.updater.iteration
        entries, self._n_written = log[self._n_written :], len(log)
        for entry in entries:
            for key, value in _scalars(entry):
                self._writer.add_scalar(key, value, entry["iteration"])
        if self._pictures and (is_last(trainer) or any("/main/" in k for k in trainer.observation)):
            for number, picture in enumerate(self._pictures.draw(trainer)):
                pixels = np.asarray(picture)
                self._writer.add_image(f"detections/{number}", pixels, iteration, dataformats="HWC")

    def finalize(self) -> None:
        if self._writer:
            self._writer.close()


class Sacred(chainer.training.Extension):
    """Records the config and the log with a Sacred observer: by default, files under `sacred/`.

    Each resume is a new Sacred run that holds the whole log so far.
    """

    def __init__(
        self, run: RunFolder, observer: Any = None, experiment: str = "chainer_det"
    ) -> None:
        self._sacred = import_extra("sacred", "sacred")
        self._run, self._observer, self._experiment = run, observer, experiment
        self._n_written, self._running = 0, False

    def initialize(self, trainer: Any) -> None:
        if trainer.stop_trigger(trainer):
            return
        files = self._sacred.observers.FileStorageObserver
        self._observer = self._observer or files(str(self._run.path / "sacred"))
        about = {"name": self._experiment, "base_dir": str(Path.cwd()), "mainfile": sys.argv[0]}
        self._observer.started_event(
            ex_info=about | {"sources": [], "dependencies": [], "repositories": []},
            command="train",
            host_info={},
            start_time=_now(),
            config=self._run.experiment["config"],
            meta_info={"out": str(self._run.path)},
            _id=None,
        )
        self._running = True

    def __call__(self, trainer: Any) -> None:
        log = find_log(trainer).log
        entries, self._n_written = log[self._n_written :], len(log)
        metrics: dict[str, Any] = {}
        for entry in entries:
            for key, value in _scalars(entry):
                empty: Any = {"name": key, "steps": [], "values": [], "timestamps": []}
                series = metrics.setdefault(key, empty)
                series["steps"].append(entry["iteration"])
                series["values"].append(value)
                series["timestamps"].append(_now())
        if entries:
            self._observer.log_metrics(metrics, {})
            self._observer.heartbeat_event({}, "", _now(), None)
        if is_last(trainer):
            self._observer.completed_event(_now(), log[-1].get("validation/main/map"))
            self._running = False

    def on_error(self, trainer: Any, error: Exception, traceback: Any) -> None:
        self._observer.failed_event(_now(), [repr(error)])
        self._running = False

    def finalize(self) -> None:
        if self._running:
            self._observer.interrupted_event(_now(), "INTERRUPTED")


def _scalars(entry: LogEntry) -> Iterator[tuple[str, float]]:
    for key, value in entry.items():
        if key != "iteration" and isinstance(value, int | float) and math.isfinite(value):
            yield key, value


def _now() -> datetime.datetime:
    return datetime.datetime.now(datetime.UTC).replace(tzinfo=None)
