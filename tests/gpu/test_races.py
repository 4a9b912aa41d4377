"""The benchmark is seldom near a GPU, so it must not be broken when it is."""

import pytest

from benchmarks import gpu as races
from benchmarks.workloads import Workload


@pytest.mark.parametrize("contest", races.CONTESTS)
def test_each_contest_runs_and_its_sides_agree(device, contest, monkeypatch):
    monkeypatch.setattr("benchmarks.race.TURN_SECONDS", 0)
    workload = Workload("tiny", tables=2, rows=10, width=4, batch=3, bag=2, device=device, rotation=1)
    row = races.report(contest, workload, races.copy_bandwidth(device, 64), turns=2)
    assert row.startswith("| tiny | 3 | ")
    assert ("×" in row) == (contest in ("lookup", "adagrad", "sgd") or (races.has_fbgemm() and contest != "int8"))
