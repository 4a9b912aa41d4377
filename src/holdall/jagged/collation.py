"""Samples to a batch, for a DataLoader."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from holdall.errors import InputError
from holdall.jagged.base import joined
from holdall.jagged.jagged_tensor import JaggedTensor
from holdall.jagged.keyed_jagged_tensor import KeyedJaggedTensor


def collate(samples: Sequence[Any]) -> Any:
    """A DataLoader's `collate_fn`: torch's own, but for these, wherever they stand in a sample.

    - A dict whose values are all lists (or 1-D arrays) of integers becomes a `KeyedJaggedTensor`.
    - Jagged tensors and keyed jagged tensors are joined, sample after sample.
    """
    if len(samples) == 0:
        raise InputError("there are no samples to collate")
    first = samples[0]
    if isinstance(first, JaggedTensor):
        return JaggedTensor(*joined(samples))
    if isinstance(first, KeyedJaggedTensor):
        if any(sample.variable_stride_per_key() or sample.inverse_indices_or_none() for sample in samples):
            raise InputError("cannot collate batches whose keys have their own batch sizes")
        columns = _columns([sample.to_dict() for sample in samples])
        return KeyedJaggedTensor.from_jt_dict({key: collate(column) for key, column in columns.items()})
    if isinstance(first, Mapping):
        columns = _columns(samples)
        if columns and all(_is_id_list(item) for column in columns.values() for item in column):
            return KeyedJaggedTensor.from_lists({key: [*map(_as_list, column)] for key, column in columns.items()})
        return {key: collate(column) for key, column in columns.items()}
    if isinstance(first, tuple | list):
        if any(len(sample) != len(first) for sample in samples):
            raise InputError('samples differ in length: put lists of ids in a dict of their own, as {"key": [1, 2]}')
        fields = [collate(column) for column in zip(*samples, strict=True)]
        return type(first)(*fields) if hasattr(first, "_fields") else fields
    return default_collate(list(samples))


def _columns(samples: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    for number, sample in enumerate(samples):
        if sample.keys() != samples[0].keys():
            raise InputError(f"sample {number} has the keys {list(sample)}, but sample 0 has {list(samples[0])}")
    return {key: [sample[key] for sample in samples] for key in samples[0]}


def _is_id_list(item: object) -> bool:
    if isinstance(item, torch.Tensor | np.ndarray):
        return item.ndim == 1 and (len(item) == 0 or type(item[0].item()) is int)
    return (
        isinstance(item, list | tuple) and all(isinstance(id, Integral) for id in item) and bool not in map(type, item)
    )


def _as_list(ids: Any) -> Any:
    return ids.tolist() if isinstance(ids, torch.Tensor | np.ndarray) else ids
