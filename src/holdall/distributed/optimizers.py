"""An optimizer in a checkpoint. Its state goes by the names of the parameters, so no plan has a say in it."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from holdall.errors import InputError
from holdall.nn.shard import shard_of
from holdall.nn.storage import allocate

Names = Mapping[Tensor, str]


def described(optimizer: Optimizer, names: Names, tensors: dict[str, Tensor]) -> dict[str, Any]:
    """All but its tensors, which are added to `tensors`."""
    groups, states = [], {}
    for group, members in zip(optimizer.param_groups, _members(optimizer, names), strict=True):
        groups.append({key: each.item() if isinstance(each, Tensor) else each for key, each in group.items()})
        groups[-1]["params"] = members
        for parameter, name in zip(group["params"], members, strict=True):
            if state := optimizer.state.get(parameter):
                own = {key: each for key, each in state.items() if isinstance(each, Tensor)}
                states[name] = {"tensors": [*own], "rest": {key: state[key] for key in state if key not in own}}
                tensors |= {_key(name, key): _whole(parameter, _key(name, key), each) for key, each in own.items()}
    return {"class": type(optimizer).__name__, "groups": groups, "state": states}


def make_room(
    optimizer: Optimizer, names: Names, saved: dict[str, Any], stored: dict[str, Any], tensors: dict[str, Tensor]
) -> Callable[[], None]:
    """Add what its state is to be read into to `tensors`, and give the function that puts it all in place."""
    if saved["class"] != type(optimizer).__name__:
        raise InputError(f"the checkpoint has the state of {saved['class']}, not of {type(optimizer).__name__}")
    ours, theirs = [{*each} for each in _members(optimizer, names)], [{*each["params"]} for each in saved["groups"]]
    if ours != theirs:
        odd = [name for own, other in zip(ours, theirs, strict=False) for name in sorted(own ^ other)]
        detail = f"they differ in {odd[0]}" if odd else f"it has {len(ours)} and not {len(theirs)}"
        raise InputError(f"the optimizer's parameter groups are not those of the checkpoint: {detail}")

    states = {}
    for parameter in (each for group in optimizer.param_groups for each in group["params"]):
        if state := saved["state"].get(name := names[parameter]):
            states[parameter] = dict(state["rest"])
            for key in state["tensors"]:
                room = _room(parameter, stored[_key(name, key)], optimizer.state.get(parameter, {}).get(key))
                states[parameter][key], tensors[_key(name, key)] = room, _whole(parameter, _key(name, key), room)

    def install() -> None:
        optimizer.state.clear()
        optimizer.state.update(states)
        for group, settings in zip(optimizer.param_groups, saved["groups"], strict=True):
            for key in settings.keys() - {"params", "param_names"}:
                if isinstance(group.get(key), Tensor):
                    group[key].fill_(settings[key])
                else:
                    group[key] = tuple(settings[key]) if isinstance(group.get(key), tuple) else settings[key]

    return install


def _members(optimizer: Optimizer, names: Names) -> list[list[str]]:
    if not isinstance(optimizer, Optimizer):
        raise InputError(f"expected a torch optimizer, not {type(optimizer).__name__}")
    if any(each not in names for group in optimizer.param_groups for each in group["params"]):
        raise InputError("the optimizer has a parameter that is not the model's")
    return [[names[each] for each in group["params"]] for group in optimizer.param_groups]


def _key(parameter: str, variable: str) -> str:
    return f"optimizer/{parameter}/{variable}"


def _whole(parameter: Tensor, key: str, state: Tensor) -> Tensor:
    if (shard := shard_of(parameter)) is None or shard.is_replica:
        return state
    if state.shape != parameter.shape[: state.dim()]:
        raise InputError(f"{key} is not a number for each element, row or table, so it cannot be put together")
    return shard.whole(state)


def _room(parameter: Tensor, stored: dict[str, Any], present: object) -> Tensor:
    """The present tensor if it fits, or there would be two of them for a while."""
    shape, dtype, shard = tuple(stored["shape"]), getattr(torch, stored["dtype"]), shard_of(parameter)
    shape = parameter.shape[: len(shape)] if shard and not shard.is_replica else shape
    if isinstance(present, Tensor) and (present.shape, present.dtype) == (shape, dtype) and not present.is_meta:
        return present
    return allocate(shape, dtype, parameter.device if shape else "cpu")
