"""Copies the log to experiment trackers."""

import contextlib
import datetime
import math
import sys
import time
from collections.abc import Iterator, Sized
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, cast

import chainer
import numpy as np
from chainer.training import Trainer

from chainer_det.config.kinds import Natural
from chainer_det.data.dataset import DetectionDataset
from chainer_det.data.tiles import Tiles
from chainer_det.errors import RunError, import_extra
from chainer_det.files import cause_of
from chainer_det.models.detector_model import predictor_of
from chainer_det.runs.folder import RunFolder
from chainer_det.training.evaluators.pictures import DetectionPictures
from chainer_det.training.growing_files import Throttle
from chainer_det.training.reporting.log_report import LogEntry, find_log
from chainer_det.training.timing.stopping import is_last

if TYPE_CHECKING:
    from sacred.observers import RunObserver
    from tensorboardX.event_file_writer import EventsWriter

WRITING_SHARE = 0.01


class TensorBoard(chainer.training.Extension):
    """Writes the log's values, and detections on `n_images` at each evaluation, to `logdir`."""

    def __init__(
        self,
        model: chainer.Link,
        valid: Sized | None,
        logdir: str = "tensorboard",
        n_images: Natural = 4,
        tiles: Tiles | None = None,
    ) -> None:
        import_extra("tensorboardX", "tensorboard")
        self._logdir = logdir
        self._pictures: DetectionPictures | None = None
        if n_images and isinstance(valid, DetectionDataset) and predictor_of(model):
            self._pictures = DetectionPictures(valid, model, n_images, tiles=tiles)
        self._writer: EventsWriter | None = None
        self._n_written = 0
        self._throttle = Throttle(WRITING_SHARE)

    def event_files(self, trainer: Trainer) -> list[Path]:
        return sorted(Path(trainer.out, self._logdir).glob("events.out.tfevents.*"))

    def initialize(self, trainer: Trainer) -> None:
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import Event, SessionLog

        if trainer.stop_trigger(trainer):
            return
        # The path is absolute, or the library would take `s3:...` for an address.
        self._folder = Path(trainer.out, self._logdir).absolute()
        iteration = trainer.updater.iteration
        # A new folder gets the whole log. In an old one, steps after the snapshot are dropped.
        resumed = bool(self.event_files(trainer)) and iteration > 0
        self._n_written = len(find_log(trainer).log) if resumed else 0
        with _writing(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
            # SummaryWriter's thread would die of a failed write, and training would then hang.
            self._writer = EventsWriter(str(self._folder / "events"), f".{iteration}")
            start = SessionLog(status=SessionLog.START)
            self._writer.write_event(
                Event(
                    wall_time=time.time(), step=iteration + 1 if resumed else 0, session_log=start
                )
            )

    def __call__(self, trainer: Trainer) -> None:
        from tensorboardX import summary
        from tensorboardX.proto.event_pb2 import Event

        if self._writer is None:
            return
        log, iteration = find_log(trainer).log, trainer.updater.iteration
        entries, self._n_written = log[self._n_written :], len(log)
        summaries = [
            (entry["iteration"], summary.scalar(key, value))
            for entry in entries
            for key, value in _scalars(entry)
        ]
        if self._pictures and (is_last(trainer) or any("/main/" in k for k in trainer.observation)):
            for number, picture in enumerate(self._pictures.draw(trainer)):
                image = summary.image(
                    f"detections/{number}", np.asarray(picture), dataformats="HWC"
                )
                summaries.append((iteration, image))
        with _writing(self._folder):
            for step, content in summaries:
                self._writer.write_event(Event(wall_time=time.time(), step=step, summary=content))
            if (summaries and self._throttle.is_due()) or trainer.stop_trigger(trainer):
                with self._throttle.working():
                    self._writer.flush()

    def finalize(self) -> None:
        if self._writer:
            # Events are left only after an error, which a second one must not hide.
            with contextlib.suppress(OSError):
                self._writer.close()


class Sacred(chainer.training.Extension):
    """Records the config and the log with a Sacred observer: by default, files under `sacred/`.

    Each resume is a new Sacred run that holds the whole log so far.
    """

    def __init__(
        self, run: RunFolder, observer: object = None, experiment: str = "chainer_det"
    ) -> None:
        self._sacred = import_extra("sacred", "sacred")
        self._run, self._experiment = run, experiment
        self._observer = cast("RunObserver", observer)  # `_start` makes the default one.
        self._n_written, self._running = 0, False
        self._throttle = Throttle(WRITING_SHARE)  # The file observer rewrites all metrics.

    def initialize(self, trainer: Trainer) -> None:
        if trainer.stop_trigger(trainer):
            return
        with _writing(self._run.path / "sacred"):
            self._start()

    def _start(self) -> None:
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

    def __call__(self, trainer: Trainer) -> None:
        log = find_log(trainer).log
        with _writing(self._run.path / "sacred"):
            if len(log) > self._n_written and (
                self._throttle.is_due() or trainer.stop_trigger(trainer)
            ):
                with self._throttle.working():
                    self._send(log)
            if is_last(trainer):
                self._observer.completed_event(_now(), log[-1].get("validation/main/map"))
                self._running = False

    def _send(self, log: list[LogEntry]) -> None:
        entries, self._n_written = log[self._n_written :], len(log)
        series: dict[str, list[tuple[int, float]]] = {}
        for entry in entries:
            for key, value in _scalars(entry):
                series.setdefault(key, []).append((entry["iteration"], value))
        metrics = {
            key: {
                "name": key,
                "steps": [step for step, _ in points],
                "values": [value for _, value in points],
                "timestamps": [_now()] * len(points),
            }
            for key, points in series.items()
        }
        self._observer.log_metrics(metrics, {})
        self._observer.heartbeat_event({}, "", _now(), None)

    def on_error(self, trainer: Trainer, error: Exception, traceback: TracebackType) -> None:
        self._running = False
        with contextlib.suppress(OSError, ValueError):  # A full disk may have cut its files short.
            self._send(find_log(trainer).log)
        with contextlib.suppress(OSError):
            self._observer.failed_event(_now(), [repr(error)])

    def finalize(self) -> None:
        if self._running:
            with contextlib.suppress(OSError):
                self._observer.interrupted_event(_now(), "INTERRUPTED")


@contextlib.contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = cause_of(error)
        raise RunError(f"cannot write in {folder}: {cause}. Snapshots are intact.") from error


def _scalars(entry: LogEntry) -> Iterator[tuple[str, float]]:
    for key, value in entry.items():
        if key != "iteration" and isinstance(value, int | float) and math.isfinite(value):
            yield key, value


def _now() -> datetime.datetime:
    return datetime.datetime.now(datetime.UTC).replace(tzinfo=None)
