"""Ends the whole job, with one message, when any rank fails."""

import os
import sys
import time
import traceback
from types import TracebackType
from typing import TYPE_CHECKING

from chainer_det.errors import UserError
from chainer_det.runtime.console import tolerating_closed_output
from chainer_det.runtime.world import launched_as, start_mpi

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

# A failed rank waits this long to learn whether the others have failed too.
GRACE_SECONDS = 2.0

_channel: "Intracomm | None" = None


def guard_job() -> None:
    """Make an uncaught exception on one rank end all ranks. Every rank must call this."""
    global _channel
    if _channel is None and launched_as()[1] > 1:
        # Failures need their own channel, because other ranks may be inside any collective call.
        _channel = start_mpi().COMM_WORLD.Dup()
        sys.excepthook = _end_job_on_exception


def end_job(message: str, status: int) -> int:
    """Print `message` once for the job. Return `status`, unless other ranks must be aborted."""
    if _channel is None:
        if launched_as()[0] == 0:
            _print_error(message)
        else:
            time.sleep(GRACE_SECONDS)  # The launcher might end rank 0 before it has printed.
        return status
    everyone_failed = _channel.Ibarrier()
    # Higher ranks wait longer, so that the lowest failed rank prints its error and ends the rest.
    deadline = time.monotonic() + GRACE_SECONDS * (1 + min(_channel.rank, 8) / 4)
    while not everyone_failed.Test():
        if time.monotonic() > deadline:
            _print_error(
                f"rank {_channel.rank} of {_channel.size} failed, which ends the job:\n{message}"
            )
            time.sleep(0.2)  # The launcher drops output that it has not yet passed on.
            _channel.Abort(status)
        time.sleep(0.01)
    messages = _channel.allgather(message)
    if _channel.rank == 0:
        distinct = dict.fromkeys(messages)
        for text in distinct:
            _print_error(text if len(distinct) == 1 else f"rank {messages.index(text)}: {text}")
    _channel.Barrier()
    return status


def _print_error(message: str) -> None:
    with tolerating_closed_output():
        sys.stdout.flush()
        print(message, file=sys.stderr)


def _end_job_on_exception(
    kind: type[BaseException], error: BaseException, trace: TracebackType | None
) -> None:
    text = "".join(traceback.format_exception(kind, error, trace))
    os._exit(end_job(text, 2 if isinstance(error, UserError) else 1))
