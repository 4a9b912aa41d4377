"""What the kernels ask of Triton beyond its own language."""

import inspect
import linecache
from collections.abc import Callable, Sequence
from functools import cache
from hashlib import sha256
from typing import Any, TypeAlias

import triton
import triton.language as tl

Word: TypeAlias = Any  # a field of a record: an int on the host, an int64 in a kernel

# Ids, bags and terms are counted in int32, which halves the registers they take, with room left to step past the end.
MOST_ITEMS = 2**30


class _Interned(type):
    @cache  # noqa: B019
    def __call__(cls, *fields: Any) -> Any:
        return super().__call__(*fields)


class Static(metaclass=_Interned):
    """The base of the frozen dataclasses that a kernel is compiled for. Triton's cache on disk knows one by its repr.
    Equal ones are the same object, so that a launch need hash nothing but an address.

    With the two members below, which its own functions have as well, Triton 3.6 takes one for a constexpr anywhere.
    """

    @property
    def type(self) -> Any:
        return tl.constexpr(self).type

    def _flatten_ir(self, handles: list[Any]) -> None:
        """It has no run-time part."""


def jit(function: Callable[..., Any]) -> Any:
    """A function that kernels call."""
    return triton.jit(function)


def kernel(function: Callable[..., Any]) -> Any:
    """A function that the host launches. Triton would compile it anew for a number that is 1 or a multiple of 16,
    and for an address that is not; here, only its constexpr arguments and its dtypes count."""
    parameters = inspect.signature(function).parameters.values()
    return triton.jit(function, do_not_specialize=[p.name for p in parameters if p.annotation is not tl.constexpr])


def define(name: str, parameters: Sequence[str], lines: Sequence[str], **scope: Any) -> Any:
    """A `jit` function with that body. Triton's cache knows such a function by its name, so a digest is added."""
    rest = f"({', '.join(parameters)}):\n" + "".join(f"    {line}\n" for line in lines)
    name = f"{name}_{sha256(rest.encode()).hexdigest()[:16]}"
    source, file = f"def {name}{rest}", f"<holdall {name}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file  # where Triton looks for it
    scope |= {"__name__": __name__, "tl": tl}
    exec(compile(source, file, "exec"), scope)
    return jit(scope[name])


def reader(record: Any) -> Any:
    """A `jit` function `(array, number)` that gives one of an int64 array of such NamedTuples."""
    size, name = len(record._fields), record.__name__
    fields = ", ".join(f"{field}=tl.load(at + {place})" for place, field in enumerate(record._fields))
    lines = f"at = array + number * {size}", f"return {name}({fields})"
    return define(f"read_{name}", ("array", "number"), lines, **{name: record})


@jit
def first_above(numbers: tl.tensor, count: tl.tensor, bound: tl.tensor, STRIDE: tl.constexpr) -> tl.tensor:
    """The place of the first of `count` rising numbers that is greater than `bound`, or `count`."""
    low, high = count * 0, count
    while low < high:
        middle = (low + high) // 2
        above = tl.load(numbers + middle * STRIDE) > bound
        low, high = tl.where(above, low, middle + 1), tl.where(above, middle, high)
    return low
