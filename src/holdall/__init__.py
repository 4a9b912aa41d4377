"""Train and serve recommendation models on kernels compiled for the machine they run on.

Names load on first use, so importing holdall does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from holdall import distributed, models, optim
    from holdall.app.api import predict, train
    from holdall.capture import compile
    from holdall.errors import HoldallError
    from holdall.graph.stored import load
    from holdall.jagged import JaggedTensor, KeyedJaggedTensor, KeyedTensor, collate
    from holdall.nn import (
        BatchedEmbeddingBags,
        DataType,
        Embedding,
        EmbeddingBag,
        EmbeddingBagCollection,
        EmbeddingBagConfig,
        EmbeddingCollection,
        EmbeddingConfig,
        IdMap,
        OnDisk,
        PoolingType,
        convert,
        quantize,
        synchronize,
    )

__version__ = "0.1.0"

__all__ = [
    "BatchedEmbeddingBags",
    "DataType",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "EmbeddingBagConfig",
    "EmbeddingCollection",
    "EmbeddingConfig",
    "HoldallError",
    "IdMap",
    "JaggedTensor",
    "KeyedJaggedTensor",
    "KeyedTensor",
    "OnDisk",
    "PoolingType",
    "collate",
    "compile",
    "convert",
    "distributed",
    "load",
    "models",
    "optim",
    "predict",
    "quantize",
    "synchronize",
    "train",
]

_PACKAGES = ("distributed", "models", "optim")
_HOMES = {  # any other name is in `nn`
    "HoldallError": "errors",
    "load": "graph.stored",
    "compile": "capture",
    **dict.fromkeys(("predict", "train"), "app.api"),
    **dict.fromkeys(("JaggedTensor", "KeyedJaggedTensor", "KeyedTensor", "collate"), "jagged"),
}

if not TYPE_CHECKING:  # a visible __getattr__ would make type checkers accept any misspelt name

    def __getattr__(name):
        if name in _PACKAGES:
            return import_module(f"holdall.{name}")
        if name in __all__:
            value = globals()[name] = getattr(import_module(f"holdall.{_HOMES.get(name, 'nn')}"), name)
            return value
        raise AttributeError(f"module 'holdall' has no attribute {name!r}")

    def __dir__():
        return [*__all__, "__version__"]
