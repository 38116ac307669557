"""How kernels are compiled: once per machine, and without holding the GIL."""

import contextlib
import fcntl
import functools
import logging
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Protocol, TypeVar

import numba
from llvmlite import ir
from numba.core.base import BaseContext
from numba.core.caching import Cache
from numba.core.compiler_lock import global_compiler_lock
from numba.core.dispatcher import Dispatcher
from numba.core.runtime import rtsys
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

from chainer_det.files import cache_folder

Function = TypeVar("Function", bound=Callable[..., object])
# What a Numba intrinsic returns: its signature, and the function that emits its LLVM code.
Intrinsic = tuple[
    Signature, Callable[[BaseContext, ir.IRBuilder, Signature, list[ir.Value]], ir.Value | None]
]

_FIRST_PROCESS = os.getpid()  # Forked workers do not announce their compiling.

# A worker that was forked while another thread compiles would wait for this lock for ever.
os.register_at_fork(
    before=global_compiler_lock.acquire,
    after_in_parent=global_compiler_lock.release,
    after_in_child=global_compiler_lock.release,
)


class Pointer(Protocol):
    """What `pointer` returns inside compiled code."""

    def __getitem__(self, index: int) -> float: ...
    def __setitem__(self, index: int, value: float) -> None: ...


def inline(function: Function) -> Function:
    """Compile a helper into each kernel that calls it."""
    return numba.njit(forceinline=True, error_model="numpy")(function)


def kernel(function: Function) -> Function:
    """Compile `function` on first use. It may call `inline` helpers, but no other kernel."""
    compiled = numba.njit(nogil=True, error_model="numpy")(function)
    if numba.config.DISABLE_JIT or not _enable_caching(compiled):
        return compiled
    compile_or_load = compiled.compile
    compiled._cache.load_overload = functools.partial(_load, compiled._cache)
    lock = Path(compiled._cache.cache_path, f"{function.__module__}.{function.__name__}.lock")

    def compile_in_turn(signature: tuple[numba.types.Type, ...]) -> Callable[..., object]:
        # Of ranks that start together, one compiles and the others load its result.
        if not any(lock.parent.glob(f"*.{function.__name__}-*.nbi")):
            _announce_compiling()
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                fcntl.lockf(stack.enter_context(open(lock, "a")), fcntl.LOCK_EX)
            return compile_or_load(signature)

    compiled.compile = compile_in_turn
    return compiled


def _load(cache: Cache, signature: object, context: BaseContext) -> object:
    """As Numba does, which first takes half a second to import what only compiling needs."""
    rtsys.initialize(context)
    with contextlib.suppress(OSError):
        return cache._load_overload(signature, context)
    return None


@functools.cache
def _announce_compiling() -> None:
    if os.getpid() == _FIRST_PROCESS:
        logging.getLogger(__name__).info("Compiling kernels; later runs on this machine skip this.")


def _enable_caching(compiled: Dispatcher) -> bool:
    """Whether a folder for the cache was found.

    Numba tries the package's folder, then the user's cache. We add a temporary folder.
    """
    preferred = numba.config.CACHE_DIR
    if not preferred and Path(__file__).parents[3].name in ("site-packages", "dist-packages"):
        # Files there would outlive `pip uninstall`, and then hide an editable install.
        preferred = cache_folder() / "numba"
    if _cache_in(compiled, preferred):
        return True
    folder = Path(tempfile.gettempdir(), f"chainer_det-kernels-{os.getuid()}")
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        # The cache holds code, so a folder that another user owns is unsafe.
        return folder.lstat().st_uid == os.getuid() and _cache_in(compiled, folder)
    except OSError:
        return False


def _cache_in(compiled: Dispatcher, folder: str | Path) -> bool:
    setting, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder)
    try:
        compiled.enable_caching()
    except (OSError, RuntimeError):
        return False
    finally:
        numba.config.CACHE_DIR = setting
    return True


@intrinsic
def pointer(typing_context: Context, array: numba.types.Array) -> Intrinsic | None:
    """The elements of a contiguous array argument, for indexing without Numba's wrap-around.

    The caller must own the array: Numba frees a local one after its last mention.
    """

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: list[ir.Value]
    ) -> ir.Value:
        return context.make_array(array)(context, builder, arguments[0]).data

    if array.layout != "C":
        return None
    return numba.types.CPointer(array.dtype)(array), generate
