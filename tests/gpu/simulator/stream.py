"""The one stream: work runs at once or is recorded in a graph, and the host may wait for it."""

import weakref
from contextlib import contextmanager

import numpy as np
import torch

from tests.gpu.simulator.memory import NAME, alias_of, is_pinned, kept_in, over, pinned, register

launches = []  # the name of each kernel that was launched or recorded

_current = 0
_waits_allowed = True
_capture = None  # the graph that is being recorded
_in_flight = {}  # for a pinned storage: its bytes as they were, and as the device has them now


def current_device():
    return _current


@contextmanager
def device(chosen):
    global _current
    before, index = _current, chosen if isinstance(chosen, int) else torch.device(chosen).index
    _current = before if index is None else index
    try:
        yield
    finally:
        _current = before


def synchronize(device=None):
    wait("synchronize")


def set_sync_debug_mode(mode):
    global _waits_allowed
    _waits_allowed = {"default": True, 0: True, "error": False, 2: False}[mode]


def is_current_stream_capturing():
    return _capture is not None


class CUDAGraph:
    """Owns the memory that was allocated while it was recorded, and no other."""

    def __init__(self):
        self.pool, self.work = [], []

    def replay(self):
        for name, references, run in self.work:
            if any(reference() is None for reference in references):
                raise RuntimeError(f"the graph's {name} uses memory that has been freed")
            run()


@contextmanager
def graph(recorded):
    global _capture
    synchronize()
    _capture = recorded
    try:
        with kept_in(recorded.pool):
            yield
    finally:
        _capture = None


def enqueue(name, tensors, run):
    """Launches a kernel: calls `run` with a CPU alias of each tensor, now or whenever the graph is replayed."""
    for tensor in tensors:
        if tensor.device != torch.device(NAME, _current) and not is_pinned(tensor):
            raise ValueError(f"{name} was launched on {NAME}:{_current} with a tensor on {tensor.device}")
    launches.append(name)
    submit(name, tensors, run)


def submit(name, tensors, run):
    """Runs the work, or records it. As on CUDA, a graph does not keep the tensors alive."""
    aliases = [alias_of(tensor) for tensor in tensors]
    references = [weakref.ref(tensor.untyped_storage()) for tensor in tensors]

    def start():
        run(*(_lagging(ref(), alias) for ref, alias in zip(references, aliases, strict=True)))

    if _capture:
        _capture.work.append((name, references, start))
    else:
        start()


def _lagging(storage, alias):
    """The device works on a copy of pinned memory, and the host sees its changes at the next wait."""
    if storage not in pinned:
        return alias
    if storage not in _in_flight:
        _in_flight[storage] = _bytes(storage).clone(), _bytes(storage).clone()
        register(_in_flight[storage][1].untyped_storage())
    return over(_in_flight[storage][1].untyped_storage(), alias)


def wait(cause):
    if _capture:
        raise RuntimeError(f"{cause}: operation not permitted when stream is capturing")
    if not _waits_allowed:
        raise RuntimeError(f"{cause}: called a synchronizing CUDA operation")
    while _in_flight:
        storage, (before, now) = _in_flight.popitem()
        np.copyto(_bytes(storage).numpy(), now.numpy(), where=(now != before).numpy())


def _bytes(storage):
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
