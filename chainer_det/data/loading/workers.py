"""Runs one function in forked processes, which hand arrays back through shared memory.

Forking lets workers share the dataset without pickling or copying it. Their memory has no name
in the file system and they watch their parent, so even `kill -9` leaves nothing behind.
"""

import collections
import contextlib
import errno
import gc
import os
import pickle
import signal
import tempfile
import threading
import time
import traceback
import warnings
from collections.abc import Callable
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Generic, NoReturn, TypeVar

import numpy as np

from chainer_det.errors import RunError, UserError
from chainer_det.runtime.console import tolerating_closed_output
from chainer_det.runtime.signals import STOP_SIGNALS
from chainer_det.runtime.threads import thread_budget

SLOTS_PER_WORKER = 2


Task = TypeVar("Task")
Result = TypeVar("Result")


class WorkerPool(Generic[Task, Result]):
    """Returns results in the order of submission, with at most `capacity` under way."""

    def __init__(self, function: Callable[[Task], Result], n_workers: int) -> None:
        self.capacity = n_workers * SLOTS_PER_WORKER
        self._workers: list[_Worker[Task, Result]] = []
        try:
            for _ in range(n_workers):
                self._workers.append(_Worker(function))
        except OSError as error:
            self.close()
            limit = " (`ulimit -n`)" if error.errno == errno.EMFILE else ""
            raise RunError(
                f"cannot start {n_workers} loader workers: {error.strerror}. "
                f"Lower data.workers, or raise the limit{limit}."
            ) from error
        self._pending: collections.deque[tuple[_Worker[Task, Result], int]] = collections.deque()
        self._n_submitted = 0

    @property
    def n_pending(self) -> int:
        return len(self._pending)

    def submit(self, task: Task) -> None:
        assert self.n_pending < self.capacity
        round_number, index = divmod(self._n_submitted, len(self._workers))
        worker, slot = self._workers[index], round_number % SLOTS_PER_WORKER
        worker.send(task, slot)
        self._pending.append((worker, slot))
        self._n_submitted += 1

    def next_result(self) -> Result:
        worker, slot = self._pending.popleft()
        while True:
            for each in self._workers:
                each.require_alive()
            if worker.connection.poll(0.5):
                return worker.receive(slot)

    def close(self) -> None:
        while self._workers:
            self._workers.pop().close()


class _Worker(Generic[Task, Result]):
    def __init__(self, function: Callable[[Task], Result]) -> None:
        self._slots = [_shared_memory() for _ in range(SLOTS_PER_WORKER)]
        self.connection, theirs = Pipe()
        self._running = True
        parent = os.getpid()
        with tolerating_closed_output():
            print(end="", flush=True)  # Or the child would repeat what is buffered.
        # Python warns of forking beside threads; ours are idle, and the child uses none of them.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            self._pid = os.fork()
        if self._pid == 0:
            self.connection.close()
            _serve(function, theirs, self._slots, parent)
        theirs.close()

    def send(self, task: Task, slot: int) -> None:
        try:
            self.connection.send((task, slot))
        except ConnectionError:
            self.require_alive(wait=True)

    def receive(self, slot: int) -> Result:
        try:
            reply = self.connection.recv()
        except (EOFError, ConnectionError):
            self.require_alive(wait=True)
            raise
        if isinstance(reply, Exception):
            raise reply
        structure, lengths = reply
        buffers, offset = [np.empty(length, np.uint8) for length in lengths], 0
        for buffer in buffers:
            offset += os.preadv(self._slots[slot], [buffer.data], offset) if buffer.size else 0
        return pickle.loads(structure, buffers=buffers)

    def require_alive(self, wait: bool = False) -> None:
        ended, status = os.waitpid(self._pid, 0 if wait else os.WNOHANG)
        if ended:
            self._running = False
            code = os.waitstatus_to_exitcode(status)
            how = f"by {signal.Signals(-code).name}" if code < 0 else f"with status {code}"
            hint = "; is the machine out of memory?" if code == -signal.SIGKILL else ""
            raise RunError(f"a loader worker (process {self._pid}) was ended {how}{hint}")

    def close(self) -> None:
        if self._running:
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)
        self.connection.close()
        for slot in self._slots:
            os.close(slot)


def _shared_memory() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("batch")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _serve(
    function: Callable[[Task], Result], connection: Connection, slots: list[int], parent: int
) -> NoReturn:
    try:
        gc.freeze()  # Or a collection would touch, and so copy, every inherited object.
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)  # The parent stops us once it has saved.
        threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
        with thread_budget(1), contextlib.suppress(EOFError):
            while True:
                task, slot = connection.recv()
                connection.send(_work(function, task, slots[slot]))
    finally:
        os._exit(1)  # Past the parent's clean-up, MPI's included.


def _work(
    function: Callable[[Task], Result], task: Task, slot: int
) -> tuple[bytes, list[int]] | Exception:
    try:
        buffers: list[pickle.PickleBuffer] = []
        structure = pickle.dumps(function(task), 5, buffer_callback=buffers.append)
        with open(slot, "wb", closefd=False) as memory:
            memory.seek(0)
            return structure, [memory.write(buffer.raw()) for buffer in buffers]
    except UserError as error:
        return error
    except Exception:
        return RunError(f"a loader worker failed:\n{traceback.format_exc()}")


def _exit_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)
