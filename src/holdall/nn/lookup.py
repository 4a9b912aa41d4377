"""The one lookup that every module calls. In eager mode it goes straight to the kernel, past the dispatcher."""

from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from holdall.nn import cpu, operators
from holdall.nn.lazy_gradient import as_tensor
from holdall.nn.plan import Batch, Plan, plan_for
from holdall.nn.row_gradient import private_copy, table_gradients
from holdall.nn.table import Table, anchor_of, weights_of
from holdall.nn.tracing import is_watched

_requires_grad = attrgetter("requires_grad")


def lookup(recipe: str, keys: Sequence[str], tables: Iterable[Table], batch: Batch) -> tuple[Tensor, Tensor | None]:
    """The output that `plan` describes, and how many ids each feature skipped (None can stand for none)."""
    weights = weights_of(tables)
    if is_watched() or weights[0].is_meta:
        return operators.call(recipe, keys, weights, [anchor_of(table) for table in tables], batch)
    plan, sample_weights = plan_for(recipe, tuple(keys)), batch.sample_weights
    if torch.is_grad_enabled() and any(
        map(_requires_grad, weights if sample_weights is None else [sample_weights, *weights])
    ):
        return _Lookup.apply(plan, batch, sample_weights, *weights)  # type: ignore[no-any-return, no-untyped-call]
    pooled, _, skipped = cpu.forward(plan, weights, batch)
    return pooled, skipped


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan, batch: Batch, sample_weights: Tensor | None, *tables: Tensor) -> Any:
        pooled, ctx.winners, skipped = cpu.forward(plan, [*tables], batch)
        ctx.plan, ctx.bags_per_key = plan, batch.bags_per_key
        ctx.shapes, ctx.dtypes = [table.shape for table in tables], [table.dtype for table in tables]
        # Only the sample weights' gradient reads the tables. Without it, they are free to change before backward.
        ctx.save_for_backward(*private_copy(batch)[:3], *(tables if ctx.needs_input_grad[2] else ()))
        return pooled, skipped

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor, _: None) -> Any:
        ids, offsets, sample_weights, *tables = ctx.saved_tensors
        plan, batch, wanted = ctx.plan, Batch(ids, offsets, sample_weights, ctx.bags_per_key), ctx.needs_input_grad[3:]
        of_sample_weights = cpu.sample_weight_gradient(plan, tables, batch, gradient) if tables else None
        of_tables: list[Tensor | None] = [None] * len(wanted)
        if any(wanted):
            for number, rows in enumerate(table_gradients(plan, ctx.shapes, batch, gradient, ctx.winners)):
                if wanted[number]:
                    of_tables[number] = as_tensor(rows, ctx.dtypes[number], sparse=plan.recipe.sparse_gradient)
        return None, None, of_sample_weights, *of_tables
