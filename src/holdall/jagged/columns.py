"""Python lists and Arrow columns as tensors: the numbers, copied out flat, and the count in each row."""

import operator
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from holdall.errors import InputError
from holdall.jagged.base import require_distinct


def list_rows(rows: Sequence[Sequence[Any]], *, integers: bool) -> tuple[Tensor, Tensor]:
    try:
        lengths = torch.tensor([len(row) for row in rows], dtype=torch.int32, device="cpu")
        if integers:
            return torch.from_numpy(np.fromiter(map(operator.index, chain.from_iterable(rows)), np.int64)), lengths
        return torch.from_numpy(np.fromiter(map(float, chain.from_iterable(rows)), np.float32)), lengths
    except (TypeError, ValueError, OverflowError) as error:
        wanted = "integers that fit int64" if integers else "numbers"
        raise InputError(f"each row must be a list of {wanted}: {error}") from None


def arrow_rows(column: Any, *, integers: bool) -> tuple[Tensor, Tensor]:
    import pyarrow as pa
    import pyarrow.compute as pc

    if not isinstance(column, pa.Array | pa.ChunkedArray):
        raise InputError(f"expected an Arrow array, not {type(column).__name__}")
    is_list = pa.types.is_nested(column.type) and hasattr(column.type, "value_type")
    kind = column.type.value_type if is_list else column.type
    if not (pa.types.is_integer(kind) or pa.types.is_null(kind) or (not integers and pa.types.is_floating(kind))):
        wanted = "integers" if integers else "numbers"
        raise InputError(f"expected a column of {wanted}, or lists of them, not {column.type}")
    if is_list:
        flat, lengths = pc.list_flatten(column), pc.list_value_length(column).fill_null(0)
    else:
        flat, lengths = column.drop_null(), column.is_valid()
    if flat.null_count:
        raise InputError("a list holds a null: leave it out of the list")
    try:
        flat = flat.cast(pa.int64()) if integers else flat.cast(pa.float32(), safe=False)
    except pa.ArrowInvalid as error:
        raise InputError(f"ids must fit int64: {error}") from None
    # Not `np.array`, which hands out Arrow's own memory for a column of one chunk.
    return torch.from_numpy(np.asarray(flat).copy()), torch.from_numpy(np.asarray(lengths).astype(np.int32))


def arrow_columns(table: Any) -> dict[str, Any]:
    if not hasattr(table, "column_names") or not hasattr(table, "columns"):
        raise InputError(f"expected an Arrow table or record batch, not {type(table).__name__}")
    require_distinct(table.column_names)
    return dict(zip(table.column_names, table.columns, strict=True))
