"""Chooses the device that a rank computes on."""

import functools
import logging
import os
from typing import Literal

import chainer
from chainer.backends import cuda

from chainer_det.config.kinds import Natural
from chainer_det.errors import UserError
from chainer_det.runtime.world import Communicator, all_gather

DeviceSetting = Literal["auto", "cpu"] | Natural

_NO_CUPY = "CuPy is not installed (the cuda11, cuda12 and cuda13 extras bring it)"

logger = logging.getLogger(__name__)


def count_gpus() -> tuple[int, str]:
    """Return the number of usable GPUs, and the reason if there is none."""
    if not cuda.available:
        error = cuda._resolution_error
        missing = isinstance(error, ModuleNotFoundError) and error.name == "cupy"
        return 0, _NO_CUPY if missing else f"CuPy cannot be imported: {error}"
    try:
        return cuda.cupy.cuda.runtime.getDeviceCount(), "CUDA sees no GPU"
    except RuntimeError as error:
        return 0, f"CUDA cannot start; is NVIDIA's driver missing or too old? ({error})"


def wants_gpu(setting: DeviceSetting) -> bool:
    if setting == "cpu":
        return False
    n_gpus, reason = count_gpus()
    if setting != "auto" and n_gpus == 0:
        raise UserError(f"device: GPU {setting} cannot be used: {reason}. Use device=cpu instead.")
    return n_gpus > 0


def select_device(setting: DeviceSetting, comm: Communicator) -> chainer.backend.Device:
    """Return this rank's Chainer device. Ranks that see the same GPUs take consecutive ones."""
    (n_gpus, reason), on_gpu = count_gpus(), wants_gpu(setting)
    # A scheduler that gives each rank its own card may call every one of them GPU 0.
    uuids = [_gpu_uuid(number) for number in range(n_gpus)] if on_gpu else []
    visible = (os.uname().nodename, os.environ.get("CUDA_VISIBLE_DEVICES"), uuids)
    sharing_ranks = [
        rank for rank, other in enumerate(all_gather(comm, visible)) if other == visible
    ]
    if not on_gpu:
        if setting == "auto":
            gpu_expected = reason != _NO_CUPY or os.path.exists("/proc/driver/nvidia")
            level = logging.WARNING if gpu_expected else logging.INFO
            _log_once(f"device: using the CPU: {reason}", level)
        return chainer.get_device("@numpy")
    first = setting if isinstance(setting, int) else 0
    if first + len(sharing_ranks) > n_gpus:
        raise UserError(
            f"device: {len(sharing_ranks)} rank(s) on this node need a GPU each from number "
            f"{first}, but it has {n_gpus}. Start fewer ranks, or use device=cpu."
        )
    number = first + sharing_ranks.index(comm.rank)
    try:
        device = chainer.get_device(f"@cupy:{number}")
        device.use()
        float((device.xp.ones(1, "f") + 1)[0])  # This compiles and runs a kernel.
    except Exception as error:
        raise UserError(
            f"device: GPU {number} cannot be used: {str(error).strip()[:400]}\nInstall the extra "
            "that matches the driver (`chainer-det info` shows it), or use device=cpu."
        ) from error
    _log_once(f"device: using GPU {number}, {gpu_name(number)}", logging.INFO)
    return device


def gpu_name(number: int) -> str:
    properties = cuda.cupy.cuda.runtime.getDeviceProperties(number)
    return f"{properties['name'].decode()} ({properties['totalGlobalMem'] / 2**30:.0f} GiB)"


def _gpu_uuid(number: int) -> bytes:
    """Return the GPU's UUID, which some builds of CuPy lack.

    CuPy reads the 16 bytes as a C string, so other bytes may follow them.
    """
    return cuda.cupy.cuda.runtime.getDeviceProperties(number).get("uuid", b"")[:16]


def upload_early(batch: list[tuple[object, ...]]) -> list[tuple[object, ...]]:
    """Start copying each example's uint8 image to the current GPU, while that computes.

    CuPy stages the copy in pinned memory. The batch must be kept until the copy is done.
    """
    with _copy_stream(cuda.cupy.cuda.runtime.getDevice()) as stream:
        sent = [(cuda.cupy.asarray(example[0]), *example[1:]) for example in batch]
    cuda.cupy.cuda.get_current_stream().wait_event(stream.record())
    return sent


@functools.cache
def _copy_stream(current_gpu: int) -> cuda.Stream:
    """Return this GPU's stream. A stream belongs to the GPU that was current when it was made."""
    return cuda.cupy.cuda.Stream(non_blocking=True)


@functools.cache
def _log_once(message: str, level: int) -> None:
    logger.log(level, message)
