"""Writes the results drawn on their images and videos, and class masks as PNG files."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from chainer_det.data.frames import Location, is_video, public_name
from chainer_det.drawing.boxes import encode_picture
from chainer_det.drawing.counters import Overlays, draw_counters
from chainer_det.drawing.masks import palette
from chainer_det.files import partial_name
from chainer_det.inference.result import DetectionResult
from chainer_det.inference.sinks.base import Sink
from chainer_det.inference.sources import Images, Source
from chainer_det.outputs import Outputs, with_ending, writing_to
from chainer_det.structures.boxes import Array

if TYPE_CHECKING:
    from chainer_det.data.video import Video, VideoWriter

_MAX_WAITING_BYTES = 100_000_000


class Pictures(Sink):
    """Draws and encodes in a thread of its own, so that detection goes on meanwhile."""

    def __init__(
        self,
        folder: Path,
        outputs: Outputs,
        media: Mapping[Location, str],
        overlays: Callable[[], Overlays] = list,
    ) -> None:
        self._outputs, self._overlays = outputs, overlays
        self._paths = {
            public_name(at): outputs.claim_free_name((folder / name).with_suffix(_suffix(at)))
            for at, name in media.items()
        }
        self._waiting: deque[Future[None]] = deque()
        self._writer: VideoWriter | None = None

    @contextlib.contextmanager
    def receiving(self, source: Source) -> Iterator[None]:
        with contextlib.nullcontext() if isinstance(source, Images) else self._recording(source):
            with ThreadPoolExecutor(1) as self._thread:
                yield
            self._wait(until=0)

    def add(self, result: DetectionResult) -> None:
        self._waiting.append(self._thread.submit(self._draw, result, self._overlays()))
        self._wait(until=int(np.clip(_MAX_WAITING_BYTES // result.image.size, 1, 16)))

    def _wait(self, until: int) -> None:
        """Waits until so few pictures are left to do, and raises the error of any that failed."""
        while len(self._waiting) > until:
            self._waiting[0].result()  # A failed one stays, so that its video is never kept.
            self._waiting.popleft()

    def _draw(self, result: DetectionResult, overlays: Overlays) -> None:
        picture, path = result.draw(), self._paths[str(result.source)]
        draw_counters(picture, overlays)
        if self._writer and result.time is not None:
            with writing_to(path):
                self._writer.write(np.asarray(picture), result.time)
        else:
            self._outputs.write(path, encode_picture(picture, path.suffix), sync=False)

    @contextlib.contextmanager
    def _recording(self, video: "Video") -> Iterator[None]:
        """Writes the drawn video. An unfinished one gets another name, to replace no whole one."""
        from chainer_det.data.video import VideoWriter

        path = self._paths[video.name]
        partial, unfinished = partial_name(path), with_ending(path, "_unfinished")
        try:
            with writing_to(path):
                with VideoWriter(partial, video.rate / video.every) as self._writer:
                    yield
                if self._writer.n_frames and (video.is_read_to_end or video.is_live):
                    self._outputs.move_in(partial, path)
                    self._outputs.remove_if_own(unfinished)
                elif self._writer.n_frames:
                    self._outputs.move_in(partial, self._outputs.claim_free_name(unfinished))
        finally:
            with contextlib.suppress(OSError):
                partial.unlink()


class Masks(Sink):
    """Writes each class mask as a PNG. A video's go into a folder, named by their frames."""

    def __init__(self, folder: Path, outputs: Outputs, media: Mapping[Location, str]) -> None:
        self.folder, self._outputs, self.count = folder, outputs, 0
        self._names = {public_name(location): name for location, name in media.items()}

    def add(self, result: DetectionResult) -> None:
        if result.mask is not None:
            path = self.folder / self._names[str(result.source)]
            path = path if result.time is None else path.with_suffix("") / f"{result.frame:06}"
            path = self._outputs.claim_free_name(path.with_suffix(".png"))
            self._outputs.write(path, _encode_mask(result.mask), sync=False)
            self.count += 1


def _suffix(location: Location) -> str:
    if is_video(location):
        return ".mp4"
    return ".png" if str(location).lower().endswith(".png") else ".jpg"


def _encode_mask(mask: Array) -> bytes:
    """Encodes a PNG of the values, with a palette as VOC's have. Void becomes the highest value."""
    if mask.max() >= 255:
        return encode_picture(Image.fromarray(mask.astype(np.uint16)), ".png")
    image = Image.fromarray(mask.astype(np.uint8))
    image.putpalette(palette(256).tobytes())
    return encode_picture(image, ".png")
