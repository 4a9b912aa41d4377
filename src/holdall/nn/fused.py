"""Layers and the dot interaction as one autograd node each, on the CPU's kernels.

They serve plain float32 tensors in eager mode. Anything else, and any second derivative, goes through the same
formulas in torch's operators, which is also what tracers see.
"""

from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from itertools import compress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd import forward_ad

from holdall.nn.tracing import is_watched

FEWEST_PRODUCTS = 1 << 21  # multiply-adds in a pass of all the layers; on fewer, torch's quicker calls win


@cache
def kernels() -> Any:
    """Imported on first use, since tables on a GPU need no llvmlite."""
    return import_module("holdall.nn.cpu.dense")


def are_plain(*tensors: Tensor) -> bool:
    """Whether a kernel may take them by their addresses, once they are contiguous."""
    return all(
        type(each) in (Tensor, nn.Parameter)
        and each.dtype is torch.float32
        and each.is_cpu
        and each.layout is torch.strided
        and not (each.is_neg() or each.is_nested)
        and torch._C._has_storage(each)
        and each.data_ptr()
        for each in tensors
    )


def may_fuse(*tensors: Tensor) -> bool:
    return (
        not is_watched()
        and not torch._C._are_functorch_transforms_active()
        and not torch.is_autocast_enabled("cpu")
        and forward_ad._current_level < 0
        and are_plain(*tensors)
    )


def layers(x: Tensor, *parameters: Tensor) -> Tensor:
    """x ← relu(x · weightᵀ + bias), for each weight and bias in turn."""
    for weight, bias in zip(parameters[::2], parameters[1::2], strict=True):
        x = torch.relu(F.linear(x, weight, bias))
    return x


def suits_layers(x: Tensor, parameters: Sequence[Tensor]) -> bool:
    """Shapes that do not fit are left for torch to put into words."""
    if x.dim() != 2 or not may_fuse(x, *parameters):
        return False
    products, width = 0, x.shape[1]
    for weight, bias in zip(parameters[::2], parameters[1::2], strict=True):
        if weight.shape[1:] != (width,) or bias.shape != weight.shape[:1] or not weight.numel():
            return False
        products, width = products + weight.numel(), len(weight)
    return len(x) * products >= FEWEST_PRODUCTS


class Layers(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *parameters: Tensor) -> Tensor:
        outputs, layer = [x.contiguous()], kernels().layer
        for weight, bias in zip(parameters[::2], parameters[1::2], strict=True):
            outputs.append(layer(outputs[-1], weight.contiguous(), bias.contiguous()))
        ctx.save_for_backward(x, *parameters, *outputs[1:])
        return outputs[-1]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        wanted, saved, cpu = ctx.needs_input_grad, ctx.saved_tensors, kernels()
        inputs, outputs = saved[: len(wanted)], [saved[0], *saved[len(wanted) :]]
        if torch.is_grad_enabled() or not may_fuse(gradient, *saved) or not suits_layers(inputs[0], inputs[1:]):
            return _by_operators(layers, inputs, wanted, gradient)
        results: list[Tensor | None] = [None] * len(wanted)
        gradient = torch.ops.aten.threshold_backward.default(gradient, outputs[-1], 0).contiguous()
        for number in reversed(range(len(outputs) - 1)):
            x, at = outputs[number].contiguous(), 1 + 2 * number
            if x.shape != (len(gradient), inputs[at].shape[1]) or gradient.shape[1] != len(inputs[at]):
                raise RuntimeError("a layer has changed its shape since the forward pass")
            results[at] = cpu.weight_gradient(gradient, x) if wanted[at] else None
            results[at + 1] = gradient.sum(0) if wanted[at + 1] else None
            if not any(wanted[:at]):
                return (*results,)
            gradient = cpu.input_gradient(gradient, inputs[at].contiguous(), x if number else None)
        return gradient, *results[1:]


def dot_interaction(dense: Tensor, sparse: Tensor, pairs: Tensor | None = None) -> Tensor:
    """The dense vector, then the dot product of each pair of fields i < j, row by row."""
    fields = torch.cat([dense[:, None], sparse.to(dense.dtype)], dim=1)
    pairs = (
        pairs if pairs is not None and fields.is_cpu else pair_places(fields.shape[1], fields.device)
    )  # a copy would wait
    return torch.cat([dense, torch.bmm(fields, fields.transpose(1, 2)).flatten(1).index_select(1, pairs)], dim=1)


def pair_places(fields: int, device: torch.device) -> Tensor:
    rows, columns = torch.triu_indices(fields, fields, offset=1, device=device)
    return torch.add(columns, rows, alpha=fields)


def suits_interaction(dense: Tensor, sparse: Tensor) -> bool:
    return may_fuse(dense, sparse) and sparse.dim() == 3 and dense.shape == sparse.shape[::2] and sparse.numel() > 0


class DotInteraction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dense: Tensor, sparse: Tensor) -> Tensor:
        ctx.save_for_backward(dense, sparse)
        ctx.shape = sparse.shape
        return kernels().interact(dense.contiguous(), sparse.contiguous())  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        dense, sparse = ctx.saved_tensors
        if (
            torch.is_grad_enabled()
            or sparse.shape != ctx.shape
            or not (suits_interaction(dense, sparse) and are_plain(gradient))
        ):
            return _by_operators(dot_interaction, (dense, sparse), ctx.needs_input_grad, gradient)
        return kernels().interaction_gradients(dense.contiguous(), sparse.contiguous(), gradient.contiguous())


def _by_operators(
    formula: Callable[..., Tensor], inputs: Sequence[Tensor], wanted: Sequence[bool], gradient: Tensor
) -> tuple[Tensor | None, ...]:
    again = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        own = [each.view_as(each) for each in inputs]  # so that a tensor given twice gets each share once
        found = iter(torch.autograd.grad(formula(*own), [*compress(own, wanted)], gradient, create_graph=again))
    return tuple(next(found) if needed else None for needed in wanted)
