"""DLRM (Naumov et al., 2019), and its form with the cross layers of DCN V2 (Wang et al., 2021)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.types import Device

from holdall.errors import InputError
from holdall.jagged import KeyedJaggedTensor
from holdall.models.layers import DenseArch, OverArch, SparseArch, require_same_samples, stack_fields
from holdall.nn import EmbeddingBagCollection, fused


class DotInteraction(nn.Module):
    """The dense vector, then the dot product of each pair of fields i < j, row by row."""

    def __init__(self, fields: int, width: int) -> None:
        super().__init__()
        self.outputs = width + fields * (fields - 1) // 2
        self._pairs = fused.pair_places(fields, torch.device("cpu"))  # no buffer, which `to_empty` leaves as garbage

    def forward(self, dense: Tensor, sparse: Tensor) -> Tensor:
        require_same_samples(dense, sparse)
        if fused.suits_interaction(dense, sparse):
            return fused.DotInteraction.apply(dense, sparse)  # type: ignore[no-any-return, no-untyped-call]
        return fused.dot_interaction(dense, sparse, self._pairs)


class LowRankCrossNet(nn.Module):
    """x ← x₀ ⊙ (W·V·x + b) + x, layer after layer."""

    def __init__(self, size: int, layers: int, rank: int, device: Device) -> None:
        super().__init__()
        if layers < 0 or rank < 1:
            raise InputError(f"cannot make {layers} cross layers of rank {rank}")
        self.W_kernels, self.V_kernels, self.bias = (
            nn.ParameterList(torch.empty(shape, device=device) for _ in range(layers))
            for shape in ((size, rank), (rank, size), (size,))
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for kernel in (*self.W_kernels, *self.V_kernels):
            nn.init.xavier_normal_(kernel)
        for bias in self.bias:
            nn.init.zeros_(bias)

    def forward(self, first: Tensor) -> Tensor:
        x = first
        for w, v, bias in zip(self.W_kernels, self.V_kernels, self.bias, strict=True):
            x = first * nn.functional.linear(nn.functional.linear(x, v), w, bias) + x
        return x


class CrossInteraction(nn.Module):
    def __init__(self, fields: int, width: int, layers: int, rank: int, device: Device) -> None:
        super().__init__()
        self.outputs = fields * width
        self.crossnet = LowRankCrossNet(self.outputs, layers, rank, device)

    def forward(self, dense: Tensor, sparse: Tensor) -> Tensor:
        return self.crossnet(stack_fields(dense, sparse).flatten(1))  # type: ignore[no-any-return]


class DLRM(nn.Module):
    """Dense features pass an MLP, all fields meet in dot products, and a second MLP gives the logits.

    Every table, and the last of `dense_arch_layer_sizes`, must have the same width.
    """

    def __init__(
        self,
        embedding_bag_collection: EmbeddingBagCollection,
        dense_in_features: int,
        dense_arch_layer_sizes: Sequence[int],
        over_arch_layer_sizes: Sequence[int],
        dense_device: Device = None,
    ) -> None:
        super().__init__()
        self.sparse_arch = sparse = SparseArch(embedding_bag_collection)
        self.dense_arch = DenseArch(dense_in_features, dense_arch_layer_sizes, sparse.width, dense_device)
        self.inter_arch = self._interaction(sparse.feature_count + 1, sparse.width, dense_device)
        self.over_arch = OverArch(self.inter_arch.outputs, over_arch_layer_sizes, dense_device)

    def _interaction(self, fields: int, width: int, device: Device) -> DotInteraction | CrossInteraction:
        return DotInteraction(fields, width)

    def forward(self, dense_features: Tensor, sparse_features: KeyedJaggedTensor) -> Tensor:
        dense, sparse = self.dense_arch(dense_features), self.sparse_arch(sparse_features)
        return self.over_arch(self.inter_arch(dense, sparse))  # type: ignore[no-any-return]


class DLRM_DCN(DLRM):
    """DLRM with low-rank cross layers in the place of the dot products."""

    def __init__(
        self,
        embedding_bag_collection: EmbeddingBagCollection,
        dense_in_features: int,
        dense_arch_layer_sizes: Sequence[int],
        over_arch_layer_sizes: Sequence[int],
        dcn_num_layers: int,
        dcn_low_rank_dim: int,
        dense_device: Device = None,
    ) -> None:
        self._cross_shape = dcn_num_layers, dcn_low_rank_dim
        super().__init__(
            embedding_bag_collection, dense_in_features, dense_arch_layer_sizes, over_arch_layer_sizes, dense_device
        )

    def _interaction(self, fields: int, width: int, device: Device) -> CrossInteraction:
        return CrossInteraction(fields, width, *self._cross_shape, device)
