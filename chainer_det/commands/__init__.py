"""Runs the command line. Each command's module imports Chainer only once it runs."""

import argparse
import contextlib
import errno
import gc
import importlib.util
import io
import logging
import os
import signal
import sys
import traceback
from collections.abc import Iterator, Sequence

from chainer_det import __version__
from chainer_det.commands import (
    check,
    convert,
    evaluate,
    export,
    info,
    listing,
    predict,
    train,
    tune,
)
from chainer_det.errors import RunError, UserError, unsupported_system
from chainer_det.runtime.allocator import keep_freed_memory
from chainer_det.runtime.console import Console, discard_output, open_missing_streams
from chainer_det.runtime.failure import end_job, guard_job
from chainer_det.runtime.world import launched_as

_COMMANDS = {
    "train": train,
    "check": check,
    "eval": evaluate,
    "predict": predict,
    "export": export,
    "tune": tune,
    "convert": convert,
    "list": listing,
    "info": info,
}
_WITHOUT_RANKS = ("convert", "list", "info")
_EXHAUSTED = {
    errno.EMFILE: "raise `ulimit -n`, or lower data.workers",
    errno.ENOSPC: "the disk is full",
    errno.EDQUOT: "the disk is full",
}
_SAVING_MEMORY = (
    "Halve data.batch_size and set `updater: {type: StandardUpdater, accumulate: 2}` to keep the "
    "same update. Or shrink the input or gpu.workspace_mb, or stop other programs."
)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. Return 0 when done, 2 for a mistake of the user's, and 1 for a failed run."""
    open_missing_streams()
    if problem := unsupported_system():
        print(f"error: {problem}", file=sys.stderr)
        return 2
    from chainer_det.runtime.signals import StopRequest  # It names signals that Windows lacks.

    StopRequest.owns_process = argv is None
    args = _parse(sys.argv[1:] if argv is None else list(argv))
    # With --json, everything else goes to standard error, prints of the user's own code too.
    args.stdout = sys.stdout
    with contextlib.redirect_stdout(sys.stderr if args.json else sys.stdout):
        _show_messages()
        try:
            if args.command not in _WITHOUT_RANKS:
                guard_job()
            keep_freed_memory()
            with _collecting_no_garbage():
                _require_chainer()
                if args.command not in _WITHOUT_RANKS:
                    importlib.import_module("chainer_det.registry")
            return _COMMANDS[args.command].run(args) or 0
        except KeyboardInterrupt:
            return end_job("Interrupted.", 128 + signal.SIGINT)
        except BrokenPipeError:
            discard_output(args.stdout)
            return end_job("The output was closed.", 1)
        except MemoryError as error:  # This includes CuPy's OutOfMemoryError.
            if args.debug:
                raise
            where = "GPU" if type(error).__module__.startswith("cupy") else "main"
            return end_job(f"error: out of {where} memory: {error}\n{_SAVING_MEMORY}", 1)
        except (Exception, SystemExit) as error:
            if isinstance(error, OSError) and error.errno in _EXHAUSTED and not args.debug:
                return end_job(f"error: {error}; {_EXHAUSTED[error.errno]}", 1)
            explained = isinstance(error, UserError | RunError) and not args.debug
            message = f"error: {error}" if explained else traceback.format_exc().rstrip()
            return end_job(message, 2 if isinstance(error, UserError) else 1)


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "chainer-det", description="Train object detectors on Chainer from a YAML file."
    )
    parser.add_argument("--version", action="version", version=f"chainer-det {__version__}")
    parser.add_argument("--debug", action="store_true", help="show the traceback of an error")
    choices = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        command = choices.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(json=False)
        module.add_arguments(command)
        command.add_argument("--debug", action="store_true", help="show the traceback of an error")
    argv = _with_gpus_last(argv)
    with contextlib.ExitStack() as quiet:
        if launched_as()[0] != 0:
            nowhere = quiet.enter_context(open(os.devnull, "w"))
            quiet.enter_context(contextlib.redirect_stderr(nowhere))
            quiet.enter_context(contextlib.redirect_stdout(nowhere))
        name = parser.parse_known_args(argv)[0].command
        argv.remove(name)
        # This kind of parsing lets overrides follow options.
        args = choices.choices[name].parse_intermixed_args(argv)
    args.command = name
    return args


def _with_gpus_last(argv: list[str]) -> list[str]:
    """Move `--gpus` and its ids to the end, or argparse would take later overrides for ids."""
    others: list[str] = []
    gpus: list[str] = []
    is_in_gpus = False
    for word in argv:
        is_in_gpus = word == "--gpus" or (is_in_gpus and word.removeprefix("-").isdecimal())
        (gpus if is_in_gpus else others).append(word)
    return argv if "--" in argv or len(gpus) < 2 else others + gpus


def _show_messages() -> None:
    logger = logging.getLogger("chainer_det")
    logger.handlers = [Console()]
    logger.setLevel(logging.INFO)
    logger.propagate = False
    if isinstance(sys.stdout, io.TextIOWrapper):  # A class name must not crash a plain terminal.
        sys.stdout.reconfigure(errors="backslashreplace")


@contextlib.contextmanager
def _collecting_no_garbage() -> Iterator[None]:
    """Keep the garbage collector away from what the first imports make, which stays until exit."""
    if "chainer" in sys.modules:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _require_chainer() -> None:
    """Import Chainer. Explain the failure if a broken copy in site-packages hides ours."""
    for name in ("chainer", "chainercv"):
        try:
            importlib.import_module(name)
        except Exception as error:
            spec = importlib.util.find_spec(name)
            if spec is None:
                raise UserError(f"{name} is missing; install chainer_det with pip") from error
            if "_chainer_det_upstream" in str(spec.origin):
                raise
            raise UserError(
                f"the {name} at {spec.origin} hides the one that chainer_det ships, and cannot be "
                f"imported ({error!r}). Remove it: pip uninstall {name}"
            ) from error
