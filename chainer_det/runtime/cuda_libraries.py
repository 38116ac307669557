"""Loads the CUDA libraries that pip installed, which are not on the loader's path.

The bundled Chainer calls `preload` before it imports CuPy.
"""

import contextlib
import ctypes
import importlib.util
from importlib import metadata
from pathlib import Path

# Each library comes after those that it needs.
_FOR_CUPY_13 = (
    "cudart",
    "cublasLt",
    "cublas",
    "nvrtc-builtins",
    "nvrtc",
    "curand",
    "cudnn",
    "nccl",
)


def preload() -> None:
    """Load the libraries for CuPy 13, if that is installed. CuPy 14 finds its own."""
    for major in ("11", "12", "13"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            if int(metadata.version(f"cupy-cuda{major}x").split(".")[0]) < 14:
                for name in _FOR_CUPY_13:
                    _load_from_wheels(f"lib{name}.so.*", major)


def load(filename: str) -> ctypes.CDLL:
    """Load the library from pip's folders, or else from the system's."""
    return ctypes.CDLL(str(next(iter(find(f"*/lib/{filename}")), filename)))


def find(pattern: str) -> list[Path]:
    """Return the files that match `pattern` in NVIDIA's installed wheels."""
    spec = importlib.util.find_spec("nvidia")
    folders = spec.submodule_search_locations or () if spec else ()
    return [file for folder in folders for file in sorted(Path(folder).glob(pattern))]


def _load_from_wheels(pattern: str, cuda_major: str) -> None:
    for file in find(f"*/lib/{pattern}"):
        # Wheels for CUDA 13 and later share a folder that is named after it.
        folder = file.parents[1].name
        if not folder[2:].isdecimal() or folder == f"cu{cuda_major}":
            with contextlib.suppress(OSError):  # `info` names what is then missing.
                ctypes.CDLL(str(file), ctypes.RTLD_GLOBAL)
