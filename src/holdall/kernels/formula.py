"""Formulas over one row of a table, traced once so that every back end computes the same thing.

    Expr := input(name, extent)
          | operator(Expr | number | Type, ...)     elementwise; see `OPERATORS`
          | sum(Expr) | mean(Expr)                  across the row

A back end is a mapping from operator names to functions on its own values.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import IntEnum
from typing import Any, TypeAlias

from holdall.scalars import Type

Operators: TypeAlias = Mapping[str, Callable[..., Any]]
Term: TypeAlias = "Expr | float"

_PYTHON = ("add", "sub", "mul", "truediv", "pow", "neg", "abs", "and_", "or_", "xor", "lshift", "rshift", "lt", "gt")
OPERATORS: Operators = {name: getattr(operator, name) for name in _PYTHON}
"""Python's own operators. A back end adds sqrt, minimum, maximum, where, is_nan, to and view."""


class Extent(IntEnum):
    """What a value may vary with."""

    STEP = 0  # nothing but the hyperparameters
    ROW = 1
    ELEMENT = 2


def _operator(name: str) -> Callable[[Expr, Term], Expr]:
    return lambda self, other: Expr(name, self, other)


def _reflected(name: str) -> Callable[[Expr, Term], Expr]:
    return lambda self, other: Expr(name, other, self)


class Expr:
    """A node of a formula. Nodes are told apart by identity."""

    def __init__(self, op: str, *operands: object, extent: Extent | None = None) -> None:
        self.op, self.operands = op, operands
        self.children = [operand for operand in operands if isinstance(operand, Expr)]
        self.extent: Extent = max(child.extent for child in self.children) if extent is None else extent

    def __bool__(self) -> bool:
        raise TypeError("a formula cannot branch on a value: use `where`")

    __add__, __radd__ = _operator("add"), _reflected("add")
    __sub__, __rsub__ = _operator("sub"), _reflected("sub")
    __mul__, __rmul__ = _operator("mul"), _reflected("mul")
    __truediv__, __rtruediv__ = _operator("truediv"), _reflected("truediv")
    __pow__ = _operator("pow")  # of hyperparameters only
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lshift__, __rshift__ = _operator("lshift"), _operator("rshift")
    __lt__, __gt__ = _operator("lt"), _operator("gt")
    minimum, maximum = _operator("minimum"), _operator("maximum")

    def __neg__(self) -> Expr:
        return Expr("neg", self)

    def __abs__(self) -> Expr:
        return Expr("abs", self)

    def to(self, type: Type) -> Expr:
        return Expr("to", self, type)

    def view(self, type: Type) -> Expr:
        return Expr("view", self, type)


def symbol(name: str, extent: Extent = Extent.ELEMENT) -> Expr:
    return Expr("input", name, extent=extent)


def sqrt(x: Expr) -> Expr:
    return Expr("sqrt", x)


def is_nan(x: Expr) -> Expr:
    return Expr("is_nan", x)


def where(condition: Expr, then: Term, otherwise: Term) -> Expr:
    return Expr("where", condition, then, otherwise)


def mean(x: Expr) -> Expr:
    return Expr("mean", x, extent=Extent.ROW)


def norm(x: Expr) -> Expr:
    return sqrt(Expr("sum", x * x, extent=Extent.ROW))


def walk(roots: Iterable[Expr], known: Iterable[Expr] = ()) -> Iterator[Expr]:
    """Each node once, after the nodes it depends on, short of those that are `known`."""
    seen = set(known)

    def visit(node: Expr) -> Iterator[Expr]:
        if node not in seen:
            seen.add(node)
            for child in node.children:
                yield from visit(child)
            yield node

    for root in roots:
        yield from visit(root)


def evaluate(node: Expr, known: dict[Expr, Any], operators: Operators) -> Any:
    """The node's value. `known` holds the inputs, and gains every value worked out on the way."""
    if node not in known:
        operands = (evaluate(item, known, operators) if isinstance(item, Expr) else item for item in node.operands)
        known[node] = operators[node.op](*operands)
    return known[node]
