"""Conversions between f16 and f32 for targets with no instruction for them, where LLVM would call a library."""

from __future__ import annotations

from typing import TYPE_CHECKING

from holdall.scalars import f16, f32, u16, u32

if TYPE_CHECKING:
    from holdall.codegen.values import Value

_REBIAS = (127 - 15) << 23  # the difference between the two exponent biases, in an f32's exponent field
_SUBNORMAL_STEP = 2.0**-24


def widen(value: Value) -> Value:
    bits = value.view(u16).to(u32)
    magnitude = bits & 0x7FFF
    subnormal = (magnitude.to(f32) * _SUBNORMAL_STEP).view(u32)
    normal = (magnitude << 13) + _REBIAS
    not_finite = (magnitude << 13) | 0x7F80_0000
    widened = (magnitude < 0x0400).where(subnormal, (magnitude < 0x7C00).where(normal, not_finite))
    return (widened | (bits & 0x8000) << 16).view(f32)


def narrow(value: Value) -> Value:
    """Round to nearest, ties to even."""
    bits = value.view(u32)
    magnitude = bits & 0x7FFF_FFFF
    # An f32 just above 0.5 moves in steps of 2^-24, so this addition rounds and leaves the code in its low bits.
    subnormal = (abs(value) + 0.5).view(u32) & 0xFFFF
    normal = ((magnitude - _REBIAS + 0x0FFF + (magnitude >> 13 & 1)) >> 13).minimum(0x7C00)
    narrowed = (value != value).where(0x7E00, (abs(value) < 2.0**-14).where(subnormal, normal))
    return (narrowed | bits >> 16 & 0x8000).to(u16).view(f16)
