"""The torch model behind the commands, and how encoded examples go through it."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from holdall.app.metrics import Logits
from holdall.app.saved import TrainedModel
from holdall.data import Encoding, Examples
from holdall.data.features import MIN_COUNT, NumberFeature
from holdall.errors import InputError
from holdall.graph.model import Model
from holdall.graph.stored.folder import Part
from holdall.jagged import KeyedJaggedTensor
from holdall.models import DLRM
from holdall.nn import EmbeddingBagCollection, EmbeddingBagConfig, IdMap, PoolingType, quantize

# DLRM sees a table only through dot products. Rows that start around a common vector, not around zero, make each
# product linear in either row at first, so single effects are learned before there are rows enough for pairs.
FIRST_VALUES = (0.0, 0.1)

TABLES = "sparse_arch.embedding_bag_collection.embedding_bags"
IDS = "id_map.ids"


@dataclass(frozen=True)
class Architecture:
    """A DLRM's sizes, apart from those that follow from the encoding."""

    embedding_dim: int
    dense_layers: list[int]  # the last is embedding_dim
    over_layers: list[int]  # the last is 1

    @classmethod
    def from_stored(cls, document: Any) -> Self:
        match document:
            case {"model": "dlrm", "embedding_dim": width, "dense_layers": [*dense], "over_layers": [*over]}:
                positive = all(isinstance(size, int) and size > 0 for size in (width, *dense, *over))
                if positive and dense[-1:] == [width] and over[-1:] == [1]:
                    return cls(width, dense, over)
        raise ValueError(f"this holdall does not know the architecture {document}")


class Network:
    """Each table of ids has an id map, with so many rows as `capacities` says. Only `admit` changes the maps."""

    def __init__(
        self, encoding: Encoding, architecture: Architecture, capacities: Mapping[str, int], device: str = "cpu"
    ) -> None:
        tables = [
            EmbeddingBagConfig(
                name=name,
                num_embeddings=feature.table_rows if isinstance(feature, NumberFeature) else capacities[name],
                embedding_dim=architecture.embedding_dim,
                pooling=PoolingType.MEAN,
                weight_init_min=FIRST_VALUES[0],
                weight_init_max=FIRST_VALUES[1],
                id_map=None if isinstance(feature, NumberFeature) else IdMap(MIN_COUNT, evict=None),
            )
            for name, feature in encoding.features.items()
        ]
        layers = architecture.dense_layers, architecture.over_layers
        self._tables = EmbeddingBagCollection(tables, device=device)
        self.model = DLRM(self._tables, encoding.dense_width, *layers, device).eval()
        self._encoding, self._architecture, self._device = encoding, architecture, torch.device(device)

    def to(self, device: torch.device | str) -> Self:
        self.model.to(device)
        self._device = torch.device(device)
        return self

    def __call__(self, examples: Examples) -> torch.Tensor:
        """Logits [rows]."""
        logits: torch.Tensor = self.model(*self._arguments(examples))
        return logits.squeeze(1)

    @torch.no_grad()
    def admit(self, examples: Examples) -> None:
        """Count these ids, and give a row to each that has now been seen often enough."""
        self._tables.train()(self._arguments(examples)[1])
        self._tables.eval()

    @torch.no_grad()
    def logits(self, examples: Examples) -> Logits:
        return self(examples).numpy(force=True)

    def compiled(
        self, tables: str | None = None, dense: str = "fp32", calibration: Iterable[Examples] = ()
    ) -> TrainedModel:
        """With its tables quantized to the format `tables`. The other two are as for `holdall.compile`."""
        from holdall.capture import compile

        rows = 2  # an example of one row may tie the batch size to other sizes
        bags = rows * len(self._encoding.features)
        example = Examples(
            np.zeros((rows, self._encoding.dense_width), np.float32), np.zeros(bags, np.int64), np.arange(bags + 1)
        )
        model = compile(
            quantize(self.model, tables) if tables else self.model,
            self._arguments(example),
            dense=dense,
            calibration=[*map(self._arguments, calibration)] or None,
        )
        return TrainedModel(self._encoding, Model(model._graph, model._signature))

    @torch.no_grad()
    def rescale(self, slope: float, shift: float) -> None:
        """Turn every logit x into slope * x + shift, by changing the last layer."""
        self.model.get_parameter("over_arch.model.1.weight").mul_(slope)
        self.model.get_parameter("over_arch.model.1.bias").mul_(slope).add_(shift)

    def weights(self) -> dict[str, torch.Tensor]:
        """Views of the parameters, or of this rank's blocks of them, without the rows that no id has."""
        sizes = {f"{TABLES}.{table}.weight": stats.size for table, stats in self._tables.id_map_stats().items()}
        return {name: parameter.detach()[: sizes.get(name)] for name, parameter in self.model.named_parameters()}

    def ids(self) -> dict[str, torch.Tensor]:
        """For each of the `weights` that has an id map, the id of each row."""
        state = self._tables.embedding_bags.state_dict()
        return {f"{TABLES}.{key.split('.')[0]}.weight": ids for key, ids in state.items() if key.endswith(IDS)}

    def snapshot(self) -> list[torch.Tensor]:
        return [weight.to("cpu", copy=True) for weight in self.weights().values()]

    def restore(self, snapshot: list[torch.Tensor]) -> None:
        for weight, kept in zip(self.weights().values(), snapshot, strict=True):
            weight.copy_(kept)

    def holding(self, weights: Mapping[str, torch.Tensor], ids: Mapping[str, torch.Tensor]) -> Self:
        """Another of this kind, on the CPU, with these `weights` and `ids`."""
        return self.from_stored(self._encoding, self._part(weights, ids))

    def to_stored(self) -> Part:
        return self._part(self.weights(), self.ids())

    def _part(self, weights: Mapping[str, torch.Tensor], ids: Mapping[str, torch.Tensor]) -> Part:
        """Rows go in the order of their ids, which does not depend on how many ranks trained them."""
        tensors = dict(weights)
        for name, own in ids.items():
            tensors[name.removesuffix("weight") + IDS], order = own.sort()
            tensors[name] = weights[name][order]
        arrays = {name: tensor.numpy(force=True) for name, tensor in tensors.items()}
        return {"model": "dlrm", **asdict(self._architecture)}, arrays

    @classmethod
    def from_stored(cls, encoding: Encoding, part: Part) -> Self:
        """Its maps have no room for more ids."""
        architecture = Architecture.from_stored(part[0])
        state = {name: torch.tensor(array) for name, array in part[1].items()}
        mapped = [table for table, feature in encoding.features.items() if feature.kind != "number"]
        try:
            network = cls(encoding, architecture, {table: _complete(state, f"{TABLES}.{table}.") for table in mapped})
            network.model.load_state_dict(state)
        except (RuntimeError, InputError, KeyError) as error:
            raise ValueError(f"its weights do not fit its encoding and architecture ({error})") from None
        return network

    def tensor(self, array: NDArray[Any]) -> torch.Tensor:
        """On the model's device. From pinned memory, the next batch is sent while a GPU works on the last."""
        tensor = torch.from_numpy(array)
        return tensor if self._device.type == "cpu" else tensor.pin_memory().to(self._device, non_blocking=True)

    def _arguments(self, examples: Examples) -> tuple[torch.Tensor, KeyedJaggedTensor]:
        dense, values, offsets = (
            self.tensor(examples.dense),
            self.tensor(examples.values),
            self.tensor(examples.offsets),
        )
        return dense, KeyedJaggedTensor(keys=[*self._encoding.features], values=values, offsets=offsets)


def _complete(state: dict[str, torch.Tensor], prefix: str) -> int:
    """Add what a mapped table's state_dict has beside its rows and ids, and give its capacity."""
    ids = state[prefix + IDS]
    rest = {"seed": torch.tensor(0), "id_map.scores": torch.ones_like(ids), "id_map.waiting": ids.new_zeros(0, 2)}
    if not ids.numel():  # no table has no rows
        rest["weight"] = torch.zeros(1, *state[prefix + "weight"].shape[1:])
    state |= {prefix + name: tensor for name, tensor in rest.items()}
    return max(1, ids.numel())
