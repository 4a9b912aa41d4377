"""The CPU's back end for formulas."""

from collections.abc import Callable, Sequence

from holdall.codegen import Value
from holdall.kernels.formula import OPERATORS, Expr, Operators, evaluate, symbol

_METHODS = ("sqrt", "minimum", "maximum", "where", "to", "view")
_ON_VALUES: Operators = {**OPERATORS, **{name: getattr(Value, name) for name in _METHODS}, "is_nan": lambda x: x != x}


def emit(node: Expr, known: dict[Expr, Value]) -> Value:
    """Emit the instructions for a node, given its inputs and any reductions that it uses."""
    value: Value = evaluate(node, known, _ON_VALUES)
    return value


def apply(formula: Callable[..., Expr], *arguments: Value) -> Value:
    return apply_each(lambda *symbols: [formula(*symbols)], *arguments)[0]


def apply_each(formulas: Callable[..., Sequence[Expr]], *arguments: Value) -> list[Value]:
    known = {symbol(f"argument {number}"): argument for number, argument in enumerate(arguments)}
    return [emit(node, known) for node in formulas(*known)]
