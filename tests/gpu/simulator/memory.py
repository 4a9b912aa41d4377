"""The device's tensors, which lie in host memory, and the host's pinned ones."""

import ctypes
import weakref
from contextlib import contextmanager
from functools import partial

import torch

NAME = "simulated"

allocations = {}  # the size in bytes of each live block that a kernel may touch, by address
pinned = weakref.WeakSet()  # storages
_pool = None  # of the graph that is being recorded

_GARBAGE_LIMIT = 2**26  # a larger block is left as virtual memory
_EXTERNAL_DEVICE = 12  # DLPack's name for PrivateUse1
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def register(storage):
    if address := storage.data_ptr():
        allocations[address] = storage.nbytes()
        weakref.finalize(storage, allocations.pop, address, None)
    if _pool is not None:
        _pool.append(storage)
    return storage


@contextmanager
def kept_in(pool):
    """The list keeps alive whatever is allocated in the block."""
    global _pool
    _pool = pool
    try:
        yield
    finally:
        _pool = None


def adopt(tensor, index):
    """The device tensor that takes over a new CPU tensor's memory."""
    if tensor.is_sparse:
        return _sparse_like(tensor, partial(adopt, index=index))
    owns_memory = tensor.untyped_storage().resizable()  # or it is a view of an alias
    capsule = torch._C._to_dlpack(tensor if owns_memory else tensor.clone())
    (ctypes.c_int32 * 2).from_address(_capsule_pointer(capsule, b"dltensor") + 8)[:] = _EXTERNAL_DEVICE, index
    adopted = torch._C._from_dlpack(capsule)
    register(adopted.untyped_storage())
    return adopted


def alias_of(tensor):
    """A CPU tensor over the same memory, which it does not keep alive."""
    if tensor.is_sparse:
        return _sparse_like(tensor, alias_of)
    storage = tensor.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
    return over(memory, tensor)


def over(storage, like):
    return torch.empty(0, dtype=like.dtype, device="cpu").set_(
        storage, like.storage_offset(), like.shape, like.stride()
    )


def _sparse_like(tensor, move):
    indices, values = move(tensor._indices()), move(tensor._values())
    return torch.sparse_coo_tensor(
        indices, values, tensor.shape, device=values.device, is_coalesced=tensor.is_coalesced(), check_invariants=False
    )


def spoil(tensor):
    """Fills new memory with NaN, or with integers that are too large to be right."""
    storage = tensor.untyped_storage()
    if storage.nbytes() <= _GARBAGE_LIMIT:
        ctypes.memset(storage.data_ptr(), 0xFF if tensor.is_floating_point() else 0x55, storage.nbytes())
    return tensor


def new_storage(cls, *args, **kwargs):
    """A Python back end has no allocator, which copying and loading a storage would call."""
    if torch.device(kwargs.get("device") or "cpu").type == NAME:
        return torch.empty(args or 0, dtype=torch.uint8, device=kwargs["device"]).untyped_storage()
    return torch._C.StorageBase.__new__(cls, *args, **kwargs)


def pin_memory(tensor):
    if not is_pinned(tensor):
        tensor = tensor.clone()
        pinned.add(register(tensor.untyped_storage()))
    return tensor


def is_pinned(tensor):
    return tensor.untyped_storage() in pinned
