"""Video files, frame by frame, through OpenCV."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import cv2
import numpy as np

from chainer_det.errors import RunError, UserError

VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv")

logger = logging.getLogger(__name__)


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


class Video(contextlib.AbstractContextManager["Video"]):
    """Yields HWC uint8 RGB frames."""

    def __init__(self, path: Path) -> None:
        os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")  # Our own message says it.
        self._path, self._capture = path, cv2.VideoCapture(str(path.absolute()), cv2.CAP_FFMPEG)
        readable, self._first = self._capture.read()
        if not readable:
            self._capture.release()
            raise UserError(f"{path}: not a video that OpenCV can decode")

    def __len__(self) -> int:
        """As the file states it, which some formats only estimate."""
        return max(int(self._capture.get(cv2.CAP_PROP_FRAME_COUNT)), 1)

    def __iter__(self) -> Iterator[np.ndarray]:
        frame, count = self._first, 0
        while frame is not None:
            yield cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)
            frame, count = self._capture.read()[1], count + 1
        if count < 0.98 * len(self) - 1:
            logger.warning(f"{self._path}: only {count} of its {len(self)} frames could be read")

    def __exit__(self, *_: object) -> None:
        self._capture.release()

    @contextlib.contextmanager
    def writer(self, target: Path) -> Iterator[Callable[[np.ndarray], None]]:
        """For an MP4 file of this one's size and rate, without sound."""
        rate, size = self._capture.get(cv2.CAP_PROP_FPS), self._first.shape[1::-1]
        target.parent.mkdir(parents=True, exist_ok=True)
        codec = cv2.VideoWriter_fourcc(*"mp4v")
        out = cv2.VideoWriter(str(target.absolute()), codec, rate if 0 < rate < 1000 else 25, size)
        if not out.isOpened():
            raise RunError(f"cannot write {target}")
        try:
            yield lambda pixels: out.write(cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR))
        finally:
            out.release()
