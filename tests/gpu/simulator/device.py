"""A torch device, "simulated", that is as strict as CUDA and keeps its tensors in host memory.

An operator or a kernel runs at once, on CPU aliases of its tensors. What would fail on a GPU fails here: tensors of two
devices in one operator, trust in fresh memory, a wait where none is allowed, a graph that outlives its inputs.
Once installed, this module is `torch.simulated`, and has the part of `torch.cuda` that holdall and its tests use.

torch gives a Python back end one thread for backward passes, so a pass on `simulated:1` needs
`torch.autograd.set_multithreading_enabled(False)`.
"""

import torch

from tests.gpu.simulator.memory import NAME, allocations
from tests.gpu.simulator.stream import (
    CUDAGraph,
    current_device,
    device,
    graph,
    is_current_stream_capturing,
    launches,
    set_sync_debug_mode,
    synchronize,
)

__all__ = [
    "NAME", "CUDAGraph", "allocations", "current_device", "device", "graph", "is_current_stream_capturing", "launches",
    "set_sync_debug_mode", "synchronize",
]  # fmt: skip


def is_available():
    return True


def device_count():
    return 2


def manual_seed_all(seed):
    """Random operators draw on the CPU's generator."""


def get_rng_state(device=None):
    return torch.get_rng_state()


def set_rng_state(state, device=None):
    torch.set_rng_state(state)


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def _is_in_bad_fork():
    return False
