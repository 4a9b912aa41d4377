"""The GPU's back end for formulas: each becomes the source of a Triton function, with one line for each node."""

from collections.abc import Callable, Sequence
from functools import cache
from inspect import signature
from typing import Any

import triton.language as tl

from holdall.kernels.formula import Expr, symbol, walk
from holdall.kernels.gpu.language import define
from holdall.kernels.rules import Rule, trace
from holdall.scalars import Type

_INFIX = {
    "add": "+", "sub": "-", "mul": "*", "and_": "&", "or_": "|", "xor": "^", "lshift": "<<", "rshift": ">>",
    "lt": "<", "gt": ">",
}  # fmt: skip
_SOURCE = {
    **{name: f"{{0}} {sign} {{1}}" for name, sign in _INFIX.items()},
    "neg": "-{0}",
    "abs": "tl.abs({0})",
    "truediv": "tl.div_rn({0}, {1})",  # Triton's `/` and `sqrt` are approximate
    "sqrt": "tl.sqrt_rn({0})",
    "minimum": "tl.where({0} > {1}, {1}, {0})",  # a NaN on the left stays
    "maximum": "tl.where({0} < {1}, {1}, {0})",
    "where": "tl.where({0}, {1}, {2})",
    "is_nan": "{0} != {0}",
    "to": "{0}.to({1})",
    "view": "{0}.to({1}, bitcast=True)",
    "sum": "tl.sum(tl.where(inside, {0}, 0.0), 1)[:, None]",
    "mean": "tl.div_rn(tl.sum(tl.where(inside, {0}, 0.0), 1)[:, None], width.to(tl.float32))",
}


def dtype(type: Type) -> tl.dtype:
    return getattr(tl, _name(type))


@cache
def function_of(formula: Callable[..., Expr | Sequence[Expr]]) -> Any:
    """The formula as a function of Triton's tensors."""
    names = {symbol(name): name for name in signature(formula).parameters}
    parameters, results = [*names.values()], formula(*names)
    results = [results] if isinstance(results, Expr) else results
    lines = _assignments(results, names)
    return define("formula", parameters, [*lines, f"return {', '.join(names[node] for node in results)}"])


@cache
def function_of_rule(rule: Rule) -> Any:
    """From a tile's weights, its gradient and a tuple of its state, the new weights and state.

    `constants` points to the values of the trace's, and `inside` says which of the tile's columns are in the row.
    """
    traced = trace(rule)
    names = {traced.weight: "w", traced.gradient: "g"}
    names |= {variable.old: f"state[{number}]" for number, variable in enumerate(traced.state)}
    names |= {node: f"c{number}" for number, node in enumerate(traced.constants)}
    lines = [f"c{number} = tl.load(constants + {number})" for number in range(len(traced.constants))]
    results = [traced.new_weight, *(variable.new for variable in traced.state)]
    lines += _assignments(results, names)
    lines += [f"return ({', '.join(names[node] for node in results)},)"]
    return define(rule.formula.__name__, ("w", "g", "state", "constants", "inside", "width"), lines)


def _assignments(roots: Sequence[Expr], names: dict[Expr, str]) -> list[str]:
    """Lines that work out the roots from the nodes in `names`, to which the others are added."""

    def spelt(operand: object) -> str:
        if isinstance(operand, Expr):
            return names[operand]
        return f"tl.{_name(operand)}" if isinstance(operand, Type) else repr(operand)

    lines: list[str] = []
    for node in walk(roots, known=names):
        names[node] = f"v{len(lines)}"
        lines.append(f"{names[node]} = {_SOURCE[node.op].format(*map(spelt, node.operands))}")
    return lines


def _name(type: Type) -> str:
    return f"{type.kind}{type.bits}"
