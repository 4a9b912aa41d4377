"""The processes of a `torchrun` job as a crew. Rank 0 leads, and row i of the file is rank `i % size`'s."""

import math
import os
import pickle
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from holdall.app.crew import Crew, Rows, Share
from holdall.app.network import Network
from holdall.data import Progress, TrainingData
from holdall.distributed import plan, shard
from holdall.distributed.team import join, on_rank, own_device
from holdall.errors import InputError
from holdall.nn.shard import Shard, shard_of

T = TypeVar("T")

BEAT_SECONDS = 1.0  # between two signs of life from a leader that works alone; it must be well within the time-out


class Ranks(Crew):
    builds_on = "meta"

    def __init__(self) -> None:
        self._team = team = join(torch.device("cpu"))  # whatever they train on, so that all hear of a missing GPU
        self._rank, self.size, self.leads = team.rank, team.size, team.rank == 0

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

    def deal(self, data: TrainingData | None) -> Share:
        """One share at a time, which bounds both the leader's copies and the others' wait."""
        doing, whole = "dealing the rows", data and Share.whole(data)
        for rank in range(self.size):
            message = bytearray(pickle.dumps(self._share(whole, rank), protocol=5) if whole else b"")
            length = self._team.agree(doing, len(message))
            sent, received = torch.from_numpy(np.frombuffer(message, np.uint8)), np.empty(0, np.uint8)
            if rank == self._rank:
                own = received = np.empty(length, np.uint8)
            sizes = self._only(rank, len(sent)), self._only(0, len(received))
            self._team.exchange(doing, sent, sizes[0], torch.from_numpy(received), sizes[1])()
        share: Share = pickle.loads(own.data)
        return share

    def _share(self, whole: Share, rank: int) -> Share:
        rows = np.arange(rank, len(whole.labels), self.size)
        return replace(whole, examples=whole.examples.take(rows), labels=whole.labels[rows])

    def mine(self, rows: Rows) -> Rows:
        return rows[rows % self.size == self._rank] // self.size  # type: ignore[no-any-return]

    def gather(self, rows: Rows, own: NDArray[Any]) -> NDArray[Any]:
        values = np.empty(len(rows), own.dtype)
        values[np.argsort(rows % self.size, kind="stable")] = np.concatenate(
            self._team.gather_objects("gathering held-out rows", own)
        )
        return values

    def agree(self, own: T) -> T:
        return self._team.agree("agreeing with rank 0", own)

    def place(self, network: Network, device: str, share: Share, batch_rows: int) -> Network:
        rows = max(1, len(share.examples))
        ids = np.diff(share.examples.offsets[::rows]) / rows
        ids_per_bag = self.agree(dict(zip(share.encoding.features, ids.tolist(), strict=False)))
        layout = plan(network.model, batch_size=math.ceil(batch_rows / self.size), ids_per_bag=ids_per_bag)
        shard(network.model, layout, device=(own := own_device(device)))
        for layer in network.model.modules() if own.type != "cpu" else ():
            if isinstance(layer, nn.Linear):  # it drew from the GPU's generator, where one process draws from the CPU's
                layer.load_state_dict(nn.Linear(layer.in_features, layer.out_features).state_dict())
        return network.to(own)

    def collect(self, network: Network) -> Network | None:
        weights, ids = network.weights(), network.ids()
        for name, parameter in network.model.named_parameters():
            if (cut := shard_of(parameter)) and not cut.is_replica:
                weights[name] = self._joined(weights[name], cut)
                if name in ids:
                    ids[name] = self._joined(ids[name], cut)
        return self.lead("putting the model together", lambda _: network.holding(weights, ids), lambda *_: None)

    def _joined(self, own: Tensor, cut: Shard) -> Tensor:
        """Every rank's block of a table, or of its ids, on the leader."""
        doing = "gathering the tables"
        shapes = self._team.gather_objects(doing, own.shape)
        sizes = [math.prod(shape) * self.leads for shape in shapes]
        sent, received = own.cpu().flatten(), torch.empty(sum(sizes), dtype=own.dtype)
        self._team.exchange(doing, sent, self._only(0, len(sent)), received, sizes)()
        if not self.leads:
            return own
        blocks = received.split(sizes)
        return torch.cat([blocks[rank].view(shapes[rank]) for rank in cut.ranks], cut.dimension or 0)

    def _only(self, rank: int, count: int) -> list[int]:
        return [count * (other == rank) for other in range(self.size)]
