"""How threads share the steps of a graph inside one launch.

Every thread goes through every step, and takes its tasks by ticket from one counter. A *stage* is some steps that
do not depend on each other, and a task starts once all the tasks of the earlier stages have finished. Nothing waits
for a thread, only for work: any number of threads may turn up, at any time.
"""

import ctypes
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from holdall.codegen import AddressOf, ArrayOf, Builder, Job, Number, Operand, Pointer, Record, Value, i64, routine

# The cycles that make a task. Smaller tasks leave less to wait for at the end of a stage, and cost more tickets.
TASK_CYCLES = 6_000
STAGE_CYCLES = 4_000  # what it costs to finish a stage together, and to fetch its results from the other cores
SPINS = 2**10  # before a waiting thread offers its core, which the thread that it waits for may need

_YIELD = ctypes.CDLL("kernel32").SwitchToThread if sys.platform == "win32" else ctypes.CDLL(None).sched_yield
IDLE = ctypes.cast(_YIELD, ctypes.c_void_p).value


class Run(Job):
    sizes = AddressOf(i64)  # the value of each symbol
    arguments = AddressOf(i64)  # the address of each input, and then of each output
    constants = AddressOf(i64)
    arena = AddressOf()
    threads = Number(i64)  # at least 1, and no fewer than turn up
    idle = AddressOf()  # a function that yields the core, or null
    observer = AddressOf()  # a function that hears the number of each step as it starts, or null
    finished = Number(i64)
    faults = Number(i64)
    step = Number(i64)  # this and the next four describe the first fault
    part = Number(i64)
    position = Number(i64)
    value = Number(i64)
    limit = Number(i64)


class Worker(Record):
    """One thread's place in the run."""

    runs = ArrayOf(Run)
    threads = Number(i64)  # this and the next are copies, out of the cache lines that all the threads write to
    observer = AddressOf()
    scratch = AddressOf()  # its own, aligned to a cache line, and not kept from one step to the next
    step = Number(i64)
    ticket = Number(i64)  # the next task that it will run
    passed = Number(i64)  # how many tasks the steps so far stand for
    gate = Number(i64)  # how many tasks the earlier stages stand for

    @property
    def run(self) -> Run:
        return self.runs[0]

    def take_ticket(self) -> None:
        self.ticket = self.run.address_of("next_task").fetch_add(1)

    @contextmanager
    def share(self, count: Operand, cycles: Operand) -> Iterator[tuple[Value, Value]]:
        """Loop over the ranges that fall to this thread, of `count` units of about so many cycles each.

        Each round deals half of what is left, and the last round all of it: few tasks, and yet an even finish.
        """
        k = self.k
        units = k.coerce(count, i64)
        tasks = (units * cycles // TASK_CYCLES).minimum(units).maximum(1)
        hands = self.threads.minimum(tasks)
        rounds = (hands > 1).where((tasks // hands).bit_length(), 1)
        first_ticket = self.passed
        self.passed = first_ticket + hands * rounds
        with k.while_(lambda: self.ticket < self.passed, step=lambda: _finish_task(k, self)):
            _wait_at_gate(k, self)
            round, hand = (self.ticket - first_ticket) // hands, (self.ticket - first_ticket) % hands
            left = units >> round
            dealt = (round + 1 < rounds).where(left - (left >> 1), left)
            yield units - left + dealt * hand // hands, units - left + dealt * (hand + 1) // hands

    @contextmanager
    def each(self, count: Operand, cycles: Operand) -> Iterator[Value]:
        with self.share(count, cycles) as (first, last), self.k.loop(first, last) as unit:
            yield unit

    def fail(self, part: Operand = 0, position: Operand = 0, value: Operand = 0, limit: Operand = 0) -> None:
        """Note a fault. The run goes on to its end, since every kernel is safe whatever its data."""
        _fail(self.k, self, *(self.k.coerce(number, i64) for number in (part, position, value, limit)))


def join(k: Builder, run: Run, scratch_of: Callable[[Value], Pointer]) -> Worker:
    """This thread, with its first ticket, and the scratch for its number."""
    worker = k.local(Worker)
    worker.runs = run.onward()
    worker.assign(threads=run.threads, observer=run.observer, passed=0, gate=0, scratch=scratch_of(run.worker()))
    worker.take_ticket()
    return worker


@routine
def begin_step(k: Builder, worker: Worker, number: Value, opens_stage: bool) -> None:
    worker.step = number
    if opens_stage:
        worker.gate = worker.passed
    with k.when(~worker.observer.is_null(), rarely=True):
        k.call(worker.observer, number)


@routine
def _wait_at_gate(k: Builder, worker: Worker) -> None:
    run, spins = worker.run, k.variable(0)
    with k.while_(lambda: run.address_of("finished").acquire() < worker.gate):
        spins += 1
        k.pause()
        with k.when((spins > SPINS) & ~run.idle.is_null(), rarely=True):
            k.call(run.idle)


@routine
def _finish_task(k: Builder, worker: Worker) -> None:
    worker.run.address_of("finished").fetch_add(1, release=True)
    worker.take_ticket()


@routine
def _fail(k: Builder, worker: Worker, part: Value, position: Value, value: Value, limit: Value) -> None:
    with k.when(worker.run.address_of("faults").fetch_add(1) == 0):
        worker.run.assign(step=worker.step, part=part, position=position, value=value, limit=limit)
