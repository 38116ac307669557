"""cuDNN 9's three convolutions through ctypes, for CuPy 14, which has no bindings for it."""

import ctypes
import functools
import threading
from collections.abc import Callable
from ctypes import POINTER, byref, c_float, c_int, c_size_t, c_void_p
from typing import Literal

import numpy as np
from chainer.backends import cuda

from chainer_det.kernels.window import Window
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
# The kind of descriptor for each pass's two operands and its result.
_DESCRIPTORS = {
    "Forward": ("Tensor", "Filter", "Tensor"),
    "BackwardData": ("Filter", "Tensor", "Tensor"),
    "BackwardFilter": ("Tensor", "Tensor", "Filter"),
}
_MAX_ALGORITHMS = 20
_ZERO, _ONE = byref(c_float(0)), byref(c_float(1))

_handle_lock = threading.Lock()  # A cuDNN handle is for one thread at a time.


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
_RANKING: list[type] = [
    c_int,
    POINTER(c_int),
    POINTER(Performance),
]  # Its capacity, count and rows.
PROTOTYPES: dict[str, list[type]] = {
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
    **{f"cudnnGetConvolution{name}Algorithm_v7": [*_PROBLEM, *_RANKING] for name in _DESCRIPTORS},
    **{
        f"cudnnFindConvolution{name}AlgorithmEx": [*[c_void_p] * 8, *_RANKING, c_void_p, c_size_t]
        for name in _DESCRIPTORS
    },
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
    cudnn.cudnnGetVersion.restype, cudnn.cudnnGetErrorString.restype = c_size_t, ctypes.c_char_p
    return cudnn


def prepare(
    kind: Pass, first: cuda.ndarray, second: cuda.ndarray, shape: Shape, window: Window
) -> Callable[[cuda.ndarray, cuda.ndarray], cuda.ndarray]:
    """Returns the pass for such operands, (x, W), (W, gy) or (x, gy), and a result of `shape`."""
    cupy, dtype, name = cuda.cupy, first.dtype, f"cudnnConvolution{kind}"
    shapes, device = (first.shape, second.shape, shape), first.device.id
    with _handle_lock:
        handle = _handle(device)
        _call("cudnnSetStream", handle, cupy.cuda.get_current_stream().ptr)
        problem, algorithm, size = _plan(
            device, kind, shapes, window, dtype == np.float16, gpu_settings.current()
        )

    of_first, of_second, convolution, of_result = problem.descriptors
    set_stream, compute = _function("cudnnSetStream"), _function(name)

    def convolve(first: cuda.ndarray, second: cuda.ndarray) -> cuda.ndarray:
        first, second = cupy.ascontiguousarray(first), cupy.ascontiguousarray(second)
        result, workspace = cupy.ndarray(shape, dtype), cupy.ndarray(size or 1, np.uint8)
        with _handle_lock:
            status = set_stream(handle, cupy.cuda.get_current_stream().ptr) or compute(
                *(handle, _ONE, of_first, first.data.ptr, of_second, second.data.ptr, convolution),
                *(algorithm, workspace.data.ptr, size, _ZERO, of_result, result.data.ptr),
            )
        if status:
            raise _error(f"cudnnConvolution{problem.kind}", status)  # This keeps `problem` alive.
        return result

    return convolve


class Problem:
    """The shapes and types of one pass. `descriptors` is in the order that cuDNN takes."""

    def __init__(self, kind: Pass, shapes: tuple[Shape, ...], window: Window, half: bool) -> None:
        self.kind, self.shapes, self.dtype = kind, shapes, np.float16 if half else np.float32
        self._created: list[tuple[Callable[..., int], c_void_p]] = []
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
        self._created.append((_function(f"cudnnDestroy{name}Descriptor"), descriptor))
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
    """The problem, the best algorithm that the settings allow, and its workspace in bytes."""
    problem, handle = Problem(kind, shapes, window, half), _handle(device)
    strict_float32 = not half and not settings.tf32
    if half:
        math = CONSTANTS["CUDNN_TENSOR_OP_MATH"]
    else:
        math = CONSTANTS["CUDNN_FMA_MATH" if strict_float32 else "CUDNN_DEFAULT_MATH"]
    _call("cudnnSetConvolutionMathType", problem.convolution, math)
    if settings.autotune and not settings.deterministic:
        ranking = _rank_by_timing(handle, problem, settings.workspace)
    else:
        ranking = _rank_by_heuristic(handle, problem)
    measure_workspace, size = _function(f"cudnnGetConvolution{kind}WorkspaceSize"), c_size_t()
    for found in ranking:
        repeatable = found.determinism == CONSTANTS["CUDNN_DETERMINISTIC"]
        if found.status or (settings.deterministic and not repeatable):
            continue
        if not strict_float32:
            _call("cudnnSetConvolutionMathType", problem.convolution, found.mathType)
        failed = measure_workspace(handle, *problem.descriptors, found.algo, byref(size))
        if not failed and size.value <= settings.workspace:
            return problem, found.algo, size.value
    advice = "raise it, or turn gpu.deterministic off" if settings.deterministic else "raise it"
    raise CudnnError(f"no algorithm fits in gpu.workspace_mb ({settings.workspace_mb:g}); {advice}")


def _rank_by_heuristic(handle: c_void_p, problem: Problem) -> list[Performance]:
    ranking, count = (Performance * _MAX_ALGORITHMS)(), c_int()
    _call(
        f"cudnnGetConvolution{problem.kind}Algorithm_v7",
        *(handle, *problem.descriptors, _MAX_ALGORITHMS, byref(count), ranking),
    )
    return ranking[: count.value]


def _rank_by_timing(handle: c_void_p, problem: Problem, workspace_size: int) -> list[Performance]:
    """The `Ex` form takes its memory from us. The plain form cannot use what CuPy's pool holds."""
    first, second, result = (cuda.cupy.zeros(shape, problem.dtype) for shape in problem.shapes)
    workspace = cuda.cupy.empty(max(workspace_size, 1), np.uint8)
    of_first, of_second, convolution, of_result = problem.descriptors
    ranking, count = (Performance * _MAX_ALGORITHMS)(), c_int()
    _call(
        f"cudnnFindConvolution{problem.kind}AlgorithmEx",
        *(handle, of_first, first.data.ptr, of_second, second.data.ptr),
        *(convolution, of_result, result.data.ptr),
        *(_MAX_ALGORITHMS, byref(count), ranking, workspace.data.ptr, workspace_size),
    )
    return ranking[: count.value]


@functools.cache
def _handle(device: int) -> c_void_p:
    handle = c_void_p()
    _call("cudnnCreate", byref(handle))
    return handle


@functools.cache
def _function(name: str) -> Callable[..., int]:
    function = getattr(library(), name)
    function.argtypes = PROTOTYPES[name]
    return function


def _call(name: str, *arguments: object) -> None:
    if status := _function(name)(*arguments):
        raise _error(name, status)


def _error(name: str, status: int) -> CudnnError:
    return CudnnError(f"{name}: {library().cudnnGetErrorString(status).decode()}")
