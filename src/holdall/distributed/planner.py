"""Choosing where tables go: cut the large ones, then put each, largest first, on the ranks that are least busy.

That is tried with cuts of several sizes. Of the layouts that fit, the one with the lowest peaks wins.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import product
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import nn

from holdall.distributed import inventory, team
from holdall.distributed.costs import Demand, Training
from holdall.distributed.placement import (
    COLUMN_WISE,
    REPLICATED,
    ROW_WISE,
    TABLE_WISE,
    Placement,
    ShardingPlan,
    in_units,
)  # fmt: skip
from holdall.errors import InputError, MissingKeyError
from holdall.optim import RowWiseAdagrad

# The largest block to leave uncut, as a share of what a rank holds or does on average. Smaller blocks pack more evenly,
# but each block of rows sends a vector for every bag.
GRAINS = (math.inf, 1.0, 0.5, 0.25, 0.1)
NARROWEST = 16  # columns in a block: fewer would not fill a cache line
SLIGHT = 256 * 2**20  # bytes: an imbalance of much less than this is not worth any traffic


def plan(
    model: nn.Module,
    world_size: int | None = None,
    memory_per_rank: float | str | None = None,
    *,
    overrides: Mapping[str, Placement | str] | None = None,
    optimizer: Callable[..., Any] = RowWiseAdagrad,
    batch_size: int = 2048,
    ids_per_bag: float | Mapping[str, float] = 1,
) -> ShardingPlan:
    """Where the model's tables should go, so that memory and work are even. The model may be on `meta`.

    `world_size` is by default this job's. `memory_per_rank`, in bytes or as in "16 GB", bounds weights, the state of
    `optimizer` and dense gradients; activations come on top. `overrides` go by a table's name or path. The cost of a
    step follows from `batch_size`, which is one rank's, and `ids_per_bag`, which may go by feature.
    """
    world_size = team.world_size() if world_size is None else world_size
    for name, number in {"world_size": world_size, "batch_size": batch_size}.items():
        if not isinstance(number, Integral) or number < 1:
            raise InputError(f"{name} must be a whole number from 1 up, not {number!r}")
    entries, training, room = inventory.tables_of(model), Training.of(optimizer), _bytes(memory_per_rank)
    if any(entry.table._shard for entry in entries):
        raise InputError("the model is sharded already")
    demands = _demands(entries, training, world_size * batch_size, ids_per_bag)
    fixed = _fixed(entries, overrides or {}, world_size)
    # A dense parameter has a gradient, a copy of that to be averaged, and state of its own shape.
    dense = inventory.other_bytes(model, entries, 2 + training.per_element + training.per_row)

    problem = _Problem(demands, fixed, int(world_size), dense, room)
    layouts = [*problem.layouts()]
    if not (fitting := [layout for layout in layouts if layout.memory.max() <= room]):
        raise InputError(_misfit(problem, min(layouts, key=lambda layout: layout.memory.max()), entries))
    best = min(fitting, key=problem.peaks)
    return ShardingPlan(
        problem.size,
        {entry.path: (demand.rows, demand.width) for entry, demand in zip(entries, demands, strict=True)},
        {entry.path: Placement(*where) for entry, where in zip(entries, best.placements, strict=True)},
        [*map(int, best.memory)],
        np.round(best.cost / (best.cost.mean() or 1), 3).tolist(),
    )


class _Layout(NamedTuple):
    placements: list[tuple[str, Sequence[int]]]
    memory: NDArray[np.float64]  # of each rank
    cost: NDArray[np.float64]


class _Problem:
    def __init__(self, demands: list[Demand], fixed: dict[int, Placement], size: int, dense: int, room: float) -> None:
        self.demands, self.fixed, self.size, self.dense, self.room = demands, fixed, size, dense, room
        self.whole = np.array([demand.blocks(TABLE_WISE, 1) for demand in demands]).reshape(-1, 2)
        memory, cost = self.whole.sum(0) / size
        self._fair = memory, cost  # what a rank would have if all were even
        self._scale = min(memory + SLIGHT, max(room - dense, 1)), cost or 1.0

    def layouts(self) -> Iterator[_Layout]:
        for grain, replicates in product(GRAINS, (True, False)):
            yield self._packed([self._cut(number, grain, replicates) for number in range(len(self.demands))], 1.0)
        # Where memory is tight, it alone counts.
        for grain in (*GRAINS, 0.0):
            counts = np.ceil(self.whole[:, 0] / max(grain * self._fair[0], 1)).clip(1, self.size).astype(int)
            yield self._packed([(ROW_WISE if count > 1 else TABLE_WISE, count) for count in counts], 0.0)

    def peaks(self, layout: _Layout) -> float:
        return float(layout.memory.max() / (self._fair[0] + SLIGHT) + layout.cost.max() / self._scale[1])

    def _cut(self, number: int, grain: float, replicates: bool) -> tuple[str, int]:
        """The kind that costs least in all, and its count of blocks."""
        demand, (memory, cost) = self.demands[number], self.whole[number]
        needed = min(math.ceil(max(memory / self._scale[0], cost / self._scale[1]) / grain), self.size)
        options = [(TABLE_WISE, 1)] if needed <= 1 else [(ROW_WISE, needed)]
        if 1 < needed <= demand.width // NARROWEST:
            options.append((COLUMN_WISE, len(Placement(COLUMN_WISE).settled("", demand.width, needed).ranks)))
        if replicates and self.size > 1 and demand.training.takes_sums and demand.rows < demand.ids:
            options.append((REPLICATED, self.size))
        return min(options, key=lambda option: demand.blocks(*option)[1].sum()) if options[1:] else options[0]

    def _packed(self, cuts: list[tuple[str, int]], cost_weight: float) -> _Layout:
        for number, fixed in self.fixed.items():
            cuts[number] = fixed.kind, len(fixed.ranks) or 1
        blocks = [demand.blocks(*cut) for demand, cut in zip(self.demands, cuts, strict=True)]
        weights = 1 / self._scale[0], cost_weight / self._scale[1]
        pinned = {number: [*each.ranks] for number, each in self.fixed.items() if each.ranks}
        sizes = [memory[0] * weights[0] + cost[0] * weights[1] for memory, cost in blocks]
        layout = _Layout([("", ())] * len(cuts), np.full(self.size, float(self.dense)), np.zeros(self.size))
        for number in sorted(range(len(cuts)), key=lambda n: (n not in pinned and cuts[n][1] < self.size, -sizes[n])):
            (kind, count), (memory, cost) = cuts[number], blocks[number]
            if (ranks := pinned.get(number)) is None:
                # What the block would add to the sum of the squares of each rank's memory and cost.
                rise = layout.memory * (memory[0] * weights[0] ** 2) + layout.cost * (cost[0] * weights[1] ** 2)
                rise[layout.memory + memory[0] > self.room] = math.inf
                ranks = np.sort(np.lexsort((layout.memory, rise))[:count]).tolist()
            layout.memory[ranks] += memory
            layout.cost[ranks] += cost
            layout.placements[number] = kind, ranks
        return layout


def _demands(
    entries: list[inventory.Entry], training: Training, samples: int, ids_per_bag: float | Mapping[str, float]
) -> list[Demand]:
    keys = {key for entry in entries for key in entry.keys}
    lengths = dict(ids_per_bag) if isinstance(ids_per_bag, Mapping) else dict.fromkeys(keys, ids_per_bag)
    for key, length in lengths.items():
        if key not in keys:
            raise MissingKeyError(f"ids_per_bag names {key!r}, which no table reads")
        if not isinstance(length, Real) or not 0 <= float(length) < math.inf:
            raise InputError(f"ids_per_bag must be finite and at least 0, not {length!r}")
    demands = []
    for _, table, read, pools, _ in entries:
        (rows, width), ids = table.weight.shape, samples * sum(lengths.get(key, 1) for key in read)
        demands.append(Demand(rows, width, table.weight.itemsize, samples * len(read), ids, pools, training))
    return demands


def _fixed(entries: list[inventory.Entry], overrides: Mapping[str, Any], size: int) -> dict[int, Placement]:
    """The placements that are not the planner's to choose. A table-wise one may still lack its rank."""
    names = {name for entry in entries for name in (entry.path, entry.table.table_name)}
    if unknown := overrides.keys() - names:
        known = sorted({entry.table.table_name for entry in entries})
        raise MissingKeyError(f"overrides names {sorted(unknown, key=str)}, but the tables are {known}")
    fixed = {}
    for number, entry in enumerate(entries):
        default = REPLICATED if entry.whole_because else None
        if (given := overrides.get(entry.path, overrides.get(entry.table.table_name, default))) is not None:
            placement = given if isinstance(given, Placement) else Placement(given)
            settled = settle(placement, entry, size)
            fixed[number] = placement if placement == Placement(TABLE_WISE) else settled
    return fixed


def settle(placement: Placement, entry: inventory.Entry, world_size: int) -> Placement:
    name = entry.path or entry.table.table_name
    if entry.whole_because and placement.kind != REPLICATED:
        raise InputError(f"table {name!r} can only be {REPLICATED}, since {entry.whole_because}")
    return placement.settled(name, entry.table.weight.shape[1], world_size)


def _bytes(size: float | str | None) -> float:
    if size is None:
        return math.inf
    if isinstance(size, str) and (found := re.fullmatch(r"(\d+\.?\d*) ?(?:([kmgt])(i?))?b?", size.strip().lower())):
        size = float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " ")
    if not isinstance(size, Real) or not float(size) > 0:
        raise InputError(f"memory_per_rank must be a positive count of bytes, or as in '16 GB', not {size!r}")
    return float(size)


def _misfit(problem: _Problem, best: _Layout, entries: list[inventory.Entry]) -> str:
    fullest, held = int(best.memory.argmax()), []
    for number, (kind, ranks) in enumerate(best.placements):
        if fullest in ranks:
            entry, size = entries[number], problem.demands[number].blocks(kind, len(ranks))[0][ranks.index(fullest)]
            why = (
                f", since {entry.whole_because}"
                if entry.whole_because
                else ", as overridden" * (number in problem.fixed)
            )
            held.append((size, f"{in_units(size)} of table {entry.table.table_name!r} ({kind}{why})"))
    held.append((problem.dense, f"{in_units(problem.dense)} for the dense layers"))
    largest = ", ".join(text for size, text in sorted(held, reverse=True)[:4] if size)
    total, advice = problem.whole[:, 0].sum(), "give each rank more memory"
    if problem.dense < problem.room < problem.dense + total / problem.size:
        advice += f", use at least {math.ceil(total / (problem.room - problem.dense)):,} ranks"
    return (
        f"the model does not fit in {problem.size} × {in_units(problem.room)}. Its tables and their optimizer state "
        f"take {in_units(total)}, and in the best plan rank {fullest} needs {in_units(best.memory.max())}, most of all "
        f"{largest}: {advice}, or make the tables smaller"
    )
