"""Bad input on a GPU, which is found long after the call that brought it has returned.

From a kernel's fault until its error is raised, the device is *halted*: no step changes anything. So the error finds
the model as it was before the bad batch.
"""

import atexit
import os
from collections.abc import Hashable
from threading import Lock

import numpy as np
import torch
from torch import Tensor

from holdall.errors import HoldallError, InputError
from holdall.jagged import offsets
from holdall.kernels.gpu import faults
from holdall.nn import faults as wording
from holdall.nn.gpu.memory import is_capturing, on, pinned
from holdall.nn.plan import Plan

_LATE = (
    "This is from an earlier call on {}. Since that call, holdall's optimizers have changed nothing there; "
    "call zero_grad() to go on. With CUDA_LAUNCH_BLOCKING=1, the call itself raises"
)


class Watch:
    def __init__(self, device: torch.device) -> None:
        with torch.inference_mode(False):
            self._log = torch.from_numpy(np.zeros(faults.LOG_WORDS, np.int64)).to(device)  # blocks, for all streams
            self._bell = pinned(np.zeros(1, np.int64))
        self._device, self._rung, self._lock = device, self._bell.numpy(), Lock()
        self.errors = 0  # raised so far

    def alarm(self, subject: int) -> tuple[Tensor, Tensor, int]:
        """The arguments that a kernel reports through."""
        return self._log, self._bell, subject

    def halted(self) -> Tensor:
        return self._log[0] != 0

    def report_if(self, condition: Tensor, message: str) -> None:
        with on(self._device):
            faults.report_if[(1,)](condition, *self.alarm(subject(message, message)))

    def listen(self) -> None:
        """Raise the error of a fault that the device has met by now."""
        if self._rung[0]:
            with on(self._device):
                if not is_capturing(self._device):
                    self.wait()

    def wait(self) -> None:
        """Raise the error of a fault in any work that has been queued."""
        synchronize = torch.get_device_module(self._device.type).synchronize
        with self._lock:
            synchronize(self._device)
            self._rung[0] = 0  # first, or another thread's fault could halt the device and never be heard
            halted, *log = self._log.tolist()
            if not halted:
                return
            self._log.zero_()
            synchronize(self._device)
            self.errors += 1
        noted = map(faults.Fault._make, np.reshape(log, (faults.KINDS, -1)).tolist())
        error = next(_error(kind, fault) for kind, fault in enumerate(noted) if fault.seen)
        error.add_note(_LATE.format(self._device))
        raise error


def _error(kind: int, fault: faults.Fault) -> HoldallError:
    about = _subjects[fault.subject]
    if kind == faults.FIRST_OFFSET:
        return offsets.bad_start(fault.found)
    if kind == faults.LAST_OFFSET:
        return offsets.bad_end(fault.found, fault.against)
    if isinstance(about, str):
        falls = kind == faults.FALLING_OFFSETS
        return offsets.falling(f"row {fault.bag}", fault.against, fault.found) if falls else InputError(about)
    if kind == faults.BAD_ID:
        return wording.bad_id(about, fault.feature, fault.bag, id=fault.found, rows=fault.against)
    bag = wording.name_bag(about, [*about.key_numbers, *about.unread_keys][fault.feature], fault.bag)
    return offsets.falling(bag, fault.against, fault.found)


_watches: dict[torch.device, Watch] = {}
_numbers: dict[Hashable, int] = {}
_subjects: list[Plan | str] = []
_registering = Lock()
os.register_at_fork(after_in_child=_watches.clear)  # a child cannot use its parent's GPU, not even to wait for it


def of(device: torch.device) -> Watch:
    return _watches.get(device) or _watches.setdefault(device, Watch(device))


def subject(name: Hashable, about: Plan | str) -> int:
    """The number by which a kernel names a lookup, or a message. It is good for ever, as a CUDA graph needs."""
    with _registering:
        if name not in _numbers:
            _numbers[name] = len(_subjects)
            _subjects.append(about)
        return _numbers[name]


@atexit.register  # or a fault in a program's last batch would go unsaid
def wait_for_all() -> None:
    for watch in [*_watches.values()]:
        watch.wait()
