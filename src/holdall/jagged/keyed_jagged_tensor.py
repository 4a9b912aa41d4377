"""A batch of several jagged features."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.types import Device

from holdall.errors import InputError, MissingKeyError
from holdall.jagged.base import Jagged, joined, require_distinct
from holdall.jagged.columns import arrow_columns
from holdall.jagged.jagged_tensor import JaggedTensor
from holdall.jagged.offsets import INDEX_DTYPES

StridesPerRank = Sequence[Sequence[int]] | Tensor
InverseIndices = tuple[Sequence[str], Tensor]


class KeyedJaggedTensor(Jagged):
    """One row for each key and sample, key after key: row `k * stride + b` is key `k` of sample `b`.

    With `stride_per_key_per_rank`, each key has a count of rows of its own, and `inverse_indices`, as
    (keys, tensor of [keys, samples]), says which of a key's rows each sample uses.
    """

    _TENSORS = (*Jagged._TENSORS, "_inverse")
    _length_hint: list[int] | None = None  # `length_per_key`, for a tracer or the meta device, which have no data
    _counted: tuple[int, list[int]] | None = None  # on a GPU: the lengths' version, and `length_per_key` then

    def __init__(
        self,
        keys: Sequence[str],
        values: Tensor,
        weights: Tensor | None = None,
        lengths: Tensor | None = None,
        offsets: Tensor | None = None,
        stride: int | None = None,
        stride_per_key_per_rank: StridesPerRank | None = None,
        *,
        length_per_key: Sequence[int] | None = None,
        inverse_indices: InverseIndices | None = None,
    ) -> None:
        super().__init__(values, weights, lengths, offsets)
        if isinstance(keys, str):
            raise InputError(f"keys must be a list of names, such as [{keys!r}]")
        if isinstance(stride_per_key_per_rank, Tensor):
            stride_per_key_per_rank = stride_per_key_per_rank.tolist()
        self._keys = list(keys)
        self._strides = None if stride_per_key_per_rank is None else [list(ranks) for ranks in stride_per_key_per_rank]
        self._inverse_keys = list(inverse_indices[0]) if inverse_indices else []
        self._inverse = inverse_indices[1] if inverse_indices else None
        self._require_shape(stride)
        if length_per_key is not None and values.is_meta:
            self._length_hint = list(length_per_key)
        elif length_per_key is not None:
            self._note_counts(list(length_per_key))

    def _require_shape(self, stride: int | None) -> None:
        keys, rows = len(self._keys), self._row_count()
        if self._strides is not None:
            if len(self._strides) != keys or any(count < 0 for ranks in self._strides for count in ranks):
                raise InputError(f"stride_per_key_per_rank needs a list of batch sizes for each of {keys} keys")
            if sum(self.stride_per_key()) != rows:
                raise InputError(
                    f"there are {rows} lengths, but the batch sizes add up to {sum(self.stride_per_key())}"
                )
        elif stride is not None and keys * stride != rows:
            raise InputError(f"{keys} keys with a batch size of {stride} need {keys * stride} lengths, not {rows}")
        elif (rows % keys if keys else rows) != 0:
            raise InputError(f"{rows} lengths do not divide among {keys} keys: each key needs one for every sample")
        if (inverse := self._inverse) is not None:
            if inverse.dim() != 2 or len(inverse) != len(self._inverse_keys):
                raise InputError(f"inverse_indices needs one row for each of its keys, not {tuple(inverse.shape)}")
            if inverse.dtype not in INDEX_DTYPES:
                raise InputError(f"inverse_indices must be int32 or int64, not {inverse.dtype}")

    # Builders

    @staticmethod
    def from_lengths_sync(
        keys: Sequence[str],
        values: Tensor,
        lengths: Tensor,
        weights: Tensor | None = None,
        stride: int | None = None,
        stride_per_key_per_rank: StridesPerRank | None = None,
        inverse_indices: InverseIndices | None = None,
    ) -> "KeyedJaggedTensor":
        return KeyedJaggedTensor(
            keys, values, weights, lengths, None, stride, stride_per_key_per_rank, inverse_indices=inverse_indices
        ).sync()

    @staticmethod
    def from_offsets_sync(
        keys: Sequence[str],
        values: Tensor,
        offsets: Tensor,
        weights: Tensor | None = None,
        stride: int | None = None,
        stride_per_key_per_rank: StridesPerRank | None = None,
        inverse_indices: InverseIndices | None = None,
    ) -> "KeyedJaggedTensor":
        return KeyedJaggedTensor(
            keys, values, weights, None, offsets, stride, stride_per_key_per_rank, inverse_indices=inverse_indices
        ).sync()

    @staticmethod
    def from_jt_dict(jt_dict: Mapping[str, JaggedTensor]) -> "KeyedJaggedTensor":
        """Keys with unequal counts of rows give a batch of variable stride."""
        if not jt_dict:
            return KeyedJaggedTensor.empty()
        strides = [part._row_count() for part in jt_dict.values()]
        per_rank = [[stride] for stride in strides] if any(stride != strides[0] for stride in strides) else None
        return KeyedJaggedTensor(list(jt_dict), *joined(list(jt_dict.values())), stride_per_key_per_rank=per_rank)

    @staticmethod
    def from_lists(
        ids: Mapping[str, Sequence[Sequence[int]]], weights: Mapping[str, Sequence[Sequence[float]]] | None = None
    ) -> "KeyedJaggedTensor":
        """From `{"genres": [[3, 1], [], [7]], ...}`. If `weights` leaves a key out, its ids weigh 1."""
        return _from_columns(JaggedTensor.from_lists, ids, weights)

    @staticmethod
    def from_arrow(ids: Any, weights: Any = None) -> "KeyedJaggedTensor":
        """From an Arrow table or record batch, one key a column. See `JaggedTensor.from_arrow` and `from_lists`."""
        weights = None if weights is None else arrow_columns(weights)
        return _from_columns(JaggedTensor.from_arrow, arrow_columns(ids), weights)

    @staticmethod
    def concat(kjt_list: Sequence["KeyedJaggedTensor"]) -> "KeyedJaggedTensor":
        """The keys of all, for the same samples."""
        if not kjt_list:
            raise InputError("there is nothing to concatenate")
        if any(part._inverse is not None for part in kjt_list):
            raise InputError("cannot concatenate batches that have inverse_indices")
        variable = any(part.variable_stride_per_key() for part in kjt_list)
        strides = [part.stride() for part in kjt_list if part._keys]
        if not variable and any(stride != strides[0] for stride in strides):
            raise InputError(f"cannot concatenate the keys of batches of different sizes: {strides}")
        per_rank = [ranks for part in kjt_list for ranks in part.stride_per_key_per_rank()] if variable else None
        keys = [key for part in kjt_list for key in part._keys]
        parts = [part for part in kjt_list if part._keys] or kjt_list
        return KeyedJaggedTensor(keys, *joined(parts), stride_per_key_per_rank=per_rank)

    @staticmethod
    def empty(
        is_weighted: bool = False,
        device: Device = None,
        values_dtype: torch.dtype | None = None,
        weights_dtype: torch.dtype | None = None,
        lengths_dtype: torch.dtype = torch.int32,
    ) -> "KeyedJaggedTensor":
        rows = JaggedTensor.empty(is_weighted, device, values_dtype, weights_dtype, lengths_dtype)
        return KeyedJaggedTensor([], rows.values(), rows.weights_or_none(), rows.lengths())

    # Shape

    def keys(self) -> list[str]:
        return self._keys

    def stride(self) -> int:
        """The batch size."""
        if self._inverse is not None:
            return self._inverse.shape[1]
        return max(self.stride_per_key()) if self._strides else self._row_count() // max(len(self._keys), 1)

    def stride_per_key(self) -> list[int]:
        if self._strides is None:
            return [self._row_count() // max(len(self._keys), 1)] * len(self._keys)
        return [sum(ranks) for ranks in self._strides]

    def stride_per_key_per_rank(self) -> list[list[int]]:
        return self._strides or [[stride] for stride in self.stride_per_key()]

    def variable_stride_per_key(self) -> bool:
        return self._strides is not None

    def inverse_indices(self) -> tuple[list[str], Tensor]:
        if (inverse := self.inverse_indices_or_none()) is None:
            raise InputError("this KeyedJaggedTensor has no inverse_indices")
        return inverse

    def inverse_indices_or_none(self) -> tuple[list[str], Tensor] | None:
        return None if self._inverse is None else (self._inverse_keys, self._inverse)

    def length_per_key(self) -> list[int]:
        """The count of each key's values. On the meta device, unless it is known, the values are dealt evenly."""
        keys, count = len(self._keys), self._values.shape[0]
        if self._length_hint or self._values.is_meta:
            return self._length_hint or [(count + key) // keys for key in range(keys)]
        offsets = self._sound_offsets()
        counts = offsets[torch.tensor([0, *accumulate(self.stride_per_key())], device=offsets.device)].diff().tolist()
        self._note_counts(counts)
        return counts

    def offset_per_key(self) -> list[int]:
        return [0, *accumulate(self.length_per_key())]

    def sync(self) -> Self:
        """Check the lengths or offsets now. On a GPU this waits, so that a sequence lookup need not."""
        if self._values.is_cpu:
            self._sound_offsets()
        else:
            self.length_per_key()
        return self

    # Parts

    def __getitem__(self, key: str) -> JaggedTensor:
        if key not in self._keys:
            raise MissingKeyError(f"there is no key {key!r} among {self._keys}")
        return self.to_dict()[key]

    def to_dict(self) -> dict[str, JaggedTensor]:
        require_distinct(self._keys)
        return dict(zip(self._keys, self._by_key(), strict=True))

    def split(self, segments: Sequence[int]) -> list["KeyedJaggedTensor"]:
        """Batches of so many keys each, in order. They share this one's memory."""
        if any(count < 0 for count in segments) or sum(segments) != len(self._keys):
            raise InputError(f"the segments {list(segments)} must add up to the {len(self._keys)} keys")
        spans = [range(*ends) for ends in pairwise([0, *accumulate(segments)])]
        counts, rows = (
            [sum(sizes[span.start : span.stop]) for span in spans]
            for sizes in (self.length_per_key(), self.stride_per_key())
        )
        weights = [None] * len(spans) if self._weights is None else self._weights.split_with_sizes(counts)
        parts = zip(
            spans, self._values.split_with_sizes(counts), weights, self.lengths().split_with_sizes(rows), strict=True
        )
        return [self._with_keys(*part) for part in parts]

    def permute(self, indices: Sequence[int]) -> "KeyedJaggedTensor":
        """The keys at these places, in that order. Keys may repeat or be left out."""
        if wrong := [index for index in indices if not 0 <= index < len(self._keys)]:
            raise InputError(f"cannot take key {wrong[0]} of {len(self._keys)} keys")
        if not indices:
            return self.split([0, len(self._keys)])[0]
        parts = self._by_key()
        values, lengths = (
            torch.cat([get(parts[index]) for index in indices]) for get in (Jagged.values, Jagged.lengths)
        )
        weights = None if self._weights is None else torch.cat([parts[index].weights() for index in indices])
        return self._with_keys(indices, values, weights, lengths)

    def select(self, rows: Tensor | Sequence[int]) -> "KeyedJaggedTensor":
        """The given samples, in that order. Samples may repeat."""
        if self._strides is not None or self._inverse is not None:
            raise InputError("cannot select samples from a batch whose keys have their own batch sizes")
        samples = self._row_numbers(rows, self.stride())
        key_starts = torch.arange(len(self._keys), device=samples.device) * self.stride()
        return KeyedJaggedTensor(self._keys, *self._take((key_starts[:, None] + samples).flatten()))

    def to(self, device: Device, non_blocking: bool = False) -> Self:
        moved = super().to(device, non_blocking)
        if moved._values.is_meta:
            moved._length_hint = self.length_per_key()
        elif not moved._values.is_cpu and not torch.compiler.is_compiling():
            moved._note_counts(self._counts_on_host())
        return moved

    def __repr__(self) -> str:
        weighted = "" if self._weights is None else f", weights={self._weights}"
        return f"KeyedJaggedTensor(keys={self._keys}, values={self._values}{weighted}, lengths={self.lengths()})"

    def _counts_on_host(self) -> list[int] | None:
        """`length_per_key`, if it can be had with no wait. It is not checked against the lengths."""
        if len(self._keys) == 1:
            return [self._values.shape[0]]
        if not self._cuts().is_cpu or type(self._cuts()) is not Tensor:
            return self._counted[1] if self._counted and self._counted[0] == self._version() else None
        starts = np.cumsum([0, *self.stride_per_key()])
        if self._lengths is None:
            return [*map(int, np.diff(self._cuts().numpy()[starts]))]
        return [int(part.sum()) for part in np.split(self._lengths.numpy(), starts)[1:-1]]

    def _note_counts(self, counts: list[int] | None) -> None:
        if self._values.is_cpu or torch.compiler.is_compiling() or counts is None:
            return
        if len(counts) == len(self._keys) and min(counts, default=0) >= 0 and sum(counts) == self._values.shape[0]:
            self._counted = self._version(), counts.copy()

    def _cuts(self) -> Tensor:
        return self.offsets() if self._lengths is None else self._lengths

    def _version(self) -> int:
        return 0 if self._cuts().is_inference() else self._cuts()._version

    def _by_key(self) -> list[JaggedTensor]:
        counts = self.length_per_key()
        weights = [None] * len(counts) if self._weights is None else self._weights.split_with_sizes(counts)
        lengths = self.lengths().split_with_sizes(self.stride_per_key())
        return [
            JaggedTensor(*part) for part in zip(self._values.split_with_sizes(counts), weights, lengths, strict=True)
        ]

    def _with_keys(
        self, indices: Sequence[int], values: Tensor, weights: Tensor | None, lengths: Tensor
    ) -> "KeyedJaggedTensor":
        part = KeyedJaggedTensor(
            [self._keys[index] for index in indices],
            values,
            weights,
            lengths,
            stride_per_key_per_rank=None if self._strides is None else [self._strides[index] for index in indices],
            inverse_indices=self.inverse_indices_or_none(),
        )
        if self._length_hint or values.is_meta:
            part._length_hint = [self.length_per_key()[index] for index in indices]
        return part


def _from_columns(build: Any, ids: Mapping[str, Any], weights: Mapping[str, Any] | None) -> KeyedJaggedTensor:
    if not isinstance(ids, Mapping):
        raise InputError(f"expected a dict with the rows of each key, not {type(ids).__name__}")
    columns: dict[str, JaggedTensor] = {}
    if stray := set(weights or ()) - set(ids):
        raise InputError(f"there are weights but no ids for {sorted(stray)}")
    for key, rows in ids.items():
        try:
            column = build(rows, weights.get(key) if weights else None)
        except InputError as error:
            raise InputError(f"key {key!r}: {error}") from None
        if weights is not None and key not in weights:
            column = JaggedTensor(column.values(), torch.ones(len(column.values())), column.lengths())
        columns[key] = column
    sizes = {key: column._row_count() for key, column in columns.items()}
    if len(set(sizes.values())) > 1:
        raise InputError(f"every key needs one row for each sample, but their counts are {sizes}")
    return KeyedJaggedTensor.from_jt_dict(columns)
