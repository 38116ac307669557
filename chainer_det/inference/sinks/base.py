"""Defines the base class of the sinks."""

import abc
import contextlib
from collections.abc import Iterator

from chainer_det.inference.result import DetectionResult
from chainer_det.inference.sources import Source


class Sink(abc.ABC):
    """Claims its files when it is made, so that a refusal comes before the work."""

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Surrounds the whole run. Files get their names at its end, unless the block raises."""
        yield

    @contextlib.contextmanager
    def receiving(self, source: Source) -> Iterator[None]:
        """Surrounds the results of one source. An error that ends them early is not seen here."""
        yield

    @abc.abstractmethod
    def add(self, result: DetectionResult) -> None: ...
