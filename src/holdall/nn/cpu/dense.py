"""The dense side of a training step on the CPU. Every tensor is float32 and contiguous, and none is empty."""

import ctypes
import math
from array import array
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from holdall.kernels.cpu.buffers import borrow
from holdall.kernels.cpu.dense import pairs, product, step
from holdall.kernels.cpu.inference.tiles import COLUMNS, TALLEST
from holdall.kernels.rules import Rule
from holdall.nn.cpu.memory import empty

SERIAL_WORK = 500_000  # multiply-adds; below this, waking the other threads costs more than they save
TASKS_A_THREAD = 4  # more balance better, and each packs its columns anew
FEWEST_TASK_ROWS = 48

_FORWARD, _OF_WEIGHT = product.Spec("right", "bias and relu"), product.Spec("left", "none")
_OF_INPUT = product.Spec("neither", "none"), product.Spec("neither", "where active")


def layer(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """relu(x · weightᵀ + bias)."""
    return _multiply(_FORWARD, x, weight, bias, empty((len(x), len(weight)), torch.float32), x.shape[1])


def weight_gradient(gradient: Tensor, x: Tensor) -> Tensor:
    """gradientᵀ · x."""
    return _multiply(_OF_WEIGHT, gradient, x, None, x.new_empty((gradient.shape[1], x.shape[1])), len(x))


def input_gradient(gradient: Tensor, weight: Tensor, activated: Tensor | None) -> Tensor:
    """gradient · weight; and if the input came out of a ReLU, back through that too."""
    out = empty((len(gradient), weight.shape[1]), torch.float32)
    return _multiply(_OF_INPUT[activated is not None], gradient, weight, activated, out, len(weight))


def _multiply(spec: product.Spec, left: Tensor, right: Tensor, other: Tensor | None, out: Tensor, depth: int) -> Tensor:
    rows, columns = out.shape
    threads = _threads(rows * depth * max(columns, 16))
    pieces = -(-TASKS_A_THREAD * threads // -(-columns // COLUMNS)) if threads > 1 else 1
    task_rows = max(FEWEST_TASK_ROWS, -(-rows // (pieces * TALLEST)) * TALLEST)
    scratch = borrow(4 * threads * product.SCRATCH)
    addresses = left.data_ptr(), right.data_ptr(), out.data_ptr(), 0 if other is None else other.data_ptr()
    job = product.Product.new(0, 0, *addresses, rows, depth, columns, task_rows, scratch.ctypes.data)
    product.multiply.compiled(spec).launch(job, threads)
    return out


def interact(dense: Tensor, sparse: Tensor) -> Tensor:
    samples, others, width = sparse.shape
    out = empty((samples, width + others * (others + 1) // 2), torch.float32)
    _launch_pairs(pairs.interact, dense, sparse, out.data_ptr(), 0, 0)
    return out


def interaction_gradients(dense: Tensor, sparse: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    of_dense, of_sparse = empty(dense.shape, torch.float32), empty(sparse.shape, torch.float32)
    _launch_pairs(pairs.differentiate, dense, sparse, gradient.data_ptr(), of_dense.data_ptr(), of_sparse.data_ptr())
    return of_dense, of_sparse


def _launch_pairs(kernel: Any, dense: Tensor, sparse: Tensor, *addresses: int) -> None:
    samples, others, width = sparse.shape
    threads, size = _threads(samples * others * others * max(width, 16)), pairs.scratch_size(others + 1, width)
    scratch = borrow(4 * threads * size)
    scratch.fill(0)  # what lies beyond the last field is multiplied too, and must not be slow
    job = pairs.Pairs.new(0, 0, dense.data_ptr(), sparse.data_ptr(), *addresses, samples, others + 1)
    job.scratch, job.scratch_size = scratch.ctypes.data, size
    kernel.compiled(width).launch(job, threads)


def prepare_step(
    rule: Rule, constants: "array[float]", limit: float | None, parameters: Sequence[Sequence[Tensor]]
) -> Callable[[], None]:
    """Each parameter is its gradient, its weights and its state variables. They must not overlap, and must be kept."""
    records = step.Parameter.array(
        [step.Parameter.new(own[0].numel(), *map(Tensor.data_ptr, own)) for own in parameters]
    )
    job = step.Step.new(0, 0, ctypes.addressof(records), len(records), constants.buffer_info()[0])
    job.limit, threads = math.inf if limit is None else limit, _threads(16 * sum(each.count for each in records))
    return partial(lambda kernel, _: kernel.launch(job, threads), step.step_elements.compiled(rule), records)


def _threads(work: int) -> int:
    return torch.get_num_threads() if work >= SERIAL_WORK else 1
