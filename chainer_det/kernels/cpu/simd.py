"""Vectors of float32 values for Numba, and a block of a matrix product that stays in registers.

LLVM does not vectorise such loops on its own. On processors with narrower registers, it splits
these vectors. Each lane computes alone, so results do not depend on their number.
"""

import functools
import operator
from collections.abc import Callable
from typing import Protocol

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.codegen import get_host_cpu_features
from numba.core.datamodel import DataModelManager
from numba.core.typing import Context, Signature
from numba.extending import intrinsic, models, overload, register_model

from chainer_det.kernels.cpu.jit import Intrinsic, Pointer, inline
from chainer_det.structures.boxes import Pair

_FEATURES = numba.config.CPU_FEATURES
_HAS_AVX512 = "+avx512f" in (get_host_cpu_features() if _FEATURES is None else _FEATURES)
# A block is ROWS x PANEL values. With the two vectors that it reads, it must fit the registers.
LANES, ROWS = (16, 8) if _HAS_AVX512 else (8, 6)
PANEL = 2 * LANES
_LLVM_VECTOR = ir.VectorType(ir.FloatType(), LANES)


class Vector(Protocol):
    """What `load` and `zero` return inside compiled code."""

    def __add__(self, other: "Vector") -> "Vector": ...
    def __sub__(self, other: "Vector") -> "Vector": ...
    def __mul__(self, other: "Vector") -> "Vector": ...
    def __rmul__(self, factor: float) -> "Vector": ...


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(f"Float32x{LANES}")


_VECTOR = _VectorType()
_BLOCK = types.UniTuple(_VECTOR, 2 * ROWS)
Block = tuple[Vector, ...]  # Two vectors for each row.


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, kind: types.Type) -> None:
        super().__init__(manager, kind, _LLVM_VECTOR)


def _address(builder: ir.IRBuilder, base: ir.Value, index: ir.Value) -> ir.Value:
    return builder.bitcast(builder.gep(base, [index]), _LLVM_VECTOR.as_pointer())


def _as_vector(
    context: BaseContext, builder: ir.IRBuilder, value: ir.Value, kind: types.Type
) -> ir.Value:
    if kind == _VECTOR:
        return value
    scalar = context.cast(builder, value, kind, types.float32)
    first = builder.insert_element(_LLVM_VECTOR(None), scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), LANES)(None))


@intrinsic
def load(typing_context: Context, base: types.Type, index: types.Type) -> Intrinsic:
    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: list[ir.Value]
    ) -> ir.Value:
        return builder.load(_address(builder, *arguments), align=4)

    return _VECTOR(types.CPointer(types.float32), types.intp), generate


@intrinsic
def store(
    typing_context: Context, base: types.Type, index: types.Type, vector: types.Type
) -> Intrinsic:
    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: list[ir.Value]
    ) -> None:
        builder.store(arguments[2], _address(builder, *arguments[:2]), align=4)

    return types.void(types.CPointer(types.float32), types.intp, _VECTOR), generate


@intrinsic
def _gather(
    typing_context: Context, base: types.Type, index: types.Type, step: types.Type, last: types.Type
) -> Intrinsic:
    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: list[ir.Value]
    ) -> ir.Value:
        (base, index, step, last), vector = arguments, _LLVM_VECTOR(None)
        start = builder.gep(base, [index])
        for lane in range(LANES):
            is_inside = builder.icmp_signed("<", last.type(lane), last)
            offset = builder.mul(builder.select(is_inside, last.type(lane), last), step)
            value = builder.load(builder.gep(start, [offset]))
            vector = builder.insert_element(vector, value, ir.IntType(32)(lane))
        return vector

    return _VECTOR(types.CPointer(types.float32), types.intp, types.intp, types.intp), generate


@inline
def gather(base: Pointer, index: int, step: int, n_values: int) -> Vector:
    """Values that lie `step` apart. If there are too few, the last one fills the other lanes."""
    if n_values >= LANES:
        return _gather(base, index, step, LANES - 1)
    return _gather(base, index, step, n_values - 1)


@intrinsic
def zero(typing_context: Context) -> Intrinsic:
    return _VECTOR(), lambda *_: ir.Constant(_LLVM_VECTOR, None)


@intrinsic
def lane_sum(typing_context: Context, vector: types.Type) -> Intrinsic:
    """In float64."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: list[ir.Value]
    ) -> ir.Value:
        lanes = (builder.extract_element(arguments[0], ir.IntType(32)(i)) for i in range(LANES))
        return functools.reduce(builder.fadd, [builder.fpext(x, ir.DoubleType()) for x in lanes])

    return types.float64(_VECTOR), generate


@intrinsic
def prefetch(typing_context: Context, base: types.Type, index: types.Type) -> Intrinsic:
    """Starts to fetch a value's cache line. The address need not be valid."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: list[ir.Value]
    ) -> None:
        address = builder.bitcast(builder.gep(arguments[0], arguments[1:]), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, *map(cgutils.int32_t, (0, 2, 1))])  # Read; L2; data.

    return types.void(types.CPointer(types.float32), types.intp), generate


@intrinsic
def rectified(typing_context: Context, vector: types.Type) -> Intrinsic:
    """ReLU. NaN passes, as in Chainer."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: list[ir.Value]
    ) -> ir.Value:
        (x,), zeros = arguments, _LLVM_VECTOR(None)
        return builder.select(builder.fcmp_ordered("<", x, zeros), zeros, x)

    return _VECTOR(_VECTOR), generate


@intrinsic
def zero_block(typing_context: Context) -> Intrinsic:
    return _BLOCK(), lambda context, *_: context.get_constant_null(_BLOCK)


@intrinsic
def _add_products(typing_context: Context, *kinds: types.Type) -> Intrinsic:
    """`block[row] += a[rows[first + row] + at] * (left, right)`, written out for every row."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: list[ir.Value]
    ) -> ir.Value:
        block, a, rows, first, at, *vectors = cgutils.unpack_tuple(builder, arguments[0])
        for row in range(ROWS):
            start = builder.load(builder.gep(rows, [builder.add(first, first.type(row))]))
            value = builder.load(builder.gep(builder.gep(a, [start]), [at]))
            factor = _as_vector(context, builder, value, types.float32)
            for index, vector in enumerate(vectors, 2 * row):
                product = builder.fmul(factor, vector, flags=("contract",))
                total = builder.extract_value(block, index)
                total = builder.fadd(total, product, flags=("contract",))
                block = builder.insert_value(block, total, index)
        return block

    return _BLOCK(types.StarArgTuple.from_types(kinds)), generate


@inline
def multiply(
    block: Block,
    a: Pointer,
    rows: Pointer,
    first: int,
    along_a: Pair,
    b: Pointer,
    along_b: Pair,
    depth: int,
) -> Block:
    """`block + A @ B`, where A is ROWS x `depth` and B is `depth` x PANEL.

    `rows`, from `first` on, says where in `a` each row lies. Each `along` is a start and a step.
    """
    for k in range(depth):
        in_a, in_b = along_a[0] + k * along_a[1], along_b[0] + k * along_b[1]
        block = _add_products(block, a, rows, first, in_a, load(b, in_b), load(b, in_b + LANES))
    return block


@inline
def store_block(base: Pointer, at: int, block: Block) -> None:
    for index in range(2 * ROWS):
        store(base, at + index * LANES, block[index])


@inline
def add_block(base: Pointer, at: int, block: Block) -> None:
    for index in range(2 * ROWS):
        store(base, at + index * LANES, load(base, at + index * LANES) + block[index])


def _define_operator(symbol: Callable[..., object], instruction: str) -> None:
    @intrinsic
    def compute(typing_context: Context, left: types.Type, right: types.Type) -> Intrinsic:
        def generate(
            context: BaseContext,
            builder: ir.IRBuilder,
            signature: Signature,
            arguments: list[ir.Value],
        ) -> ir.Value:
            vectors = [
                _as_vector(context, builder, *pair) for pair in zip(arguments, signature.args)
            ]
            return getattr(builder, instruction)(*vectors, flags=("contract",))

        return _VECTOR(left, right), generate

    @overload(symbol)
    def choose(left, right):  # type: ignore[no-untyped-def]  # Numba compares it with the lambda.
        return (lambda left, right: compute(left, right)) if _VECTOR in (left, right) else None


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
