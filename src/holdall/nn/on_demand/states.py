"""Keeping an optimizer's state in step with a table's rows."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from holdall.kernels.numbers import Numbers
from holdall.nn.on_demand.files import BLOCK_BYTES, Store


class States:
    def __init__(self, rows: int, store: Store | None) -> None:
        self._rows, self._store = rows, store
        self.files = WeakTensorKeyDictionary()  # the `MappedFile` of each state tensor that is on disk
        self.fresh: list[Numbers] = []  # rows whose state is still that of their last id, or of none
        self._fresh_count = 0

    def note(self, rows: Numbers) -> None:
        """They have just begun."""
        self.fresh.append(rows)
        self._fresh_count += len(rows)
        if self._fresh_count > 2 * self._rows:  # no optimizer has come for them
            self.fresh = [np.unique(np.concatenate(self.fresh))]
            self._fresh_count = len(self.fresh[0])

    def forget(self) -> None:
        self.fresh, self._fresh_count = [], 0

    def renew(self, states: Mapping[str, object], group: Mapping[str, Any]) -> None:
        """Give the fresh rows what the optimizer starts with. For Rprop's step size, that is the learning rate."""
        rows = np.concatenate(self.fresh)
        for name, state in states.items():
            if isinstance(state, Tensor) and state.shape[:1] == (self._rows,) and not state.is_sparse:
                if file := self.files.get(state):
                    file.reserve(rows)
                initial = group["lr"] if name == "step_size" else group.get("initial_accumulator_value", 0)
                state.index_fill_(0, torch.from_numpy(rows).to(state.device), initial)
        self.forget()

    def on_disk(self, shape: tuple[int, ...], initial: float, in_use: Iterable[Numbers]) -> Tensor:
        """A new state tensor. Its other rows are filled as they begin."""
        assert self._store
        file = self._store.scratch(shape, torch.float32)
        self.files[state := file.tensor.detach()] = file
        for rows in in_use:
            file.reserve(rows)
            if initial:
                state.index_fill_(0, torch.from_numpy(rows), initial)
        return state

    def copied_to_disk(self, given: Tensor, in_use: Iterable[Numbers]) -> Tensor:
        """Rows of zeros take no room, unless they are in use."""
        state, step = self.on_disk(given.shape, 0, in_use), BLOCK_BYTES // max(1, given[:1].nbytes) + 1
        for start in range(0, len(given), step):
            block = given[start : start + step].detach().cpu()
            rows = block.reshape(len(block), -1).ne(0).any(1).nonzero()[:, 0]
            self.files[state].reserve(rows.numpy() + start)
            state[rows + start] = block[rows].float()
        return state
