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
        out = None if is_watched() else _fused(x, self._linears(), last_relu=True)
        return self._mlp(x) if out is None else out

    def _linears(self) -> list[Any]:
        """None stands for a layer that must be called."""
        if not _is_just(layers := self._mlp, nn.Sequential):
            return [None]
        return [layer._modules.get("_linear") if _is_just(layer, Perceptron) else None for layer in layers]


def _fused(x: Tensor, linears: Sequence[Any], *, last_relu: bool) -> Tensor | None:
    """None if the kernels do not suit, or if a module has been replaced, wrapped or hooked, and so must be called."""
    if not linears or _has_any_global_hook() or _is_patched() or not all(_is_just(each, nn.Linear) for each in linears):
        return None
    parameters = [each._parameters.get(name) for each in linears for name in ("weight", "bias")]
    widths = fused.widths_of(x, parameters)
    return widths and fused.Layers.apply(widths, last_relu, x, *parameters)  # type: ignore[no-untyped-call, return-value]


def _is_patched() -> bool:
    """Whether some library has put its own code in the place of torch's, for all layers at once."""
    home = getattr(nn.Linear.forward, "__globals__", None)
    return home is not vars(nn.modules.linear) or nn.functional.linear is not torch._C._nn.linear


def _is_just(module: Any, kind: type[nn.Module]) -> bool:
    if type(module) is not kind or "forward" in vars(module) or module._compiled_call_impl is not None:
        return False
    return not (
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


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
        model: Any = self.model
        out = None
        if not is_watched() and _is_just(model, nn.Sequential) and len(model) == 2 and _is_just(model[0], MLP):
            out = _fused(features, [*model[0]._linears(), model[1]], last_relu=False)
        return model(features) if out is None else out


def stack_fields(dense: Tensor, sparse: Tensor) -> Tensor:
    """`[batch, 1 + features, width]`, the dense vector first."""
    require_same_samples(dense, sparse)
    return torch.cat([dense[:, None], sparse.to(dense.dtype)], dim=1)


def require_same_samples(dense: Tensor, sparse: Tensor) -> None:
    if dense.shape[0] != sparse.shape[0]:
        raise InputError(f"the dense features have {dense.shape[0]} samples, but the ids have {sparse.shape[0]}")
