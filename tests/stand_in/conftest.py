import ctypes
import functools
from ctypes import POINTER, c_int, c_size_t, c_void_p

import pytest

from chainer_det.kernels.gpu import convolution as gpu_convolution
from chainer_det.kernels.gpu import cudnn
from chainer_det.runtime import cuda_libraries


@pytest.fixture
def library(monkeypatch):
    """cuDNN in NumPy, with the `Ex` searches added. `searches` lists their workspace sizes."""
    import cudnn_on_cpu

    library = cudnn_on_cpu.library()
    library.searches = []

    def search(kind, handle, of_a, a, of_b, b, convolution, of_c, c, *rest):
        _, count, found, space, size = rest
        library.searches.append(size)
        cudnn_on_cpu._rank(count, found)
        # Running the algorithm checks the descriptors, and touches all three arrays.
        one, zero = (ctypes.byref(ctypes.c_float(value)) for value in (1, 0))
        arguments = (one, of_a, a, of_b, b, convolution, 1, space, size, zero, of_c, c)
        return cudnn._function(f"cudnnConvolution{kind}")(handle, *arguments)

    ranking = (c_int, POINTER(c_int), POINTER(cudnn_on_cpu._Performance))
    prototype = ctypes.CFUNCTYPE(c_int, *[c_void_p] * 8, *ranking, c_void_p, c_size_t)
    for kind in ("Forward", "BackwardData", "BackwardFilter"):
        function = prototype(functools.partial(search, kind))
        setattr(library, f"cudnnFindConvolution{kind}AlgorithmEx", function)
    monkeypatch.setattr(cuda_libraries, "load", lambda name: library)
    monkeypatch.setattr(gpu_convolution, "_cudnn_works", {})
    forget_library()
    yield library
    forget_library()


def forget_library():
    for cached in (cudnn.library, cudnn._function, cudnn._plan, gpu_convolution._warn):
        cached.cache_clear()
