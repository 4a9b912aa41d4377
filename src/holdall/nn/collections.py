"""TorchRec's collections: tables that read the features of a `KeyedJaggedTensor` by name."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.types import Device

from holdall.errors import InputError, MissingKeyError
from holdall.jagged import JaggedTensor, KeyedJaggedTensor, KeyedTensor
from holdall.nn import deferred, devices
from holdall.nn.config import EmbeddingBagConfig, EmbeddingConfig, PoolingType
from holdall.nn.plan import Batch, Feature
from holdall.nn.table_set import OutOfRange, TableSet, build_tables, output_names


class Collection(TableSet):
    """Tables that read a `KeyedJaggedTensor`."""

    _across_ranks: Callable[["Collection", Any], tuple[KeyedJaggedTensor, Batch, Tensor]] | None = None  # if sharded

    def _bags(self, features: KeyedJaggedTensor) -> Batch:
        raise NotImplementedError

    def _read(self, features: Any) -> tuple[KeyedJaggedTensor, Batch, Tensor]:
        """The batch as ours, its bags, and their vectors."""
        if self._across_ranks is not None:
            return self._across_ranks(self, features)
        batch = self._bags(features := as_batch(features))
        return features, batch, self._look_up(features.keys(), batch)


class EmbeddingBagCollection(Collection):
    """Pools each feature's bags in one launch, giving `[batch, Σ width]`, ordered by table and then by feature.

    Sample weights count only if `is_weighted`. An id outside its table raises, unless `out_of_range="skip"`.
    """

    _TABLES = "embedding_bags"
    embedding_bags: nn.ModuleDict

    def __init__(
        self,
        tables: Sequence[EmbeddingBagConfig],
        is_weighted: bool = False,
        device: Device = None,
        *,
        output_dtype: torch.dtype = torch.float32,
        out_of_range: OutOfRange = "raise",
    ) -> None:
        configs = [EmbeddingBagConfig._adopt(config) for config in tables]
        if unpooled := [config.name for config in configs if config.pooling == PoolingType.NONE]:
            raise InputError(f"table {unpooled[0]!r} has no pooling: put it in an EmbeddingCollection")
        features = [
            Feature(name, number, "mean" if config.pooling == PoolingType.MEAN else "sum")
            for number, config in enumerate(configs)
            for name in config.feature_names
        ]
        super().__init__(build_tables(configs, device), features, output_names(configs), output_dtype, out_of_range)
        self._configs, self._is_weighted = configs, is_weighted

    def embedding_bag_configs(self) -> list[EmbeddingBagConfig]:
        return self._configs

    def is_weighted(self) -> bool:
        return self._is_weighted

    def forward(self, features: KeyedJaggedTensor) -> KeyedTensor:
        features, batch, vectors = self._read(features)
        pooled = vectors if batch.bags_per_key is None else self._one_row_a_sample(vectors, features)
        return KeyedTensor._unchecked(self._names, self._widths, pooled)

    def _bags(self, features: KeyedJaggedTensor) -> Batch:
        ids, offsets, sample_weights = features.values(), features.offsets(), None
        if self._is_weighted and (sample_weights := features.weights_or_none()) is None:
            raise InputError("the collection is_weighted, but the batch has no weights")
        ragged = features.variable_stride_per_key() or features.inverse_indices_or_none() is not None
        return Batch(ids, offsets, sample_weights, features.stride_per_key() if ragged else None)

    def _one_row_a_sample(self, flat: Tensor, features: KeyedJaggedTensor) -> Tensor:
        bags = dict(zip(features.keys(), features.stride_per_key(), strict=True))
        parts = _unflatten(flat, [bags[key] for key in self._keys], self._widths)
        if (inverse := features.inverse_indices_or_none()) is None:
            if any(bags[key] != bags[self._keys[0]] for key in self._keys):
                raise InputError(f"the features' batch sizes differ, {bags}, so the batch needs inverse_indices")
            return torch.cat(parts, dim=1)
        rows = dict(zip(inverse[0], inverse[1].unbind(), strict=True))
        for key in self._keys:
            if key not in rows:
                raise MissingKeyError(f"inverse_indices has no row for the feature {key!r}")
            problem = f"the inverse_indices of the feature {key!r} must be among its bags"
            rows[key] = deferred.checked_rows(rows[key], bags[key], problem)
        pairs = zip(parts, [rows[key] for key in self._keys], strict=True)
        # On CUDA the backward pass of `index_select` adds in any order, whereas that of indexing sorts first.
        on_gpu = flat.device.type == devices.GPU
        return torch.cat([part[own] if on_gpu else part.index_select(0, own) for part, own in pairs], dim=1)


class EmbeddingCollection(Collection):
    """Looks up each feature's ids in one launch, without pooling. Tables may differ in width.

    With `need_indices`, each result's `weights()` are its ids. Under `out_of_range="skip"` a bad id reads as zeros.
    """

    _TABLES = "embeddings"
    embeddings: nn.ModuleDict

    def __init__(
        self,
        tables: Sequence[EmbeddingConfig],
        device: Device = None,
        need_indices: bool = False,
        *,
        output_dtype: torch.dtype = torch.float32,
        out_of_range: OutOfRange = "raise",
    ) -> None:
        configs = [EmbeddingConfig._adopt(config) for config in tables]
        features = [Feature(name, number, "none") for number, each in enumerate(configs) for name in each.feature_names]
        super().__init__(build_tables(configs, device), features, output_names(configs), output_dtype, out_of_range)
        self._configs, self._need_indices = configs, need_indices

    def embedding_configs(self) -> list[EmbeddingConfig]:
        return self._configs

    def need_indices(self) -> bool:
        return self._need_indices

    def embedding_dim(self) -> int:
        if len(set(self._widths)) > 1:
            raise InputError(f"the tables have different widths, {sorted(set(self._widths))}: see embedding_configs()")
        return self._widths[0]

    def embedding_names_by_table(self) -> list[list[str]]:
        names = iter(self._names)
        return [[next(names) for _ in config.feature_names] for config in self._configs]

    def forward(self, features: KeyedJaggedTensor) -> dict[str, JaggedTensor]:
        features, batch, flat = self._read(features)
        keys, ids, counts = features.keys(), batch.ids, batch.bags_per_key or ()
        places = [keys.index(key) for key in self._keys]
        vectors = _unflatten(flat, [counts[place] for place in places], self._widths)
        lengths = features.lengths().split_with_sizes(features.stride_per_key())
        indices = ids.split_with_sizes(counts) if self._need_indices else [None] * len(keys)
        return {
            name: JaggedTensor(values, indices[place], lengths[place])
            for name, values, place in zip(self._names, vectors, places, strict=True)
        }

    def _bags(self, features: KeyedJaggedTensor) -> Batch:
        return Batch.of_sequences(features.values(), deferred.ids_per_key(features))


def _unflatten(flat: Tensor, counts: Sequence[int], widths: Sequence[int]) -> list[Tensor]:
    """Each feature's `[count, width]`, from a ragged lookup's output."""
    shapes = list(zip(counts, widths, strict=True))
    # The "unsafe" split lets its parts be changed in place, which is safe as long as nobody holds the whole.
    split = Tensor.split_with_sizes if torch.compiler.is_compiling() else Tensor.unsafe_split_with_sizes
    parts = [flat] if len(shapes) == 1 else split(flat, [count * width for count, width in shapes])
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]


def as_batch(features: Any) -> KeyedJaggedTensor:
    """Our batch, from itself or from TorchRec's."""
    if isinstance(features, KeyedJaggedTensor):
        return features
    if not hasattr(features, "variable_stride_per_key"):
        raise InputError(f"a collection takes a KeyedJaggedTensor, not {type(features).__name__}")
    offsets, variable = features.offsets_or_none(), features.variable_stride_per_key()
    return KeyedJaggedTensor(
        features.keys(),
        features.values(),
        features.weights_or_none(),
        features.lengths() if offsets is None else None,
        offsets,
        None if variable else features.stride(),
        features.stride_per_key_per_rank() if variable else None,
        inverse_indices=features.inverse_indices_or_none(),
    )
