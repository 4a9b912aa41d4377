"""PTX's types. Every register is kept as 64 bits, which an instruction decodes by the type that it names."""

import numpy as np

DTYPES = {
    f"{letter}{bits}": np.dtype(f"{kind}{bits // 8}")
    for letter, kind in {"b": "u", "u": "u", "s": "i", "f": "f"}.items()
    for bits in (8, 16, 32, 64)
    if (letter, bits) != ("f", 8)
}
FORMATS = {"f16": (11, -13), "bf16": (8, -125), "f32": (24, -125), "f64": (53, -1021)}  # digits, least exponent
ROUNDINGS = {"rn": np.rint, "rz": np.trunc, "rm": np.floor, "rp": np.ceil}
NAN = np.uint32(0x7FFF_FFFF).view(np.float32)  # unlike a CPU's, it carries into the sign if anything is added to it


def decode(bits, kind):
    """Gives a value for each lane, or a pair if the type is packed. NumPy has no bf16, so that comes as f32."""
    if kind == "pred":
        return bits != 0
    if kind.endswith("x2"):
        return decode(np.stack([bits, bits >> 16], -1), kind[:-2])
    if kind == "bf16":
        return decode(bits << 16, "f32")
    return bits.astype(f"u{DTYPES[kind].itemsize}").view(DTYPES[kind])


def encode(values, kind):
    """Floats are rounded to the nearest of the type. Integers keep their own width, and are extended by their sign."""
    if values.dtype.kind == "b":
        return values.astype(np.uint64)
    if kind.endswith("x2"):
        halves = encode(values, kind[:-2]) & 0xFFFF
        return halves[:, 0] | halves[:, 1] << 16
    if kind == "bf16":
        return np.where(np.isnan(values), 0x7FFF, encode(rounded(values, kind, "rn"), "f32") >> 16)
    if values.dtype.kind == "f":
        values = values.astype(DTYPES[kind]).view(f"u{DTYPES[kind].itemsize}")
    return values.astype(np.uint64)


def rounded(values, kind, mode):
    """Rounds to the floats of a type, and gives them as f64."""
    values, (digits, least) = values.astype(np.float64), FORMATS[kind]
    spacing = np.ldexp(1.0, np.maximum(np.frexp(values)[1], least) - digits)
    result = ROUNDINGS[mode](values / spacing) * spacing
    largest = np.ldexp(1 - 2.0**-digits, 3 - least)
    bounded = np.clip(result, -largest if mode in ("rz", "rp") else None, largest if mode in ("rz", "rm") else np.inf)
    return np.where(np.isinf(values), values, bounded)  # only rounding away from zero overflows


def convert(values, kind, mode=None):
    """`cvt`. A mode that ends in "i" rounds to a whole number."""
    if mode and mode.endswith("i"):
        values = ROUNDINGS[mode[:-1]](values.astype(np.float64) if kind in FORMATS else values)
        return values if kind in FORMATS else _saturated(values, DTYPES[kind])
    if kind not in FORMATS or (mode in (None, "rn") and kind != "bf16"):
        return values.astype(DTYPES[kind])
    return rounded(values, kind, mode or "rn")


def _saturated(values, dtype):
    limits, wide = np.iinfo(dtype), values.astype(np.float64)
    result = np.maximum(wide, limits.min).astype(dtype)
    result[wide >= limits.max] = limits.max
    result[np.isnan(wide)] = (limits.min or limits.max // 2 + 1) if 8 in (values.itemsize, dtype.itemsize) else 0
    return result


def canonical(values, kind):
    """Arithmetic on floats of up to 32 bits gives one NaN only."""
    return np.where(np.isnan(values), NAN, values) if values.dtype.kind == "f" and kind != "f64" else values


def flushed(values):
    """What `.ftz` does to operands and results."""
    return np.where(abs(values) < 2.0**-126, values * 0, values) if values.dtype.kind == "f" else values
