"""Which kernels serve a tensor. A back end is imported on first use: the CPU's needs llvmlite, the GPU's Triton."""

from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch
from torch import Tensor

from holdall.errors import InputError
from holdall.kernels.noise import Stream
from holdall.kernels.rows import RowFormat

if TYPE_CHECKING:
    from holdall.nn.plan import Batch, Plan
    from holdall.nn.row_gradient import KeptGradient, RowGradient, Update

GPU = "cuda"


class Survey(NamedTuple):
    """What quantizing a table found."""

    first_bad_row: int  # with a number that the format cannot hold, or else the count of rows
    squares: float  # of all the numbers
    squares_lost: float  # of those that now read as zero


class Backend(Protocol):
    """The packages `cpu` and `gpu`."""

    def forward(
        self, plan: "Plan", tables: list[Tensor], batch: "Batch"
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The output; under max pooling, the position of the id that each of its elements came from, or -1; and, if
        any ids may have been skipped, how many in each feature."""

    def sample_weight_gradient(self, plan: "Plan", tables: list[Tensor], batch: "Batch", gradient: Tensor) -> Tensor:
        """From the gradient of `forward`'s output, that of the sample weights, in f32."""

    def empty(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        """A tensor that lives for about a step."""

    def copy(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """A contiguous one, likewise."""

    def keep_gradient(self, plan: "Plan", batch: "Batch", gradient: Tensor, private: bool) -> "KeptGradient":
        """A `private` one is contiguous, and nothing else will write to it."""

    def norms(self, gradients: Sequence["RowGradient"]) -> Tensor:
        """The L2 norm of each in f64, with repeated rows added up first."""

    def distinct_rows(self, gradient: "RowGradient") -> tuple[Tensor, Tensor]:
        """The rows that were looked up, in rising order, and the gradient of each."""

    def row_squares(self, gradient: "RowGradient") -> tuple[Tensor, Tensor]:
        """Likewise, but with one column: the sum of the squares of each row's gradient."""

    def prepare(self, updates: Sequence["Update"]) -> Callable[[], None]:
        """Do all that can fail, and give the function that writes the tables. They must not overlap."""

    def fill_uniformly(self, table: Tensor, noise: Stream, low: float, high: float) -> None: ...

    def quantize(self, table: Tensor, rows: Tensor, format: RowFormat) -> Survey: ...


_backends: dict[str, Backend] = {}


def backend(device: torch.device) -> Backend:
    if (found := _backends.get(device.type)) is None:
        require_support(device)
        found = _backends[device.type] = import_module("holdall.nn.gpu" if device.type == GPU else "holdall.nn.cpu")
    return found


def require_support(device: torch.device | str) -> None:
    """Say what is missing for tables to run there."""
    name = str(device)  # torch keeps a device's number in 8 bits, so it takes cuda:256 for cuda:0
    try:
        device = torch.device(device)
    except RuntimeError:
        raise InputError(f"there is no device {device!r}: choose cpu, {GPU} or a number such as {GPU}:1") from None
    if device.type == "cpu":
        return
    if device.type != GPU:
        raise InputError(f"holdall's tables run on the CPU and on {GPU} devices, not on {device}")
    gpus = torch.get_device_module(GPU)
    if not (count := gpus.device_count()):
        built = torch.version.cuda or torch.version.hip
        cause = "PyTorch finds no GPU: see nvidia-smi" if built else f"PyTorch {torch.__version__} is built without it"
        raise InputError(f"{device} needs CUDA, but {cause}")
    if not gpus.is_available():  # the count can come from NVML, without CUDA having been tried
        raise InputError(f"{device} needs CUDA, but PyTorch cannot start it: see if the driver is too old for it")
    if not 0 <= int(name.partition(":")[2] or device.index or 0) < count:
        raise InputError(f"there is no {name}: the GPUs are numbered from 0 to {count - 1}")
    if find_spec("triton") is None:
        raise InputError("tables on a GPU need Triton: install holdall with its `gpu` extra, or `pip install triton`")


def gpu_in_use() -> Any:
    """The package `gpu`, or None if no table has been on a GPU."""
    return _backends.get(GPU)
