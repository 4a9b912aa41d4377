"""Lookups on the CPU: from tensors to the addresses and sizes that the kernels take."""

import ctypes
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from holdall.codegen import current_target
from holdall.errors import InputError
from holdall.kernels.cpu import bags, lookup
from holdall.kernels.cpu.matrix import lines
from holdall.kernels.rows import FP32
from holdall.nn import faults
from holdall.nn.fingerprint import fingerprint
from holdall.nn.plan import Batch, Place, Plan
from holdall.nn.storage import CPU, INDEX_TYPES, ROW_FORMATS, address, batch_buffer


def forward(plan: Plan, tables: list[Tensor], batch: Batch) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The output; under max pooling, the position of the id that each of its elements came from, or -1; and, if
    any ids were skipped, how many in each feature."""
    launch, batch = _prepare(plan, tables, batch, gradient=False)
    out = batch_buffer(plan.output_shape(launch.widths, batch), launch.output_dtype)
    winners = None
    if plan.pools_maximum:
        if len(batch.ids) >= 2**31:
            raise InputError("max pooling takes fewer than 2^31 ids at once: use smaller batches")
        winners = batch_buffer(out.shape, torch.int32)
    if launch.run(batch, out, winners):
        return out, winners, None
    if not plan.recipe.skip_bad_ids:
        faults.raise_for_ids(plan, tables, batch)
    return out, winners, faults.count_bad_ids(plan, tables, batch)


def sample_weight_gradient(plan: Plan, tables: list[Tensor], batch: Batch, gradient: Tensor) -> Tensor:
    """From the gradient of `forward`'s output, that of the sample weights, in f32."""
    launch, batch = _prepare(plan, tables, batch, gradient=True)
    if batch.sample_weights is None or gradient.shape != plan.output_shape(launch.widths, batch):
        raise InputError("this is not the gradient of a weighted lookup of this batch")
    readers = max(Counter(plan.key_numbers).values())  # each table that reads a key writes a row of its own
    shares = torch.zeros(readers, len(batch.ids), dtype=torch.float32, device=CPU)
    launch.run(batch, _plain(gradient.float()), shares)
    return shares.sum(0)


_launches: dict[tuple[object, ...], "_Launch"] = {}
_MOST_LAUNCHES = 1024


def _prepare(plan: Plan, tables: list[Tensor], batch: Batch, *, gradient: bool) -> tuple["_Launch", Batch]:
    """The launch for these tensors, and the batch in the form that it reads.

    It is found anew on every call, so that nothing done to the tables in between can leave it stale. Tensors of
    the same kind as an earlier call's, and tables at the same addresses, have passed the checks already.
    """
    inputs = [batch.ids, batch.offsets]
    if (sample_weights := batch.sample_weights) is not None:
        inputs.append(sample_weights.resolve_neg())
    key = plan, gradient, current_target(), fingerprint(inputs + tables)
    if launch := _launches.get(key):
        return launch, batch if sample_weights is None else batch._replace(sample_weights=inputs[2])

    plan.require_fit(tables, batch)
    sample_weights = None if sample_weights is None else _plain(sample_weights.float())
    batch = Batch(_plain(batch.ids), _plain(batch.offsets), sample_weights, batch.bags_per_key)
    inputs = [tensor for tensor in batch[:3] if tensor is not None]
    key = *key[:3], fingerprint(inputs + tables)
    if not (launch := _launches.get(key)):
        if len(_launches) >= _MOST_LAUNCHES:
            _launches.clear()
        launch = _launches[key] = _Launch(plan, tables, inputs, gradient)
    return launch, batch


def _plain(tensor: Tensor) -> Tensor:
    """The tensor's numbers, side by side in real memory."""
    if tensor.layout != torch.strided or tensor.stride()[-1] != 1 or not tensor.is_contiguous() or tensor.is_neg():
        tensor = tensor.to_dense().clone(memory_format=torch.contiguous_format)
    address(tensor, "a lookup's input")
    return tensor


class _Launch:
    """The kernels for one plan, its tables where they now are, and one kind of batch. It holds no tensor."""

    def __init__(self, plan: Plan, tables: list[Tensor], inputs: list[Tensor], gradient: bool) -> None:
        self.widths, self.output_dtype = plan.widths(tables), plan.output_dtype(tables)
        self._plan = plan
        ids, offsets = INDEX_TYPES[inputs[0].dtype], INDEX_TYPES[inputs[1].dtype]
        out = FP32 if gradient else ROW_FORMATS[self.output_dtype]
        features, readers, formats = [], Counter[int](), plan.formats(tables)
        for feature, key, width in zip(plan.features, plan.key_numbers, self.widths, strict=True):
            table, pooling = tables[feature.table], "sum" if feature.pooling == "none" else feature.pooling
            spec = lookup.Spec(width, formats[feature.table], pooling, len(inputs) == 3, ids, offsets, out)
            family = lookup.pool_maximum if pooling == "max" else lookup.pool
            features.append(
                lookup.Feature.new(
                    routine=(lookup.sample_weight_gradient if gradient else family).compiled(spec).address,
                    table=address(table, "table", plan.recipe.tables[feature.table]),
                    rows=len(table),
                    padding=bags.NO_PADDING if feature.pooling == "none" else feature.padding,
                    lines=lines(spec.width, spec.format),
                    reader=readers[key],
                )
            )
            readers[key] += 1
        self._unread_keys = [key for key in range(len(plan.keys)) if key not in readers]
        features += [lookup.Feature.new(lookup.check_offsets.compiled(offsets).address) for _ in self._unread_keys]
        self._kernel, self._unplaced = lookup.each_feature.compiled(offsets), features
        self._even_features = self._placed(None)
        self._lines_an_id = sum(feature.lines for feature in features) / len(plan.keys)

    def _placed(self, bags_per_key: Sequence[int] | None) -> Any:
        features = lookup.Feature.array(self._unplaced)
        counts = bags_per_key or [1] * len(self._plan.keys)
        places = self._plan.places(self.widths, bags_per_key, samples=1)
        places += [Place(sum(counts[:key]), counts[key], 0, 0) for key in self._unread_keys]
        for feature, place in zip(features, places, strict=True):
            feature.first_bag, feature.bags, feature.out_start, feature.out_stride = place
        return features

    def run(self, batch: Batch, out: Tensor, extra: Tensor | None) -> bool:
        """Whether all ids were good. Bad offsets raise."""
        ids, offsets, sample_weights, bags_per_key = batch
        id_count, bag_count, keys = ids.numel(), offsets.numel() - 1, len(self._plan.keys)
        job = lookup.Lookup.new()
        if bags_per_key is None:
            features, job.batch_size = self._even_features, bag_count // keys
        elif len(bags_per_key) == keys and min(bags_per_key) >= 0 and sum(bags_per_key) == bag_count:
            features, job.batch_size = self._placed(bags_per_key), 1
        else:
            raise InputError(f"there are {bag_count} bags, which the batch sizes {[*bags_per_key]} must add up to")
        job.features, job.feature_count, job.bag_count = ctypes.addressof(features), len(features), bag_count
        seen = job.batch
        seen.ids, seen.id_count, seen.offsets, job.out = ids.data_ptr(), id_count, offsets.data_ptr(), out.data_ptr()
        if sample_weights is not None:
            seen.sample_weights = sample_weights.data_ptr()
        if extra is not None:
            job.extra = extra.data_ptr()
        if not seen.offsets or (id_count and not (seen.ids and (sample_weights is None or seen.sample_weights))):
            raise InputError("a tensor of the batch has no memory of its own")

        work = (id_count + bag_count) * self._lines_an_id
        threads = torch.get_num_threads() if work >= lookup.SERIAL_LINES else 1
        if threads > 1:
            job.task_lines = min(lookup.TASK_LINES, int(work) // (2 * threads) + 1)
        self._kernel.launch(job, threads)
        if seen.bad_offsets:
            faults.raise_for_offsets(self._plan, batch)
        return not seen.bad_ids
