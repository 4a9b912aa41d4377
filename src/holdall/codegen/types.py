"""Our types as LLVM's."""

from functools import cache
from typing import Any

from llvmlite import ir

from holdall.scalars import Type

_FLOATS = {16: ir.HalfType, 32: ir.FloatType, 64: ir.DoubleType}


@cache
def llvm_type(type: Type) -> Any:
    element = _FLOATS[type.bits]() if type.is_float else ir.IntType(type.bits)
    return ir.VectorType(element, type.lanes) if type.lanes else element


def suffix(type: Type) -> str:
    """The type as the names of LLVM's intrinsics spell it."""
    return (f"v{type.lanes}" if type.lanes else "") + f"{'f' if type.is_float else 'i'}{type.bits}"
