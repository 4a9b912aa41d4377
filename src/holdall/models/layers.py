"""The parts that the models share. Their attribute names are TorchRec's, since those make the state_dict keys."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _has_any_global_hook
from torch.types import Device

from holdall.errors import InputError
from holdall.jagged import KeyedJaggedTensor
from holdall.nn import EmbeddingBagCollection, fused
from holdall.nn.tracing import is_watched


class Perceptron(nn.Module):
    def __init__(self, inputs: int, outputs: int, device: Device) -> None:
        super().__init__()
        self._linear = nn.Linear(inputs, outputs, device=device)

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self._linear(x))


class MLP(nn.Module):
    """Linear layers, each followed by a ReLU."""

    def __init__(self, inputs: int, sizes: Sequence[int], device: Device) -> None:
        super().__init__()
        self._mlp = nn.Sequential(*(Perceptron(*shape, device) for shape in pairwise([inputs, *sizes])))

    def forward(self, x: Tensor) -> Tensor:
        if not is_watched() and (parameters := self._own_parameters()) and fused.suits_layers(x, parameters):
            return fused.Layers.apply(x, *parameters)  # type: ignore[no-any-return, no-untyped-call]
        return self._mlp(x)  # type: ignore[no-any-return]

    def _own_parameters(self) -> list[Tensor]:
        """None if a layer has been replaced, wrapped or hooked, since it must then be called."""
        if _has_any_global_hook() or not _is_just(self._mlp, nn.Sequential):
            return []
        parameters = []
        for layer in self._mlp:
            linear: Any = layer._modules.get("_linear")
            if not (_is_just(layer, Perceptron) and _is_just(linear, nn.Linear)):
                return []
            parameters += [linear.weight, linear.bias]
        return parameters


def _is_just(module: Any, kind: type[nn.Module]) -> bool:
    hooked = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return type(module) is kind and not hooked and "forward" not in vars(module) and module._compiled_call_impl is None


class SparseArch(nn.Module):
    """Jagged ids to `[batch, features, width]`."""

    def __init__(self, embedding_bag_collection: EmbeddingBagCollection) -> None:
        super().__init__()
        configs = embedding_bag_collection.embedding_bag_configs()
        widths = {config.name: config.embedding_dim for config in configs}
        if len(set(widths.values())) != 1:
            raise InputError(f"this model needs tables of one width, not {widths}")
        self.embedding_bag_collection = embedding_bag_collection
        self.width = configs[0].embedding_dim
        self.feature_count = sum(len(config.feature_names) for config in configs)

    def forward(self, features: KeyedJaggedTensor) -> Tensor:
        pooled: Tensor = self.embedding_bag_collection(features).values()
        return pooled.view(pooled.shape[0], self.feature_count, self.width)


class DenseArch(nn.Module):
    """Dense features to one more vector of the tables' width."""

    def __init__(self, inputs: int, sizes: Sequence[int], width: int, device: Device) -> None:
        super().__init__()
        if not sizes or sizes[-1] != width:
            raise InputError(f"dense_arch_layer_sizes must end in the tables' width, {width}, not be {[*sizes]}")
        self.model = MLP(inputs, sizes, device)
        self._inputs = inputs

    def forward(self, features: Tensor) -> Tensor:
        if features.dim() != 2 or features.shape[1] != self._inputs:
            raise InputError(f"dense features must be [batch, {self._inputs}], not {[*features.shape]}")
        return self.model(features)  # type: ignore[no-any-return]


class OverArch(nn.Module):
    """The top of a model: an MLP whose last layer has no ReLU."""

    def __init__(self, inputs: int, sizes: Sequence[int], device: Device) -> None:
        super().__init__()
        if not sizes:
            raise InputError("over_arch_layer_sizes needs at least the size of the output")
        self.model = nn.Sequential(
            MLP(inputs, sizes[:-1], device), nn.Linear([inputs, *sizes][-2], sizes[-1], device=device)
        )

    def forward(self, features: Tensor) -> Tensor:
        return self.model(features)  # type: ignore[no-any-return]


def stack_fields(dense: Tensor, sparse: Tensor) -> Tensor:
    """`[batch, 1 + features, width]`, the dense vector first."""
    require_same_samples(dense, sparse)
    return torch.cat([dense[:, None], sparse.to(dense.dtype)], dim=1)


def require_same_samples(dense: Tensor, sparse: Tensor) -> None:
    if dense.shape[0] != sparse.shape[0]:
        raise InputError(f"the dense features have {dense.shape[0]} samples, but the ids have {sparse.shape[0]}")
