"""How kernels are compiled: once per machine, and without holding the GIL."""

import contextlib
import fcntl
import functools
import logging
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.extending import intrinsic

_FIRST_PROCESS = os.getpid()  # Forked workers keep quiet.

inline: Callable[[Callable[..., Any]], Any] = numba.njit(forceinline=True, error_model="numpy")


def kernel(function: Callable[..., Any]) -> Any:
    """Compile `function` on first use. It may call `inline` helpers, but no other kernel."""
    compiled = numba.njit(nogil=True, error_model="numpy")(function)
    if numba.config.DISABLE_JIT or not _enable_caching(compiled):
        return compiled
    compile_or_load = compiled.compile
    lock = Path(compiled._cache.cache_path, f"{function.__module__}.{function.__name__}.lock")

    def compile_in_turn(signature: Any) -> Any:
        # Of ranks that start together, one compiles and the others load its result.
        if not any(lock.parent.glob(f"*.{function.__name__}-*.nbi")):
            _announce_compiling()
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                fcntl.lockf(stack.enter_context(open(lock, "a")), fcntl.LOCK_EX)
            return compile_or_load(signature)

    compiled.compile = compile_in_turn
    return compiled


@functools.cache
def _announce_compiling() -> None:
    if os.getpid() == _FIRST_PROCESS:
        logging.getLogger(__name__).info("Compiling kernels; later runs on this machine skip this.")


def _enable_caching(compiled: Any) -> bool:
    """Numba tries the package's folder, then the user's cache. We add a temporary folder."""
    first = numba.config.CACHE_DIR
    if not first and Path(__file__).parents[2].name in ("site-packages", "dist-packages"):
        # Files there would outlive `pip uninstall`, and then hide an editable install.
        first = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "numba")
    if _cache_in(compiled, first):
        return True
    folder = Path(tempfile.gettempdir(), f"chainer_det-kernels-{os.getuid()}")
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        # The cache holds code, so another user's folder will not do.
        return folder.lstat().st_uid == os.getuid() and _cache_in(compiled, folder)
    except OSError:
        return False


def _cache_in(compiled: Any, folder: str | Path) -> bool:
    setting, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder)
    try:
        compiled.enable_caching()
    except (OSError, RuntimeError):
        return False
    finally:
        numba.config.CACHE_DIR = setting
    return True


@intrinsic
def pointer(typing_context: Any, array: Any) -> Any:
    """The elements of a contiguous array argument, for indexing without Numba's wrap-around.

    The caller must own the array: Numba frees a local one after its last mention.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.make_array(array)(context, builder, arguments[0]).data

    if array.layout != "C":
        return None
    return numba.types.CPointer(array.dtype)(array), generate
