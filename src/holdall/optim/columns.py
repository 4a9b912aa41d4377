"""The step of tables that are cut by columns, under a rule that looks across the row.

Every holder of a table has seen the same ids, so all have the same distinct rows. They work the rule out on tensors of
just those rows, and at each of its sums over a row they add up their parts: one exchange serves all the tables.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from holdall.errors import InputError
from holdall.kernels.formula import Expr, evaluate
from holdall.nn.row_gradient import RowGradient, Share
from holdall.nn.shard import Peers, Shard
from holdall.optim.dense import ON_TENSORS
from holdall.optim.step import Step

_DOING = "summing over the rows of column-wise tables"


def needs_peers(step: Step) -> bool:
    return step.shard is not None and step.shard.dimension == 1 and bool(step.settings.trace.reductions)


class Rows:
    """The rows of one block that a step touches."""

    def __init__(self, step: Step, gradient: RowGradient) -> None:
        assert step.shard is not None
        self.step, self.rule, self._gradient = step, step.settings.trace, gradient
        self.shard: Shard = step.shard
        self.numbers, sums = gradient.distinct_rows()
        self._variables = [each if each.dim() == 2 else each[:, None] for each in step.variables]
        self.known: dict[Expr, Tensor | float] = {
            self.rule.weight: step.parameter[self.numbers].float(),
            self.rule.gradient: sums,
            **dict(zip(self.rule.constants, step.settings.constants, strict=True)),
            **{each.old: old[self.numbers] for each, old in zip(self.rule.state, self._variables, strict=True)},
        }
        self._value = partial(evaluate, known=self.known, operators=ON_TENSORS)

    def own_part(self, reduction: Expr) -> Tensor:
        part: Tensor = self._value(reduction.children[0]).sum(1)
        return part / self.shard.shape[1] if reduction.op == "mean" else part

    def finish(self) -> RowGradient:
        """The new weights, in the form that `rules.assign` takes."""
        self._state = [self._value(variable.new) for variable in self.rule.state]
        return self._gradient._replace(shares=(Share.of_rows(self.numbers, self._value(self.rule.new_weight)),))

    def write_state(self) -> None:
        for variable, new in zip(self._variables, self._state, strict=True):
            variable.index_copy_(0, self.numbers, new)


def reduce_together(tables: Sequence[Rows]) -> None:
    """Give each its reductions. A later one may depend on an earlier, so they go in rounds."""
    peers = tables[0].shard.peers
    _require_same_rows(peers, tables)
    for turn in range(max(len(table.rule.reductions) for table in tables)):
        reducing = [(table, node) for table in tables for node in table.rule.reductions[turn : turn + 1]]
        parts = [table.own_part(node) for table, node in reducing]
        shared: list[list[int]] = [[] for _ in range(peers.size)]  # the tables that this rank has with each
        for number, (table, _) in enumerate(reducing):
            for rank in table.shard.ranks if len(parts[number]) else ():
                shared[rank].append(number)
        order = [number for numbers in shared for number in numbers]
        sizes = [sum(len(parts[number]) for number in numbers) for numbers in shared]
        sent = torch.cat([parts[0][:0], *(parts[number] for number in order)])
        peers.exchange(_DOING, sent, sizes, received := torch.empty_like(sent), sizes)()
        totals = [torch.zeros_like(part) for part in parts]
        for number, part in zip(order, received.split([len(parts[number]) for number in order]), strict=True):
            totals[number] += part  # in the order of the ranks, so that all get the same bits
        for (table, node), total in zip(reducing, totals, strict=True):
            table.known[node] = total[:, None]


def _require_same_rows(peers: Peers, tables: Sequence[Rows]) -> None:
    own = torch.stack([torch.stack([torch.ones_like(each.numbers).sum(), each.numbers.sum()]) for each in tables])
    for table, of_ranks in zip(tables, peers.gather(_DOING, own).cpu().unbind(1), strict=True):
        if len(of_ranks[[*table.shard.ranks]].unique(dim=0)) > 1:
            raise InputError(
                f"the column shards of table {table.step.table!r} have gradients for different rows, which comes of "
                "using its weight outside a lookup: shard it another way"
            )
