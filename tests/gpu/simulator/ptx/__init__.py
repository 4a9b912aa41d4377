"""Runs compiled kernels on host memory, with each thread a lane of NumPy's arrays.

It sees what Triton's interpreter cannot: the effect of hints, layouts and barriers. It does not model timing, races on
shared memory or within a warp, or blocks that wait for one another. Approximate instructions give the correctly rounded
result, and a product and a sum that ptxas would be free to fuse are rounded apart.
"""

import math

import numpy as np

from .machine import Machine
from .memory import GlobalMemory
from .parsing import Fault, parse

__all__ = ["Fault", "run"]

LANES = 8192  # threads that run at once: more spread Python's cost further, but each register takes 8 bytes a lane


def run(compiled, grid, arguments, memory=None):
    """Runs a launch, or raises `Fault`. `memory` lists the (start, stop) of each allocation that it may touch."""
    program, threads = parse(compiled.ptx), 32 * compiled.num_warps
    heap = GlobalMemory(memory)
    blocks, step = np.arange(math.prod(grid)), LANES // threads
    with np.errstate(all="ignore"):
        for first in range(0, len(blocks), step):
            machine = Machine(program, heap, blocks[first : first + step], threads, compiled.shared)
            machine.prepare(grid, arguments)
            machine.run()
    heap.check_races()
