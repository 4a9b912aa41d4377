"""The routes."""

import json
import time
from collections.abc import Mapping, Sequence

from prometheus_client.exposition import choose_encoder
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from holdall.app.serve.answers import Answer, Fault, Refusal, clipped
from holdall.app.serve.batcher import Batcher
from holdall.app.serve.bodies import Bodies
from holdall.app.serve.limits import Limits
from holdall.app.serve.metrics import Metrics
from holdall.app.serve.openapi import describe
from holdall.app.serve.scoring import answer_all
from holdall.app.serve.watcher import Watcher

_GONE = 499  # as nginx counts a client that left; it is never sent
_HEADERS = {408: {"connection": "close"}, 503: {"retry-after": "1"}}


def application(watcher: Watcher, limits: Limits) -> Starlette:
    service = _Service(watcher, limits)
    routes = [
        Route("/predict", service.predict, methods=["POST"]),
        Route("/health", service.health),
        Route("/metrics", service.metrics),
        Route("/openapi.json", service.openapi),
    ]
    app = Starlette(routes=routes, exception_handlers={HTTPException: _no_route, Exception: _bug})
    app.router.redirect_slashes = False  # many clients would not send the body again
    return app


class _Service:
    def __init__(self, watcher: Watcher, limits: Limits) -> None:
        self._watcher, self._limits, self._metrics = watcher, limits, Metrics(watcher)
        self._bodies, self._batcher = Bodies(limits), Batcher(self._answer_batch, limits.queue)
        self._metrics.queued.set_function(lambda: self._batcher.queued)
        self._metrics.held.set_function(lambda: self._bodies.held)

    async def predict(self, request: Request) -> Response:
        started = time.perf_counter()
        try:
            async with self._bodies.holding(request) as body:
                answer = await self._batcher.submit(body)
        except Refusal as refusal:
            answer = refusal.answer
        except ClientDisconnect:
            answer = Answer(_GONE, b"")
        self._metrics.requests.labels(answer.status).inc()
        self._metrics.seconds.observe(time.perf_counter() - started)
        return _respond(answer, _HEADERS.get(answer.status))

    async def health(self, _: Request) -> Response:
        return _json({"status": "ok", "model": self._watcher.model.digest, "refused": self._watcher.refused})

    async def metrics(self, request: Request) -> Response:
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(self._metrics.registry), media_type=content_type)

    async def openapi(self, _: Request) -> Response:
        model = self._watcher.model
        return _json(describe(model.kinds, model.digest, self._limits))

    def _answer_batch(self, bodies: Sequence[bytes]) -> list[Answer]:
        self._metrics.batch.observe(len(bodies))
        return answer_all(self._watcher.model, bodies, self._limits.rows, self._metrics)


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    asked = clipped(f"{request.method} {request.scope['path']}")
    message = f"there is no {asked}; there are POST /predict, and GET /health, /metrics and /openapi.json"
    fault = Fault.BAD_METHOD if error.status_code == 405 else Fault.NOT_FOUND
    return _respond(Refusal(fault, message).answer, error.headers)


async def _bug(request: Request, error: Exception) -> Response:
    return _respond(Refusal.of_bug().answer)  # Starlette raises the error again, and uvicorn logs it


def _json(document: object) -> Response:
    return _respond(Answer(200, json.dumps(document).encode()))


def _respond(answer: Answer, headers: Mapping[str, str] | None = None) -> Response:
    return Response(answer.body, answer.status, headers, "application/json")
