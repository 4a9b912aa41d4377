"""Race holdall against its peers, and print a Markdown table for each contest."""

import argparse
import gc
import statistics
from collections import defaultdict

import torch

from benchmarks.contests import CONTESTS
from benchmarks.race import race, shown
from benchmarks.workloads import ROTATION, WORKLOADS
from holdall.codegen import Target


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--contests", nargs="+", choices=[contest.name for contest in CONTESTS])
    parser.add_argument("--workloads", nargs="+", choices=[workload.name for workload in WORKLOADS])
    parser.add_argument("--threads", nargs="+", type=int, default=sorted({1, torch.get_num_threads()}))
    parser.add_argument("--turns", type=int, default=15)
    arguments = parser.parse_args()

    print(f"{Target.host().cpu}, {Target.host().lanes} lanes, torch {torch.__version__}")
    for contest in _chosen(CONTESTS, arguments.contests):
        print(f"\n### {contest.name}\n\n| Workload | Threads | holdall | GB/s | Peers | Ratio |\n{'|---' * 6}|")
        ratios = defaultdict(list)
        for workload in _chosen(WORKLOADS, arguments.workloads):
            if workload.large or not contest.is_step:
                _race(contest, contest.fitted(workload), arguments, ratios)
                gc.collect()  # the next workload needs the memory
        for threads, values in ratios.items():
            print(f"| geometric mean of the large | {threads} | | | | **{statistics.geometric_mean(values):.2f}×** |")


def _race(contest, workload, arguments, ratios):
    sides = contest.sides(workload)
    traffic = (workload.step_bytes if contest.is_step else workload.lookup_bytes)(contest.element_size)
    for threads in arguments.threads:
        torch.set_num_threads(threads)
        with torch.set_grad_enabled(contest.is_step):
            timings = race(sides, ROTATION, arguments.turns)
        ours, peers = timings.pop("holdall"), {}
        ratio = min(map(ours.speedup_over, timings.values()))
        for name, timing in sorted(timings.items(), key=lambda item: item[1].median):
            peers.setdefault(name.partition("/")[0], timing)  # each peer's best variant, the fastest peer first
        if workload.large:
            ratios[threads].append(ratio)
        others = "; ".join(f"{name} {shown(timing)}" for name, timing in peers.items())
        speed = traffic / ours.median / 1e9
        print(f"| {workload.name} | {threads} | {shown(ours)} | {speed:.1f} | {others} | {ratio:.2f}× |", flush=True)


def _chosen(items, names):
    return [item for item in items if not names or item.name in names]


if __name__ == "__main__":
    main()
