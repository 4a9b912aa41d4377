"""The kinds of model that the job trains, and their sizes."""

from dataclasses import asdict, dataclass
from typing import Any, Self

MODELS = ("dlrm", "dcn", "deepfm")


@dataclass(frozen=True)
class Architecture:
    """All but what follows from the encoding."""

    model: str
    embedding_dim: int
    dense_layers: list[int]  # the last is embedding_dim
    over_layers: list[int]  # the last is 1
    cross_layers: int = 0  # of a dcn, as is the rank
    cross_rank: int = 0

    @classmethod
    def usual(cls, model: str) -> Self:
        return cls(model, 16, [64, 16], [128, 1], *((2, 32) if model == "dcn" else ()))

    def to_stored(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_stored(cls, document: Any) -> Self:
        match document:
            case {
                "model": model,
                "embedding_dim": width,
                "dense_layers": [*dense],
                "over_layers": [*over],
                "cross_layers": int(layers),
                "cross_rank": int(rank),
            } if model in MODELS:
                sizes = (width, *dense, *over, *((layers, rank) if model == "dcn" else ()))
                if all(isinstance(n, int) and n > 0 for n in sizes) and dense[-1:] == [width] and over[-1:] == [1]:
                    return cls(model, width, dense, over, layers, rank)
        raise ValueError(f"this holdall does not know the architecture {document}")
