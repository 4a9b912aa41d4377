"""Who races whom. Each contest builds its sides from the same weights and checks that their results agree."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_inference import IntNBitTableBatchedEmbeddingBagsCodegen
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    BoundsCheckMode,
    ComputeDevice,
    EmbeddingLocation,
    SplitTableBatchedEmbeddingBagsCodegen,
)

import holdall

LEARNING_RATE, EPS = 0.01, 1e-3  # with a tiny eps, a first Adagrad or Adam step is the sign of a rounding error
MEMORY = 20 * 10**9
INDEX_DTYPES = {"int32": torch.int32, "int64": torch.int64}  # a peer races with both, and its better time counts


@dataclass(frozen=True)
class Contest:
    name: str
    sides: Callable  # from a workload to {"holdall": ..., "peer/variant": ...}
    is_step: bool = True
    element_size: float = 4
    copies: int = 2  # of the tables that the sides hold between them, optimizer state included

    def fitted(self, workload):
        """The workload, with fewer tables if it would need more than `MEMORY`."""
        tables = int(MEMORY // (self.copies * workload.rows * workload.width * self.element_size))
        return (
            workload
            if tables >= workload.tables
            else replace(workload, name=f"{workload.name}, {tables} tables", tables=tables)
        )


def _holdall(workload, data_type="FP32", quantized=None):
    names = [f"t{number}" for number in range(workload.tables)]
    configs = [holdall.EmbeddingBagConfig(workload.rows, workload.width, name, data_type) for name in names]
    tables = holdall.EmbeddingBagCollection(configs)
    if quantized:
        tables = holdall.quantize(tables, quantized)
    batches = [holdall.KeyedJaggedTensor(names, ids, offsets=offsets) for ids, offsets in workload.batches()]
    return tables, lambda number: tables(batches[number]).values()


def _fbgemm(workload, tables, **options):
    spec = workload.rows, workload.width, EmbeddingLocation.HOST, ComputeDevice.CPU
    peer = SplitTableBatchedEmbeddingBagsCodegen(
        [spec] * workload.tables, bounds_check_mode=BoundsCheckMode.NONE, **options
    )
    for theirs, ours in zip(peer.split_embedding_weights(), tables.parameters(), strict=True):
        theirs.copy_(ours.detach())
    return peer, _fbgemm_sides(workload, peer)


def _fbgemm_sides(workload, peer):
    def side(dtype):
        batches = [(ids.to(dtype), offsets.to(dtype)) for ids, offsets in workload.batches()]
        return lambda number: peer(*batches[number])

    return {f"FBGEMM/{name}": side(dtype) for name, dtype in INDEX_DTYPES.items()}


def _torch(workload, weights, dtype, sparse=False):
    """One call for each table, with its ids cut out beforehand. The outputs are not even joined."""
    offsets = torch.arange(workload.batch + 1, dtype=dtype) * workload.bag
    batches = [ids.to(dtype).chunk(workload.tables) for ids, _ in workload.batches()]
    return lambda number: [
        F.embedding_bag(ids, weight, offsets, mode="sum", sparse=sparse, include_last_offset=True)
        for ids, weight in zip(batches[number], weights, strict=True)
    ]


def _step(forward, gradient, optimizer=None):
    def step(number):
        torch.autograd.backward(forward(number), gradient)
        if optimizer:
            optimizer.step()
            optimizer.zero_grad()

    return step


def _gradient(workload):
    return torch.randn(workload.batch, workload.tables * workload.width, generator=torch.Generator().manual_seed(1))


def _require_same_tables(ours, theirs, **tolerance):
    for mine, other in zip(ours, theirs, strict=True):
        for rows, other_rows in zip(mine.detach().split(2**16), other.detach().split(2**16), strict=True):
            torch.testing.assert_close(rows, other_rows, **tolerance)


def lookup(workload):
    tables, ours = _holdall(workload)
    _, sides = _fbgemm(workload, tables)
    weights = [weight.detach() for weight in tables.parameters()]
    sides |= {f"F.embedding_bag/{name}": _torch(workload, weights, dtype) for name, dtype in INDEX_DTYPES.items()}
    with torch.no_grad():
        for side in sides.values():
            theirs = side(0)
            torch.testing.assert_close(ours(0), torch.cat(theirs, dim=1) if isinstance(theirs, list) else theirs)
    return {"holdall": ours, **sides}


def quantized_lookup(workload, format):
    tables, ours = _holdall(workload, quantized=format)
    spec = "", workload.rows, workload.width, SparseType(format), EmbeddingLocation.HOST
    peer = IntNBitTableBatchedEmbeddingBagsCodegen(
        [spec] * workload.tables, device="cpu", output_dtype=SparseType.FP32, bounds_check_mode=BoundsCheckMode.NONE
    )
    peer.initialize_weights()
    for (theirs, _), table in zip(peer.split_embedding_weights(False), tables.embedding_bags.values(), strict=True):
        theirs.copy_(table.packed_rows("fbgemm"))
        table.load_packed_rows(theirs, "fbgemm")  # its int8 rows round the scale and the bias to fp16
    sides = _fbgemm_sides(workload, peer)
    for side in sides.values():
        torch.testing.assert_close(ours(0), side(0), rtol=1e-5, atol=1e-7)
    return {"holdall": ours, **sides}


def step_against_fbgemm(workload, optimizer, theirs, data_type="FP32"):
    tables, forward = _holdall(workload, data_type)
    options = {
        "optimizer": theirs,
        "learning_rate": LEARNING_RATE,
        "eps": EPS,
        "weights_precision": SparseType[data_type],
    }
    peer, forwards = _fbgemm(workload, tables, **options)
    gradient = _gradient(workload)
    ours = _step(forward, gradient, optimizer(tables.parameters(), lr=LEARNING_RATE))
    sides = {name: _step(side, gradient) for name, side in forwards.items()}
    for number, side in enumerate(sides.values()):
        ours(number)
        side(number)
    # In fp16 each step may round the other way, by one part in 1,024 of a weight of a few hundredths.
    tolerance = {"rtol": 1e-4, "atol": 1e-5} if data_type == "FP32" else {"rtol": 2e-3, "atol": 1e-4}
    _require_same_tables(tables.parameters(), peer.split_embedding_weights(), **tolerance)
    return {"holdall": ours, **sides}


def adam(workload):
    tables, forward = _holdall(workload)
    weights = [weight.detach().clone().requires_grad_() for weight in tables.parameters()]
    gradient = _gradient(workload)
    gradients = [part.contiguous() for part in gradient.chunk(workload.tables, dim=1)]
    # SparseAdam adds eps before the bias correction, which in a first step is as if it were this much larger.
    ours = _step(forward, gradient, holdall.optim.Adam(tables.parameters(), lr=LEARNING_RATE, eps=EPS / 0.001**0.5))
    optimizer = torch.optim.SparseAdam(weights, lr=LEARNING_RATE, eps=EPS)
    theirs = _step(_torch(workload, weights, torch.int64, sparse=True), gradients, optimizer)
    ours(0)
    theirs(0)
    _require_same_tables(tables.parameters(), weights, rtol=1e-4, atol=1e-5)
    return {"holdall": ours, "SparseAdam": theirs}


def _fused(optimizer, theirs, data_type="FP32"):
    return partial(step_against_fbgemm, optimizer=optimizer, theirs=theirs, data_type=data_type)


_row_wise = partial(holdall.optim.RowWiseAdagrad, eps=EPS), EmbOptimType.EXACT_ROWWISE_ADAGRAD

CONTESTS = [
    Contest("lookup", lookup, is_step=False),
    Contest("int8", partial(quantized_lookup, format="int8"), is_step=False, element_size=1, copies=5),
    Contest("int4", partial(quantized_lookup, format="int4"), is_step=False, element_size=0.5, copies=9),
    Contest("row-wise-adagrad", _fused(*_row_wise)),
    Contest("sgd", _fused(holdall.optim.SGD, EmbOptimType.EXACT_SGD)),
    Contest("adagrad", _fused(partial(holdall.optim.Adagrad, eps=EPS), EmbOptimType.EXACT_ADAGRAD), copies=4),
    Contest("fp16", _fused(*_row_wise, "FP16"), element_size=2),
    Contest("adam", adam, copies=6),
]
