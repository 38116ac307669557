"""Connects the ranks of a job. One process is a world of size one, and needs no MPI."""

import ctypes
import os
from collections.abc import Callable
from importlib import metadata
from types import ModuleType
from typing import TYPE_CHECKING, Protocol, TypeVar, cast

from chainer_det.errors import RunError, UserError

if TYPE_CHECKING:
    from chainer import Link
    from chainermn.communicators.mpi_communicator_base import MpiCommunicatorBase

T = TypeVar("T")


class Communicator(Protocol):
    """The part of ChainerMN's communicators that we use. `Alone` has it too."""

    rank: int
    size: int
    intra_rank: int
    intra_size: int

    def bcast_obj(self, obj: T | None, root: int = 0) -> T: ...

    def gather_obj(self, obj: T, root: int = 0) -> list[T] | None: ...

    def allreduce_obj(self, obj: T) -> T: ...

    def allreduce(self, x: T) -> T: ...

    def bcast_data(self, model: "Link") -> None: ...

    def multi_node_mean_grad(self, model: "Link", zero_fill: bool = False) -> None: ...


# Open MPI, the MPICH family and Slurm's srun announce the size and the rank in these variables.
_LAUNCHER_VARIABLES = (
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),
    ("PMI_SIZE", "PMI_RANK"),
    ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID"),
)

_communicators: dict[str, Communicator] = {}


class Alone:
    """Answers as a ChainerMN communicator of one rank would."""

    rank = intra_rank = inter_rank = 0
    size = intra_size = inter_size = 1

    def bcast_obj(self, obj: T | None, root: int = 0) -> T:
        return cast(T, obj)  # The root never passes None.

    def gather_obj(self, obj: T, root: int = 0) -> list[T]:
        return [obj]

    def allreduce_obj(self, obj: T) -> T:
        return obj

    def allreduce(self, x: T) -> T:
        return x

    def bcast_data(self, model: object) -> None:
        """The only rank has the weights already."""

    def multi_node_mean_grad(self, model: object, zero_fill: bool = False) -> None:
        """The mean of one gradient is that gradient."""


def launched_as() -> tuple[int, int]:
    """Return this process's rank and the job's size, according to the launcher."""
    for size, rank in _LAUNCHER_VARIABLES:
        if size in os.environ:
            return int(os.environ.get(rank, 0)), int(os.environ[size])
    return 0, 1


def start_mpi() -> ModuleType:
    """Start MPI, check that it sees all launched ranks, and return mpi4py's MPI module."""
    _, size = launched_as()
    # MPICH would abort under Open MPI's launcher, before it could be asked anything.
    if under_open_mpi() and "MPICH" in (mpi_library() or ""):
        raise _mismatch(size)
    # The `mpi` extra's MPICH would also abort under PMIx, which it was built without.
    if "PMIX_RANK" in os.environ and "PMI_SIZE" not in os.environ and _has_mpich_wheel():
        raise _mismatch(size)
    # Loader workers are forked, at which libfabric's EFA provider would otherwise abort.
    os.environ.setdefault("FI_EFA_FORK_SAFE", "1")
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise UserError(
            f"Several ranks, or a named communicator, need mpi4py and an MPI library: {error}\n"
            "Install chainer_det with its `mpi` extra, or mpi4py alone to use your site's MPI."
        ) from error
    if not MPI.Is_initialized():  # `mpi_library` imports it without starting it.
        MPI.Init_thread()
    if size > 1 and MPI.COMM_WORLD.size == 1:
        raise _mismatch(size)
    return MPI


def under_open_mpi() -> bool:
    return "OMPI_COMM_WORLD_SIZE" in os.environ


def _has_mpich_wheel() -> bool:
    return "MPICH" in (mpi_library() or "") and any(metadata.distributions(name="mpich"))


def _mismatch(size: int) -> UserError:
    if "SLURM_STEP_NUM_TASKS" in os.environ and not under_open_mpi():
        return UserError(
            f"Slurm started {size} tasks, but each believes it is alone: srun did not connect "
            f"them in a way that mpi4py's library ({mpi_library()}) understands.\n"
            "Use `srun --mpi=pmi2` with the `mpi` extra or another MPICH, and `--mpi=pmix` with "
            "Open MPI. In a shell from `srun --pty`, `unset SLURM_STEP_NUM_TASKS` to run alone."
        )
    return UserError(
        f"The launcher started {size} processes, but each believes it is alone: this mpiexec "
        f"does not match mpi4py's library ({mpi_library()}).\n"
        "Use the mpiexec of that library (the `mpi` extra puts one beside python), or "
        "uninstall the `mpich` package so that mpi4py loads the launcher's MPI."
    )


def mpi_library() -> str | None:
    """Return the name and version of the MPI library, without starting it."""
    try:
        import mpi4py

        initialize, mpi4py.rc.initialize = mpi4py.rc.initialize, False
        mpi4py.rc.finalize = True
        try:
            from mpi4py import MPI
        finally:
            mpi4py.rc.initialize = initialize
    except (ImportError, RuntimeError):
        return None
    return " ".join(MPI.Get_library_version().splitlines()[0].split(",")[0].split())


def nccl_version() -> int | Exception:
    try:
        from cupy.cuda import nccl

        return nccl.get_version()
    except Exception as error:  # CuPy has several ways to lack it.
        return error


def create_communicator(name: str = "auto", on_gpu: bool = False) -> Communicator:
    if name == "auto" and launched_as()[1] == 1:
        return Alone()
    if name == "auto":
        name = "pure_nccl" if on_gpu else "naive"
    if not on_gpu and name != "naive":
        raise UserError(f"the communicator {name} needs GPUs; on CPUs use auto or naive")
    if on_gpu and name == "naive":
        raise UserError("the communicator naive is for CPUs; on GPUs use auto or non_cuda_aware")
    if on_gpu and isinstance(nccl := nccl_version(), Exception):
        raise UserError(f"several GPUs need NCCL, which the cuda extras install: {nccl}")
    if name not in _communicators:
        world = start_mpi().COMM_WORLD
        if name == "flat" and world.size > 1 and _mpi_refuses_gpu_memory():
            raise UserError(
                f"the communicator flat hands GPU memory to MPI, and {mpi_library()} cannot take "
                "that here; use auto or non_cuda_aware"
            )
        import chainermn

        _communicators[name] = chainermn.create_communicator(name, mpi_comm=world)
    return _communicators[name]


def _mpi_refuses_gpu_memory() -> bool:
    """Ask MPICH or Open MPI whether it lacks CUDA support. Any other library is trusted."""
    ask = getattr(ctypes.CDLL(start_mpi().__file__), "MPIX_Query_cuda_support", None)
    return ask is not None and not ask()


def all_gather(comm: Communicator, value: T) -> list[T]:
    """Return every rank's `value`, in rank order, on every rank."""
    return (
        [value] if comm.size == 1 else cast("MpiCommunicatorBase", comm).mpi_comm.allgather(value)
    )


def from_main(comm: Communicator, value: T) -> T:
    """Return rank 0's `value`, on every rank."""
    # The value travels in a list, because ChainerMN cannot send None.
    return value if comm.size == 1 else comm.bcast_obj([value] if comm.rank == 0 else None)[0]


def on_main(comm: Communicator, work: Callable[[], T]) -> T:
    """Do `work` on rank 0 alone. Every rank gets its result, or raises its error."""
    result: T | None = None
    failure = None
    if comm.rank == 0:
        try:
            result = work()
        except (UserError, RunError) as error:
            failure = error
    result, shared_failure = from_main(comm, (result, failure))
    if shared_failure:
        raise failure or shared_failure
    return cast(T, result)


def multi_node_batch_norm() -> type:
    """Return ChainerMN's link, which computes batch statistics over all ranks."""
    from chainermn.links import MultiNodeBatchNormalization

    return MultiNodeBatchNormalization
