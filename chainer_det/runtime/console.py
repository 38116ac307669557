"""Keeps a training alive when its terminal or the reader of its output has gone."""

import contextlib
import errno
import logging
import os
import sys
from collections.abc import Iterable, Iterator
from typing import TextIO, cast

from chainer_det.runtime.world import launched_as


class _TolerantStream:
    """Passes text on to `stream`, and drops it if that fails."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._ignoring_failure():
            self._stream.write(text)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def flush(self) -> None:
        with self._ignoring_failure():
            self._stream.flush()

    @contextlib.contextmanager
    def _ignoring_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno in (errno.EPIPE, errno.EIO, errno.EBADF):  # These never recover.
                discard_output(self._stream)


@contextlib.contextmanager
def tolerating_closed_output() -> Iterator[None]:
    """Within the block, printing never raises."""
    out, err = (
        cast(TextIO, _TolerantStream(stream)) if stream else stream
        for stream in (sys.stdout, sys.stderr)
    )
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            yield
        finally:
            for stream in filter(None, (out, err)):
                stream.flush()


def discard_output(stream: TextIO) -> None:
    """Point `stream` at the null device, so that Python's last flush succeeds too."""
    with contextlib.suppress(OSError), open(os.devnull, "wb") as null:
        os.dup2(null.fileno(), stream.fileno())


def open_missing_streams() -> None:
    """Open the null device for each standard stream that is closed, as after `>&-`.

    Otherwise the next file to be opened would get its descriptor, and with it the printed text.
    """
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115


class Console(logging.Handler):
    """Prints rank 0's messages: warnings to standard error, and the others to standard output."""

    def emit(self, record: logging.LogRecord) -> None:
        if launched_as()[0] != 0:
            return
        if record.levelno >= logging.WARNING:
            print(f"warning: {record.getMessage()}", file=sys.stderr, flush=True)
        else:
            print(record.getMessage(), flush=True)
