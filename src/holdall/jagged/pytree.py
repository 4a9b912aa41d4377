"""The three classes as pytrees, for `torch.export` and `tree_map`.

The leaves are the tensors that an object was given, in the order of its `_TENSORS`. The batch size is no part of
the rest, so it can be dynamic.
"""

import json
from collections.abc import Iterable
from typing import Any

import torch
import torch.fx._pytree as fx_pytree
import torch.utils._pytree as pytree

from holdall.jagged.jagged_tensor import JaggedTensor
from holdall.jagged.keyed_jagged_tensor import KeyedJaggedTensor
from holdall.jagged.keyed_tensor import KeyedTensor


def _register(cls: Any, static: tuple[str, ...]) -> None:
    def flatten(item: Any) -> tuple[list[Any], list[Any]]:
        present = [name for name in cls._TENSORS if getattr(item, name) is not None]
        return [getattr(item, name) for name in present], [present, [getattr(item, name) for name in static]]

    def flatten_with_keys(item: Any) -> tuple[list[Any], list[Any]]:
        leaves, context = flatten(item)
        return list(zip(map(pytree.GetAttrKey, context[0]), leaves, strict=True)), context

    def unflatten(leaves: Iterable[Any], context: list[Any]) -> Any:
        item = object.__new__(cls)  # unchecked: `tree_map` may put anything in a tensor's place
        tensors = dict(zip(context[0], leaves, strict=True))
        for name in cls._TENSORS:
            setattr(item, name, tensors.get(name))
        for name, value in zip(static, context[1], strict=True):
            setattr(item, name, value)
        return item

    pytree.register_pytree_node(
        cls,
        flatten,
        unflatten,
        flatten_with_keys_fn=flatten_with_keys,
        serialized_type_name=f"holdall.{cls.__name__}",
        to_dumpable_context=json.dumps,
        from_dumpable_context=json.loads,
    )
    fx_pytree.register_pytree_flatten_spec(cls, lambda item, spec: flatten(item)[0])
    torch.serialization.add_safe_globals([cls])  # a saved program holds its example inputs


_register(JaggedTensor, ())
_register(KeyedJaggedTensor, ("_keys", "_strides", "_inverse_keys"))
_register(KeyedTensor, ("_keys", "_length_per_key", "_key_dim"))
