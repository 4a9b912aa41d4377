"""One block of memory for all temporaries. Those that are never alive in the same stage share a slot in it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from holdall.codegen import replace_leaves
from holdall.graph.layout import Layout
from holdall.graph.lowering import Step
from holdall.graph.sizes import Size, bound, evaluate
from holdall.kernels.cpu.matrix import CACHE_LINE

_TYPICAL = defaultdict[str, int](lambda: 100)  # to weigh sizes against each other; any choice is safe


class Arena(NamedTuple):
    offsets: dict[int, Size]  # of each temporary, in bytes, with room after it to round the address up to a line
    size: Size


@dataclass
class _Slot:
    size: Size = 0
    free_from: int = 0
    tenants: list[int] = field(default_factory=list)

    def misfit(self, size: Size) -> tuple[int, int]:
        """How much it would grow, and then how much would lie idle."""
        return evaluate(bound(self.size, size) - self.size, _TYPICAL), evaluate(self.size, _TYPICAL)


def plan_arena(steps: Sequence[Step], sizes: Sequence[Size]) -> Arena:
    """The steps come in the order of their stages."""
    slots: list[_Slot] = []
    for number, stages in _lifetimes(steps).items():
        free = [slot for slot in slots if slot.free_from <= stages[0]]
        if not free:
            slots += (free := [_Slot()])
        slot = min(free, key=lambda slot: slot.misfit(sizes[number]))
        slot.size, slot.free_from = bound(slot.size, sizes[number]), stages[-1] + 1
        slot.tenants.append(number)
    offsets: dict[int, Size] = {}
    end: Size = 0
    for slot in slots:
        offsets |= dict.fromkeys(slot.tenants, end)
        end += slot.size + CACHE_LINE
    return Arena(offsets, end)


def _lifetimes(steps: Sequence[Step]) -> dict[int, list[int]]:
    """The stages that use each temporary, the earliest temporary first."""
    stages = defaultdict[int, list[int]](list)
    for step in steps:
        layouts: list[Layout] = []
        replace_leaves(step.arguments, Layout, layouts.append)
        for layout in layouts:
            if layout.buffer.kind == "temporary":
                stages[layout.buffer.number].append(step.stage)
    return stages
