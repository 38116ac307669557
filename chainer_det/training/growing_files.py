"""Keeps a file that grows throughout a run, such as the log, from slowing the run down."""

import contextlib
import time
import zlib
from collections.abc import Iterator

import numpy as np

from chainer_det.structures.boxes import Array


class GrowingText:
    """Compresses each part once, so that a snapshot does not cost more as the run goes on."""

    def __init__(self, start: bytes = b"") -> None:
        self._compressor, self._compressed = zlib.compressobj(), bytearray()
        self.append(start)

    def append(self, part: bytes) -> None:
        self._compressed += self._compressor.compress(part)

    def compressed(self) -> Array:
        """Return the text so far as a complete zlib stream, in an array for a serializer."""
        return np.frombuffer(self._compressed + self._compressor.copy().flush(), np.int8)


class Throttle:
    """After work that took `t` seconds, the next is due once `t / share` seconds have passed."""

    def __init__(self, share: float) -> None:
        self._share, self._due_at = share, 0.0

    def is_due(self) -> bool:
        return time.monotonic() >= self._due_at

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        started = time.monotonic()
        yield
        self._due_at = started + (time.monotonic() - started) / self._share
