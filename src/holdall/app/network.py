"""The torch model behind the commands, and how encoded examples go through it."""

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray

from holdall.app.saved import Architecture
from holdall.data import Encoding, Examples
from holdall.jagged import KeyedJaggedTensor
from holdall.models import DLRM
from holdall.nn import EmbeddingBagCollection, EmbeddingBagConfig, PoolingType

# DLRM sees a table only through dot products. Rows that start around a common vector, not around zero, make each
# product linear in either row at first, so single effects are learned before there are rows enough for pairs.
FIRST_VALUES = (0.0, 0.1)
SCORED_FLOATS = 1 << 22  # a scoring batch's widest activation; more would fall out of the CPU's caches


class Network:
    def __init__(self, encoding: Encoding, architecture: Architecture) -> None:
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
        self.model = DLRM(
            EmbeddingBagCollection(tables), encoding.dense_width, architecture.dense_layers, architecture.over_layers
        )
        self._keys = list(encoding.features)
        vectors = len(tables) + 1
        self._scored_rows = max(1, SCORED_FLOATS // (vectors * max(vectors, architecture.embedding_dim)))

    def __call__(self, examples: Examples) -> torch.Tensor:
        """Logits [rows]."""
        values, offsets = torch.from_numpy(examples.values), torch.from_numpy(examples.offsets)
        ids = KeyedJaggedTensor(keys=self._keys, values=values, offsets=offsets)
        logits: torch.Tensor = self.model(torch.from_numpy(examples.dense), ids)
        return logits.squeeze(1)

    @torch.no_grad()
    def logits(self, examples: Examples) -> NDArray[np.float32]:
        """Logits [rows] for any number of rows, in bounded memory."""
        batches = np.split(np.arange(len(examples)), range(self._scored_rows, len(examples), self._scored_rows))
        return np.concatenate([self(examples.take(rows)).numpy() for rows in batches])

    @torch.no_grad()
    def rescale(self, slope: float, shift: float) -> None:
        """Turn every logit x into slope * x + shift, by changing the last layer."""
        self.model.get_parameter("over_arch.model.1.weight").mul_(slope)
        self.model.get_parameter("over_arch.model.1.bias").mul_(slope).add_(shift)

    def weights(self) -> dict[str, NDArray[np.float32]]:
        """A copy of the state_dict."""
        return {name: tensor.numpy().copy() for name, tensor in self.model.state_dict().items()}

    def load(self, weights: Mapping[str, NDArray[np.float32]]) -> None:
        self.model.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
