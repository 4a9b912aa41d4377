"""A graph that can be called."""

import ctypes
import os
import sys
import time
from collections import Counter, deque
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from holdall.codegen import Compiled, launch_cycles, replace_leaves
from holdall.errors import InputError
from holdall.graph.arguments import Arrays, indices_in
from holdall.graph.ir import Fault, Graph, Node, require
from holdall.graph.layout import Layout
from holdall.graph.lowering import Lowering
from holdall.graph.program import Program, run_graph
from holdall.graph.signature import Fixed, Signature
from holdall.graph.sizes import Polynomial, evaluate
from holdall.graph.sizing import Sizing
from holdall.kernels.cpu.inference.team import Run

_MOST_PLANS = 1024
_LARGE_ARENA = 2**26  # bytes: past this, an arena is kept only for as long as the calls need much of it
_YIELD = ctypes.CDLL("kernel32").SwitchToThread if sys.platform == "win32" else ctypes.CDLL(None).sched_yield
_IDLE = ctypes.cast(_YIELD, ctypes.c_void_p).value

_running = deque[None]()  # one item for each call in flight, in any model
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_running.clear)


class _Plan(NamedTuple):
    """What follows from the sizes of a call."""

    sizes: Any  # as the native code reads them
    shapes: list[tuple[int, ...]]  # of the outputs
    temporary_bytes: int
    cycles: int


class Model:
    """Call it like the model that it was compiled from, from any number of threads.

    Each call is one entry into native code, with the GIL released.
    """

    _arrays = Arrays()

    def __init__(self, graph: Graph, signature: Signature, threads: int | None = None) -> None:
        graph.verify()
        require(sorted(indices_in(signature.parameters)) == [*range(len(graph.inputs))], "each input needs one place")
        require({*indices_in(signature.result)} <= {*range(len(graph.outputs))}, "its result has no such output")
        self._graph, self._signature, self._threads = graph, signature, threads or _cores()
        self._sizing, lowered = Sizing(graph, signature), Lowering(graph)
        self._program, self._work = Program.of(lowered, self._sizing.symbols), lowered.work
        replace_leaves(self._program.steps, (Layout, Polynomial), self._require_known)
        self._step_nodes = [node for _, node in lowered.steps]
        self._constants = _numbers([array.ctypes.data for array in lowered.constants])  # the graph keeps them alive
        self._inputs = [(tensor.op.name, tensor.dtype) for tensor in graph.inputs]  # type: ignore[attr-defined]
        self._plans: dict[object, _Plan] = {}
        self._arenas = deque[tuple[Any, int]]()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._arrays.rebuild(self._signature.result, self._run(self._flatten(args, kwargs)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a folder for `holdall.load`. If this fails or is killed, `path` holds what it did before."""
        from holdall.graph.stored import save

        save(self._graph, self._signature, Path(path))

    def __str__(self) -> str:
        return str(self._graph)

    def __reduce__(self) -> Any:
        raise InputError("a compiled model cannot be pickled or copied: share it, or use `save` and `holdall.load`")

    @cached_property
    def _native(self) -> Compiled:
        return run_graph.compiled(self._program)

    def _thread_count(self) -> int:
        return self._threads

    def _flatten(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        parameters = self._signature.parameters.forms
        if kwargs or len(args) != len(parameters):
            rest = dict(parameters[len(args) :])
            given = {name: form.value for name, form in rest.items() if isinstance(form, Fixed)} | kwargs
            if len(args) > len(parameters) or given.keys() != rest.keys():
                names = ", ".join(name for name, _ in parameters)
                raise InputError(f"the model takes ({names}), not {len(args)} arguments and the keywords {[*kwargs]}")
            args = [*args, *(given[name] for name in rest)]
        inputs = [None] * len(self._inputs)
        for (name, form), value in zip(parameters, args, strict=True):
            self._arrays.flatten(form, value, name, inputs)
        return inputs

    def _run(self, inputs: Sequence[Any], observer: int | None = None) -> list[Any]:
        arrays, addresses, outputs = [], [], []
        for value, (name, dtype) in zip(inputs, self._inputs, strict=True):
            array, address = self._arrays.take(value, name, dtype)
            arrays.append(array)
            addresses.append(address)
        shapes = tuple([array.shape for array in arrays])
        plan = self._plans.get(shapes) or self._plan(shapes, arrays)
        for shape, tensor in zip(plan.shapes, self._graph.outputs, strict=True):
            array, address = self._arrays.empty(shape, tensor.dtype)
            outputs.append(array)
            addresses.append(address)

        # Calls that overlap keep the cores busy as it is, and each stays on its own thread.
        alone = not _running and not observer
        threads = self._thread_count() if alone and plan.cycles > 3 * launch_cycles() else 1
        arguments, arena = (
            _numbers(addresses),
            self._arena(plan.temporary_bytes + threads * self._program.scratch_bytes),
        )
        places = map(ctypes.addressof, (plan.sizes, arguments, self._constants))
        run = Run.new(0, 0, *places, arena[1], threads, _IDLE, observer or 0)
        _running.append(None)
        try:
            self._native.launch(run, threads)
        finally:
            _running.pop()
        self._arenas.append(arena)
        if run.faults:
            raise self._step_nodes[run.step].op.explain(Fault(run.part, run.position, run.value, run.limit))
        return outputs

    def _plan(self, shapes: Sequence[Sequence[int]], arrays: Sequence[Any]) -> _Plan:
        sizes = self._sizing.solve(shapes, lambda number, position: int(arrays[number][position]))
        outputs = [tuple([evaluate(size, sizes) for size in tensor.shape]) for tensor in self._graph.outputs]
        plan = _Plan(
            _numbers([*sizes.values()]), outputs, self._program.arena_bytes(sizes, 0), evaluate(self._work, sizes) // 16
        )
        if not self._sizing.reads_data:
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            self._plans[shapes] = plan
        return plan

    def _arena(self, size: int) -> tuple[Any, int]:
        """Memory and its address, for one call at a time."""
        try:
            arena = self._arenas.pop()
            if size <= len(arena[0]) <= max(4 * size, _LARGE_ARENA):
                return arena
        except IndexError:
            pass
        memory = np.empty(size + size // 8, np.uint8)
        return memory, memory.ctypes.data

    def _seconds_by_node(self, inputs: Sequence[Any]) -> Counter[Node]:
        """Of one call, on one thread. Each step's time includes a microsecond or so of the clock's own."""
        starts: list[float] = []
        observer = ctypes.CFUNCTYPE(None, ctypes.c_int64)(lambda _: starts.append(time.perf_counter()))
        self._run(inputs, ctypes.cast(observer, ctypes.c_void_p).value)
        seconds = Counter[Node]()
        for node, start, stop in zip(self._step_nodes, starts, starts[1:], strict=False):
            seconds[node] += stop - start  # type: ignore[assignment]
        return seconds

    def _require_known(self, leaf: Layout | Polynomial) -> None:
        self._sizing.require_known(leaf.offset if isinstance(leaf, Layout) else leaf)


def _numbers(values: Sequence[int]) -> Any:
    return (ctypes.c_int64 * len(values))(*values)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
