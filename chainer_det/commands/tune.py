"""Search the config's `tune.space` with Optuna, and write the best config."""

import argparse
import contextlib
import logging
from collections.abc import Iterator

from chainer_det.commands import shared
from chainer_det.runtime.console import tolerating_closed_output
from chainer_det.runtime.world import launched_as


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_config(parser)
    parser.add_argument("--trials", type=int, help="how many the study should hold in the end")


def run(args: argparse.Namespace) -> int:
    from chainer_det.tuning.study import tune

    trials = [] if args.trials is None else [f"tune.trials={args.trials}"]
    with tolerating_closed_output(), _naming_the_data_once():
        signal = tune(args.config, [*args.overrides, *trials])
        if signal and launched_as()[0] == 0:
            print("Stopped and saved. The same command goes on from here.")
    return 128 + signal if signal else 0


@contextlib.contextmanager
def _naming_the_data_once() -> Iterator[None]:
    """Print each message about the data once, although every trial loads the config again."""
    logger, said = logging.getLogger("chainer_det.data.discovery"), set()

    def is_new(record: logging.LogRecord) -> bool:
        new = record.getMessage() not in said
        said.add(record.getMessage())
        return new

    logger.addFilter(is_new)
    try:
        yield
    finally:
        logger.removeFilter(is_new)
