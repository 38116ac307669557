"""Chooses the device that a rank computes on."""

from typing import Any, Literal

import chainer
from chainer.backends import cuda

from chainer_det.config.kinds import Natural
from chainer_det.errors import UserError
from chainer_det.runtime.world import Communicator

DeviceSetting = Literal["auto", "cpu"] | Natural


def count_gpus() -> tuple[int, str]:
    """The number of usable GPUs, and the reason if there is none."""
    if not cuda.available:
        error = cuda._resolution_error
        missing = isinstance(error, ModuleNotFoundError) and error.name == "cupy"
        return 0, "CuPy is not installed" if missing else f"CuPy cannot be imported: {error}"
    try:
        return cuda.cupy.cuda.runtime.getDeviceCount(), "CUDA sees no GPU"
    except RuntimeError as error:
        return 0, f"CUDA cannot start: {error}"


def wants_gpu(setting: DeviceSetting) -> bool:
    if setting == "cpu":
        return False
    n_gpus, reason = count_gpus()
    if setting != "auto" and n_gpus == 0:
        raise UserError(f"device: GPU {setting} cannot be used: {reason}. Use device=cpu instead.")
    return n_gpus > 0


def select_device(setting: DeviceSetting, comm: Communicator) -> Any:
    """The Chainer device of this rank. Ranks on one node take consecutive GPUs."""
    if not wants_gpu(setting):
        return chainer.get_device("@numpy")
    first = setting if isinstance(setting, int) else 0
    n_gpus, _ = count_gpus()
    if first + comm.intra_size > n_gpus:
        raise UserError(
            f"device: {comm.intra_size} rank(s) on this node need a GPU each from number {first}, "
            f"but it has {n_gpus}. Start fewer ranks, or use device=cpu."
        )
    device = chainer.get_device(f"@cupy:{first + comm.intra_rank}")
    device.use()
    return device
