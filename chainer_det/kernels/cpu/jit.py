"""How kernels are compiled: once per machine, and without holding the GIL."""

import os
from collections.abc import Callable
from typing import Protocol, TypeVar

import numba
from llvmlite import ir
from numba.core.base import BaseContext
from numba.core.compiler_lock import global_compiler_lock
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

from chainer_det.kernels.cpu.code_cache import CodeCache, Types

Function = TypeVar("Function", bound=Callable[..., object])
# What a Numba intrinsic returns: its signature, and the function that emits its LLVM code.
Intrinsic = tuple[
    Signature, Callable[[BaseContext, ir.IRBuilder, Signature, list[ir.Value]], ir.Value | None]
]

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


def kernel(function: Function, counts_references: bool = True) -> Function:
    """Compile `function` on first use. It may call `inline` helpers, but no other kernel.

    Its helpers and constants must come from `chainer_det.kernels`, whose changes the cache sees.
    Without `counts_references` it is for a short call that allocates nothing and keeps the GIL.
    """
    compiled = numba.njit(nogil=counts_references, error_model="numpy", _nrt=counts_references)(
        function
    )
    if numba.config.DISABLE_JIT:
        return compiled
    compiled._cache = cache = CodeCache(function)
    compile_or_load = compiled.compile

    def compile_in_turn(types: Types) -> Callable[..., object]:
        with cache.locked():
            return compile_or_load(types)

    compiled.compile = compile_in_turn
    return compiled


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


@intrinsic
def integers(typing_context: Context, base: numba.types.CPointer) -> Intrinsic:
    """The same memory as int64 values, for a table in a kernel's scratch space."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: list[ir.Value]
    ) -> ir.Value:
        return builder.bitcast(arguments[0], ir.IntType(64).as_pointer())

    return numba.types.CPointer(numba.types.int64)(base), generate
