"""Who trains. This is a process on its own; `ranks.Ranks` is the same for the processes of a `torchrun` job."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from holdall.app.metrics import Labels, base_logit
from holdall.data import Encoding, Examples, Progress, TrainingData

if TYPE_CHECKING:
    from holdall.app.network import Network

T = TypeVar("T")
Rows = NDArray[np.int64]


@dataclass(frozen=True)
class Share:
    """One process's rows, and what it needs to know of the whole file."""

    encoding: Encoding
    distinct: dict[str, int]
    examples: Examples
    labels: Labels
    held_out: NDArray[np.bool_]  # of every row of the file, so that all draw the same batches
    base_logit: float

    @classmethod
    def whole(cls, data: TrainingData) -> Self:
        return cls(data.encoding, data.distinct, data.examples, data.labels, data.held_out, base_logit(data.labels))


class Crew:
    """Its processes all make the same calls, in the same order. What only the leader has is None on the others."""

    size, leads, builds_on = 1, True, "cpu"

    def require_device(self, device: str) -> None:
        if device != "cpu":  # which needs no check, and so no wait for torch to load
            from holdall.nn.devices import require_support

            require_support(device)

    def lead(self, doing: str, work: Callable[[Progress], T], progress: Progress) -> T | None:
        """The leader does the work, however long that takes. If it fails, all do."""
        return work(progress)

    def deal(self, data: TrainingData | None) -> Share:
        assert data
        return Share.whole(data)

    def mine(self, rows: Rows) -> Rows:
        """Of these rows of the file, where this process's are in its share."""
        return rows

    def gather(self, rows: Rows, own: NDArray[Any]) -> NDArray[Any]:
        """A value for each of these rows, from each process's values for `mine(rows)`."""
        return own

    def agree(self, own: T) -> T:
        """The leader's."""
        return own

    def place(self, network: Network, device: str, share: Share, batch_rows: int) -> Network:
        """Ready for training a network that was just built on `builds_on`."""
        return network.to(device)

    def collect(self, network: Network) -> Network | None:
        """All of the network, on the leader's CPU."""
        return network.to("cpu")


ALONE = Crew()


def is_one_of_several() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"


def assemble() -> Crew:
    if not is_one_of_several():
        return ALONE
    from holdall.app.ranks import Ranks

    return Ranks()
