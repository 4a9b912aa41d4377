"""A table's gradient as the ids that were looked up and the gradient of what came out."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from holdall.errors import IdError
from holdall.kernels.cpu import grouping, reduce
from holdall.kernels.cpu.bags import NO_PADDING
from holdall.kernels.cpu.matrix import CACHE_LINE, lines
from holdall.nn.plan import Batch, Plan
from holdall.nn.storage import batch_buffer

KEPT_LOOKUPS = 32  # more would hold more batches in memory; fewer would sum the same rows more often


class Share(NamedTuple):
    """What one feature of one backward pass adds to a table's gradient.

    Its tensors are private copies, contiguous and never written; many shares hold the same ones. Its fields are in
    the order of `grouping.Source`.
    """

    ids: Tensor  # int64
    offsets: Tensor  # int64
    sample_weights: Tensor | None  # float32
    first_bag: int
    bags: int
    id_count: int
    padding: int
    mean: bool
    gradient: Tensor  # float32; that of bag `first_bag + b` lies at element `start + b * stride`
    start: int
    stride: int
    scale: float = 1.0

    @staticmethod
    def of_rows(rows: Tensor, gradients: Tensor, padding: int = NO_PADDING) -> "Share":
        """`gradients[i]` for row `rows[i]`."""
        count, width = gradients.shape
        offsets = torch.arange(count + 1, device=rows.device)
        gradients = gradients.detach().float().contiguous()
        return Share(rows.long().contiguous(), offsets, None, 0, count, count, padding, False, gradients, 0, width)

    def matrix(self, width: int) -> Tensor:
        return self.gradient.view(-1)[self.start :].as_strided((self.bags, width), (self.stride, 1))

    def source(self) -> Any:
        ids, offsets, weights, *bags, gradient, start, stride, scale = self
        batch = ids.data_ptr(), ids.numel(), offsets.data_ptr(), 0 if weights is None else weights.data_ptr()
        return grouping.Source.new(batch, *bags, gradient.data_ptr() + 4 * start, stride, scale)


class RowGradient(NamedTuple):
    """A sum of shares, which stands for a `[rows, width]` tensor that is zero in most rows."""

    rows: int
    width: int
    shares: tuple[Share, ...] = ()
    summed: bool = False  # whether some of the lookups' output gradients have been added up already

    @classmethod
    def of_tensor(cls, gradient: Tensor, touched: Tensor | None = None) -> Self:
        """From a sparse tensor, or from the rows of a dense one that are not zero or are known to be `touched`."""
        rows, width = gradient.shape
        if gradient.is_sparse and gradient.sparse_dim() == 1:
            numbers, values = gradient._indices()[0], gradient._values()
            if len(outside := numbers[(numbers < 0) | (numbers >= rows)]):
                raise IdError(f"a sparse gradient names row {int(outside[0])} of a table of {rows} rows")
        else:
            gradient = gradient.to_dense()
            used = gradient.any(dim=1)
            numbers = (used if touched is None else used.index_fill_(0, touched, True)).nonzero()[:, 0]
            values = gradient[numbers]
        return cls(rows, width, (Share.of_rows(numbers, values),), summed=True)

    def plus(self, other: "RowGradient") -> Self:
        """Past `KEPT_LOOKUPS`, the sum is worked out, or a gradient that is never zeroed would keep every batch."""
        total = self._replace(shares=self.shares + other.shares, summed=self.summed or other.summed)
        if len({id(share.gradient) for share in total.shares}) > KEPT_LOOKUPS:
            return self._replace(shares=(Share.of_rows(*total.distinct_rows()),), summed=True)
        return total

    def zeroed(self) -> Self:
        return self._replace(shares=(), summed=False)

    def times(self, factor: float) -> Self:
        if factor == 1:
            return self
        return self._replace(shares=tuple(share._replace(scale=share.scale * factor) for share in self.shares))

    def clamped(self, limit: float) -> Self:
        """With each element of the lookups' output gradients, not of their sum, held within ±`limit`."""

        def clamp(share: Share) -> Share:
            gradient = (share.matrix(self.width) * share.scale).clamp_(-limit, limit).contiguous()
            return share._replace(gradient=gradient, start=0, stride=self.width, scale=1.0)

        return self._replace(shares=tuple(map(clamp, self.shares)))

    def norm(self) -> float:
        """The L2 norm, with repeated rows added up first."""
        parts = group([self], cut_for=16)  # the parts' sums are added up, so their count must not follow the threads
        sums = np.zeros(parts.parts[0])
        parts.run([(reduce.sum_squares.compiled(self.width), reduce.Squares.new(sums.ctypes.data))])
        return float(np.sqrt(sums.sum()))

    def distinct_rows(self) -> tuple[Tensor, Tensor]:
        """The rows that were looked up, in rising order, and the gradient of each."""
        most = min(self.rows, sum(share.id_count for share in self.shares))
        rows = torch.empty(most, dtype=torch.int64, device="cpu")
        gradients = rows.new_empty(most, self.width, dtype=torch.float32)
        listing = reduce.Listing.new(rows.data_ptr(), gradients.data_ptr())
        group([self]).run([(reduce.list_rows.compiled(self.width), listing)])
        rows, order = rows[: listing.count].sort()
        return rows, gradients.index_select(0, order)

    def to_sparse(self, dtype: torch.dtype) -> Tensor:
        rows, gradients = self.distinct_rows()
        shape = self.rows, self.width
        return torch.sparse_coo_tensor(
            rows[None], gradients.to(dtype), shape, device=rows.device, is_coalesced=True, check_invariants=False
        )

    def to_dense(self, dtype: torch.dtype) -> Tensor:
        rows, gradients = self.distinct_rows()
        return rows.new_zeros(self.rows, self.width, dtype=dtype).index_copy_(0, rows, gradients.to(dtype))


def group(gradients: Sequence[RowGradient], cut_for: int | None = None) -> grouping.Grouping:
    """Find the distinct rows of several tables at once. Keep `gradients` for as long as the result."""
    described = [grouping.Gradient(rows, width, [*map(Share.source, shares)]) for rows, width, shares, _ in gradients]
    return grouping.Grouping(described, torch.get_num_threads(), cut_for)


def private_copy(batch: Batch) -> Batch:
    """A batch in the form that shares hold, safe from whatever its owner does with it next."""
    ids, offsets, sample_weights, bags_per_key = batch
    sample_weights = None if sample_weights is None else _copy(sample_weights, torch.float32)
    return Batch(_copy(ids, torch.int64), _copy(offsets, torch.int64), sample_weights, bags_per_key)


def table_gradients(
    plan: Plan, shapes: Sequence[Sequence[int]], batch: Batch, gradient: Tensor, winners: Tensor | None
) -> list[RowGradient]:
    """Each table's gradient, from the `private_copy` of a batch that was looked up and the output's gradient."""
    ids, offsets, sample_weights, bags_per_key = batch
    if plan.recipe.scale_gradient_by_frequency:
        _, inverse, counts = ids.unique(return_inverse=True, return_counts=True)
        sample_weights = ((1 if sample_weights is None else sample_weights) / counts[inverse]).float()
    # A copy, because autograd may hand this memory to others too, such as a `.grad` that is then clipped in place.
    kept = _copy(gradient, torch.float32) if bags_per_key is not None else _copy_staggered(gradient)

    widths = [shapes[feature.table][1] for feature in plan.features]
    places = plan.places(widths, bags_per_key, samples=len(gradient))
    starts = offsets.numpy()[plan.first_bags(batch)].tolist()
    shares: list[list[Share]] = [[] for _ in shapes]
    for feature, key, (first_bag, bags, at, out_stride) in zip(plan.features, plan.key_numbers, places, strict=True):
        start, stop, mean = starts[key], starts[key + 1], feature.pooling == "mean"
        stride = out_stride if bags_per_key is not None else kept.shape[1]
        share = Share(
            ids, offsets, sample_weights, first_bag, bags, stop - start, feature.padding, mean, kept, at, stride
        )
        if winners is not None:
            width = shapes[feature.table][1]
            won = share._replace(gradient=winners, stride=out_stride).matrix(width).long()
            # Each element's gradient goes to the id that won it; those of empty bags go to a spare last row.
            by_id = kept.new_zeros(stop - start + 1, width)
            by_id.scatter_(0, torch.where(won < 0, stop, won) - start, share.matrix(width))
            share = Share.of_rows(ids[start:stop], by_id[:-1], feature.padding)
        shares[feature.table].append(share)
    return [RowGradient(rows, width, tuple(own)) for (rows, width), own in zip(shapes, shares, strict=True)]


def _copy_staggered(gradient: Tensor) -> Tensor:
    """With long rows an odd count of cache lines apart. At a power of two, the columns of one table would crowd
    into a few of the cache's sets, and be evicted before the update was done with them."""
    rows, columns = gradient.shape
    if (count := lines(columns)) < 8:
        return _copy(gradient, torch.float32)
    kept = batch_buffer((rows, (count | 1) * CACHE_LINE // 4), torch.float32)
    kept[:, :columns].copy_(gradient)
    return kept


def _copy(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return batch_buffer(tensor.shape, dtype).copy_(tensor.detach())
