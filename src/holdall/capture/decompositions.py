"""The operators that torch is to spell out in others before we translate them."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._decomp import _core_aten_decompositions_post_autograd, get_decompositions

from holdall.capture.aten import TRANSLATIONS

aten = torch.ops.aten

_BEYOND_CORE = [
    aten.elu, aten.gelu, aten.hardtanh, aten.leaky_relu, aten.native_group_norm, aten.native_layer_norm,
]  # fmt: skip


def _batch_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, momentum: float, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Torch's own applies the deviation and the weight one after the other."""
    channels = [-1] + [1] * (x.dim() - 2)
    scale = torch.rsqrt(variance.float() + eps) * (1 if weight is None else weight)
    y = (x - mean.view(channels)) * scale.view(channels)
    return (y if bias is None else y + bias.view(channels)).to(x.dtype), x.new_empty(0), x.new_empty(0)


@cache
def for_autograd() -> dict[Any, Callable[..., Any]]:
    """For a tracer that has already spelt out every composite operator."""
    table = _core_aten_decompositions_post_autograd() | get_decompositions(_BEYOND_CORE)
    return _untranslated(table | {aten._native_batch_norm_legit_no_training.default: _batch_norm})


def for_export() -> dict[Any, Callable[..., Any]]:
    return _untranslated(torch.export.default_decompositions().materialize()) | for_autograd()


def _untranslated(table: dict[Any, Callable[..., Any]]) -> dict[Any, Callable[..., Any]]:
    return {op: how for op, how in table.items() if TRANSLATIONS.keys().isdisjoint([op, op.overloadpacket])}
