"""Load `holdall serve` over loopback, and print its requests a second, latency and memory.

The model is the demo's. Each connection sends its next request as soon as it has the answer to the last.
"""

import argparse
import asyncio
import json
import re
import subprocess
import sys
import tempfile
import time
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import numpy as np
import pyarrow.csv as arrow_csv

from holdall.app.clicks import LABEL, click_log

CASES = [(1, 1), (1, 32), (100, 1), (100, 32)]  # rows a request, connections
WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from holdall.cli import main; main()"


@contextmanager
def serving(model, *options, **popen):
    """A server in a process that cannot import torch, and its port."""
    command = [sys.executable, "-c", WITHOUT_TORCH, "serve", str(model), "--port", "0", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **popen) as process:
        try:
            announced = re.search(r"http://127\.0\.0\.1:(\d+)", process.stdout.readline())
            assert announced, "the server did not start"
            yield process, int(announced[1])
        finally:
            process.terminate()


@asynccontextmanager
async def connected(port):
    """Gives a function that posts a body. An HTTP library would cost more than the server does."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)

    async def post(body):
        writer.write(b"POST /predict HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body))
        head = await reader.readuntil(b"\r\n\r\n")
        return int(head[9:12]), await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))

    try:
        yield post
    finally:
        writer.close()


def resident_megabytes(port):
    """NaN where there is no /proc."""
    with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics") as answer:
        found = re.search(rb"^process_resident_memory_bytes (\S+)", answer.read(), re.MULTILINE)
    return float(found[1] if found else "nan") / 1e6


async def measure(port, bodies, connections, seconds):
    """Requests a second, and each one's latency."""
    latencies, started = [], time.perf_counter()

    async def client():
        async with connected(port) as post:
            while (sent := time.perf_counter()) < started + seconds:
                status, answer = await post(bodies[len(latencies) % len(bodies)])
                assert status == 200, answer
                latencies.append(time.perf_counter() - sent)

    await asyncio.gather(*(client() for _ in range(connections)))
    return len(latencies) / (time.perf_counter() - started), latencies


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=15, help="for each line of the table")
    seconds = parser.parse_args().seconds
    log, _ = click_log(100_000)
    rows = log[:10_000].drop_columns(LABEL).to_pylist()
    with tempfile.TemporaryDirectory() as folder:
        data, model = Path(folder, "clicks.csv"), Path(folder, "model")
        arrow_csv.write_csv(log, data)
        train = [sys.executable, "-m", "holdall", "train", data, "--label", LABEL, "--out", model]
        subprocess.run(train, check=True, stdout=subprocess.DEVNULL)
        print("| Rows a request | Connections | Requests a second | p50, ms | p99, ms | Memory, MB |")
        print("|---|---|---|---|---|---|")
        with serving(model) as (_, port):
            for count, connections in CASES:
                bodies = [json.dumps({"rows": rows[at : at + count]}).encode() for at in range(0, len(rows), count)]
                asyncio.run(measure(port, bodies, connections, seconds / 10))  # to warm up
                rate, latencies = asyncio.run(measure(port, bodies, connections, seconds))
                p50, p99 = 1000 * np.percentile(latencies, [50, 99])
                memory = resident_megabytes(port)
                print(f"| {count} | {connections} | {rate:,.0f} | {p50:.1f} | {p99:.1f} | {memory:.0f} |", flush=True)


if __name__ == "__main__":
    main()
