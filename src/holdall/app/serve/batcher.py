"""The queue. A batch is whatever arrived while the last one ran, so a lone request waits for nothing."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from holdall.app.serve.answers import Answer, Fault, Refusal

BATCH_BYTES = 256 << 10  # more would spread a call's fixed cost thinner, and keep the batch's first request waiting


class _Job(NamedTuple):
    body: bytes
    answer: asyncio.Future[Answer]


class Batcher:
    """Used from the event loop alone. `work` runs on a thread of its own, one batch at a time."""

    def __init__(self, work: Callable[[Sequence[bytes]], list[Answer]], max_queue: int) -> None:
        self._work, self._max_queue = work, max_queue
        self._waiting = deque[_Job]()
        self._thread = ThreadPoolExecutor(1, "holdall-scorer")
        self._running: asyncio.Task[None] | None = None

    @property
    def queued(self) -> int:
        return len(self._waiting)

    async def submit(self, body: bytes) -> Answer:
        if self.queued >= self._max_queue:
            raise Refusal(Fault.OVERLOADED, f"the queue is at its limit of {self._max_queue:,}; try again shortly")
        job = _Job(body, asyncio.get_running_loop().create_future())
        self._waiting.append(job)
        if not self._running or self._running.done():
            self._running = asyncio.create_task(self._run())
        return await job.answer

    async def _run(self) -> None:
        while self._waiting:
            jobs = self._take()
            try:
                answers = await asyncio.wrap_future(self._thread.submit(self._work, [job.body for job in jobs]))
            except Exception as error:
                for job in jobs:
                    if not job.answer.cancelled():
                        job.answer.set_exception(error)
                continue
            for job, answer in zip(jobs, answers, strict=True):
                if not job.answer.cancelled():
                    job.answer.set_result(answer)

    def _take(self) -> list[_Job]:
        jobs = [self._waiting.popleft()]
        size = len(jobs[0].body)
        while self._waiting and (size := size + len(self._waiting[0].body)) <= BATCH_BYTES:
            jobs.append(self._waiting.popleft())
        return jobs
