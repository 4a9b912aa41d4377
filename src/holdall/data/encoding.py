"""The fitted features of a model: how any file's columns become its inputs, and how that is stored."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from holdall.data.cells import HASH
from holdall.data.examples import Encoded
from holdall.data.features import Feature, IdFeature, NumberFeature
from holdall.data.source import Batch


@dataclass(frozen=True)
class Encoding:
    label: str
    features: Mapping[str, Feature]  # by the name of the table, in the model's order

    @property
    def columns(self) -> list[str]:
        """The columns that a file needs to be scored. One column may feed two features."""
        return list(dict.fromkeys(feature.column for feature in self.features.values()))

    @property
    def dense_width(self) -> int:
        return max(1, sum(feature.kind == "number" for feature in self.features.values()))

    def encode(self, batch: Batch) -> list[Encoded]:
        return [batch.read(feature.column, feature.read) for feature in self.features.values()]

    def to_stored(self) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
        """A JSON document, and the arrays that go with it."""
        features = self.features.items()
        described = [{"table": table, "column": each.column, "kind": each.kind} for table, each in features]
        arrays = {f"{table}.knots": each.knots for table, each in features if isinstance(each, NumberFeature)}
        return {"label": self.label, "hash": HASH, "features": described}, arrays

    @classmethod
    def from_stored(cls, document: Any, arrays: Mapping[str, NDArray[Any]]) -> Self:
        """Undo `to_stored`. Raises ValueError, with the cause, for anything that it could not have written."""
        match document:
            case {"label": str(label), "hash": hashed_by, "features": [_, *_] as described}:
                if hashed_by != HASH:
                    raise ValueError(f"its ids were hashed by {hashed_by}, and this holdall has only {HASH}")
                features = dict(_stored_feature(entry, arrays) for entry in described)
                if len(features) < len(described):
                    raise ValueError("two features share a table")
                if unused := arrays.keys() - {f"{table}.knots" for table in features}:
                    raise ValueError(f"its encoding has {min(unused)}, which this holdall does not use; train it again")
                return cls(label, features)
        raise ValueError("the encoding lacks its label, hash or features")


def _stored_feature(entry: Any, arrays: Mapping[str, NDArray[Any]]) -> tuple[str, Feature]:
    match entry:
        case {"table": str(table), "column": str(column), "kind": "number"}:
            return table, NumberFeature(column, _increasing(arrays, f"{table}.knots"))
        case {"table": str(table), "column": str(column), "kind": "id" | "list" as kind}:
            return table, IdFeature(kind, column)
    raise ValueError(f"this holdall does not know the feature {entry}")


def _increasing(arrays: Mapping[str, NDArray[Any]], name: str) -> NDArray[np.float64]:
    """A binary search over anything else would give wrong rows without failing."""
    array = arrays.get(name)
    if array is None or array.dtype != np.float64 or array.ndim != 1 or len(array) == 0:
        raise ValueError(f"{name} is missing, or is not a vector of float64")
    if not (np.isfinite(array).all() and (array[1:] > array[:-1]).all()):
        raise ValueError(f"{name} is not finite and increasing")
    return array
