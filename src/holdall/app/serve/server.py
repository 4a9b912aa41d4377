"""The process: its socket, its signals, and uvicorn."""

import gc
import os
import signal
import socket
import sys
from collections.abc import Callable
from ipaddress import ip_address
from pathlib import Path
from typing import NamedTuple

import prometheus_client
import uvicorn

from holdall.app.serve.connection import Connection
from holdall.app.serve.limits import Limits
from holdall.app.serve.routes import application
from holdall.app.serve.watcher import Watcher
from holdall.errors import InputError

# While a new model compiles, a request waits this long each time that it needs the GIL back, which is often.
SWITCH_SECONDS = 0.0002


class Ready(NamedTuple):
    url: str
    digest: str
    loopback: bool


def serve(path: Path, *, host: str, port: int, limits: Limits, on_ready: Callable[[Ready], None]) -> None:
    """Takes over the process, and returns once SIGTERM or Ctrl-C has drained it."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a load cut short removes its copy
    sys.setswitchinterval(SWITCH_SECONDS)
    prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
    gc.freeze()  # a full collection stops every thread, and need not walk through the modules
    with listen(host, port) as listener:
        watcher = Watcher(path)
        server = new_server(watcher, limits)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, server.handle_exit)  # uvicorn raises the signal again once it has drained
        address, port = listener.getsockname()[:2]
        url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        on_ready(Ready(url, watcher.model.digest, ip_address(address).is_loopback))
        with watcher.watching():
            server.run([listener])


def listen(host: str, port: int) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)  # most clients try IPv4
        bound = socket.create_server(address[:2], family=family)
    except (OSError, UnicodeError) as error:
        code = getattr(error, "errno", None)
        cause = os.strerror(code) if code and not isinstance(error, socket.gaierror) else error
        raise InputError(f"cannot listen on {host} port {port}: {cause}; choose another --host or --port") from None
    # asyncio turns off Nagle's algorithm only if the protocol is named. With it on, an answer waits 40 ms.
    return socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP, bound.detach())


def new_server(watcher: Watcher, limits: Limits) -> uvicorn.Server:
    config = uvicorn.Config(
        application(watcher, limits),
        http=Connection,
        loop="asyncio",
        ws="none",
        lifespan="off",
        workers=1,
        log_config=None,
        log_level="error",  # or any client could fill the log
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=limits.idle_seconds,
        timeout_graceful_shutdown=limits.drain_seconds,
    )
    return uvicorn.Server(config)
