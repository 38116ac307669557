"""Passes each source's frames through the detector and a tracker, to the sinks."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from chainer_det.errors import UserError
from chainer_det.inference.detector import Detector
from chainer_det.inference.result import Classes
from chainer_det.inference.sinks.base import Sink
from chainer_det.inference.sources import Source
from chainer_det.inference.tracking import tracker_for
from chainer_det.runtime.progress import progress
from chainer_det.runtime.signals import StopRequest
from chainer_det.structures.threshold import Threshold


class PredictRun:
    """Runs `predict` once. `counts` has its objects by class, or with `track` its tracks."""

    def __init__(
        self, detector: Detector, threshold: Threshold, classes: Classes, track: bool
    ) -> None:
        self._detector, self._threshold, self._classes = detector, threshold, classes
        self._track, self.stop = track, StopRequest("batch")
        self.failure: BaseException | None = None
        self.counts: Counter[str] = Counter()
        self.n_images = self.n_frames = self.n_dropped = 0

    def run(self, sources: Iterable[Source], sinks: Sequence[Sink]) -> None:
        """Gives each result to the sinks in order.

        After a signal or an error, the sinks keep what was finished, and the error is left in
        `failure`. If nothing was finished, this raises, and earlier files stay as they are.
        """
        with self.stop.listening(), self._entered(sink.writing() for sink in sinks):
            with self._noting_failure():
                for source in sources:
                    with self._entered(s.receiving(source) for s in sinks), self._noting_failure():
                        self._feed(source, sinks)
                    if self.failure or self.stop.signal:
                        break
            if not self.n_images + self.n_frames:
                if self.stop.signal and not self.failure:
                    raise KeyboardInterrupt
                raise self.failure or UserError("no image could be read")

    def _feed(self, source: Source, sinks: Sequence[Sink]) -> None:
        tracker = tracker_for(self._threshold.value, source.rate) if self._track else None
        shown = progress(source, source.name, source.length)
        frames = itertools.takewhile(lambda _: not self.stop.signal, shown)
        search, names = self._detector.search, self._detector.label_names
        try:
            for result in search(frames, self._threshold, self._classes, tracker, source.is_live):
                for sink in sinks:
                    sink.add(result)
                self.n_images += result.frame is None
                self.n_frames += result.frame is not None
                self.counts.update(() if tracker else result.names)
        finally:
            self.n_dropped += source.n_dropped
            if tracker:
                self.counts.update({names[label]: n for label, n in tracker.counts.items()})

    @contextlib.contextmanager
    def _entered(self, contexts: Iterable[contextlib.AbstractContextManager]) -> Iterator[None]:
        """Leaves each context by itself, so that a sink that fails spoils no other's files."""
        with contextlib.ExitStack() as stack:
            entered = []
            for context in contexts:
                entered.append(stack.enter_context(contextlib.ExitStack()))
                entered[-1].enter_context(context)
            yield
            for one in entered:
                with self._noting_failure():
                    one.close()

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.failure = self.failure or error
