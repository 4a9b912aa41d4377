"""The benchmark is seldom near a GPU, so it must not be broken when it is."""

import subprocess

import pytest

from benchmarks import gpu as races
from benchmarks.workloads import Workload


@pytest.mark.parametrize("contest", races.CONTESTS)
def test_each_contest_runs_and_its_sides_agree(device, contest, monkeypatch):
    monkeypatch.setattr("benchmarks.race.TURN_SECONDS", 0)
    workload = Workload("tiny", tables=2, rows=10, width=4, batch=3, bag=2, device=device, rotation=1)
    row = races.report(contest, workload, races.copy_bandwidth(device, 64), turns=2)
    assert row.startswith("| tiny | 3 | ")
    assert row.split(" | ")[3].split()[1] in ("µs", "ms")  # the host's part
    assert ("×" in row) == (contest in ("lookup", "adagrad", "sgd") or (races.has_fbgemm() and contest != "int8"))


def test_a_race_that_fails_is_reported_and_not_raised(device, monkeypatch, capsys):
    monkeypatch.setitem(races.CONTESTS, "lookup", (lambda _: 1 / 0, False, 4))
    assert not races.attempt("lookup", Workload("tiny", 2, 10, 4, 3, 2, device=device), 1.0)
    assert "ZeroDivisionError" in capsys.readouterr().out


def test_tests_that_run_out_of_time_show_their_output(monkeypatch, capsys):
    def run(command, **_):
        raise subprocess.TimeoutExpired(command, 1, b"..F")

    monkeypatch.setattr(subprocess, "run", run)
    assert not races.run_tests("cuda", deadline=0)
    printed = capsys.readouterr().out
    assert "test_faults.py: not finished in time\n..F" in printed
    assert "test_emulator.py" not in printed
