"""A trained model as plain data: the parts that go into its folder."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from holdall.app.folder import damaged, read_folder, write_folder
from holdall.data import Encoding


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


@dataclass(frozen=True)
class SavedModel:
    encoding: Encoding
    architecture: Architecture
    weights: Mapping[str, NDArray[np.float32]]  # by state_dict key

    def save(self, path: Path) -> None:
        described = {"model": "dlrm", **asdict(self.architecture)}
        write_folder(path, {"encoding": self.encoding.to_stored(), "weights": (described, self.weights)})

    @classmethod
    def load(cls, path: Path) -> Self:
        encoding, (described, weights) = read_folder(path, ["encoding", "weights"])
        for name, array in weights.items():
            if array.dtype != np.float32 or not np.isfinite(array).all():
                raise damaged(path, f"{name} does not hold finite float32 values")
        try:
            return cls(Encoding.from_stored(*encoding), Architecture.from_stored(described), weights)
        except ValueError as error:
            raise damaged(path, error) from None
