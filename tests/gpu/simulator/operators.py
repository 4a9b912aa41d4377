"""torch's operators on the device. Each is checked as CUDA would check it, and then run by the CPU's."""

from functools import cache, partial
from numbers import Number

import torch
from torch import Tensor

from tests.gpu.simulator.memory import NAME, adopt, alias_of, is_pinned, spoil
from tests.gpu.simulator.stream import current_device, is_current_stream_capturing, submit, wait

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
    return current_device() if (index := devices.pop().index) is None else index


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
        wait(op)
    if is_current_stream_capturing() and not op._opname.startswith("empty"):
        return _record(op, args, kwargs, written, index)

    # The operator may give these other memory: an `out` that is yet to be sized, or a sparse tensor.
    replaced = {id(each): alias_of(each).clone() for each in written if each.is_sparse or not each.numel()}
    result = _call(op, lambda each: replaced[id(each)] if id(each) in replaced else alias_of(each), args, kwargs)
    for each in written:
        if id(each) in replaced:
            _become(each, adopt(replaced[id(each)], index))
    if _returns_arguments(op):
        return _returned(op, written)
    if op._opname.startswith("empty"):
        spoil(result)
    return _map(partial(adopt, index=index), result)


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
    args, values = _map(lambda each: each.clone() if each.is_cpu else alias_of(each), (args, [*kwargs.values()]))
    kwargs = dict(zip(kwargs, values, strict=True))

    def run(*aliases):
        computed = _tensors(_call(op, lambda each: each, args, kwargs))
        for output, each in zip(aliases[: len(outputs)], computed, strict=False):
            output.copy_(each)

    submit(op, outputs + tensors, run)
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
    if all(not each.is_cpu or (non_blocking and is_pinned(each)) for each in (target, source)):
        submit("copy", [target, source], Tensor.copy_)
    elif target.numel():
        wait(f"a copy from {source.device} to {target.device}")
        alias_of(target).copy_(alias_of(source))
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


def dispatch(name, key, *args, **kwargs):
    return _implementation(name, key)(*args, **kwargs)
