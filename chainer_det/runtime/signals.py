"""Turns a request to stop into a flag that training and prediction read between their steps."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator
from types import FrameType

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)


class StopRequest:
    # The command line sets this when no host program waits to have its handlers back. They then
    # stay after a request, so that a late copy of the signal cannot cut the orderly exit short.
    owns_process = False

    def __init__(self, step: str = "iteration") -> None:
        self.signal = 0
        self._step, self._received_at = step, 0.0

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield  # Python delivers signals to the main thread only.
            return
        numbers = set(STOP_SIGNALS)
        if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # As under `nohup`.
            numbers.remove(signal.SIGHUP)
        previous = {number: signal.signal(number, self._receive) for number in numbers}
        try:
            yield
        finally:
            if not (self.signal and self.owns_process):
                for number, handler in previous.items():
                    signal.signal(number, handler or signal.SIG_DFL)

    def _receive(self, number: int, _: FrameType | None) -> None:
        if not self.signal:
            self.signal, self._received_at = number, time.monotonic()
            if number == signal.SIGINT:
                notice = f"\nStopping after this {self._step}; Ctrl-C again stops at once.\n"
                with contextlib.suppress(OSError):  # The same key press may have ended a `tee`.
                    os.write(2, notice.encode())
        # One key press can arrive twice: from the terminal and through the launcher.
        elif number == signal.SIGINT and time.monotonic() - self._received_at > 0.5:
            raise KeyboardInterrupt
