"""The embedding tables that a graph reads."""

from typing import NamedTuple

from holdall.graph.ir import Constant, Graph, Tensor
from holdall.graph.ops import Feature, Lookup


class Table(NamedTuple):
    name: str
    keys: tuple[str, ...]  # of the features that read it
    format: str
    rows: int
    width: int
    bytes: int


def tables_of(graph: Graph) -> list[Table]:
    """A table that several features share counts once. One that the graph works out on each call does not count."""
    readers: dict[Tensor, list[Feature]] = {}
    for node in graph.nodes:
        for feature, (table, *_) in node.op.grouped(node.inputs) if isinstance(node.op, Lookup) else ():
            readers.setdefault(table, []).append(feature)
    return [_table(tensor.op, features) for tensor, features in readers.items() if isinstance(tensor.op, Constant)]


def _table(stored: Constant, features: list[Feature]) -> Table:
    first, keys = features[0], tuple(feature.key for feature in features)
    return Table(first.table, keys, first.format, len(stored.array), first.width, stored.array.nbytes)
