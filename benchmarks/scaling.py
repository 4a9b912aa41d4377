"""How a step's time and memory grow with ten times the batch and ten times the tables, as a Markdown table.

Memory is the rise of the peak resident set over that of the tables and their optimizer state. It needs glibc.
"""

import ctypes
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import holdall
from benchmarks import sides
from benchmarks.race import race, shown
from benchmarks.workloads import Workload

BASE = Workload("base", 26, 100_000, 32, 2048, 5, rotation=4)
WORKLOADS = [BASE, replace(BASE, name="10× the batch", batch=20_480), replace(BASE, name="10× the tables", tables=260)]


def _resident(kind):
    return int(re.search(rf"{kind}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]) / 1000


def _stepper(workload):
    tables, forward = sides.ours(workload)
    optimizer = holdall.optim.RowWiseAdagrad(tables.parameters(), lr=sides.LEARNING_RATE)
    return sides.step(forward, sides.output_gradient(workload), optimizer)


def measure(workload):
    _stepper(replace(workload, tables=1, batch=1))(0)  # compiles
    step = _stepper(workload)
    ctypes.CDLL(None).malloc_trim(0)  # or the step would reuse freed memory unseen
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak
    before = _resident("VmRSS") + workload.tables * workload.rows * 4 / 1e6
    timing = race({"holdall": step}, workload.rotation, turns=15)["holdall"]
    return timing, _resident("VmHWM") - before


def main():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        results = [*pool.map(measure, WORKLOADS)]
    print(f"| Workload | Step | Growth | Memory | Growth |\n{'|---' * 5}|")
    (base_timing, base_memory), *_ = results
    for workload, (timing, memory) in zip(WORKLOADS, results, strict=True):
        time = f"{shown(timing)} | {timing.median / base_timing.median:.1f}×"
        print(f"| {workload.name} | {time} | {memory:.0f} MB | {memory / base_memory:.1f}× |")


if __name__ == "__main__":
    main()
