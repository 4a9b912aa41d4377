"""A Triton driver for a machine with no GPU. Kernels go through the whole compiler, and launches go to a callback.

For example:

    gpu = install(capability=80)
    kernel[grid](x, y, n)
    assert "ld.global.v4" in gpu.kernels[-1].ptx
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.cache import get_cache_manager

SHARED_BYTES = {80: 163 * 1024, 90: 227 * 1024}  # the most that a block can have, by compute capability
LARGEST_GRID = (2**31 - 1, 65535, 65535)


@dataclass(frozen=True, eq=False)
class Compiled:
    """What the compiler made of one specialisation of a kernel."""

    name: str
    capability: int
    num_warps: int
    shared: int  # bytes a block
    signature: dict = field(repr=False)  # Triton's type for each parameter, "constexpr" where it was compiled in
    ttgir: str = field(repr=False)
    ptx: str = field(repr=False)
    cubin: bytes = field(repr=False)


@dataclass
class Driver:
    """Has the methods that Triton calls on a driver and on its `utils`. A test may assign to any field."""

    capability: int
    launch: Callable | None  # launch(compiled, (x, y, z), arguments)
    kernels: list[Compiled] = field(default_factory=list)  # each joins at its first launch in this process

    @property
    def utils(self):
        return self

    def get_current_device(self):
        return self.capability  # Triton caches kernels by device, so each capability poses as a device

    def get_current_stream(self, device=None):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_device_properties(self, device):
        return {"max_shared_mem": SHARED_BYTES[device]}

    def load_binary(self, name, cubin, shared, device):
        return name, name, 0, 0, 1024  # module, function, registers, spills, most threads in a block

    def unload_module(self, module):
        pass

    def launcher_cls(self, source, metadata):
        cache = get_cache_manager(metadata.hash)
        ttgir, ptx, cubin = (
            Path(cache.get_file(f"{source.name}.{stage}")).read_bytes() for stage in ("ttgir", "ptx", "cubin")
        )
        facts = metadata.name, metadata.target.arch, metadata.num_warps, metadata.shared, source.signature
        compiled = Compiled(*facts, ttgir.decode(), ptx.decode(), cubin)
        self.kernels.append(compiled)

        def launcher(x, y, z, stream, function, packed_metadata, launch_metadata, enter_hook, exit_hook, *values):
            grid = tuple(map(operator.index, (x, y, z)))
            if not all(0 <= size <= most for size, most in zip(grid, LARGEST_GRID, strict=True)):
                raise ValueError(f"{compiled.name}: the grid {grid} is not within {LARGEST_GRID}")
            arguments = list(_parameters(compiled.name, tuple(compiled.signature.values()), values))
            if self.launch and all(grid):
                self.launch(compiled, grid, arguments)

        return launcher


def install(capability=90, launch=None) -> Driver:
    """Makes the stand-in Triton's active driver. There is one only, since Triton's cached kernels refer to it."""
    DRIVER.capability, DRIVER.launch = capability, launch
    triton.runtime.driver.set_active(DRIVER)
    return DRIVER


def _parameters(kernel, kind, value):
    """Yields what the PTX receives of an argument: tuples are flattened, and constants left out."""
    if isinstance(kind, tuple):
        if len(kind) != len(value):
            raise TypeError(f"{kernel} takes {len(kind)} values, constants included, and was given {len(value)}")
        for pair in zip(kind, value, strict=True):
            yield from _parameters(kernel, *pair)
    elif kind.startswith("*"):
        if not (value is None or isinstance(value, int) or hasattr(value, "data_ptr")):
            raise TypeError(f"{kernel}: {value!r} is neither a tensor nor an address")
        yield 0 if value is None else value
    elif kind.startswith(("i", "u")):
        bits = int(kind[1:])
        least = -(2 ** (bits - 1)) if kind.startswith("i") and bits > 1 else 0
        if not least <= operator.index(value) < least + 2**bits:
            raise OverflowError(f"{kernel}: {value} does not fit a parameter of type {kind}")
        yield int(value)
    elif kind != "constexpr":
        yield float(value)


DRIVER = Driver(90, None)
