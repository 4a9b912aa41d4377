"""A torch device, "simulated", that is as strict as CUDA and keeps its tensors in host memory.

An operator or a kernel runs at once, on CPU aliases of its tensors. What would fail on a GPU fails here: tensors of two
devices in one operator, trust in fresh memory, a wait where none is allowed, a graph that outlives its inputs.
Once installed, this module is `torch.simulated`, and has the part of `torch.cuda` that holdall and its tests use.

torch gives a Python back end one thread for backward passes, so a pass on `simulated:1` needs
`torch.autograd.set_multithreading_enabled(False)`.
"""

import ctypes
import sys
import weakref
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from numbers import Number
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "simulated"

launches = []  # the name of each kernel that was launched or recorded
allocations = {}  # the size in bytes of each live block that a kernel may touch, by address

_current = 0
_waits_allowed = True
_capture = None  # the graph that is being recorded
_pinned = weakref.WeakSet()  # storages
_in_flight = {}  # for a pinned storage: its bytes as they were, and as the device has them now


# What `torch.cuda` has


def is_available():
    return True


def device_count():
    return 2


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
    _wait("synchronize")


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
        yield
    finally:
        _capture = None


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


# Memory

_GARBAGE_LIMIT = 2**26  # a larger block is left as virtual memory
_EXTERNAL_DEVICE = 12  # DLPack's name for PrivateUse1
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _register(storage):
    if address := storage.data_ptr():
        allocations[address] = storage.nbytes()
        weakref.finalize(storage, allocations.pop, address, None)
    if _capture:
        _capture.pool.append(storage)
    return storage


def _adopt(tensor, index):
    """The device tensor that takes over a new CPU tensor's memory."""
    if tensor.is_sparse:
        return _sparse_like(tensor, partial(_adopt, index=index))
    owns_memory = tensor.untyped_storage().resizable()  # or it is a view of an alias
    capsule = torch._C._to_dlpack(tensor if owns_memory else tensor.clone())
    (ctypes.c_int32 * 2).from_address(_capsule_pointer(capsule, b"dltensor") + 8)[:] = _EXTERNAL_DEVICE, index
    adopted = torch._C._from_dlpack(capsule)
    _register(adopted.untyped_storage())
    return adopted


def _alias(tensor):
    """A CPU tensor over the same memory, which it does not keep alive."""
    if tensor.is_sparse:
        return _sparse_like(tensor, _alias)
    storage = tensor.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
    return _over(memory, tensor)


def _over(storage, like):
    return torch.empty(0, dtype=like.dtype, device="cpu").set_(
        storage, like.storage_offset(), like.shape, like.stride()
    )


def _sparse_like(tensor, move):
    indices, values = move(tensor._indices()), move(tensor._values())
    return torch.sparse_coo_tensor(
        indices, values, tensor.shape, device=values.device, is_coalesced=tensor.is_coalesced(), check_invariants=False
    )


def _spoil(tensor):
    """Fills new memory with NaN, or with integers that are too large to be right."""
    storage = tensor.untyped_storage()
    if storage.nbytes() <= _GARBAGE_LIMIT:
        ctypes.memset(storage.data_ptr(), 0xFF if tensor.is_floating_point() else 0x55, storage.nbytes())
    return tensor


def _new_storage(cls, *args, **kwargs):
    """A Python back end has no allocator, which copying and loading a storage would call."""
    if torch.device(kwargs.get("device") or "cpu").type == NAME:
        return torch.empty(args or 0, dtype=torch.uint8, device=kwargs["device"]).untyped_storage()
    return torch._C.StorageBase.__new__(cls, *args, **kwargs)


def _pin_memory(tensor):
    if not _is_pinned(tensor):
        tensor = tensor.clone()
        _pinned.add(_register(tensor.untyped_storage()))
    return tensor


def _is_pinned(tensor):
    return tensor.untyped_storage() in _pinned


def _bytes(storage):
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)


# The stream


def enqueue(name, tensors, run):
    """Launches a kernel: calls `run` with a CPU alias of each tensor, now or whenever the graph is replayed."""
    for tensor in tensors:
        if tensor.device != torch.device(NAME, _current) and not _is_pinned(tensor):
            raise ValueError(f"{name} was launched on {NAME}:{_current} with a tensor on {tensor.device}")
    launches.append(name)
    _submit(name, tensors, run)


def _submit(name, tensors, run):
    """Runs the work, or records it. As on CUDA, a graph does not keep the tensors alive."""
    aliases = [_alias(tensor) for tensor in tensors]
    references = [weakref.ref(tensor.untyped_storage()) for tensor in tensors]

    def start():
        run(*(_lagging(ref(), alias) for ref, alias in zip(references, aliases, strict=True)))

    if _capture:
        _capture.work.append((name, references, start))
    else:
        start()


def _lagging(storage, alias):
    """The device works on a copy of pinned memory, and the host sees its changes at the next wait."""
    if storage not in _pinned:
        return alias
    if storage not in _in_flight:
        _in_flight[storage] = _bytes(storage).clone(), _bytes(storage).clone()
        _register(_in_flight[storage][1].untyped_storage())
    return _over(_in_flight[storage][1].untyped_storage(), alias)


def _wait(cause):
    if _capture:
        raise RuntimeError(f"{cause}: operation not permitted when stream is capturing")
    if not _waits_allowed:
        raise RuntimeError(f"{cause}: called a synchronizing CUDA operation")
    while _in_flight:
        storage, (before, now) = _in_flight.popitem()
        np.copyto(_bytes(storage).numpy(), now.numpy(), where=(now != before).numpy())


# Operators

_INDEXING = {"index", "_index_put_impl_"}
_TAKE_CPU_SCALARS = {"fill_", "masked_fill_", "index_fill_", "floor_divide", "floor_divide_", "_index_put_impl_"}
_WAITING = {"_coalesce", "_to_sparse", "_unique"}
_DATA_DEPENDENT = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


def _map(function, value):
    """Applies the function to an argument's tensors, in a tenth of the time that pytree takes."""
    if isinstance(value, Tensor):
        return function(value)
    return type(value)(_map(function, each) for each in value) if type(value) in (list, tuple) else value


def _tensors(*values):
    found = []
    _map(found.append, values)
    return found


def _written(op, args, kwargs):
    given = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
    return _tensors([given.get(each.name) for each in op._schema.arguments if each.is_write])


def _returns_arguments(op):
    return all(each.alias_info for each in op._schema.returns)


def _returned(op, written):
    results = tuple(written[: len(op._schema.returns)])
    return results[0] if len(results) == 1 else results or None


def _common_device(op, args, kwargs, written):
    """Raises as CUDA does for tensors of several devices, and for the CPU's generator."""
    checked = _tensors(args[0], args[2:]) if op._opname in _INDEXING else _tensors(args, [*kwargs.values()])
    if torch.Tag.pointwise in op.tags or op._opname in _TAKE_CPU_SCALARS:
        checked = [each for each in checked if each.dim() or not each.is_cpu] + written
    if op._opname in _INDEXING:
        checked += [each for each in _tensors(args[1]) if not each.is_cpu]
    devices = {each.device for each in checked} or {kwargs["device"]}
    devices |= {kwargs["generator"].device} if kwargs.get("generator") else set()
    if len(devices) > 1:
        raise RuntimeError(f"{op}: Expected all tensors to be on the same device, but found {devices}")
    return _current if (index := devices.pop().index) is None else index


def _waits(op, args, kwargs):
    if op._opname in _INDEXING:
        return any(each.is_cpu or each.dtype in (torch.bool, torch.uint8) for each in _tensors(args[1]))
    return op._opname in _WAITING or (not _DATA_DEPENDENT.isdisjoint(op.tags) and kwargs.get("output_size") is None)


@cache
def _tensor_places(op):
    return [place for place, each in enumerate(op._schema.arguments) if isinstance(each.type, torch.TensorType)]


def _call(op, move, args, kwargs, device="cpu"):
    if any(isinstance(args[place], Number) for place in _tensor_places(op) if place < len(args)):
        op = op.overloadpacket  # C++ wrapped a number as a tensor, as in `x % 3`, and Python is given the number
    kwargs = {name: torch.device(device) if name == "device" else _map(move, each) for name, each in kwargs.items()}
    return op(*_map(move, args), **kwargs)


def _compute(op, *args, **kwargs):
    """Runs the CPU's operator."""
    written = _written(op, args, kwargs)
    index = _common_device(op, args, kwargs, written)
    if _waits(op, args, kwargs):
        _wait(op)
    if _capture and not op._opname.startswith("empty"):
        return _record(op, args, kwargs, written, index)

    # The operator may give these other memory: an `out` that is yet to be sized, or a sparse tensor.
    replaced = {id(each): _alias(each).clone() for each in written if each.is_sparse or not each.numel()}
    result = _call(op, lambda each: replaced[id(each)] if id(each) in replaced else _alias(each), args, kwargs)
    for each in written:
        if id(each) in replaced:
            _become(each, _adopt(replaced[id(each)], index))
    if _returns_arguments(op):
        return _returned(op, written)
    if op._opname.startswith("empty"):
        _spoil(result)
    return _map(partial(_adopt, index=index), result)


def _record(op, args, kwargs, written, index):
    """Allocates the operator's results, and leaves it to the graph to fill them."""
    tensors = [each for each in _tensors(args, [*kwargs.values()]) if not each.is_cpu]
    shapes = _call(op, lambda each: torch.empty_like(each, device="meta"), args, kwargs, "meta")
    if _returns_arguments(op):
        for each, like in zip(written, _tensors(shapes), strict=False):
            each.resize_(like.shape)
        result, outputs = _returned(op, written), []
    else:
        result = _map(lambda like: torch.empty_like(like, device=torch.device(NAME, index)), shapes)
        outputs = _tensors(result)
    # Device tensors are held by address and the CPU's by value.
    args, values = _map(lambda each: each.clone() if each.is_cpu else _alias(each), (args, [*kwargs.values()]))
    kwargs = dict(zip(kwargs, values, strict=True))

    def run(*aliases):
        computed = _tensors(_call(op, lambda each: each, args, kwargs))
        for output, each in zip(aliases[: len(outputs)], computed, strict=False):
            output.copy_(each)

    _submit(op, outputs + tensors, run)
    return result


def _become(tensor, other):
    if tensor.is_sparse:
        _describe(torch.ops.aten.copy_sparse_to_sparse_.default, "SparseCPU", tensor, other)
    else:
        _describe(torch.ops.aten.set_.source_Tensor, "CPU", tensor, other)


def _describe(op, key, *args, **kwargs):
    """Operators that touch no element, as views do, serve any device as they are."""
    return op.redispatch(torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key)), *args, **kwargs)


def _copy(target, source, non_blocking=False):
    if all(not each.is_cpu or (non_blocking and _is_pinned(each)) for each in (target, source)):
        _submit("copy", [target, source], Tensor.copy_)
    elif target.numel():
        _wait(f"a copy from {source.device} to {target.device}")
        _alias(target).copy_(_alias(source))
    return target


def _resize(tensor, size, memory_format=None):
    if tensor.shape != tuple(size):
        kept, resized = tensor.flatten(), tensor.new_empty(size)
        count = min(len(kept), resized.numel())
        resized.view(-1)[:count] = kept[:count]
        _become(tensor, resized)
    return tensor


_STRUCTURAL = {"set_", "is_set_to", "sparse_dim", "dense_dim", "_dimI", "_dimV", "_nnz", "is_coalesced", "_coalesced_"}
_SPARSE_STRUCTURAL = {
    "_sparse_coo_tensor_with_dims", "_sparse_coo_tensor_with_dims_and_tensors", "empty", "empty_like", "clone", "copy_",
    "copy_sparse_to_sparse_", "resize_as_sparse_", "sparse_resize_", "sparse_resize_and_clear_", "zero_",
}  # fmt: skip


@cache
def _implementation(name, key):
    packet, _, overload = name.partition(".")
    op = getattr(getattr(torch.ops.aten, packet), overload or "default")
    if op.is_view or packet in _STRUCTURAL or (key == "SparseCPU" and packet in _SPARSE_STRUCTURAL):
        return partial(_describe, op, key)
    return {"copy_": _copy, "resize_": _resize}.get(name) or partial(_compute, op)


def _dispatch(name, key, *args, **kwargs):
    return _implementation(name, key)(*args, **kwargs)


# Installation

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
    _setup_privateuseone_for_python_backend(NAME, sys.modules[__name__], device_guard=(guard := _Guard()))
    torch.autograd._engine_run_backward = partial(guard.run_backward, torch.autograd._engine_run_backward)
    Tensor.pin_memory, Tensor.is_pinned = _pin_memory, _is_pinned
    torch.UntypedStorage.__new__ = staticmethod(_new_storage)
    dispatch = torch.compiler.disable(_dispatch)
    for key in ["CPU", "SparseCPU"]:
        for name in {*torch._C._dispatch_get_registrations_for_dispatch_key(key), "aten::copy_"}:
            if name.startswith("aten::"):
                name = name.removeprefix("aten::")
                _library.impl(name, partial(dispatch, name, key), key.replace("CPU", "PrivateUse1"))
    for key in ["PrivateUse1", "AutogradPrivateUse1"]:
        _library.impl("_has_compatible_shallow_copy_type", _may_exchange_data, key)


def _launch(name, kernel, arguments):
    """Enqueues `kernel(arguments)`, whose tensors may lie at any depth."""
    tensors = [each for each in tree_leaves(arguments) if isinstance(each, Tensor)]
    blanks = tree_map_only(Tensor, lambda _: ..., arguments)

    def run(*aliases):
        supply = iter(aliases)
        kernel(tree_map_only(type(...), lambda _: next(supply), blanks))

    enqueue(name, tensors, run)


def interpret_kernels():
    """Has Triton's interpreter work in place, since kernels follow addresses. Needs `TRITON_INTERPRET=1`."""
    from triton.runtime import interpreter

    interpret = interpreter.GridExecutor.__call__

    def launch(executor, *args, **kwargs):
        _launch(executor.fn.__name__, lambda given: interpret(executor, *given[0], **given[1]), (args, kwargs))

    interpreter.GridExecutor.__call__ = launch
    interpreter.GridExecutor._init_args_hst = lambda _, args, kwargs: (args, kwargs)
    interpreter.GridExecutor._restore_args_dev = lambda *_: None

    # Half its time would go on patching the language anew at each call, and on overflow checks that it discards.
    builder = interpreter.interpreter_builder
    interpreter._patch_lang(SimpleNamespace(__globals__={"tl": interpreter.tl, "core": interpreter.tl.core}))
    interpreter._patch_lang = lambda _: interpreter._LangPatchScope()
    builder.options = replace(builder.options, sanitize_overflow=False)

    # It gives a comparison the type of its operands, so a scalar one would spread to integers, which are no mask.
    def splat(shape, scalar, splat=builder.create_splat):
        return splat(shape, replace(scalar, dtype=interpreter.tl.int1) if scalar.data.dtype == bool else scalar)

    builder.create_splat = splat


def emulate_kernels():
    """Compiles kernels as for a GPU and runs their PTX, which may touch live allocations alone."""
    from tests.gpu.simulator import driver, ptx

    def emulate(compiled, grid, arguments):
        ptx.run(compiled, grid, arguments, [(start, start + size) for start, size in allocations.copy().items()])

    driver.install(launch=lambda compiled, grid, args: _launch(compiled.name, partial(emulate, compiled, grid), args))
