"""What an optimizer, ours or not, owes a table that has a directory."""

from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from holdall.errors import InputError
from holdall.nn.table import directory_of, renew_state


def _before_step(optimizer: Optimizer, *_: Any) -> None:
    if hasattr(optimizer, "_in_backward"):  # one of ours, which sees to this itself
        return
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if (directory := directory_of(parameter)) and directory.store and parameter.grad is not None:
                raise InputError(
                    f"table {directory.config.name!r} is OnDisk, and {type(optimizer).__name__} would step all its "
                    "rows in memory: use one of holdall.optim"
                )
    renew_state(optimizer)


register_optimizer_step_pre_hook(_before_step)
