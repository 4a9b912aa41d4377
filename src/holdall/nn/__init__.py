"""Embedding tables as torch modules."""

from holdall.nn.batched import BatchedEmbeddingBags
from holdall.nn.collections import EmbeddingBagCollection, EmbeddingCollection
from holdall.nn.config import DataType, EmbeddingBagConfig, EmbeddingConfig, IdMap, OnDisk, PoolingType
from holdall.nn.conversion import convert
from holdall.nn.deferred import synchronize
from holdall.nn.embeddings import Embedding, EmbeddingBag
from holdall.nn.quantization import quantize

__all__ = [
    "BatchedEmbeddingBags",
    "DataType",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "EmbeddingBagConfig",
    "EmbeddingCollection",
    "EmbeddingConfig",
    "IdMap",
    "OnDisk",
    "PoolingType",
    "convert",
    "quantize",
    "synchronize",
]
