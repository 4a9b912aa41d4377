"""The torch model behind the commands, and how encoded examples go through it."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from holdall.app.metrics import Logits
from holdall.app.saved import TrainedModel
from holdall.data import Encoding, Examples
from holdall.graph.model import Model
from holdall.graph.stored.folder import Part
from holdall.jagged import KeyedJaggedTensor
from holdall.models import DLRM
from holdall.nn import EmbeddingBagCollection, EmbeddingBagConfig, PoolingType, quantize

# DLRM sees a table only through dot products. Rows that start around a common vector, not around zero, make each
# product linear in either row at first, so single effects are learned before there are rows enough for pairs.
FIRST_VALUES = (0.0, 0.1)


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
    def __init__(self, encoding: Encoding, architecture: Architecture, device: str = "cpu") -> None:
        tables = [
            EmbeddingBagConfig(
                name=name,
                num_embeddings=feature.table_rows,
                embedding_dim=architecture.embedding_dim,
                pooling=PoolingType.MEAN,
                weight_init_min=FIRST_VALUES[0],
                weight_init_max=FIRST_VALUES[1],
            )
            for name, feature in encoding.features.items()
        ]
        layers = architecture.dense_layers, architecture.over_layers
        self.model = DLRM(EmbeddingBagCollection(tables, device=device), encoding.dense_width, *layers, device)
        self._encoding, self._architecture, self._device = encoding, architecture, torch.device(device)

    def blank(self) -> Self:
        """An untrained one of the same shape, on the CPU."""
        return type(self)(self._encoding, self._architecture)

    def to(self, device: torch.device | str) -> Self:
        self.model.to(device)
        self._device = torch.device(device)
        return self

    def __call__(self, examples: Examples) -> torch.Tensor:
        """Logits [rows]."""
        logits: torch.Tensor = self.model(*self._arguments(examples))
        return logits.squeeze(1)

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
            np.zeros((rows, self._encoding.dense_width), np.float32), np.zeros(bags, np.int32), np.arange(bags + 1)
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

    def snapshot(self) -> list[torch.Tensor]:
        """A copy of the parameters, or of this rank's blocks of them."""
        return [parameter.detach().to("cpu", copy=True) for parameter in self.model.parameters()]

    @torch.no_grad()
    def restore(self, snapshot: list[torch.Tensor]) -> None:
        for parameter, kept in zip(self.model.parameters(), snapshot, strict=True):
            parameter.copy_(kept)

    def to_stored(self) -> Part:
        """On the CPU, its arrays are views of the weights."""
        arrays = {name: tensor.numpy(force=True) for name, tensor in self.model.state_dict().items()}
        return {"model": "dlrm", **asdict(self._architecture)}, arrays

    @classmethod
    def from_stored(cls, encoding: Encoding, part: Part) -> Self:
        network = cls(encoding, Architecture.from_stored(part[0]))
        try:
            network.model.load_state_dict({name: torch.tensor(array) for name, array in part[1].items()})
        except RuntimeError as error:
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
