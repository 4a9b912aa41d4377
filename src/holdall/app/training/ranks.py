"""The processes of a `torchrun` job as a crew. Rank 0 leads."""

import math
import os
import pickle
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import TypeVar, cast

import numpy as np
import torch
from torch import nn

from holdall import distributed
from holdall.app.training.crew import Crew
from holdall.app.training.network import Network
from holdall.app.training.plan import BATCH_ROWS, Plan
from holdall.data.source import Progress
from holdall.distributed.team import join, on_rank, own_device
from holdall.errors import InputError

T = TypeVar("T")

BEAT_SECONDS = 1.0  # between two signs of life from a leader that works alone; it must be well within the time-out


class Ranks(Crew):
    builds_on = "meta"

    def __init__(self) -> None:
        self._team = team = join(torch.device("cpu"))  # whatever they train on, so that all hear of a missing GPU
        self.rank, self.size = team.rank, team.size

    def require_device(self, device: str) -> None:
        with self._team.together("checking the device"):
            if own_device(device).type != "cpu" and ":" in device and os.environ.get("LOCAL_WORLD_SIZE") != "1":
                raise InputError(f"processes cannot share {device}: leave the number out, and each takes its own GPU")

    def lead(self, doing: str, work: Callable[[Progress], T], progress: Progress) -> T | None:
        ended = Future[Exception | None]()
        if not self.leads:
            if error := self._beat(doing, ended):
                raise error
            return None

        def watchful(task: str, done: float) -> None:
            if beating.done():
                beating.result()  # a rank is lost
            progress(task, done)

        with ThreadPoolExecutor(1, "holdall-heartbeat") as thread:
            beating = thread.submit(self._beat, doing, ended)
            try:
                result = work(watchful)
            except BaseException as failure:
                ended.set_result(on_rank(0, failure))
                raise
            ended.set_result(None)
        beating.result()
        return result

    def _beat(self, doing: str, ended: Future[Exception | None]) -> Exception | None:
        """Until the leader's work has `ended`, with the error that this gives or with none."""
        while True:
            news = [each.result() for each in wait([ended], BEAT_SECONDS).done] if self.leads else []
            if news := self._team.agree(doing, news):
                return news[0]

    def agree(self, own: T | None) -> T:
        return cast(T, self._team.agree("agreeing with rank 0", own))

    def greatest(self, own: int) -> int:
        return int(self._team.gather("asking whether to stop", torch.tensor(own, dtype=torch.int64)).max())

    def deal(self, doing: str, share: Callable[[int], T]) -> T:
        """One share at a time, which bounds both the leader's copies and the others' wait."""
        sent = [self._send(doing, 0, rank, partial(share, rank)) for rank in range(1, self.size)]
        return share(0) if self.leads else cast(T, sent[self.rank - 1])

    def gather(self, doing: str, own: T) -> list[T]:
        sent = [self._send(doing, rank, 0, lambda: own) for rank in range(1, self.size)]
        return [own, *cast(list[T], sent)] if self.leads else []

    def place(self, network: Network, device: str, plan: Plan) -> Network:
        rows = math.ceil(BATCH_ROWS / self.size)
        layout = distributed.plan(network.model, batch_size=rows, ids_per_bag=plan.ids_per_bag)
        distributed.shard(network.model, layout, device=(own := own_device(device)))
        for layer in network.model.modules() if own.type != "cpu" else ():
            if isinstance(layer, nn.Linear):  # it drew from the GPU's generator, where one process draws from the CPU's
                layer.load_state_dict(nn.Linear(layer.in_features, layer.out_features).state_dict())
        return network.to(own)

    def _send(self, doing: str, source: int, target: int, make: Callable[[], T]) -> T | None:
        """All take part, and the target gets what the source makes."""
        message = bytearray(pickle.dumps(make(), protocol=5) if self.rank == source else b"")
        length = int(self._team.gather(doing, torch.tensor(len(message))).max())
        sent, received = (
            torch.from_numpy(np.frombuffer(message, np.uint8)),
            np.empty(length * (self.rank == target), np.uint8),
        )
        sizes = self._only(target, len(sent)), self._only(source, len(received))
        self._team.exchange(doing, sent, sizes[0], torch.from_numpy(received), sizes[1])()
        return pickle.loads(received.data) if self.rank == target else None

    def _only(self, rank: int, count: int) -> list[int]:
        return [count * (other == rank) for other in range(self.size)]
