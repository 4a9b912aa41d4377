"""Making the device known to torch."""

from functools import partial

import torch
from torch import Tensor
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from tests.gpu.simulator import device, memory, operators

_library = torch.library.Library("aten", "IMPL")  # its registrations last as long as it does


class _Guard(torch._C._acc.DeviceGuard):
    """C++ asks for the device's type even while a hook's exception is on its way out of a backward pass. Python cannot
    answer with that exception pending, and the process would abort, so it is set aside and raised after the pass."""

    def __init__(self):
        super().__init__()
        self.set_aside, self.type_ = None, self.type_  # a look-up that missed the instance would fail

    def type_(self, any_class=object):
        try:
            any_class()  # a call into C reports what is pending
        except SystemError as error:
            self.set_aside = error.__cause__
        return torch._C._autograd.DeviceType.PrivateUse1

    def run_backward(self, run, *args, **kwargs):
        try:
            return run(*args, **kwargs)
        except SystemError as error:
            cause, self.set_aside = self.set_aside, None
            raise cause or error from None


def _may_exchange_data(one, other):
    """As between the CPU and CUDA, `module.to` keeps each parameter and replaces its `.data`."""
    return one.layout == other.layout and one.is_meta == other.is_meta


def install():
    _setup_privateuseone_for_python_backend(device.NAME, device, device_guard=(guard := _Guard()))
    torch.autograd._engine_run_backward = partial(guard.run_backward, torch.autograd._engine_run_backward)
    Tensor.pin_memory, Tensor.is_pinned = memory.pin_memory, memory.is_pinned
    torch.UntypedStorage.__new__ = staticmethod(memory.new_storage)
    dispatch = torch.compiler.disable(operators.dispatch)
    for key in ["CPU", "SparseCPU"]:
        for name in {*torch._C._dispatch_get_registrations_for_dispatch_key(key), "aten::copy_"}:
            if name.startswith("aten::"):
                name = name.removeprefix("aten::")
                _library.impl(name, partial(dispatch, name, key), key.replace("CPU", "PrivateUse1"))
    for key in ["PrivateUse1", "AutogradPrivateUse1"]:
        _library.impl("_has_compatible_shallow_copy_type", _may_exchange_data, key)
