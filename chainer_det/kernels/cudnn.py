"""cuDNN 9's three convolutions through ctypes, for CuPy 14, which has no bindings for it."""

import ctypes
import functools
from ctypes import POINTER, byref, c_float, c_int, c_size_t, c_void_p
from typing import Any, Literal

import numpy as np
from chainer.backends import cuda

from chainer_det.kernels.convolution import Window
from chainer_det.runtime import cuda_libraries, gpu_settings

Pass = Literal["Forward", "BackwardData", "BackwardFilter"]
Shape = tuple[int, ...]

CONSTANTS = {
    "CUDNN_DATA_FLOAT": 0,
    "CUDNN_DATA_HALF": 2,
    "CUDNN_TENSOR_NCHW": 0,
    "CUDNN_CROSS_CORRELATION": 1,
    "CUDNN_DEFAULT_MATH": 0,
    "CUDNN_TENSOR_OP_MATH": 1,
    "CUDNN_FMA_MATH": 3,
    "CUDNN_DETERMINISTIC": 1,
}
# The kinds of each pass's two operands and its result.
_DESCRIPTORS = {
    "Forward": ("Tensor", "Filter", "Tensor"),
    "BackwardData": ("Filter", "Tensor", "Tensor"),
    "BackwardFilter": ("Tensor", "Tensor", "Filter"),
}
_MAX_ALGORITHMS = 20


class Performance(ctypes.Structure):
    """The layout that all three passes' `...AlgoPerf_t` have."""

    _fields_ = [
        ("algo", c_int),
        ("status", c_int),
        ("time", c_float),
        ("memory", c_size_t),
        ("determinism", c_int),
        ("mathType", c_int),
        ("reserved", c_int * 3),
    ]


_PROBLEM = [c_void_p] * 5  # The handle, the two operands, the convolution and the result.
_RANKING = [*_PROBLEM, c_int, POINTER(c_int), POINTER(Performance)]
PROTOTYPES: dict[str, list[Any]] = {
    "cudnnCreate": [POINTER(c_void_p)],
    "cudnnSetStream": [c_void_p, c_void_p],
    "cudnnGetVersion": [],
    "cudnnGetErrorString": [c_int],
    "cudnnCreateTensorDescriptor": [POINTER(c_void_p)],
    "cudnnCreateFilterDescriptor": [POINTER(c_void_p)],
    "cudnnCreateConvolutionDescriptor": [POINTER(c_void_p)],
    "cudnnDestroyTensorDescriptor": [c_void_p],
    "cudnnDestroyFilterDescriptor": [c_void_p],
    "cudnnDestroyConvolutionDescriptor": [c_void_p],
    "cudnnSetTensor4dDescriptor": [c_void_p, *[c_int] * 6],
    "cudnnSetFilter4dDescriptor": [c_void_p, *[c_int] * 6],
    "cudnnSetConvolution2dDescriptor": [c_void_p, *[c_int] * 8],
    "cudnnSetConvolutionMathType": [c_void_p, c_int],
    **{f"cudnnGetConvolution{name}Algorithm_v7": _RANKING for name in _DESCRIPTORS},
    **{f"cudnnFindConvolution{name}Algorithm": _RANKING for name in _DESCRIPTORS},
    **{
        f"cudnnGetConvolution{name}WorkspaceSize": [*_PROBLEM, c_int, POINTER(c_size_t)]
        for name in _DESCRIPTORS
    },
    **{
        f"cudnnConvolution{name}": [*[c_void_p] * 7, c_int, c_void_p, c_size_t, *[c_void_p] * 3]
        for name in _DESCRIPTORS
    },
}


class CudnnError(RuntimeError):
    pass


@functools.cache
def library() -> ctypes.CDLL:
    """Raises OSError if cuDNN 9 is not installed."""
    cudnn = cuda_libraries.load("libcudnn.so.9")
    for name, arguments in PROTOTYPES.items():
        getattr(cudnn, name).argtypes = arguments
    cudnn.cudnnGetVersion.restype, cudnn.cudnnGetErrorString.restype = c_size_t, ctypes.c_char_p
    return cudnn


def convolve(kind: Pass, first: Any, second: Any, shape: Shape, window: Window) -> Any:
    """The operands are (x, W), (W, gy) or (x, gy); `shape` is the result's."""
    cupy = cuda.cupy
    first, second = cupy.ascontiguousarray(first), cupy.ascontiguousarray(second)
    shapes, half = (first.shape, second.shape, shape), first.dtype == np.float16
    handle = _handle(first.device.id)
    _call("cudnnSetStream", handle, cupy.cuda.get_current_stream().ptr)
    problem, algorithm, size = _plan(
        first.device.id, kind, shapes, window, half, gpu_settings.current
    )
    result, workspace = cupy.empty(shape, first.dtype), cupy.empty(max(size, 1), np.uint8)
    of_first, of_second, convolution, of_result = problem.descriptors
    _call(
        f"cudnnConvolution{kind}",
        *(handle, byref(c_float(1)), of_first, first.data.ptr, of_second, second.data.ptr),
        *(convolution, algorithm, workspace.data.ptr, size),
        *(byref(c_float(0)), of_result, result.data.ptr),
    )
    return result


class Problem:
    """The descriptors of one pass, in the order in which cuDNN's functions take them."""

    def __init__(self, kind: Pass, shapes: tuple[Shape, ...], window: Window, half: bool) -> None:
        self._created: list[tuple[Any, c_void_p]] = []
        number = CONSTANTS["CUDNN_DATA_HALF" if half else "CUDNN_DATA_FLOAT"]
        layout, arrays = CONSTANTS["CUDNN_TENSOR_NCHW"], []
        for name, shape in zip(_DESCRIPTORS[kind], shapes):
            arrays.append(self._create(name))
            order = (layout, number) if name == "Tensor" else (number, layout)
            _call(f"cudnnSet{name}4dDescriptor", arrays[-1], *order, *map(int, shape))
        self.convolution = self._create("Convolution")
        _call(
            "cudnnSetConvolution2dDescriptor",
            self.convolution,
            *map(int, (*window.pad, *window.stride, *window.dilate)),
            CONSTANTS["CUDNN_CROSS_CORRELATION"],
            CONSTANTS["CUDNN_DATA_FLOAT"],
        )
        self.descriptors = (arrays[0], arrays[1], self.convolution, arrays[2])

    def __del__(self) -> None:
        for destroy, descriptor in self._created:
            destroy(descriptor)

    def _create(self, name: str) -> c_void_p:
        descriptor = c_void_p()
        _call(f"cudnnCreate{name}Descriptor", byref(descriptor))
        self._created.append((getattr(library(), f"cudnnDestroy{name}Descriptor"), descriptor))
        return descriptor


@functools.lru_cache(maxsize=8192)
def _plan(
    device: int,
    kind: Pass,
    shapes: tuple[Shape, ...],
    window: Window,
    half: bool,
    settings: gpu_settings.GPUSettings,
) -> tuple[Problem, int, int]:
    """With the best algorithm that the settings allow, and its workspace in bytes."""
    problem, handle = Problem(kind, shapes, window, half), _handle(device)
    exact = not half and not settings.tf32
    math = CONSTANTS[f"CUDNN_{'TENSOR_OP' if half else 'FMA' if exact else 'DEFAULT'}_MATH"]
    _call("cudnnSetConvolutionMathType", problem.convolution, math)
    timed = settings.autotune and not settings.deterministic
    name = (
        f"cudnnFindConvolution{kind}Algorithm"
        if timed
        else f"cudnnGetConvolution{kind}Algorithm_v7"
    )
    ranking, count, size = (Performance * _MAX_ALGORITHMS)(), c_int(), c_size_t()
    _call(name, handle, *problem.descriptors, _MAX_ALGORITHMS, byref(count), ranking)
    for found in ranking[: count.value]:
        repeatable = found.determinism == CONSTANTS["CUDNN_DETERMINISTIC"]
        if found.status or (settings.deterministic and not repeatable):
            continue
        _call("cudnnSetConvolutionMathType", problem.convolution, math if exact else found.mathType)
        measure = getattr(library(), f"cudnnGetConvolution{kind}WorkspaceSize")
        failed = measure(handle, *problem.descriptors, found.algo, byref(size))
        if not failed and size.value <= settings.workspace:
            return problem, found.algo, size.value
    raise CudnnError(f"no algorithm for {shapes} within gpu.workspace_mb")


@functools.cache
def _handle(device: int) -> c_void_p:
    handle = c_void_p()
    _call("cudnnCreate", byref(handle))
    return handle


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(library(), name)(*arguments):
        raise CudnnError(f"{name}: {library().cudnnGetErrorString(status).decode()}")
