"""What holdall needs to know of torch's tracers, and the private parts of them that it borrows."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])


def is_watched() -> bool:
    """Whether a tracer or a dispatch mode may be recording operators. It would miss a direct call to a kernel."""
    return (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._is_tracing()
    )


def guard(any_length: list[Tensor], exactly: list[Tensor]) -> Callable[..., bool]:
    """A test that tensors have the class, device, dtype, strides and shape that these have now, lengths aside.

    It is what `torch.compile` checks its inputs with, and takes a fifth of the time that Python would.
    """
    tensors = [*any_length, *exactly]
    sizes: list[Any] = [*([None] for _ in any_length), *([*tensor.shape] for tensor in exactly)]
    strides: list[Any] = [[*tensor.stride()] for tensor in tensors]
    return torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def at_trace_time(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, less the second that it spends importing Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
