"""Sorting the terms of some tables' gradients, without knowing how many ids each feature has."""

import ctypes
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from holdall.errors import CHANGED_OFFSETS, InputError
from holdall.kernels.gpu import rows, runs, terms
from holdall.kernels.gpu.language import MOST_ITEMS
from holdall.kernels.rows import FP32
from holdall.nn.gpu import watch
from holdall.nn.gpu.memory import is_capturing, upload, words
from holdall.nn.row_gradient import RowGradient, Share


class Grouping:
    """The gradients' runs, ready for a kernel over them. Make and use it `on` their device."""

    def __init__(self, gradients: Sequence[RowGradient]) -> None:
        device = gradients[0].device
        self.watch = _require_usable(gradients)
        layouts = [rows.layout(FP32, each.width, *(4 * share.grain for share in each.shares)) for each in gradients]
        self._warps, kinds = rows.warps_for(layouts), dict.fromkeys(layouts)
        self._kinds = [runs.Kind(layout, rows.tile_height(layout, self._warps)) for layout in layouts]
        self._tallest = max(kind.height for kind in self._kinds)
        self._widest = max(layout.columns for layout in kinds)

        *first_keys, no_key = accumulate((each.rows for each in gradients), initial=0)
        self._tables = [(key, each.rows, each.width) for key, each in zip(first_keys, gradients, strict=True)]
        sources, programs, self.count = _sources(gradients, first_keys)
        if self.count >= MOST_ITEMS:
            raise InputError("a step on a GPU takes fewer than 2^30 ids: call step() more often")
        self.keys = torch.full(
            (self.count,), no_key, dtype=torch.int32 if no_key < 2**31 else torch.int64, device=device
        )
        if not self.count:
            return

        self._terms = self.keys.new_empty(self.count, terms.TERM_WORDS.value, dtype=torch.int64)
        alarm = self.watch.alarm(watch.subject(CHANGED_OFFSETS, CHANGED_OFFSETS))
        terms.list_terms[(programs,)](upload(words(sources), device), len(sources), self.keys, self._terms, *alarm)
        self.keys, self._order = self.keys.sort(stable=True)
        self._carries = self.keys.new_empty(runs.carry_rows(self.count), self._widest, dtype=torch.float32)
        self._halted = self.watch.halted()  # read once, so that another stream's fault cannot stop a step halfway
        self._top, (spec, self.tables) = 0, self._described(self._kinds)
        while self.count >> self._top > runs.TOP_BLOCKS:
            self._launch(runs.carry, self._top + runs.LEVEL_BITS.value, spec, self.tables)
            self._top += runs.LEVEL_BITS.value
        self._spec = spec

    def run(self, kernel: Any, *arguments: Tensor, finishes: Sequence[Any] | None = None) -> None:
        """Launch a kernel that calls `each_run`, and that may be compiled for a `finish` of each table."""
        if not self.count:
            return
        spec, tables = self._spec, self.tables
        if finishes is not None:
            pairs = zip(self._kinds, finishes, strict=True)
            spec, tables = self._described([runs.Kind(kind.gradient, kind.height, finish) for kind, finish in pairs])
        self._launch(kernel, 0, spec, tables, *arguments)

    @property
    def places_a_program(self) -> int:
        return self._tallest

    def _described(self, kinds: Sequence[runs.Kind]) -> tuple[runs.Spec, Tensor]:
        numbers: dict[runs.Kind, int] = {}
        pairs = zip(self._tables, kinds, strict=True)
        tables = words(runs.Table(*table, numbers.setdefault(kind, len(numbers))) for table, kind in pairs)
        return runs.Spec(tuple(numbers), self._tallest, self._widest), upload(tables, self.keys.device)

    def _launch(self, kernel: Any, shift: int, spec: runs.Spec, tables: Tensor, *arguments: Tensor) -> None:
        sorted_terms = self.keys, self._order, self.count, self._terms, self._carries, self._top, self._halted
        programs = (self.count - 1 >> shift) // self._tallest + 1
        kernel[(programs,)](tables, len(self._tables), *sorted_terms, *arguments, spec, num_warps=self._warps)


def _require_usable(gradients: Sequence[RowGradient]) -> watch.Watch:
    device = gradients[0].device
    if is_capturing(device):
        raise InputError("a CUDA graph can hold a lookup, but not its tables' step or the use of their gradients")
    (own := watch.of(device)).listen()
    if any(share.errors not in (None, own.errors) for each in gradients for share in each.shares):
        raise InputError("a table's gradient is from before the last error, and may hold its batch: call zero_grad()")
    return own


def _sources(gradients: Sequence[RowGradient], first_keys: Sequence[int]) -> tuple[list[terms.Source], int, int]:
    """The sources, their count of programs, and the count of terms.

    A batch gets a term for each of its ids, whichever feature that belongs to; and as many again wherever two
    shares read the same bags.
    """
    sources, programs, count = [], 0, 0
    first_terms: dict[tuple[int, int], int] = {}
    readers = Counter[tuple[int, int]]()

    def add(share: Share, first_bag: int, bags: int, *rest: int) -> None:
        nonlocal programs
        batch = share.ids.data_ptr(), share.ids.numel(), share.offsets.data_ptr() + 8 * first_bag
        sources.append(terms.Source(programs, *batch, bags, *rest))
        programs += -(-bags // terms.BAGS_A_PROGRAM.value)

    for gradient, first_key in zip(gradients, first_keys, strict=True):
        for share in gradient.shares:
            if not (share.bags and share.ids.numel()):
                continue
            batch = id(share.offsets)
            reader = readers[batch, share.first_bag]
            readers[batch, share.first_bag] += 1
            if (batch, reader) not in first_terms:
                first_terms[batch, reader], count = count, count + share.ids.numel()
                if not reader:  # unsound offsets anywhere in it could give two features one term
                    add(share, 0, share.offsets.numel() - 1)
            rows_ = gradient.rows, share.padding, first_key, first_terms[batch, reader]
            weights = 0 if share.sample_weights is None else share.sample_weights.data_ptr()
            output = share.gradient.data_ptr() + 4 * share.start, 4 * share.stride
            add(share, share.first_bag, share.bags, *rows_, weights, share.mean, *output, *_scale(share.scale))
    return sources, programs, count


def _scale(scale: float | Tensor) -> tuple[int, int]:
    if isinstance(scale, Tensor):
        return 0, scale.data_ptr()
    return ctypes.c_int32.from_buffer(ctypes.c_float(scale)).value, 0
