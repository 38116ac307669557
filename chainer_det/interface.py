"""Offers the commands as Python functions, whose keyword arguments are the config's settings."""

import contextlib
import logging
import os
import re
import signal
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from chainer_det.builder.trainer import build_trainer
from chainer_det.config.inheritance import Argument
from chainer_det.data.splits import SPLITS
from chainer_det.errors import UserError
from chainer_det.inference.thresholds import ThresholdSetting
from chainer_det.reports import export as exporting
from chainer_det.reports import scoring
from chainer_det.reports.config_check import check_config
from chainer_det.runs.stored_run import read_log
from chainer_det.runtime.console import Console
from chainer_det.runtime.world import from_main
from chainer_det.schema import load_config
from chainer_det.structures.boxes import Size
from chainer_det.training.reporting.summary import run_and_report

Source = str | os.PathLike[str]  # A run, a config's file, or a bundled config's name.

_FLAG = re.compile(
    r"(?<![^\s`(])--(resume|weights|out|threshold|split|insize|size|image|int8)\b ?(\w*)"
)


@dataclass(frozen=True)
class Run(os.PathLike[str]):
    """A trained run. It stands for its folder wherever a path is expected."""

    path: Path

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return str(self.path)

    @property
    def log(self) -> list[dict[str, Any]]:
        return read_log(self.path)


def train(config: Source = "finetune", resume: Source | None = None, **settings: object) -> Run:
    """Train as `chainer-det train` does, as in `train(data="photos", stop=(10, "minute"))`.

    `resume` is a snapshot or "latest". An interrupted run is saved, and the interrupt goes on.
    """
    with _printing_messages():
        loaded = load_config(os.fspath(config), _overrides(settings))
        trainer = build_trainer(loaded, os.fspath(resume) if resume else None)
        stopped_by = run_and_report(trainer)
    if stopped_by:
        raise KeyboardInterrupt if stopped_by == signal.SIGINT else SystemExit(128 + stopped_by)
    return Run(Path(from_main(trainer.stop_trigger.comm, trainer.out)))


def check(
    config: Source = "finetune", preview: Source | None = None, **settings: object
) -> dict[str, Any]:
    """Return what `chainer-det check --json` prints. `preview` is a folder to draw samples into."""
    with _printing_messages():
        loaded = load_config(os.fspath(config), _overrides(settings))
        return check_config(loaded, Path(preview) if preview else None).as_json()


def evaluate(
    run: Source,
    split: str = "valid",
    weights: Source = "last",
    overrides: Iterable[str] = (),
    **settings: object,
) -> dict[str, Any] | None:
    """Return what `chainer-det eval --json` prints. Under MPI, ranks other than 0 get None.

    `split` is "valid", "test" or "train", and `weights` is "last", "best" or a file. Settings such
    as `data="new"` replace the run's, as do `overrides`, which are texts as on the command line.
    """
    if split not in SPLITS:
        raise UserError(f"split must be one of {', '.join(SPLITS)}, not {split!r}")
    if isinstance(overrides, str | Mapping):
        raise UserError(f"overrides must be a list of 'KEY=VALUE' texts, not {overrides!r}")
    with _naming_arguments():
        texts = [*overrides, *_overrides(settings)]
        scored, detector = scoring.score_run(os.fspath(run), texts, os.fspath(weights), split)
        if scored is None:
            return None
        scoring.keep_threshold(scored, detector, split, texts)
    return scored.scores | scored.facts


def export(
    run: Source,
    out: Source,
    weights: Source = "last",
    threshold: ThresholdSetting = None,
    int8: bool = False,
    size: int | Size | None = None,
    insize: int | Size | None = None,
    image: Source | None = None,
    **settings: object,
) -> exporting.Export:
    """Write an ONNX file as `chainer-det export` does. Settings such as `data` serve `int8`."""
    with _printing_messages():
        options = (os.fspath(weights), threshold, int8, size, insize)
        picture = Path(image) if image else None
        written = exporting.export(Path(run), Path(out), *options, picture, _overrides(settings))
        logging.getLogger(__name__).info(written.summary)
    return written


def _overrides(settings: Mapping[str, object]) -> list[str]:
    return [Argument(key, value) for key, value in settings.items()]


@contextlib.contextmanager
def _naming_arguments() -> Iterator[None]:
    """Reword errors that name a command's flag, so that they name the Python argument."""
    try:
        yield
    except UserError as error:
        text = _FLAG.sub(lambda flag: f"{flag[1]}={flag[2]}".rstrip("="), str(error))
        error.args = (text.replace("resume=latest", 'resume="latest"'),)
        raise


@contextlib.contextmanager
def _printing_messages() -> Iterator[None]:
    """Print what the commands print, unless the program has set up logging for itself."""
    logger, console = logging.getLogger("chainer_det"), Console()
    level = logger.level
    if not logger.hasHandlers():
        logger.addHandler(console)
        logger.setLevel(logging.INFO)
    try:
        with _naming_arguments():
            yield
    finally:
        logger.removeHandler(console)
        logger.setLevel(level)
