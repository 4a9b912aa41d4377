"""What uvicorn leaves undone for a connection: a deadline for headers, and JSON for a request that is not HTTP."""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol

from holdall.app.serve.answers import Fault, Refusal


class Connection(H11Protocol):
    """uvicorn's own timer starts only after an answer, and stops at the first byte that follows."""

    _deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._restart_clock()

    def on_response_complete(self) -> None:
        self._restart_clock()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._deadline:
            self._deadline.cancel()
        super().connection_lost(exc)

    def send_400_response(self, msg: str) -> None:
        if self.conn.our_state.__name__ in {"IDLE", "SEND_RESPONSE"}:  # or this request has had its answer
            body = Refusal(Fault.BAD_HTTP, "the request is not valid HTTP/1, or its headers are too long").answer.body
            head = b"HTTP/1.1 400 Bad Request\r\ncontent-type: application/json\r\nconnection: close\r\n"
            self.transport.write(b"%bcontent-length: %d\r\n\r\n%b" % (head, len(body), body))
        if self.cycle:
            self.cycle.disconnected = True  # so that its route writes nothing after this
        self.transport.close()

    def _restart_clock(self) -> None:
        if self._deadline:
            self._deadline.cancel()
        self._deadline = self.loop.call_later(self.timeout_keep_alive, self._expire)

    def _expire(self) -> None:
        if self.cycle and not self.cycle.response_complete and not self.flow.write_paused:
            self._restart_clock()  # the route is at work, and has a deadline of its own for the body
        else:
            self.transport.abort()  # closing would wait for a client that does not read
