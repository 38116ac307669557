"""Keeps compiled kernels on disk, in the place of Numba's cache.

Numba's own cache misses a change in a helper from another file, loads damaged machine code, and
raises an error on a full disk.
"""

import contextlib
import functools
import hashlib
import logging
import os
import pickle
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import llvmlite
import numba
import numpy as np
from numba.core.base import BaseContext
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys
from numba.core.serialize import dumps

from chainer_det.files import cache_folder, read_cache_entry, usable_folders, write_cache_entry
from chainer_det.runtime.locks import process_lock

Types = tuple[numba.types.Type, ...]

_FIRST_PROCESS = os.getpid()  # Forked workers do not announce their compiling.
_IMPORT = re.compile(r"^from (chainer_det\.kernels\S*) import (\([^)]*\)|.*)", re.MULTILINE)


class CodeCache(NullCache):
    """Holds one file for each version of a kernel's sources, its argument types and the CPU."""

    def __init__(self, function: Callable[..., object]) -> None:
        # The stamp is taken on import, since an upgrade may replace the sources during a run.
        self._prefix = f"{function.__name__}-{_stamp(function.__module__)}"
        chosen = numba.config.CACHE_DIR
        self._folder = Path(chosen or cache_folder(), "chainer_det", "kernels").absolute()

    def load_overload(self, types: Types, context: BaseContext) -> CompileResult | None:
        # Numba's cache refreshes the context, which takes half a second that only compiling needs.
        rtsys.initialize(context)
        name = self._name(types)
        for folder in usable_folders(self._folder):
            if content := read_cache_entry(folder / name, name.encode()):
                return CompileResult._rebuild(context, *pickle.loads(content))
        if not any(self._folder.glob(f"{self._prefix}-*.nbc")):
            _announce_compiling()
        return None

    def save_overload(self, types: Types, result: CompileResult) -> None:
        if result.library.has_dynamic_globals:  # These are addresses in this process.
            return
        name, content = self._name(types), dumps(result._reduce())
        for folder in usable_folders(self._folder):
            if write_cache_entry(folder / name, name.encode(), content):
                return

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Of ranks that start together, let one compile, and the others load its result."""
        with contextlib.ExitStack() as stack:
            for folder in usable_folders(self._folder):
                with contextlib.suppress(OSError, NotImplementedError):
                    stack.enter_context(process_lock(folder / f"{self._prefix}.lock"))
                    break
            yield

    def _name(self, types: Types) -> str:
        machine = cpu_target.target_context.codegen().magic_tuple()
        versions = sys.version, numba.__version__, llvmlite.__version__, np.__version__
        variant = list(map(str, types)), machine, versions, numba.config.BOUNDSCHECK
        return f"{self._prefix}-{_digest(repr(variant))}.nbc"


@functools.cache
def _stamp(module: str) -> str:
    """Hash a module's source, and that of all which it imports from `chainer_det.kernels`."""
    source = Path(sys.modules[module].__file__ or "").read_text("utf-8")
    imported = []
    for parent, names in _IMPORT.findall(source):
        imported += [parent, *(f"{parent}.{name}" for name in re.findall(r"\w+", names))]
    return _digest(module + source + "".join(_stamp(n) for n in imported if n in sys.modules))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]


@functools.cache
def _announce_compiling() -> None:
    if os.getpid() == _FIRST_PROCESS:
        logging.getLogger(__name__).info("Compiling kernels; later runs on this machine skip this.")
