"""Lookups on the CPU: from tensors to the addresses and sizes that the kernels take."""

import ctypes
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from holdall.codegen import Compiled, Target, current_target
from holdall.errors import InputError
from holdall.kernels.cpu import bags, lookup
from holdall.nn import faults
from holdall.nn.plan import Batch, Plan, common_device
from holdall.nn.storage import INDEX_TYPES, ROW_FORMATS, address


class Result(NamedTuple):
    pooled: Tensor
    winners: Tensor | None  # under max pooling, the position of the id that each element came from, or -1
    skipped: Tensor | None  # if any ids were skipped, how many in each feature


def forward(plan: Plan, tables: Sequence[Tensor], batch: Batch) -> Result:
    memory = _describe(plan, tables, batch)
    out = torch.empty(plan.output_shape(memory.widths, batch), dtype=memory.output_dtype, device=_CPU)
    winners = None
    if plan.pools_maximum:
        if len(batch.ids) >= 2**31:
            raise InputError("max pooling takes fewer than 2^31 ids at once: use smaller batches")
        winners = torch.empty_like(out, dtype=torch.int32)
    flags = _launch(plan, memory, batch, out, winners, gradient=False)
    if flags.bad_ids and not plan.recipe.skip_bad_ids:
        faults.raise_for_ids(plan, tables, batch)
    return Result(out, winners, faults.count_bad_ids(plan, tables, batch) if flags.bad_ids else None)


def sample_weight_gradient(plan: Plan, tables: Sequence[Tensor], batch: Batch, gradient: Tensor) -> Tensor:
    """From the gradient of `forward`'s output, that of the sample weights, in f32."""
    memory = _describe(plan, tables, batch)
    if batch.sample_weights is None or not gradient.is_cpu or gradient.shape != plan.output_shape(memory.widths, batch):
        raise InputError("this is not the gradient of a weighted lookup of this batch")
    readers = max(Counter(plan.key_numbers).values())  # each table that reads a key writes a row of its own
    shares = torch.zeros(readers, len(batch.ids), dtype=torch.float32, device=_CPU)
    _launch(plan, memory, batch, _plain(gradient, torch.float32), shares, gradient=True)
    return shares.sum(0)


_CPU = torch.device("cpu")
_properties = attrgetter("shape", "dtype", "is_cpu")


class _Tables:
    """All that a launch knows of its tables. It holds no tensor, and is found anew from them on every call."""

    def __init__(self, plan: Plan, addresses: tuple[int, ...], properties: tuple[Any, ...]) -> None:
        self.addresses = addresses
        self.shapes, self.dtypes, on_cpu = zip(*properties, strict=True)
        self.usable = all(on_cpu) and all(addresses)
        self.widths = plan.widths(self.shapes, self.dtypes)
        self.output_dtype = plan.output_dtype(self.dtypes)


_tables = lru_cache(maxsize=256)(_Tables)


def _describe(plan: Plan, tables: Sequence[Tensor], batch: Batch) -> _Tables:
    """Runs on every call, for what may be hundreds of tables: so the loops are C's, and only a fault is looked into."""
    memory = _tables(plan, tuple(map(Tensor.data_ptr, tables)), tuple(map(_properties, tables)))
    ids, offsets, sample_weights, _ = batch
    batch_on_cpu = ids.is_cpu and offsets.is_cpu and (sample_weights is None or sample_weights.is_cpu)
    if not (memory.usable and batch_on_cpu and all(map(Tensor.is_contiguous, tables))):
        common_device(plan, tables, batch)
        for name, table in zip(plan.recipe.tables, tables, strict=True):
            address(f"table {name!r}", table)
    return memory


def _launch(plan: Plan, memory: _Tables, batch: Batch, out: Tensor, extra: Tensor | None, *, gradient: bool) -> Any:
    ids, offsets = _plain(batch.ids), _plain(batch.offsets)
    sample_weights = None if batch.sample_weights is None else _plain(batch.sample_weights, torch.float32)
    id_count, bag_count = ids.numel(), offsets.numel() - 1
    ragged = None if batch.bags_per_key is None else tuple(batch.bags_per_key)
    if ragged is not None and (len(ragged) != len(plan.keys) or min(ragged) < 0 or sum(ragged) != bag_count):
        raise InputError(f"there are {bag_count} bags, which the features' batch sizes {[*ragged]} must add up to")
    form = _Form(ids.dtype, offsets.dtype, sample_weights is not None, out.dtype, gradient, ragged, current_target())
    kernel, features, mean_lines = _bind(plan, memory, form)

    work = (id_count + bag_count) * mean_lines
    threads = torch.get_num_threads() if work >= lookup.SERIAL_LINES else 1
    job = lookup.Lookup.new(
        batch=bags.Batch.new(
            ids.data_ptr(), id_count, offsets.data_ptr(), 0 if sample_weights is None else sample_weights.data_ptr()
        ),
        batch_size=bag_count // len(plan.keys) if ragged is None else 1,
        bag_count=bag_count,
        features=ctypes.addressof(features),
        feature_count=len(features),
        task_lines=min(lookup.TASK_LINES, int(work) // (2 * threads) + 1) if threads > 1 else 2**62,
        out=out.data_ptr(),
        extra=0 if extra is None else extra.data_ptr(),
    )
    kernel.launch(job, threads)
    if job.batch.bad_offsets:
        faults.raise_for_offsets(plan, batch)
    return job.batch


def _plain(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """The tensor's numbers, side by side in real memory."""
    if tensor.layout != torch.strided:
        raise InputError(f"a lookup takes dense tensors, not {tensor.layout}")
    if dtype is not None and tensor.dtype != dtype:
        tensor = tensor.to(dtype)
    if not tensor.is_contiguous() or tensor.is_neg() or not tensor.data_ptr():
        tensor = tensor.clone(memory_format=torch.contiguous_format)
        address("a lookup's input", tensor)
    return tensor


class _Form(NamedTuple):
    """All else that decides a launch's code and its features."""

    ids: torch.dtype
    offsets: torch.dtype
    weighted: bool
    out: torch.dtype
    gradient: bool
    bags_per_key: tuple[int, ...] | None
    target: Target


@lru_cache(maxsize=256)
def _bind(plan: Plan, memory: _Tables, form: _Form) -> tuple[Compiled, Any, float]:
    """The kernel, its array of features, and the cache lines that an id of the batch stands for, on average."""
    ids, offsets, out = INDEX_TYPES[form.ids], INDEX_TYPES[form.offsets], ROW_FORMATS[form.out]
    features, readers = [], Counter[int]()
    places = plan.places(memory.widths, form.bags_per_key, samples=1)
    for feature, key, place in zip(plan.features, plan.key_numbers, places, strict=True):
        (rows, width), format = memory.shapes[feature.table], ROW_FORMATS[memory.dtypes[feature.table]]
        pooling = "sum" if feature.pooling == "none" else feature.pooling
        family = (
            lookup.sample_weight_gradient if form.gradient else lookup.pool_maximum if pooling == "max" else lookup.pool
        )
        features.append(
            lookup.Feature.new(
                routine=family.compiled(lookup.Spec(width, format, pooling, form.weighted, ids, offsets, out)).address,
                table=memory.addresses[feature.table],
                rows=rows,
                padding=bags.NO_PADDING if feature.pooling == "none" else feature.padding,
                lines=lookup.lines(width, format),
                reader=readers[key],
                **place._asdict(),
            )
        )
        readers[key] += 1
    first_bag = 0
    for key, count in enumerate(form.bags_per_key or [1] * len(plan.keys)):
        if key not in readers:
            routine = lookup.check_offsets.compiled(offsets).address
            features.append(lookup.Feature.new(routine=routine, first_bag=first_bag, bags=count))
        first_bag += count
    mean_lines = sum(feature.lines for feature in features) / len(plan.keys)
    return lookup.each_feature.compiled(offsets), lookup.Feature.array(features), mean_lines
