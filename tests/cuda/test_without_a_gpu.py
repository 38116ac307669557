"""Real CuPy, NVRTC and cuDNN, with or without a driver. `make test-cuda` installs them."""

import ast
import ctypes
import importlib.util
import inspect
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import chainer
import numpy as np
import pytest
from chainer.backends import cuda

from chainer_det.kernels.gpu import channels, cudnn, many
from chainer_det.kernels.window import Window
from chainer_det.runtime import cuda_libraries
from chainer_det.runtime.device import count_gpus
from tests.support import ROOT, build, experiment, logged, run_tool

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("cupy"), reason="CuPy is absent")
on_cudnn_9 = pytest.mark.skipif(cuda._cupy_major < 14, reason="Chainer binds cuDNN 8 itself")

# Beside the modules of the functions that a training step applies.
HELPERS = [
    "chainer_det.kernels.gpu.layers",
    "chainer_det.kernels.gpu.reductions",
    "chainer.utils.conv",
    "chainer.functions.pooling.roi_pooling_2d",
    "chainer.functions.pooling.roi_average_align_2d",
    "chainer.functions.normalization.batch_normalization",
    "chainer.functions.noise.dropout",
    "chainer.functions.activation.log_softmax",
    "chainer.training.updaters.multiprocess_parallel_updater",
    "chainermn.communicators._memory_utility",
    "chainermn.communicators.pure_nccl_communicator",
    *(f"chainer.optimizers.{n}" for n in ("sgd", "momentum_sgd", "nesterov_ag", "adam", "rmsprop")),
    *(f"chainer.optimizer_hooks.{n}" for n in ("weight_decay", "lasso", "gradient_noise")),
]
# What the functions that build a kernel's source fill in.
LOCALS = {"denom": "sqrt(ms) + eps", "dtype": np.dtype("f"), "self": SimpleNamespace(size=2)}
# Type letters that do not stand for float32, by kernel.
TYPES = {
    "_memcpy": {"T": np.uint64, "X": np.int8, "Y": np.int32},
    "softmax_crossent": {"S": np.int32},
    "crossent": {"S": np.int32},
    "max_pool": {"S": np.int32},
    "sigmoid_cross": {"S": np.int32},
}


def compile_for_sm_90(source):
    """Through NVRTC's own interface, since CuPy's asks the driver first."""
    (path,) = cuda_libraries.find("*/lib/libnvrtc.so.*")
    nvrtc, program, size = ctypes.CDLL(str(path)), ctypes.c_void_p(), ctypes.c_size_t()
    own = f"{cuda.cupy.__path__[0]}/_core/include"
    major = path.name.split(".")[2]
    folders = [own, *(f"{own}/cupy/_cccl/{name}" for name in ("cub", "thrust", "libcudacxx"))]
    folders += [header.parent for header in cuda_libraries.find("*/include/cuda_fp16.h")]
    folders += [f"{own}/cupy/_cuda/cuda-{major}"]
    options = ["-arch=sm_90", "--std=c++17", "--device-as-default-execution-space"]  # As CuPy's.
    options += [f"-I{folder}" for folder in folders]
    assert not nvrtc.nvrtcCreateProgram(
        ctypes.byref(program), source.encode(), b"k.cu", 0, None, None
    )
    failed = nvrtc.nvrtcCompileProgram(
        program, len(options), (ctypes.c_char_p * len(options))(*map(str.encode, options))
    )
    nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    log = ctypes.create_string_buffer(size.value)
    nvrtc.nvrtcGetProgramLog(program, log)
    return log.value.decode() if failed else None


def source_of(kernel):
    from cupy._core import _carray, _kernel, _reduction, _scalar

    if isinstance(kernel, cuda.cupy.RawKernel):
        return kernel.code
    letters = next((v for start, v in TYPES.items() if kernel.name.startswith(start)), {})
    params = (*kernel.in_params, *kernel.out_params)
    types = {p.ctype: letters.get(p.ctype, np.float32) for p in params if p.dtype is None}
    # A raw argument that is never indexed, or a number in the loop's set-up, is a scalar.
    code = repr([getattr(kernel, name, "") for name in ("operation", "kwargs")])
    arrays = [
        _kernel._ArgInfo(1, cuda.cupy.ndarray, types.get(p.ctype, p.dtype), 1, True, True)
        if p.raw or not p.is_const or not re.search(rf"loop_prep.*\b{p.name}\b", code)
        else _kernel._ArgInfo(3, _scalar.CScalar, types.get(p.ctype, p.dtype), 0, True, True)
        for p in params
    ]
    indexer = _kernel._ArgInfo(2, _carray.Indexer, None, 1, True, True)
    type_map = _kernel._TypeMap((*types.items(), ("IndexT", np.int32)))
    headers = (
        "#include <cupy/complex.cuh>\n#include <cupy/carray.cuh>\n#include <cupy/atomics.cuh>\n"
    )
    if isinstance(kernel, cuda.cupy.ElementwiseKernel):
        return headers + _kernel._get_elementwise_kernel_code(
            (*arrays, indexer), type_map, kernel.params, kernel.operation, kernel.name,
            kernel.preamble, **kernel.kwargs,
        )  # fmt: skip
    stride = _kernel._ArgInfo(3, _scalar.CScalar, np.int32, 0, True, True)
    reads = [
        f"const {p.ctype} {p.name} = _raw_{p.name}[_in_ind.get()];"
        for p in kernel.in_params
        if not p.raw
    ]
    writes = [f"{p.ctype} &{p.name} = _raw_{p.name}[_out_ind.get()];" for p in kernel.out_params]
    return headers + _reduction._create_reduction_function_code(
        kernel.name, 512, kernel.reduce_type, kernel._params, (*arrays, indexer, indexer, stride),
        kernel.identity, kernel.map_expr, kernel.reduce_expr, kernel.post_map_expr, type_map,
        "".join(reads), "".join(writes), kernel.preamble, (),
    )  # fmt: skip


def kernels_in(module):
    """Those whose source is written out in the module, and the lines of the others."""
    makers = {"elementwise": "ElementwiseKernel", "reduce": "ReductionKernel", "raw": "RawKernel"}
    found, generated = [], []
    for call in ast.walk(ast.parse(inspect.getsource(module))):
        maker = isinstance(call, ast.Call) and re.search(r"cuda\.(\w+)$", ast.unparse(call.func))
        if maker and maker[1] in makers:
            call.func = ast.Name("make", ast.Load())
            try:
                scope = vars(module) | LOCALS | {"make": getattr(cuda.cupy, makers[maker[1]])}
                found.append(eval(ast.unparse(call), scope))
            except NameError:
                generated.append(f"{module.__name__}:{call.lineno}")
    return found, generated


def modules_that_training_uses():
    names = set(HELPERS)

    class Note(chainer.FunctionHook):
        def forward_preprocess(self, function, in_data):
            names.update(
                k.__module__
                for k in type(function).__mro__
                if k.__module__.startswith("chainer.functions")
            )

    giou = "train_chain={type: SSDTrainChain, box_loss: giou}"
    for family, more in (
        ("ssd", []),
        ("ssd", [giou, "model.pyramid_channels=4"]),
        ("faster_rcnn", []),
    ):
        experiment(family)
        with Note():
            build("stop=[1,iteration]", "kernels=stock", "precision=mixed16", *more).run()
    return map(importlib.import_module, sorted(names))


def test_every_kernel_of_the_training_paths_compiles():
    from chainer.functions.pooling import max_pooling_nd_kernel as pooling

    suppression = importlib.import_module("chainercv.utils.bbox.non_maximum_suppression")
    kernels = [cuda.cupy.RawKernel(suppression._nms_gpu_code, "nms_kernel")]
    for maker in (pooling.MaxPoolingNDKernelForward, pooling.MaxPoolingNDKernelBackward):
        kernels.append(cuda.cupy.ElementwiseKernel(*maker.generate(2)))
    kernels += [o.kernel() for o in vars(many).values() if isinstance(o, many.Operation)]
    kernels += map(channels._kernel, channels._KERNELS)
    left_out = []
    for module in modules_that_training_uses():
        found, generated = kernels_in(module)
        kernels += found
        left_out += generated
    # Max pooling's are above.
    assert [line for line in left_out if "max_pooling_nd" not in line] == []
    assert {"im2col", "col2im", "cupy_batched_pack_params", "_memcpy_gather", "adam"} <= {
        k.name for k in kernels
    }
    logs = {kernel.name: compile_for_sm_90(source_of(kernel)) for kernel in kernels}
    print(f"{len(kernels)} kernels compiled")
    assert {name: log for name, log in logs.items() if log} == {}
    assert "undefined" in compile_for_sm_90('extern "C" __global__ void k() { missing(); }')


def test_chainer_finds_cupy_cudnn_and_nccl_without_a_library_path(monkeypatch):
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)
    check = "import chainer; chainer.backends.cuda.check_cuda_available()"
    subprocess.run([sys.executable, "-W", "error", "-c", check], check=True)
    facts = json.loads(
        subprocess.check_output([sys.executable, "-m", "chainer_det", "info", "--json"])
    )
    assert all(facts[name][0].isdigit() for name in ("cupy", "cudnn", "nccl")), facts
    assert cuda.cudnn_enabled == (cuda._cupy_major < 14)


@pytest.mark.skipif(count_gpus()[0] > 0, reason="there is a GPU")
def test_without_a_driver_it_trains_on_the_cpu_and_says_so():
    output = run_tool(
        "train", experiment(), "device=auto", "out=run", "stop=[2,iteration]", "data.workers=1"
    )
    assert "warning: device: using the CPU: CUDA cannot start" in output
    assert logged("run", "iteration") == [2]
    assert "GPU 0 cannot be used: CUDA cannot start" in run_tool(
        "train", "exp.yaml", "device=0", status=2
    )


@pytest.mark.skipif(cuda._cupy_major < 14, reason="the stand-in follows CuPy 14")
def test_the_stand_in_offers_nothing_that_cupy_lacks():
    folder, site = ROOT / "tests/stand_in", Path(cuda.cupy.__file__).parents[1]
    environment = os.environ | {"PYTHONPATH": str(folder / "cupy_on_cpu")}
    subprocess.check_call([sys.executable, folder / "compare_with_cupy.py", site], env=environment)


@on_cudnn_9
def test_each_cudnn_call_matches_the_headers():
    files = cuda_libraries.find("cudnn/include/cudnn_*_v9.h")
    text = re.sub(r"(?s)/\*.*?\*/|//[^\n]*", "", "".join(file.read_text() for file in files))
    enums = set(re.findall(r"(?s)typedef enum[^}]*}\s*(\w+)", text))

    def kind_in_c(declaration):
        words = set(re.findall(r"\w+", declaration))
        if "*" in declaration or any(re.search("(Descriptor|Handle|Stream)_t$", w) for w in words):
            return "pointer"
        return next(
            k for k in ("size_t", "float", "int") if k in words or (k == "int" and words & enums)
        )

    def kind_of(ctype):
        return {ctypes.c_int: "int", ctypes.c_size_t: "size_t", ctypes.c_float: "float"}.get(
            ctype, "pointer"
        )

    for name, ours in cudnn.PROTOTYPES.items():
        theirs = re.search(rf"\b{name}\(([^)]*)\);", text)[1].split(",")
        assert list(map(kind_of, ours)) == [kind_in_c(p) for p in theirs if p != "void"], name
        kind = next((k for k in cudnn._DESCRIPTORS if k in name), None)
        if kind:
            first, second, result = cudnn._DESCRIPTORS[kind]
            assert re.findall(r"cudnn(\w+)Descriptor_t", str(theirs)) == [
                first,
                second,
                "Convolution",
                result,
            ]
    for name, value in cudnn.CONSTANTS.items():
        assert int(re.search(rf"\b{name}\s*=\s*(\d+)", text)[1]) == value, name
    for name in ("Fwd", "BwdData", "BwdFilter"):
        fields = re.search(rf"cudnnConvolution{name}AlgoPerfStruct {{([^}}]*);", text)[1].split(";")
        assert [f.split()[-1] for f in fields] == [
            n for n, _ in cudnn.Performance._fields_[:-1]
        ] + ["reserved[3]"]
        assert [kind_in_c(f) for f in fields[:-1]] == [
            kind_of(t) for _, t in cudnn.Performance._fields_[:-1]
        ]


@on_cudnn_9
@pytest.mark.parametrize("half", [False, True])
def test_cudnn_reads_our_descriptors_as_chainer_would(half):
    x, W = np.zeros((2, 3, 21, 30), "f"), np.zeros((5, 3, 3, 2), "f")
    window = Window((3, 2), (2, 1), (1, 3), (1, 2))
    shape = chainer.functions.convolution_2d(
        x, W, None, window.stride, window.pad, dilate=window.dilate
    ).shape
    problem = cudnn.Problem("Forward", (x.shape, W.shape, shape), window, half)
    of_x, of_filters, convolution, _ = problem.descriptors
    found = [ctypes.c_int() for _ in range(4)]
    ask = cudnn.library().cudnnGetConvolution2dForwardOutputDim
    assert not ask(convolution, of_x, of_filters, *map(ctypes.byref, found))
    assert tuple(length.value for length in found) == shape
