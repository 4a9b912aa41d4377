"""Terms as ONNX nodes."""

import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from holdall.graph.export.onnx.net import Net, Wire
from holdall.kernels.terms import INTEGERS, Argument, DType, Literal, Term

# Runtimes leave these dtypes out of many operators. Casting back drops the high bits, just as overflow would.
_WIDER = {"bool": "int32", "uint8": "int32", "int8": "int32", "int16": "int32", "float16": "float32"}


def _plain(op: str) -> Callable[..., Wire]:
    return lambda x, *others: x.op(op, *others)


def _quotient(a: Wire, b: Wire) -> Wire:
    """As in the kernels, which never divide by 0 or -1."""
    return (b == -1).where(0 - a, a / ((b == -1) | (b == 0)).where(1, b))


def _expm1(x: Wire) -> Wire:
    half = (x * 0.5).op("Tanh")
    return (abs(x) < 0.5).where((abs(x) < 2.0**-24).where(x, half * 2.0 / (1.0 - half)), x.op("Exp") - 1.0)


def _log1p(x: Wire) -> Wire:
    """What the sum 1 + x loses to rounding is made up by the ratio."""
    rounded = x + 1.0
    return ((rounded == 1.0) | (x == math.inf)).where(x, rounded.op("Log") * (x / (rounded - 1.0)))


def _bitwise(op: str) -> Callable[[Wire, Wire], Wire]:
    return lambda a, b: a.op(op if a.dtype == "bool" else f"Bitwise{op}", b)


FUNCTIONS: dict[str, Callable[..., Wire]] = {
    **{name: _plain(name.title()) for name in ("add", "sub", "mul", "div", "neg", "abs", "min", "max", "not")},
    **{name: _plain(name.title()) for name in ("sqrt", "round", "floor", "pow", "exp", "log", "tanh", "erf")},
    **{name: _bitwise(name.title()) for name in ("and", "or", "xor")},
    **{name: getattr(operator, name) for name in ("lt", "le", "eq", "ne")},
    "quotient": _quotient,
    "expm1": _expm1,
    "log1p": _log1p,
}


def translate(net: Net, term: Term, arguments: Sequence[Wire]) -> Wire:
    """The result broadcasts those arguments that the term uses."""
    if isinstance(term, Argument):
        return arguments[term.number]
    if isinstance(term, Literal):
        return net.literal(term.number, term.dtype)
    operands = [translate(net, operand, arguments) for operand in term.operands]
    if term.function == "cast":
        return _converted(operands[0], term.dtype)
    if term.function == "where":
        return operands[0].where(*map(_widened, operands[1:])).to(term.dtype)
    return FUNCTIONS[term.function](*(x if x.dtype == "bool" else _widened(x) for x in operands)).to(term.dtype)


def _widened(x: Wire) -> Wire:
    return x.to(_WIDER.get(x.dtype, x.dtype))


def _converted(x: Wire, dtype: DType) -> Wire:
    """On the way to an integer, a float saturates and a NaN is the least. ONNX leaves both undefined."""
    if "float16" in (x.dtype, dtype):
        x = x.to("float32")
    if "float" not in x.dtype or dtype not in INTEGERS:
        return x.to(dtype)
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    low, high = ~(x > float(least)), x >= float(most)
    inside = (~low & ~high).where(x, 0.0).to(_WIDER.get(dtype, dtype))
    return low.where(least, high.where(most, inside)).to(dtype)
