"""The step of all tables together, in the fused kernel."""

from array import array
from collections.abc import Sequence
from typing import Any

import torch

from holdall.codegen import Compiled
from holdall.errors import InputError
from holdall.kernels import noise
from holdall.kernels.cpu.update import Spec, Update, update_rows
from holdall.nn.lazy_gradient import LazyGradient
from holdall.nn.row_gradient import RowGradient, group
from holdall.nn.storage import ROW_FORMATS, address
from holdall.nn.table import table_name
from holdall.optim.step import Step


def update(steps: Sequence[Step]) -> None:
    """Update every table, or raise and update none."""
    constants = [array("f", step.constants) for step in steps]
    routines = [_routine(step, numbers.buffer_info()[0]) for step, numbers in zip(steps, constants, strict=True)]
    gradients = [_gradient(step) for step in steps]
    grouping = group(gradients)
    if len({argument.weights for _, argument in routines}) == len(steps):
        grouping.run(routines)
    else:  # parameters that share memory: threads must not write one row at once
        for gradient, routine in zip(gradients, routines, strict=True):
            group([gradient]).run([routine])
    torch.autograd.graph.increment_version([step.parameter for step in steps])


def _routine(step: Step, constants: int) -> tuple[Compiled, Any]:
    table, name = step.parameter, table_name(step.parameter) or ""
    if table.dtype not in ROW_FORMATS or table.dim() != 2:
        raise InputError(
            f"table {name!r} is {table.dtype} {tuple(table.shape)}, not a float32, float16 or bfloat16 matrix"
        )
    format = ROW_FORMATS[table.dtype]
    rounds = bool(step.group["stochastic_rounding"]) and format.encode_randomly is not None
    key = noise.stream(step.group["seed"], name, step.number) if rounds else 0
    state = [address(f"the optimizer state of table {name!r}", tensor) for tensor in step.state]
    argument = Update.new(address(f"table {name!r}", table), constants, key, *state)
    return update_rows.compiled(Spec(table.shape[1], format, step.rule, rounds)), argument


def _gradient(step: Step) -> RowGradient:
    gradient, limit, name = step.gradient, step.group["max_gradient"], table_name(step.parameter)
    if gradient.shape != step.parameter.shape or not gradient.is_cpu:
        raise InputError(f"the gradient of table {name!r} is of another shape or device than the table")
    if limit is not None and not (isinstance(gradient, LazyGradient) and gradient.is_lazy):
        raise InputError(
            f"max_gradient clips before repeated ids are summed, but the gradient of table {name!r} is summed "
            "already: sparse=True, DistributedDataParallel and other uses of the weight or its .grad all do that"
        )
    rows = gradient.row_gradient() if isinstance(gradient, LazyGradient) else RowGradient.of_tensor(gradient)
    return rows if limit is None else rows.clamped(limit)
