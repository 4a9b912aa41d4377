"""The instructions whose result is a function of one thread's operands, keyed by name and modifiers."""

import ctypes
import operator

import numpy as np

_fma64 = np.vectorize(ctypes.CFUNCTYPE(*[ctypes.c_double] * 4)(("fma", ctypes.CDLL(None))), otypes=[np.float64])


def wide(a):
    return a.astype(np.uint64)


def width(a):
    return 8 * a.itemsize


def fma(a, b, c):
    """Narrow floats have an exact product in f64. The sum is rounded to odd, which makes its next rounding exact."""
    if a.dtype == np.float64:
        return _fma64(a, b, c)
    product = a.astype(np.float64) * b
    total = product + c
    part = total - product
    error = (product - (total - part)) + (c - part)
    nudge = (abs(error) > 0) & (total.view(np.uint64) & 1 == 0)
    return np.where(nudge, np.nextafter(total, error * np.inf), total)


def high_product(a, b):
    if width(a) < 64:
        return wide(a) * wide(b) >> width(a)
    return (a.astype(object) * b.astype(object) >> 64).astype(a.dtype)


def extreme(choose, sign):
    """Makes a `min` or a `max`, for which -0 is less than +0."""
    return lambda a, b: np.where((a == b) & (np.signbit(a) != np.signbit(b)), a.dtype.type(sign * 0.0), choose(a, b))


def shift(direction):
    return lambda a, count: direction(a, np.minimum(count, width(a)).astype(a.dtype))


def extract_field(a, start, length):
    """Moves the field to the top, and then down, so that a signed type extends its sign."""
    start, length = start & 255, length & 255
    stop = np.minimum(start + length, width(a))
    field = shift(operator.rshift)(shift(operator.lshift)(a, width(a) - stop), width(a) - stop + start)
    return field * (length > 0)


def insert_field(field, a, start, length):
    mask = ((1 << wide(length & 255)) - 1) << (start & 255)
    return a & ~mask | wide(field) << (start & 255) & mask


def permute(a, b, selectors):
    """Each of four nibbles picks a byte of b:a, or with its top bit that byte's sign."""
    nibbles = selectors[:, None] >> np.uint32([0, 4, 8, 12])
    picked = (joined(a, b)[:, None] >> 8 * (nibbles & 7)).astype(np.int8)
    return np.where(nibbles & 8, picked >> 7, picked).view(np.uint32)[:, 0]


def joined(low, high):
    return wide(high) << 32 | low


def unordered(compare):
    return lambda a, b: compare(a, b) | np.isnan(a) | np.isnan(b)


COMPARISONS = {name: getattr(operator, name) for name in ("eq", "lt", "le", "gt", "ge")}
COMPARISONS["ne"] = lambda a, b: (a < b) | (a > b)

OPERATIONS = {
    **dict.fromkeys(["add", "add.rn"], operator.add),
    **dict.fromkeys(["sub", "sub.rn"], operator.sub),
    **dict.fromkeys(["mul", "mul.rn", "mul.lo"], operator.mul),
    **dict.fromkeys(["div.rn", "div.full", "div.approx"], operator.truediv),
    **dict.fromkeys(["rcp.rn", "rcp.approx"], np.reciprocal),
    **dict.fromkeys(["sqrt.rn", "sqrt.approx"], np.sqrt),
    "rsqrt.approx": lambda a: a.astype(np.float64) ** -0.5,
    "ex2.approx": np.exp2,
    "lg2.approx": np.log2,
    "fma.rn": fma,
    "mul.hi": high_product,
    "mul.wide": lambda a, b: wide(a) * wide(b),
    "mad.wide": lambda a, b, c: wide(a) * wide(b) + c,
    "mad.lo": lambda a, b, c: a * b + c,
    "div": lambda a, b: (a - np.fmod(a, b)) // b,
    "rem": np.fmod,
    "neg": operator.neg,
    "abs": abs,
    "copysign": lambda sign, a: np.copysign(a, sign),
    "min": extreme(np.fmin, -1),
    "max": extreme(np.fmax, +1),
    "min.NaN": extreme(np.minimum, -1),
    "max.NaN": extreme(np.maximum, +1),
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "popc": np.bitwise_count,
    "shl": shift(operator.lshift),
    "shr": shift(operator.rshift),
    "shf.l.wrap": lambda a, b, count: joined(a, b) << (count & 31) >> 32,
    "shf.r.wrap": lambda a, b, count: joined(a, b) >> (count & 31),
    "bfe": extract_field,
    "bfi": insert_field,
    "prmt": permute,
    "selp": lambda a, b, condition: np.where(condition, a, b),
    **{f"setp.{name}": compare for name, compare in COMPARISONS.items()},
    **{f"setp.{name}u": unordered(compare) for name, compare in COMPARISONS.items()},
    "setp.nan": lambda a, b: np.isnan(a) | np.isnan(b),
    "setp.num": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
}

# The types of the last operands, where they are not the instruction's own.
LAST_TYPES = {
    "shl": ["u32"],
    "shr": ["u32"],
    "bfe": ["u32", "u32"],
    "bfi": ["u32", "u32"],
    "selp": ["pred"],
    "mad.wide": ["u64"],
}
