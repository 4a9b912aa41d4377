"""Row formats: how a table stores its numbers. Arithmetic is always f32."""

from collections.abc import Callable
from dataclasses import dataclass

from holdall.codegen import Type, f16, f32, u16, u32
from holdall.kernels.formula import Expr, is_nan, where


@dataclass(frozen=True, repr=False, eq=False)
class RowFormat:
    name: str
    stored: Type
    decode: Callable[[Expr], Expr]
    encode: Callable[[Expr], Expr]  # to the nearest number that can be stored
    # From a number and 32 random bits to one of its two neighbours, right on average. None if nothing is lost.
    encode_randomly: Callable[[Expr, Expr], Expr] | None = None

    def __repr__(self) -> str:
        return self.name


def _fp16_randomly(x: Expr, noise: Expr) -> Expr:
    # Below 2^-14, fp16 moves in the same steps as just above. Lifting x there makes "13 bits are dropped" true of it.
    lift = where(abs(x) < 2.0**-14, (x.view(u32) & 0x8000_0000 | 0x3880_0000).view(f32), 0.0)
    rounded = ((x + lift).view(u32) + (noise & 0x1FFF) & 0xFFFF_E000).view(f32)
    return where(is_nan(x), x, rounded - lift).to(f16)


def _bf16(x: Expr, nudge: Expr) -> Expr:
    """The top half of x, once `nudge` has had its chance to carry into it."""
    return where(is_nan(x), 0x7FC0, x.view(u32) + nudge >> 16).to(u16)


FP32 = RowFormat("fp32", f32, decode=lambda stored: stored, encode=lambda x: x)
FP16 = RowFormat(
    "fp16", f16, decode=lambda stored: stored.to(f32), encode=lambda x: x.to(f16), encode_randomly=_fp16_randomly
)
BF16 = RowFormat(
    "bf16",
    u16,
    decode=lambda stored: (stored.to(u32) << 16).view(f32),
    encode=lambda x: _bf16(x, 0x7FFF + (x.view(u32) >> 16 & 1)),
    encode_randomly=lambda x, noise: _bf16(x, noise & 0xFFFF),
)
