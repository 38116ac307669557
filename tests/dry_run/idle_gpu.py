"""Importing this gives the real CuPy 14 a GPU that does nothing. It must come before CuPy.

NVRTC really compiles each kernel, but no launch runs, and every read from the device gives zeros.
"""

import contextlib
import ctypes
import itertools
import os
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, NamedTuple

import idle_libraries
from cupy_backends.cuda.api import driver, runtime

N_MULTIPROCESSORS = 132  # As an H100 has.

# By `cudaDeviceAttr`: threads in a block, its shared memory, the warp, and compute capability 9.0.
_ATTRIBUTES = {1: 1024, 8: 48 << 10, 10: 32, 16: N_MULTIPROCESSORS, 75: 9, 76: 0}
_PROPERTIES = {"name": b"Idle GPU", "totalGlobalMem": 80 << 30, "uuid": b"x" * 16, "warpSize": 32}
_TO_DEVICE, _TO_HOST = runtime.memcpyHostToDevice, runtime.memcpyDeviceToHost


class Launch(NamedTuple):
    name: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]


@dataclass
class Counts:
    kernels: list[Launch] = field(default_factory=list)
    other_launches: int = 0  # Copies and fills on the device, sorts, and calls of the libraries.
    uploads: int = 0
    waits: int = 0

    @property
    def launches(self) -> int:
        return len(self.kernels) + self.other_launches


@contextlib.contextmanager
def counting() -> Iterator[Counts]:
    """Counts what the block asks of the GPU. Afterwards, raises if CUDA would refuse a grid."""
    global _counts
    counts, before = Counts(), _n_library_launches()
    _counts = counts
    yield counts
    _counts = Counts()
    counts.other_launches += _n_library_launches() - before
    for launch in counts.kernels:
        (x, y, z), (a, b, c) = launch.grid, launch.block
        if not (0 < x < 2**31 and 0 < y < 2**16 and 0 < z < 2**16 and 0 < a * b * c <= 1024):
            raise ValueError(f"CUDA would refuse {launch}")


_counts = Counts()
_handles = itertools.count(1000)
_kernel_names: dict[int, str] = {}

_libc = ctypes.CDLL(None)
_libc.aligned_alloc.restype = ctypes.c_void_p
_libc.aligned_alloc.argtypes = [ctypes.c_size_t, ctypes.c_size_t]
_libc.free.argtypes = [ctypes.c_void_p]


def _n_library_launches() -> int:
    return sum(ctypes.c_long.in_dll(lib, "n_launches").value for lib in _libraries.values())


def _allocate(size: int, *_: object) -> int:
    """Nothing touches the device's pages, so they take no memory."""
    return _libc.aligned_alloc(512, (size // 512 + 1) * 512)


def _free(pointer: int, *_: object) -> None:
    _libc.free(pointer)


def _new_handle(*_: object) -> int:
    return next(_handles)


def _find_kernel(module: int, name: str, *_: object) -> int:
    _kernel_names[handle := next(_handles)] = name
    return handle


def _launch(kernel: int, x: int, y: int, z: int, a: int, b: int, c: int, *_: object) -> None:
    _counts.kernels.append(Launch(_kernel_names[kernel], (x, y, z), (a, b, c)))


def _other_launch(*_: object) -> None:
    _counts.other_launches += 1


def _wait(*_: object) -> None:
    _counts.waits += 1


def _copy(target: int, source: int, size: int, kind: int, *_: object) -> None:
    if kind == _TO_HOST:
        ctypes.memset(target, 0, size)
    elif kind == _TO_DEVICE:
        _counts.uploads += 1
    else:
        _other_launch()


def _blocking_copy(target: int, source: int, size: int, kind: int, *_: object) -> None:
    _copy(target, source, size, kind)
    _counts.waits += kind in (_TO_HOST, _TO_DEVICE)


def _returning(value: object) -> Callable[..., object]:
    return lambda *_, **__: value


_RUNTIME: dict[str, Callable[..., object]] = {
    "getDevice pointerGetMemoryType streamQuery eventQuery streamIsCapturing": _returning(0),
    "getDeviceCount": _returning(1),
    "driverGetVersion runtimeGetVersion": _returning(13000),
    "getDeviceProperties": _returning(_PROPERTIES),
    "deviceGetAttribute": lambda attribute, *_: _ATTRIBUTES.get(attribute, 0),
    "pointerGetAttributes": lambda *_: runtime.PointerAttributes(0, 0, 0, 0),
    "memGetInfo": _returning((70 << 30, 80 << 30)),
    "malloc hostAlloc": _allocate,
    "free freeHost": _free,
    "memcpy": _blocking_copy,
    "memcpyAsync": _copy,
    "memset memsetAsync": _other_launch,
    "deviceSynchronize streamSynchronize eventSynchronize": _wait,
    "streamCreate streamCreateWithFlags streamCreateWithPriority": _new_handle,
    "eventCreate eventCreateWithFlags": _new_handle,
    "setDevice _ensure_context streamDestroy streamWaitEvent": _returning(None),
    "eventDestroy eventRecord": _returning(None),
}
_DRIVER: dict[str, Callable[..., object]] = {
    "ctxGetCurrent": _returning(1),
    "ctxGetDevice": _returning(0),
    "moduleLoad moduleLoadData": _new_handle,
    "moduleGetFunction": _find_kernel,
    "moduleUnload funcSetAttribute": _returning(None),
    "funcGetAttribute": _returning(1024),
    "launchKernel": _launch,
}


def _c_type(declaration: str) -> Any:
    if "PyObject" in declaration or "__pyx_obj" in declaration:
        return ctypes.py_object
    name = declaration.replace("__pyx_skip_dispatch", "").strip()
    return {"int": ctypes.c_int, "unsigned int": ctypes.c_uint}.get(name, ctypes.c_ssize_t)


def _replace(module: ModuleType, functions: dict[str, Callable[..., object]]) -> None:
    """CuPy's compiled modules take these functions from capsules, once, as they are imported."""
    signature_of, set_pointer = (
        ctypes.PYFUNCTYPE(*types)((f"PyCapsule_{name}", ctypes.pythonapi))
        for name, types in (
            ("GetName", (ctypes.c_char_p, ctypes.py_object)),
            ("SetPointer", (ctypes.c_int, ctypes.py_object, ctypes.c_void_p)),
        )
    )
    for names, function in functions.items():
        for name in names.split():
            capsule = module.__pyx_capi__[name]
            result, *arguments = re.split("[(,]", signature_of(capsule).decode().rstrip(")"))
            types = [_c_type(argument) for argument in arguments if argument != "void"]
            callback = ctypes.PYFUNCTYPE(_c_type(result), *types)(function)
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(callback))  # CuPy calls it even at exit.
            set_pointer(capsule, ctypes.cast(callback, ctypes.c_void_p))
            setattr(module, name, function)


def _adapt_cupy_and_chainer_det() -> None:
    from cupy.cuda import thrust

    from chainer_det.kernels.gpu import convolution
    from chainer_det.runtime import cuda_libraries

    thrust.sort = thrust.argsort = _other_launch
    cuda_libraries.load = lambda filename: _libraries["cudnn"]
    # Zeros prove nothing, so cuDNN would be compared with im2col at every step.
    convolution._agree = lambda found, expected: True


assert "cupy" not in sys.modules, "import idle_gpu before CuPy and Chainer"
# CUB's routines, like Thrust's, call a CUDA runtime of their own. PTX compiles faster than a binary.
os.environ.update(CUPY_ACCELERATORS="", CUPY_COMPILE_WITH_PTX="1")
_replace(runtime, _RUNTIME)
_replace(driver, _DRIVER)
_libraries = idle_libraries.load()
_adapt_cupy_and_chainer_det()
