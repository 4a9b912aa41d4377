"""What both jagged tensors are made of: values, optional weights, and lengths or offsets."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.types import Device

from holdall.errors import InputError
from holdall.jagged import offsets as _offsets


class Jagged:
    """Construction checks shapes and dtypes. The numbers in lengths and offsets are checked by whatever uses them."""

    _TENSORS: tuple[str, ...] = ("_values", "_weights", "_lengths", "_offsets")  # each a tensor, or None
    _derived: tuple[int, Tensor] | None = None  # offsets worked out from lengths, and the lengths' version then
    _offsets_hint: Tensor | None = None  # a tracer's, so that the offsets it made the lengths from are not summed anew

    def __init__(self, values: Tensor, weights: Tensor | None, lengths: Tensor | None, offsets: Tensor | None) -> None:
        if not isinstance(values, Tensor) or values.dim() == 0:
            raise InputError("values must be a tensor of at least one dimension")
        if lengths is None and offsets is None:
            raise InputError("a jagged tensor needs lengths or offsets")
        if weights is not None and (not isinstance(weights, Tensor) or weights.shape[:1] != values.shape[:1]):
            found = f"of shape {tuple(weights.shape)}" if isinstance(weights, Tensor) else type(weights).__name__
            raise InputError(
                f"weights must be a tensor with one entry for each of {values.shape[0]} values, not {found}"
            )
        if lengths is not None:
            _offsets.require_indices("lengths", lengths)
        if offsets is not None:
            _offsets.require_indices("offsets", offsets)
            if offsets.shape[0] == 0:
                raise InputError("offsets need one more entry than there are rows, so at least a 0")
        if lengths is not None and offsets is not None:
            readable = offsets.is_cpu and lengths.is_cpu and not torch.compiler.is_compiling()
            if offsets.shape[0] != lengths.shape[0] + 1 or (readable and not offsets.diff().eq(lengths).all()):
                raise InputError("the lengths and the offsets disagree: give just one of them")
        self._values, self._weights, self._lengths, self._offsets = values, weights, lengths, offsets

    def values(self) -> Tensor:
        return self._values

    def weights(self) -> Tensor:
        if self._weights is None:
            raise InputError(f"this {type(self).__name__} has no weights")
        return self._weights

    def lengths(self) -> Tensor:
        return self.offsets().diff() if self._lengths is None else self._lengths

    def offsets(self) -> Tensor:
        if self._offsets is not None:
            return self._offsets
        if self._offsets_hint is not None:
            return self._offsets_hint
        lengths = self.lengths()
        # None of these has a version to go by: a CUDA graph changes its inputs' memory, and reads it anew.
        if torch.compiler.is_compiling() or lengths.is_inference() or not lengths.is_cpu:
            return _offsets.from_lengths(lengths)
        if self._derived is None or self._derived[0] != lengths._version:
            self._derived = lengths._version, _offsets.from_lengths(lengths)
        return self._derived[1]

    def weights_or_none(self) -> Tensor | None:
        return self._weights

    def lengths_or_none(self) -> Tensor | None:
        return self._lengths

    def offsets_or_none(self) -> Tensor | None:
        return self._offsets

    def device(self) -> torch.device:
        return self._values.device

    def to(self, device: Device, non_blocking: bool = False) -> Self:
        return self._map(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> Self:
        return self._map(Tensor.pin_memory)

    def record_stream(self, stream: torch.Stream) -> None:
        for name in self._TENSORS:
            if (tensor := getattr(self, name)) is not None:
                tensor.record_stream(stream)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_derived", "_counted")}

    def _map(self, function: Callable[[Tensor], Tensor]) -> Self:
        result = object.__new__(type(self))
        for name, value in self.__getstate__().items():
            setattr(result, name, function(value) if name in self._TENSORS and value is not None else value)
        return result

    def _row_count(self) -> int:
        return self.offsets().shape[0] - 1 if self._lengths is None else self._lengths.shape[0]

    def _sound_offsets(self) -> Tensor:
        return _offsets.checked(self.offsets(), self._values.shape[0])

    def _take(self, rows: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
        """The values, weights and lengths of the given rows."""
        lengths, positions = _offsets.gather(self._sound_offsets(), rows)
        weights = None if self._weights is None else self._weights.index_select(0, positions)
        return self._values.index_select(0, positions), weights, lengths.to(self.lengths().dtype)

    def _row_numbers(self, rows: Tensor | Sequence[int], count: int) -> Tensor:
        numbers = torch.as_tensor(rows, dtype=None if len(rows) else torch.int64, device=self.device())
        _offsets.require_indices("rows", numbers)
        return _offsets.checked_rows(numbers, count)


def joined(parts: Sequence[Jagged]) -> tuple[Tensor, Tensor | None, Tensor]:
    """The values, weights and lengths of the parts' rows, one part after another."""
    weights = [part.weights() for part in parts if part.weights_or_none() is not None]
    if weights and len(weights) < len(parts):
        raise InputError("cannot join jagged tensors of which only some have weights")
    values = [part.values() for part in parts]
    require_one_kind(values)
    lengths = [part._sound_offsets().diff().to(part.lengths().dtype) for part in parts]
    return torch.cat(values), torch.cat(weights) if weights else None, torch.cat(lengths)


def require_one_kind(values: Sequence[Tensor]) -> None:
    if len({each.is_floating_point() for each in values}) > 1:
        raise InputError("cannot join integer values with floating-point ones: ids would lose digits")


def require_distinct(keys: Sequence[str]) -> None:
    if len(set(keys)) < len(keys):
        raise InputError(
            f"the key {Counter(keys).most_common(1)[0][0]!r} appears more than once, so its name is ambiguous"
        )
