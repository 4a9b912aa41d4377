"""Reading request bodies, within limits on each one's size and time and on the size of them all."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager

from starlette.requests import Request

from holdall.app.serve.answers import Fault, Refusal
from holdall.app.serve.limits import Limits


class Bodies:
    """Counts bytes as they arrive, not as they are announced, so a client that stalls holds only what it has sent."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self.held = 0

    @asynccontextmanager
    async def holding(self, request: Request) -> AsyncIterator[bytes]:
        self._require_small(int(request.headers.get("content-length", 0)))
        arrived, size = bytearray(), 0
        try:
            try:
                async with asyncio.timeout(self._limits.body_seconds), aclosing(request.stream()) as chunks:
                    async for chunk in chunks:
                        self._require_small(size + len(chunk))
                        self._reserve(len(chunk))
                        size += len(chunk)
                        arrived += chunk
            except TimeoutError:
                message = f"only {size:,} bytes of the body came in {self._limits.body_seconds:g} s"
                raise Refusal(Fault.TOO_SLOW, message) from None
            body = bytes(arrived)
            arrived.clear()
            yield body
        finally:
            arrived.clear()  # a refusal's traceback keeps this frame until the collector runs
            self.held -= size

    def _require_small(self, size: int) -> None:
        if size > (limit := self._limits.body_bytes):
            message = f"the body has more than {limit:,} bytes; split it, or raise --max-body-bytes"
            raise Refusal(Fault.BODY_TOO_LARGE, message)

    def _reserve(self, size: int) -> None:
        if self.held + size > (limit := self._limits.held_bytes):
            raise Refusal(Fault.OVERLOADED, f"requests under way hold the limit of {limit:,} bytes; try again shortly")
        self.held += size
