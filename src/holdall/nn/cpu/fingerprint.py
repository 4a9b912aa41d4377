"""What kind of tensors these are, and where the matrices among them lie, in one native call.

Asking 26 tables from Python takes longer than looking up a batch of one in them. So a generated function asks
instead, through the stable C interfaces of CPython and of LibTorch.
"""

import ctypes
from collections.abc import Callable, Hashable
from functools import cache, partial

import torch
from torch import Tensor

from holdall.codegen import AddressOf, Builder, Number, Pointer, Record, Value, generated, i32, i64


def fingerprint(tensors: list[Tensor]) -> Hashable:
    """Equal for tensors of the same device, dtype and strides, of which the matrices have the same shape and address.

    Vectors may differ in length and address.
    """
    if native := _native():
        facts = (Facts.new * (len(tensors) + 1))()
        native(tensors, facts)
        if facts[-1].dimensions:
            return bytes(facts)
    return tuple(map(_in_python, tensors))


def _in_python(tensor: Tensor) -> Hashable:
    if tensor.layout != torch.strided:
        return tensor.layout
    return tensor.device, tensor.dtype, tensor.stride(), tensor.dim() != 1 and (tensor.shape, tensor.data_ptr())


class Facts(Record):
    """Of one tensor. After the last comes one whose `dimensions` is set if all could be read."""

    dimensions = Number(i64)
    device = Number(i32)
    dtype = Number(i32)
    stride = Number(i64)
    # Of a matrix only:
    column_stride = Number(i64)
    rows = Number(i64)
    columns = Number(i64)
    address = Number(i64)


class Answer(Record):
    numbers = AddressOf(i64)
    layout = Number(i32)


class Interface(Record):
    PyList_Size = AddressOf()
    PyList_GetItem = AddressOf()
    # Each of these takes the address of a C++ tensor and that of its answer, and returns 0 if all went well.
    get_layout = AddressOf()
    get_dim = AddressOf()
    get_device_type = AddressOf()
    get_dtype = AddressOf()
    get_strides = AddressOf()
    get_sizes = AddressOf()
    get_data_ptr = AddressOf()
    tensor_class = Number(i64)
    parameter_class = Number(i64)
    class_offset = Number(i64)  # in a Python object
    tensor_offset = Number(i64)


@generated
def read_facts(k: Builder, spec: None, api: Interface, tensors: Value, first: Facts) -> None:
    count, answer = k.call_for(i64, api.PyList_Size, tensors), k.local(Answer)
    with k.loop(count) as number:
        item, facts = k.call_for(i64, api.PyList_GetItem, tensors, number), first.onward()[number]

        def give_up_unless(condition: Value) -> None:
            with k.when(~condition, rarely=True):
                k.return_()

        def ask(question: Pointer, record: Record, field: str) -> None:
            give_up_unless(k.call_for(i32, question, item + api.tensor_offset, record.address_of(field)) == 0)

        kind = k.pointer(item + api.class_offset, i64)[0]
        give_up_unless((kind == api.tensor_class) | (kind == api.parameter_class))
        ask(api.get_layout, answer, "layout")
        ask(api.get_dim, facts, "dimensions")
        give_up_unless((answer.layout == _STRIDED) & (facts.dimensions - 1).within(2))
        ask(api.get_device_type, facts, "device")
        ask(api.get_dtype, facts, "dtype")
        ask(api.get_strides, answer, "numbers")
        facts.stride = answer.numbers[0]
        with k.when(facts.dimensions == 2):
            facts.column_stride = answer.numbers[1]
            ask(api.get_sizes, answer, "numbers")
            facts.assign(rows=answer.numbers[0], columns=answer.numbers[1])
            ask(api.get_data_ptr, facts, "address")
    first.onward()[count].dimensions = 1


_STRIDED = 0


@cache
def _native() -> Callable[[list[Tensor], object], None] | None:
    """None where LibTorch's interface cannot be reached, or the C++ tensor is not found inside the Python one."""
    sample, header = torch.empty(0, device="cpu"), object.__basicsize__
    offsets = [
        at for at in (header, header + 8) if ctypes.c_uint64.from_address(id(sample) + at).value == sample._cdata
    ]
    try:
        library, names = ctypes.CDLL(torch._C.__file__), [name for name, _ in Interface.new._fields_]
        functions = [
            *(ctypes.pythonapi[name] for name in names[:2]),
            *(library[f"aoti_torch_{name}"] for name in names[2:9]),
        ]
        addresses = (ctypes.cast(function, ctypes.c_void_p).value for function in functions)
        api = Interface.new(*addresses, id(Tensor), id(torch.nn.Parameter), header - 8, offsets[0])
    except (OSError, AttributeError, IndexError):
        return None
    keeps_gil = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    return partial(keeps_gil(read_facts.compiled(None).address), ctypes.byref(api))
