"""Getting tensors and records to a kernel."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def copy(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.detach().to(dtype, copy=True, memory_format=torch.contiguous_format)


def words(records: Iterable[Iterable[int]]) -> NDArray[np.int64]:
    return np.fromiter(chain.from_iterable(records), np.int64)


def pinned(values: NDArray[np.int64]) -> Tensor:
    """A copy in the host's memory that the device can reach."""
    return torch.from_numpy(values).pin_memory()


def upload(values: NDArray[np.int64], device: torch.device) -> Tensor:
    """For the current stream alone. Torch keeps the pinned copy until the device has read it."""
    return pinned(values).to(device, non_blocking=True)


def on(device: torch.device) -> AbstractContextManager[Any]:
    """Triton launches on the current stream of the current device, wherever the tensors are."""
    return torch.get_device_module(device.type).device(device)  # type: ignore[no-any-return]


def is_capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being recorded. Call it `on` the device."""
    return bool(torch.get_device_module(device.type).is_current_stream_capturing())
