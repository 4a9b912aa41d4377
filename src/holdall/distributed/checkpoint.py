"""Weights and optimizer state, saved from any number of ranks and loaded on any other, or in a plain process."""

import json
import os
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.optim import Optimizer

from holdall.distributed import chunks, manifest, materialize, optimizers
from holdall.distributed.sharding import replicas_of
from holdall.distributed.team import on_rank
from holdall.errors import InputError

Optimizers = Optimizer | Sequence[Optimizer] | None

_FLAT: dict[str, Any] = {"flatten_state_dict": False, "flatten_sharded_tensors": False}


def save(path: str | os.PathLike[str], model: nn.Module, optimizer: Optimizers = None, *, extra: Any = None) -> None:
    """Write a checkpoint into the folder `path`. If this fails or is killed, the one that was there stays.

    With a sharded model, every rank calls it. `extra` is rank 0's, and is anything that JSON can hold.
    """
    job = _Job("saving a checkpoint", path, model, optimizer)
    with ExitStack() as stack:
        with job.together():
            state = job.model.state_dict()
            tensors = {f"model/{key}": each for key, each in state.items() if isinstance(each, Tensor)}
            contents = {
                "model": {key: each for key, each in state.items() if not isinstance(each, Tensor)},
                "optimizers": [optimizers.described(each, job.names(), tensors) for each in job.optimizers],
                "extra": extra,
            }
            for name, part in contents.items():
                _require_json(name, part)
            if empty := [key for key, each in tensors.items() if each.is_meta or each.layout != torch.strided]:
                raise InputError(f"cannot save {empty[0]}, which is on the meta device or is sparse")
            data = stack.enter_context(manifest.new_data(job.path)) if job.rank == 0 else ""
        writer = chunks.Writer(job.path, job.agree(data), job.rank, contents)
        planner = DefaultSavePlanner(dedup_save_to_lowest_rank=True, **_FLAT)
        job.run(state_dict_saver.save, tensors, storage_writer=writer, planner=planner)


def load(path: str | os.PathLike[str], model: nn.Module, optimizer: Optimizers = None) -> Any:
    """Read a checkpoint into the model, which may be sharded in any way or not at all, and give its `extra`.

    With a sharded model, every rank calls it. Nothing changes unless the checkpoint is whole and fits.
    """
    job = _Job("loading a checkpoint", path, model, optimizer)
    with job.together():
        document = manifest.read(job.path) if job.rank == 0 else {}
    document = job.agree(document)
    with job.together():
        _require_fit(job.model.state_dict(), document)
        if job.optimizers and len(job.optimizers) != len(document["optimizers"]):
            raise InputError(f"the checkpoint has {len(document['optimizers'])} optimizers, not {len(job.optimizers)}")
        initializers = materialize.initializers(job.model)
        if initializers:
            materialize.allocate_in_place(job.model, torch.device("cpu"))
            materialize.initialize(initializers)
        state = job.model.state_dict() | document["model"]
        tensors = {f"model/{key}": each for key, each in state.items() if isinstance(each, Tensor)}
        installs = [
            optimizers.make_room(each, job.names(), saved, document["tensors"], tensors)
            for each, saved in zip(job.optimizers, document["optimizers"], strict=False)
        ]
    reader = chunks.Reader(job.path, document)
    job.run(state_dict_loader.load, tensors, storage_reader=reader, planner=DefaultLoadPlanner(**_FLAT))
    job.model.load_state_dict(state)  # for its hooks: a tensor is not copied onto itself
    for install in installs:
        install()
    return document["extra"]


class _Job:
    """A save or a load, by the ranks that share the model, or by this process alone."""

    def __init__(self, doing: str, path: Any, model: Any, optimizer: Optimizers) -> None:
        if not isinstance(path, str | os.PathLike) or not isinstance(model, nn.Module):
            raise InputError(f"expected a path and then a model, not {type(path).__name__} and {type(model).__name__}")
        self.path, self.model = Path(path), getattr(model, "_orig_mod", model)  # from under torch.compile
        self.optimizers = [] if optimizer is None else [*optimizer] if isinstance(optimizer, Sequence) else [optimizer]
        self._doing, self._team = doing, replicas.team if (replicas := replicas_of(model)) else None
        self.rank = self._team.rank if self._team else 0

    def names(self) -> optimizers.Names:
        return {parameter: name for name, parameter in self.model.named_parameters()}

    def together(self) -> AbstractContextManager[None]:
        return self._team.together(self._doing) if self._team else nullcontext()

    def agree(self, own: Any) -> Any:
        return self._team.agree(self._doing, own) if self._team else own

    def run(self, function: Callable[..., object], tensors: dict[str, Tensor], **options: Any) -> None:
        team = self._team
        try:
            with team.reaching(self._doing) if team else nullcontext(), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "torch.distributed is disabled")
                function(tensors, process_group=team and team.group, no_dist=team is None, **options)
        except CheckpointException as failed:
            rank, (error, _) = min(failed.failures.items())
            raise on_rank(rank, error) if team else error from None


def _require_json(name: str, value: Any) -> None:
    def keys_are_text(value: Any) -> bool:
        if isinstance(value, dict):
            return all(isinstance(key, str) and keys_are_text(each) for key, each in value.items())
        return not isinstance(value, list | tuple) or all(map(keys_are_text, value))

    try:
        json.dumps(value)
    except (TypeError, ValueError) as error:
        raise InputError(f"a checkpoint keeps what is no tensor as JSON, but in the {name}: {error}") from None
    if not keys_are_text(value):
        raise InputError(
            f"a checkpoint keeps what is no tensor as JSON, but a dict in the {name} has a key that is no text"
        )


def _require_fit(state: dict[str, Any], document: dict[str, Any]) -> None:
    stored = {key.removeprefix("model/"): each for key, each in document["tensors"].items() if key.startswith("model/")}
    saved = stored.keys() | document["model"].keys()
    for holder, other, keys in (
        ("model", "checkpoint", state.keys() - saved),
        ("checkpoint", "model", saved - state.keys()),
    ):
        if keys:
            more = f" and {len(keys) - 1} more" * (len(keys) > 1)
            raise InputError(f"the {holder} has {min(keys)}{more}, which the {other} lacks")
    for key, each in stored.items():
        dtype, own = getattr(torch, each["dtype"]), state[key]
        if [*own.shape] != each["shape"] or (
            own.dtype != dtype and not (own.is_floating_point() and dtype.is_floating_point)
        ):
            raise InputError(
                f"{key} is {own.dtype} {[*own.shape]} in the model, but {dtype} {each['shape']} in the checkpoint"
            )
