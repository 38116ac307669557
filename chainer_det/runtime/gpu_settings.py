"""Applies the `gpu` key of a config."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass

import chainer
from chainer.backends import cuda

from chainer_det.config.kinds import NonNegative
from chainer_det.runtime.per_thread import PerThread


@dataclass(frozen=True)
class GPUSettings:
    workspace_mb: NonNegative = 1024  # cuDNN's scratch memory for one convolution.
    autotune: bool = False  # Time cuDNN's algorithms for each new shape.
    tf32: bool = True
    deterministic: bool = False

    @property
    def workspace(self) -> int:
        return int(self.workspace_mb * (1 << 20))


_of_process = GPUSettings()
_of_thread: PerThread[GPUSettings | None] = PerThread(None)


def current() -> GPUSettings:
    return _of_thread.get() or _of_process


def configure(settings: GPUSettings) -> None:
    """Apply the settings to the whole process."""
    global _of_process
    _of_process = settings
    prepare_libraries(settings)
    chainer.global_config.autotune = settings.autotune and not settings.deterministic
    chainer.global_config.cudnn_deterministic = settings.deterministic


def prepare_libraries(settings: GPUSettings) -> None:
    """Set the environment variables, which CuPy and CUDA read once, at the first computation."""
    os.environ.setdefault("CUPY_TF32", str(int(settings.tf32)))
    if not settings.tf32:
        os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
    if cuda.cudnn_enabled:
        cuda.set_max_workspace_size(settings.workspace)


@contextlib.contextmanager
def applied(settings: GPUSettings) -> Iterator[None]:
    """Within the block, the calling thread's convolutions follow these settings."""
    with (
        _of_thread.set(settings),
        chainer.using_config("autotune", settings.autotune and not settings.deterministic),
        chainer.using_config("cudnn_deterministic", settings.deterministic),
    ):
        yield
