"""Reads video from a file, a camera or a URL, and writes it to a file, through PyAV."""

import contextlib
import errno
import itertools
import logging
import os
import re
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import BinaryIO, NamedTuple, Self, cast

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import Colorspace, VideoReformatter

from chainer_det.data.frames import Frame, Location, public_name
from chainer_det.errors import UserError
from chainer_det.structures.boxes import Array

SILENCE_SECONDS = 10.0  # A stream that sends nothing for this long has broken off.

_TIME_BASE = Fraction(1, 90_000)
_WITHOUT_TIMES = ("mpjpeg", "mjpeg", "jpeg_pipe")  # FFmpeg assumes 25 frames a second for these.

logger = logging.getLogger(__name__)


class _Decoded(NamedTuple):
    frame: av.VideoFrame
    number: int
    time: float


class Video:
    """An open video, which yields every `every`th frame, upright. Close it with `with`.

    A camera, or a URL that states no duration, is live: it yields its newest frame and drops the
    rest, and it ends once `should_stop` returns True.
    """

    def __init__(
        self, location: Location, every: int = 1, should_stop: Callable[[], object] = bool
    ) -> None:
        self.name, self.every, self._should_stop = public_name(location), every, should_stop
        self._resources, self._is_closing = contextlib.ExitStack(), threading.Event()
        self._reader: threading.Thread | None = None
        self.is_read_to_end, self.n_dropped = False, 0
        try:
            self._container = self._resources.enter_context(self._open(location))
            self._stream = cast(av.VideoStream, self._container.streams.best("video"))
            if not (self._stream and self._stream.codec_context):
                raise OSError(0, "it has no picture that can be decoded")
        except (av.FFmpegError, OSError) as error:
            self._resources.close()
            what = (
                "not a video that can be read" if isinstance(location, Path) else "cannot be opened"
            )
            is_tls = re.match(r"(https|rtsps|rtmps)://", self.name) and error.errno == errno.EIO
            hint = "; if it has its own certificate, name that in SSL_CERT_FILE" if is_tls else ""
            # The cause is left out, because PyAV's message has the whole URL.
            raise UserError(f"{self.name}: {what}: {error.strerror}{hint}") from None
        rate = self._stream.average_rate or self._stream.guessed_rate or 0
        self.rate = Fraction(rate if 0 < rate < 1000 else 25)  # Frames a second.
        self.is_live = not isinstance(location, Path) and not self._container.duration
        stated = self._stream.frames / self.rate or (self._container.duration or 0) / av.time_base
        self._duration = float(stated)
        self.length = round(stated * self.rate / every) or None  # Some formats only estimate it.
        decoded = self._decode()
        if not (first := next(decoded, None)):
            self._resources.close()
            raise UserError(f"{self.name}: not a video with a frame that can be decoded")
        self._decoded = itertools.chain([first], decoded)

    def _open(self, location: Location) -> InputContainer:
        source: str | BinaryIO
        if isinstance(location, Path):
            # A playlist can pose as a video, and must not reach other files or the network.
            source = self._resources.enter_context(open(location, "rb"))  # noqa: SIM115
            options = {"protocol_whitelist": "none"}
        elif isinstance(location, int):
            source, options = self.name, {}
        else:
            trusted = ssl.get_default_verify_paths().cafile
            source, options = location, {"analyzeduration": "500000", "rtsp_flags": "prefer_tcp"}
            options |= {"tls_verify": "1"} | ({"ca_file": trusted} if trusted else {})
        return av.open(
            source,
            "r",
            format="v4l2" if isinstance(location, int) else None,
            container_options=options,
            timeout=None if isinstance(location, Path) else SILENCE_SECONDS,
            metadata_errors="replace",
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._is_closing.set()
        if self._reader:
            self._reader.join(1)  # It closes the stream itself, once its read returns.
        else:
            self._resources.close()

    def __iter__(self) -> Iterator[Frame]:
        wanted = (item for item in self._decoded if item.number % self.every == 0)
        converter = VideoReformatter()
        for frame, number, seconds in self._newest(wanted) if self.is_live else wanted:
            pixels = converter.reformat(frame, format="rgb24").to_ndarray()
            upright = np.ascontiguousarray(np.rot90(pixels, round(frame.rotation / 90)))
            yield Frame(upright, self.name, number, seconds)

    def _decode(self) -> Iterator[_Decoded]:
        """Gives each frame a time that is later than the last one's, whatever the file says."""
        kind, first, seconds = self._container.format.name, None, -1.0
        for number, frame in enumerate(self._frames()):
            stamp = time.monotonic() if self.is_live and kind in _WITHOUT_TIMES else frame.time
            if first is None:
                first, started = stamp or 0, time.monotonic()
            stated = (stamp or 0) - first
            seconds = stated if stated > seconds else seconds + float(1 / self.rate)
            if self.is_live and kind == "hls":  # It arrives in bursts of several seconds.
                self._is_closing.wait(min(started + seconds - time.monotonic(), 1))
            yield _Decoded(frame, number, seconds)

    def _frames(self) -> Iterator[av.VideoFrame]:
        """Decodes all that can be decoded, and warns of the rest."""
        start, end, n_damaged, problem = None, 0.0, 0, None
        try:
            for packet in self._container.demux():
                if self._is_closing.is_set():
                    return
                if (stamp := packet.dts if packet.pts is None else packet.pts) is not None:
                    start = float(stamp * packet.time_base) if start is None else start
                    end = max(end, float((stamp + (packet.duration or 0)) * packet.time_base))
                if packet.stream.index == self._stream.index:
                    try:
                        yield from self._stream.decode(packet)
                    except av.InvalidDataError:
                        n_damaged += 1
        except (av.FFmpegError, OSError) as error:
            is_silent = isinstance(error, av.ExitError)
            cause = f"nothing came for {SILENCE_SECONDS:g} seconds" if is_silent else error.strerror
            problem = f"it broke off: {cause}"
        if not problem and (read := end - (start or 0)) < 0.98 * self._duration - 1 / self.rate:
            problem = f"only {read:.1f} of its {self._duration:.1f} seconds could be read"
        elif not problem and n_damaged:
            problem = f"{n_damaged} damaged frames were skipped"
        if problem and not self._is_closing.is_set():
            logger.warning(f"{self.name}: {problem}")
        self.is_read_to_end = True

    def _newest(self, items: Iterator[_Decoded]) -> Iterator[_Decoded]:
        """Reads `items` in a thread as they come, and yields the latest whenever it is asked."""
        waiting: list[_Decoded] = []
        changed = threading.Condition()

        def read() -> None:
            with self._resources:
                for item in items:
                    with changed:
                        self.n_dropped += len(waiting)
                        waiting[:] = [item]
                        changed.notify()

        self._reader = threading.Thread(target=read, daemon=True)
        self._reader.start()
        while not self._should_stop() and (self._reader.is_alive() or waiting):
            with changed:
                newest = waiting.pop() if changed.wait_for(lambda: waiting, 0.1) else None
            if newest:
                yield newest


class VideoWriter:
    """Writes H.264 in MP4 to `path`, without sound. A failed write raises `OSError`."""

    def __init__(self, path: Path, rate: Fraction) -> None:
        self._container = av.open(f"file:{os.path.abspath(path)}", "w", format="mp4")
        # With B-frames, players misjudge the duration when frames are unevenly spaced.
        options = {"preset": "superfast", "bf": "0"}
        self._stream = self._container.add_stream("libx264", rate.limit_denominator(1001), options)
        self._stream.codec_context.time_base = _TIME_BASE
        self._stream.codec_context.colorspace = 1  # BT.709, as the frames are converted.
        self._converter, self._last, self._step = VideoReformatter(), -1, 1 / rate / _TIME_BASE
        self.n_frames = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._container:
            if self.n_frames:
                self._encode(None)

    def write(self, pixels: Array, seconds: float) -> None:
        """Adds an HWC uint8 RGB frame that appears at the time `seconds`."""
        height, width = pixels.shape[:2]
        if height % 2 or width % 2:  # Colour is stored for squares of four pixels.
            pixels = np.pad(pixels, [(0, height % 2), (0, width % 2), (0, 0)], "edge")
        if not self.n_frames:  # Later frames are resized to this, if a stream changes its size.
            self._stream.height, self._stream.width = pixels.shape[:2]
        self.n_frames += 1
        frame = self._converter.reformat(
            av.VideoFrame.from_ndarray(pixels, "rgb24"),
            *(self._stream.width, self._stream.height, "yuv420p"),
            dst_colorspace=Colorspace.ITU709,
            dst_color_range="MPEG",
        )
        self._last = max(round(seconds / _TIME_BASE), self._last + 1)
        frame.pts, frame.time_base = self._last, _TIME_BASE
        self._encode(frame)

    def _encode(self, frame: av.VideoFrame | None) -> None:
        for packet in self._stream.encode(frame):
            packet.duration = round(self._step)  # Only the last frame's is used.
            self._container.mux(packet)
