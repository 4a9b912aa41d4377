"""The step of a parameter that is no table: the same rule, on whole tensors.

With no rows to go by, a mean over the row becomes the element itself, and a norm covers the whole tensor.
"""

import torch
from torch import Tensor

from holdall.kernels.formula import OPERATORS, Expr, Operators, evaluate
from holdall.optim.step import Step

ON_TENSORS: Operators = {
    **OPERATORS,
    "sqrt": torch.sqrt,
    "minimum": torch.clamp_max,
    "maximum": torch.clamp_min,
    "where": torch.where,
    "sum": torch.sum,
    "mean": lambda x: x,
}


def update(step: Step, halted: Tensor | None) -> None:
    """Unless the device is `halted`."""
    rule, limit = step.settings.trace, step.settings.group["max_gradient"]
    dtype = torch.promote_types(step.parameter.dtype, torch.float32)
    gradient = step.gradient.to_dense().to(dtype)
    known: dict[Expr, Tensor | float] = {
        rule.weight: step.parameter.to(dtype),
        rule.gradient: gradient if limit is None else gradient.clamp(-limit, limit),
        **dict(zip(rule.constants, step.settings.constants, strict=True)),
        **{variable.old: tensor for variable, tensor in zip(rule.state, step.variables, strict=True)},
    }
    results: list[Tensor] = [
        evaluate(node, known, ON_TENSORS) for node in (rule.new_weight, *(variable.new for variable in rule.state))
    ]
    targets = [step.parameter, *step.variables]
    if halted is not None:
        results = [torch.where(halted, old, new) for old, new in zip(targets, results, strict=True)]
    torch._foreach_copy_(targets, results)
