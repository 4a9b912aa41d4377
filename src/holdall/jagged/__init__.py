"""Batches of rows of uneven length, under TorchRec's names."""

from holdall.jagged import pytree as _pytree  # noqa: F401  (registers the classes)
from holdall.jagged.collation import collate
from holdall.jagged.jagged_tensor import JaggedTensor
from holdall.jagged.keyed_jagged_tensor import KeyedJaggedTensor
from holdall.jagged.keyed_tensor import KeyedTensor

__all__ = ["JaggedTensor", "KeyedJaggedTensor", "KeyedTensor", "collate"]
