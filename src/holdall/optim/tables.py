"""The step of all tables together, in the fused kernel."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch

from holdall.errors import InputError
from holdall.kernels import noise
from holdall.nn.devices import backend
from holdall.nn.lazy_gradient import LazyGradient
from holdall.nn.row_gradient import KEPT_LOOKUPS, RowGradient, Update
from holdall.nn.storage import ROW_FORMATS, address
from holdall.optim.step import Step


def update(steps: Sequence[Step]) -> None:
    """Update every table, or raise and update none."""
    by_device: dict[torch.device, list[Update]] = {}
    for step in steps:
        by_device.setdefault(step.parameter.device, []).append(_update(step))
    writes = [backend(device).prepare(turn) for device, own in by_device.items() for turn in _turns(own)]
    for write in writes:
        write()
    torch.autograd.graph.increment_version([step.parameter for step in steps])


def _update(step: Step) -> Update:
    table, gradient, name, settings, _, variables = step
    if (format := ROW_FORMATS.get(table.dtype)) is None:
        raise InputError(f"table {name!r} is {table.dtype}; a table must be float32, float16 or bfloat16")
    address(table, "table", name)
    if gradient.dim() != 2 or gradient.device != table.device:
        raise InputError(f"the gradient of table {name!r} must be a matrix on {table.device}")
    rows = _rows(gradient, settings.group["max_gradient"], name)
    if table.shape != rows[:2]:
        raise InputError(f"table {name!r} has the shape {[*table.shape]}, but its gradient has {[*rows[:2]]}")
    rounds = format.encode_randomly is not None and settings.group["stochastic_rounding"]
    key = noise.stream(settings.group["seed"], name or "", settings.number) if rounds else None
    state = [address(variable, "the optimizer state of table", name) for variable in variables]
    return Update(table, state, rows, settings.rule, settings.constants_in_f32, key)


def _turns(updates: list[Update]) -> list[list[Update]]:
    """Where parameters share memory, they take turns: threads must not write one row at once."""
    extents = sorted((each.table.data_ptr(), each.table.nbytes) for each in updates)
    apart = all(start + size <= following for (start, size), (following, _) in pairwise(extents))
    return [updates] if apart else [[each] for each in updates]


def _rows(gradient: Any, limit: float | None, name: str | None) -> RowGradient:
    rows = gradient.row_gradient() if isinstance(gradient, LazyGradient) else RowGradient.of_tensor(gradient)
    if limit is not None and rows.summed:
        raise InputError(
            f"max_gradient clips before repeated ids are summed, but the gradient of table {name!r} is summed already. "
            "sparse=True, DistributedDataParallel, other uses of the weight or its .grad, and accumulating more than "
            f"{KEPT_LOOKUPS} lookups all do that"
        )
    return rows if limit is None else rows.clamped(limit)
