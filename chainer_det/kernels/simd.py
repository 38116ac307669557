"""A vector of eight float32 values for Numba.

LLVM gives up on vectorising loops with a dozen streams, which Winograd's transforms are. It
splits this type on processors with narrower registers.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, overload, register_model

LANES = 8
_LLVM_VECTOR = ir.VectorType(ir.FloatType(), LANES)


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("Float32x8")


_VECTOR = _VectorType()


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _LLVM_VECTOR)


def _address(builder: Any, base: Any, index: Any) -> Any:
    return builder.bitcast(builder.gep(base, [index]), _LLVM_VECTOR.as_pointer())


def _as_vector(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    if kind == _VECTOR:
        return value
    scalar = context.cast(builder, value, kind, types.float32)
    vector = ir.Constant(_LLVM_VECTOR, None)
    for lane in range(LANES):
        vector = builder.insert_element(vector, scalar, ir.IntType(32)(lane))
    return vector


@intrinsic
def load(typing_context: Any, base: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(builder, *arguments), align=4)

    return _VECTOR(types.CPointer(types.float32), types.intp), generate


@intrinsic
def store(typing_context: Any, base: Any, index: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(arguments[2], _address(builder, *arguments[:2]), align=4)

    return types.void(types.CPointer(types.float32), types.intp, _VECTOR), generate


@intrinsic
def zero(typing_context: Any) -> Any:
    return _VECTOR(), lambda *_: ir.Constant(_LLVM_VECTOR, None)


def _define(symbol: Callable[..., Any], instruction: str) -> None:
    @intrinsic
    def compute(typing_context: Any, left: Any, right: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            vectors = [
                _as_vector(context, builder, *pair) for pair in zip(arguments, signature.args)
            ]
            return getattr(builder, instruction)(*vectors, flags=("contract",))

        return _VECTOR(left, right), generate

    @overload(symbol)
    def choose(left, right):  # type: ignore[no-untyped-def]  # Numba compares it with the lambda.
        return (lambda left, right: compute(left, right)) if _VECTOR in (left, right) else None


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
