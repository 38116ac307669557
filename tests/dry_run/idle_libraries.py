"""Builds and loads a cuBLAS, cuRAND, NCCL and cuDNN whose functions only count their launches."""

import ctypes
import re
import subprocess
import tempfile
from pathlib import Path

import nvidia

_SONAMES = {"cublas": "libcublas.so.13", "curand": "libcurand.so.10", "nccl": "libnccl.so.2"}
_CREATES = re.compile("cublasCreate|curandCreateGenerator")
_LAUNCHES = re.compile("cublas.*(ge[mar]|dot|axpy|nrm2)|curandGenerate|nccl(All|Reduce|B)", re.I)
# From CuPy 14.3, the bindings of cuBLAS and cuRAND ask the driver for this themselves.
_DRIVER = "long n_launches; int cuDriverGetVersion(int* version) { *version = 13000; return 0; }"


def load() -> dict[str, ctypes.CDLL]:
    """The loader then takes these for the real ones, since they have the same sonames."""
    loaded = {name: _build(soname, *_source_for(name)) for name, soname in _SONAMES.items()}
    loaded["cublasLt"] = _build("libcublasLt.so.13", "long n_launches;")
    loaded["driver"] = _build("libcuda.so.1", _DRIVER)
    loaded["cudnn"] = _build("libcudnn.so.9", Path(__file__).with_name("cudnn.c").read_text())
    return loaded


def _source_for(name: str) -> tuple[str, str]:
    """Returns C code for each function that the real library exports, and the symbols' version."""
    (real,) = Path(nvidia.__path__[0]).glob(f"*/lib/{_SONAMES[name]}")
    listing = subprocess.check_output(["nm", "-D", "--defined-only", real], text=True)
    symbols = dict(re.findall(rf"[TW] ({name}\w+)@*(\S*)", listing))
    functions = [
        f"int {symbol}(long* handle) {{ *handle = 1; return 0; }}"
        if _CREATES.match(symbol)
        else f"int {symbol}() {{ n_launches += {int(bool(_LAUNCHES.match(symbol)))}; return 0; }}"
        for symbol in symbols
    ]
    return "\n".join(["long n_launches;", *functions]), max(symbols.values())


def _build(soname: str, source: str, version: str = "") -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "versions").write_text(f"{version} {{ global: *; }};")
        link = f"-Wl,-soname,{soname},--version-script=versions,-Bsymbolic"
        command = ["gcc", "-shared", "-fPIC", "-xc", "-", link, "-o", soname]
        subprocess.run(command, input=source, text=True, cwd=folder, check=True)
        return ctypes.CDLL(f"{folder}/{soname}", ctypes.RTLD_GLOBAL)
