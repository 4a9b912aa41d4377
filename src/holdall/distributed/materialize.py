"""Giving memory and first values to a model on `meta`."""

from collections.abc import Iterator
from itertools import chain

import torch
from torch import Tensor, nn

from holdall.errors import InputError
from holdall.nn.configured import Configured
from holdall.nn.storage import allocate
from holdall.nn.table import Table


def own_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    return chain(module.named_parameters(recurse=False), module.named_buffers(recurse=False))


def initializers(model: nn.Module) -> list[nn.Module]:
    """The modules whose `reset_parameters` fill its tensors on `meta`: for each, the nearest that has one."""
    modules, found = dict(model.named_modules()), dict[nn.Module, None]()
    for path, module in modules.items():
        for name, tensor in own_tensors(module):
            if tensor.is_meta:
                parts = path.split(".")
                above = (modules[".".join(parts[:depth])] for depth in reversed(range(len(parts) + 1)))
                if (owner := next((each for each in above if _resetter(each)), None)) is None:
                    raise InputError(
                        f"{path}{'.' * bool(path)}{name} is on the meta device, and no module that holds it has a "
                        "reset_parameters method to give it values: add one, or build that part on a real device"
                    )
                found[owner] = None
    return [*found]


def allocate_in_place(model: nn.Module, device: torch.device) -> None:
    """The tensors stay the same objects, so ties hold. A sharded table gets just its block."""
    for module in model.modules():
        if isinstance(module, Table):
            module._anchor = None  # torch will not swap a tensor that a graph refers to
        for name, tensor in own_tensors(module):
            if tensor.is_meta and isinstance(module, Configured) and name == "weight":
                module._furnish(device)
            elif tensor.is_meta:
                fresh = allocate(tensor.shape, tensor.dtype, device)
                fresh = nn.Parameter(fresh, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else fresh
                vars(fresh).update(vars(tensor))
                torch.utils.swap_tensors(tensor, fresh)


def initialize(modules: list[nn.Module]) -> None:
    for module in modules:
        getattr(module, _resetter(module))()


def _resetter(module: nn.Module) -> str:
    return next((name for name in ("reset_parameters", "_reset_parameters") if hasattr(module, name)), "")
