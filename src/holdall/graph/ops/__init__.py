"""The graph's operators. Each says what types it takes and gives, and how it runs."""

from holdall.graph.ops.checks import CheckOffsets, Require
from holdall.graph.ops.elementwise import Map, Range, Reduce, Scan, apply, cast, literal, size_of
from holdall.graph.ops.indexing import Feature, Gather, Lookup, Search
from holdall.graph.ops.products import Linear, MatMul, Pairs
from holdall.graph.ops.views import Concat, Expand, Permute, Reshape, Slice

__all__ = [
    "CheckOffsets",
    "Concat",
    "Expand",
    "Feature",
    "Gather",
    "Linear",
    "Lookup",
    "Map",
    "MatMul",
    "Pairs",
    "Permute",
    "Range",
    "Reduce",
    "Require",
    "Reshape",
    "Scan",
    "Search",
    "Slice",
    "apply",
    "cast",
    "literal",
    "size_of",
]
