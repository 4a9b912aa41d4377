"""A table's memory: allocating it, filling it, and handing it to a kernel."""

import ctypes
import math
import mmap
import sys
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.types import Device

from holdall.codegen import i32, i64, share_openmp
from holdall.errors import InputError
from holdall.kernels import noise
from holdall.kernels.cpu import buffers
from holdall.kernels.cpu.initialize import TASK_ELEMENTS, Fill, fill_uniform
from holdall.kernels.rows import BF16, FP16, FP32

CPU = torch.device("cpu")
ROW_FORMATS = {torch.float32: FP32, torch.float16: FP16, torch.bfloat16: BF16}
INDEX_TYPES = {torch.int32: i32, torch.int64: i64}

_EMPTY = {dtype: torch.empty(0, dtype=dtype, device=CPU) for dtype in (*ROW_FORMATS, *INDEX_TYPES)}
_HUGE_PAGE = 2 * 2**20

share_openmp(torch._C.__file__)


def allocate(shape: Sequence[int], dtype: torch.dtype, device: Device) -> Tensor:
    """An empty tensor for random access. Linux is asked for huge pages, which spare most of the TLB misses."""
    tensor = torch.empty(shape, dtype=dtype, device=device)
    if sys.platform == "linux" and type(tensor) is Tensor and tensor.is_cpu and tensor.nbytes >= 2 * _HUGE_PAGE:
        slack = -tensor.data_ptr() % mmap.PAGESIZE
        start, size = ctypes.c_void_p(tensor.data_ptr() + slack), ctypes.c_size_t(tensor.nbytes - slack)
        ctypes.CDLL(None).madvise(start, size, mmap.MADV_HUGEPAGE)  # only advice: a refusal changes nothing
    return tensor


def batch_buffer(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """An empty CPU tensor that lives for about a step. A large one is recycled memory, and cannot be resized."""
    size = math.prod(shape) * dtype.itemsize
    if size not in buffers.POOLED:
        return _EMPTY[dtype].new_empty(shape)
    storage = torch.from_numpy(buffers.borrow(size)).untyped_storage()
    return _EMPTY[dtype].new_empty(0).set_(storage, 0, shape)  # type: ignore[call-overload, no-any-return]


def address(tensor: Tensor, kind: str, name: str | None = None) -> int:
    """The address of a tensor that a kernel will use in place."""
    if not tensor.is_cpu or tensor.layout is not torch.strided:
        problem = f"must be a dense tensor on the CPU, not {tensor.layout} on {tensor.device}"
    elif not tensor.is_contiguous():
        problem = "is not contiguous: replace it with its `.contiguous()` copy"
    elif (pointer := tensor.data_ptr()) or not tensor.numel():
        return pointer
    else:
        problem = f"is a {type(tensor).__name__} with no memory of its own"
    raise InputError(f"{kind} {problem}" if name is None else f"{kind} {name!r} {problem}")


def fill_uniformly(table: Tensor, name: str, low: float, high: float) -> None:
    """One number from torch's generator seeds the table; each value then depends on its position alone."""
    if table.is_meta:
        return
    seed = int(torch.randint(2**62, (), device="cpu"))
    in_place = table.is_cpu and table.is_contiguous() and table.dtype in ROW_FORMATS
    values = table if in_place else torch.empty(table.shape, dtype=torch.float32, device="cpu")
    rows, width = values.shape
    key = noise.stream(seed, name, step=0)
    job = Fill.new(table=address(values, "table", name), rows=rows, width=width, key=key, low=low, high=high)
    threads = torch.get_num_threads() if values.numel() > TASK_ELEMENTS else 1
    fill_uniform.compiled(ROW_FORMATS[values.dtype]).launch(job, threads)
    if in_place:
        torch.autograd.graph.increment_version(table)
    else:
        table.detach().copy_(values)
