"""Text that grows throughout a run, and is saved in every snapshot."""

import zlib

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
        """A whole zlib stream, as an array for a serializer."""
        return np.frombuffer(self._compressed + self._compressor.copy().flush(), np.int8)
