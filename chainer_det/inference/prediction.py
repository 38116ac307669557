"""Runs a detector over image and video files, and writes the results as it goes."""

import contextlib
import fcntl
import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
from PIL import Image

from chainer_det.data.video import Video, VideoWriter, is_video
from chainer_det.drawing.boxes import encode_picture
from chainer_det.drawing.masks import palette
from chainer_det.errors import RunError, UserError
from chainer_det.inference.detector import Detector
from chainer_det.inference.sinks.base import DatasetWriter
from chainer_det.inference.sinks.detections_file import ResultsWriter, result_rows
from chainer_det.outputs import Outputs, with_ending
from chainer_det.runtime.progress import progress
from chainer_det.runtime.signals import StopRequest
from chainer_det.structures.samples import Prediction
from chainer_det.tasks.base import draw
from chainer_det.tasks.scoring import BATCH_SIZE

T = TypeVar("T")

_MAX_BATCH_BYTES = 30_000_000

logger = logging.getLogger(__name__)


class PredictRun:
    """One run of `predict`. Each image and each frame gets the next id.

    `pictures` has the path for each file that is to be drawn, and `masks` is the masks' folder.
    """

    def __init__(
        self,
        detector: Detector,
        threshold: float,
        outputs: Outputs,
        pictures: Mapping[Path, Path],
        masks: Path | None,
        dataset: DatasetWriter | None = None,
    ) -> None:
        self._detector, self._threshold, self._outputs = detector, threshold, outputs
        self._pictures, self._masks, self._dataset = pictures, masks, dataset
        self.n_images = self.n_objects = self.n_masks = self.n_unreadable = 0
        self.stop = StopRequest("batch")

    def run(self, names: Mapping[Path, str], results_path: Path) -> None:
        """Whatever ends the run early, the finished images keep their pictures and detections.

        `names` are those of `find_media`. If no image was finished, earlier files stay as they are.
        """
        self._names = names
        failure: BaseException | None = None
        with (
            self.stop.listening(),
            _locked(results_path.parent),
            self._outputs.open(results_path) as file,
        ):
            self._results = ResultsWriter(file, results_path)
            try:
                failure = self._detect_in_all(list(names))
            except RunError as error:  # The dataset could not be completed.
                failure = error
            if not self.n_images:
                if self.stop.signal and not failure:
                    raise KeyboardInterrupt
                raise failure or UserError("no image could be read")
            self._results.finish()
        self._outputs.warn_of_avoided()
        if failure:
            kept = f"The detections of the {self.n_images} finished images are in {results_path}."
            if isinstance(failure, RunError):
                raise RunError(f"{str(failure).rstrip('.')}. {kept}") from failure
            logger.warning(kept)
            raise failure

    def _detect_in_all(self, files: Sequence[Path]) -> BaseException | None:
        """Returns what ended the work early, once the dataset of the finished images is whole."""
        with contextlib.ExitStack() as stack:
            if self._dataset:
                stack.enter_context(self._dataset.writing(self._detector.label_names))
            try:
                self._detect_in_images([file for file in files if not is_video(file)])
                for file in filter(is_video, files):
                    if not self.stop.signal:
                        self._detect_in_video(file)
            except BaseException as error:
                return error
        return None

    def _detect_in_images(self, files: Sequence[Path]) -> None:
        for file, pixels, found in self._detect(self._readable(progress(files, "Detecting"))):
            with contextlib.ExitStack() as stack:
                if target := self._pictures.get(file):
                    output = stack.enter_context(self._outputs.open(target, sync=False))
                    output.write(encode_picture(self._draw(pixels, found), target.suffix))
                    output.flush()
                # Inside the block, so that a picture is kept only together with its rows.
                self._record(file, pixels, found)

    def _readable(self, files: Iterable[Path]) -> Iterator[tuple[Path, np.ndarray]]:
        for file in files:
            try:
                pixels = self._detector.read_pixels(file)
            except UserError as error:
                self._skip(error)
            else:
                yield file, pixels

    def _detect_in_video(self, file: Path) -> None:
        try:
            video = Video(file)
        except UserError as error:
            return self._skip(error)
        target = self._pictures.get(file)
        drawn = VideoWriter(target, video.rate, video.size) if target else contextlib.nullcontext()
        with video, drawn as writer:
            frames = enumerate(progress(video, file.name))
            timed = (((number, frame.end), frame.pixels) for number, frame in frames)
            for (number, end), pixels, found in self._detect(timed):
                self._record(file, pixels, found, number)
                if writer:
                    writer.write(np.asarray(self._draw(pixels, found)), end)
            if not (target and writer):
                return
            unfinished = with_ending(target, "_unfinished")
            if video.is_read_to_end:
                self._outputs.move_in(writer.finish(), target)
                self._outputs.remove_if_own(unfinished)
            elif writer.n_frames:
                self._outputs.move_in(writer.finish(), self._outputs.claim_free_name(unfinished))

    def _detect(
        self, items: Iterable[tuple[T, np.ndarray]]
    ) -> Iterator[tuple[T, np.ndarray, Prediction]]:
        for batch in self._batches(items):
            keys, images = zip(*batch)
            yield from zip(keys, images, self._detector.find(images, self._threshold))

    def _draw(self, pixels: np.ndarray, found: Prediction) -> Image.Image:
        return draw(self._detector.tasks, pixels, found, self._detector.label_names)

    def _record(
        self, file: Path, pixels: np.ndarray, found: Prediction, frame: int | None = None
    ) -> None:
        if found.class_mask is not None and self._masks:
            path = self._masks / self._names[file]
            path = path if frame is None else path.with_suffix("") / f"{frame:06}"
            path = self._outputs.claim_free_name(path.with_suffix(".png"))
            self._outputs.write(path, _encode_mask(found.class_mask), sync=False)
            self.n_masks += 1
        if self._dataset:
            self._dataset.add(file, pixels, found.instances, frame)
        names, ids = self._detector.label_names, self._detector.category_ids
        rows = result_rows(self.n_images, str(file), self._detector.tasks, found, names, ids)
        self._results.add(rows if frame is None else [row | {"frame": frame} for row in rows])
        self.n_images += 1
        self.n_objects += len(rows)

    def _skip(self, error: UserError) -> None:
        logger.warning(f"Skipped {error}")
        self.n_unreadable += 1

    def _batches(
        self, items: Iterable[tuple[T, np.ndarray]]
    ) -> Iterator[list[tuple[T, np.ndarray]]]:
        """Large images go alone. Ends early once a signal has asked to stop."""
        batch: list[tuple[T, np.ndarray]] = []
        for item in items:
            if self.stop.signal:
                return
            batch.append(item)
            if len(batch) == BATCH_SIZE or sum(p.size for _, p in batch) > _MAX_BATCH_BYTES:
                yield batch
                batch.clear()
        if batch:
            yield batch


def _encode_mask(mask: np.ndarray) -> bytes:
    """A PNG of the values, with a palette as VOC's have. Void becomes the highest value."""
    if mask.max() >= 255:
        return encode_picture(Image.fromarray(mask.astype(np.uint16)), ".png")
    image = Image.fromarray(mask.astype(np.uint8))
    image.putpalette(palette(256).tobytes())
    return encode_picture(image, ".png")


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Two runs in one folder would mix their rows in one file."""
    with contextlib.ExitStack() as held:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(folder, os.O_RDONLY)
            held.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(
                f"another `predict` is writing in {folder}; choose another --out"
            ) from None
        except OSError:
            pass  # Some network file systems cannot lock. Other faults show at the first write.
        yield
