"""Batching the lookups."""

from collections import defaultdict

from holdall.graph.ir import Graph, Node, Tensor
from holdall.graph.ops import Lookup


def merge_lookups(graph: Graph) -> Graph:
    """lookup(a), lookup(b)  →  lookup(a, b),  for all that come after equally many other lookups."""
    depths: dict[Node, int] = {}
    for node in graph.nodes:
        depths[node] = max((depths[x.node] for x in node.inputs), default=0) + isinstance(node.op, Lookup)
    groups = defaultdict[int, list[Node]](list)
    for node in graph.nodes:
        if isinstance(node.op, Lookup):
            groups[depths[node]].append(node)
    if all(len(group) == 1 for group in groups.values()):
        return graph

    new: dict[Tensor, Tensor] = {}
    for node in sorted(graph.nodes, key=depths.__getitem__):  # so that a group's inputs all come before it
        if node.outputs[0] not in new:
            group = groups[depths[node]] if isinstance(node.op, Lookup) else [node]
            inputs = tuple(new[x] for member in group for x in member.inputs)
            if len(group) > 1:
                node = Node(Lookup(tuple(each for member in group for each in member.op.features)), inputs)  # type: ignore[attr-defined]
            elif inputs != node.inputs:
                node = Node(node.op, inputs)
            new |= zip((x for member in group for x in member.outputs), node.outputs, strict=True)
    return Graph(graph.inputs, tuple(new[x] for x in graph.outputs))
