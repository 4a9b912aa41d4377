"""What holdall needs to know of torch's tracers."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])


def is_watched() -> bool:
    """Whether a tracer or a dispatch mode may be recording operators. It would miss a direct call to a kernel."""
    return (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._is_tracing()
    )


def at_trace_time(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, less the second that it spends importing Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def untraced(function: Function) -> Function:
    """`torch.compiler.disable`, but it imports Dynamo only once it is called."""
    return torch._disable_dynamo(function)  # type: ignore[attr-defined, return-value]


@at_trace_time
def is_exporting() -> bool:
    """`torch.compiler.is_exporting`, which torch 2.11's Dynamo takes for true under `torch.compile` as well."""
    return torch.compiler.is_exporting()


def keeps_graph() -> bool:
    """In a backward pass, whether another may follow over the same graph."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())
