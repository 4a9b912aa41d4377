"""The step of all tables together, in the fused kernel."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch

from holdall.codegen import Compiled
from holdall.errors import InputError
from holdall.kernels import noise
from holdall.kernels.cpu.update import Spec, Update, update_rows
from holdall.nn.lazy_gradient import LazyGradient
from holdall.nn.row_gradient import KEPT_LOOKUPS, RowGradient, group
from holdall.nn.storage import ROW_FORMATS, address
from holdall.optim.step import Settings, Step


def update(steps: Sequence[Step]) -> None:
    """Update every table, or raise and update none."""
    kernels: dict[tuple[Settings, torch.dtype, int], tuple[Compiled, bool]] = {}
    gradients, routines, extents = [], [], []
    for table, gradient, name, settings, _, variables in steps:
        rows = _rows(gradient, settings.group["max_gradient"], name)
        if table.shape != rows[:2]:
            raise InputError(f"table {name!r} has the shape {[*table.shape]}, but its gradient has {[*rows[:2]]}")
        if not (kernel := kernels.get(kind := (settings, table.dtype, rows.width))):
            kernel = kernels[kind] = _kernel(*kind, name)
        routine, rounds = kernel
        key = noise.stream(settings.group["seed"], name or "", settings.number) if rounds else 0
        start = address(table, "table", name)
        state = [address(variable, "the optimizer state of table", name) for variable in variables]
        gradients.append(rows)
        routines.append((routine, Update.new(start, settings.constants_in_f32.buffer_info()[0], key, *state)))
        extents.append((start, start + table.nbytes))

    # Where parameters share memory, they take turns: threads must not write one row at once.
    extents.sort()
    together = all(one[1] <= following[0] for one, following in pairwise(extents))
    turns = [slice(None)] if together else [slice(number, number + 1) for number in range(len(steps))]
    for turn, grouping in [(turn, group(gradients[turn])) for turn in turns]:
        grouping.run(routines[turn])
    torch.autograd.graph.increment_version([step.parameter for step in steps])


def _kernel(settings: Settings, dtype: torch.dtype, width: int, name: str | None) -> tuple[Compiled, bool]:
    """The routine, and whether it rounds at random."""
    if dtype not in ROW_FORMATS:
        raise InputError(f"table {name!r} is {dtype}; a table must be float32, float16 or bfloat16")
    format = ROW_FORMATS[dtype]
    rounds = bool(settings.group["stochastic_rounding"]) and format.encode_randomly is not None
    return update_rows.compiled(Spec(width, format, settings.rule, rounds)), rounds


def _rows(gradient: Any, limit: float | None, name: str | None) -> RowGradient:
    if isinstance(gradient, LazyGradient):
        rows = gradient.row_gradient()
    elif gradient.is_cpu and gradient.dim() == 2:
        rows = RowGradient.of_tensor(gradient)
    else:
        raise InputError(f"the gradient of table {name!r} must be a matrix on the CPU")
    if limit is not None and rows.summed:
        raise InputError(
            f"max_gradient clips before repeated ids are summed, but the gradient of table {name!r} is summed already. "
            "sparse=True, DistributedDataParallel, other uses of the weight or its .grad, and accumulating more than "
            f"{KEPT_LOOKUPS} lookups all do that"
        )
    return rows if limit is None else rows.clamped(limit)
