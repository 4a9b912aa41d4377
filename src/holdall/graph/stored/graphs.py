"""The `graph` part of a saved model: its nodes in order, how it is called, and its constants."""

from dataclasses import dataclass

from holdall.graph.ir import Constant, Graph, Input, Node, Op, Tensor, TensorType, require
from holdall.graph.model import Model
from holdall.graph.ops import Search
from holdall.graph.signature import Signature
from holdall.graph.stored import codec
from holdall.graph.stored.arrays import ALIGNMENT
from holdall.graph.stored.folder import Part


@dataclass(frozen=True)
class _Line:
    results: dict[str, TensorType]  # the types follow from the rest, and are there to be read and checked
    op: Op
    inputs: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Document:
    signature: Signature
    nodes: tuple[_Line, ...]
    outputs: tuple[str, ...]


def to_part(graph: Graph, signature: Signature) -> Part:
    names = graph.names
    constants = {
        id(t.op.array): (f"{name} {t.op.name}", t.op.array) for t, name in names.items() if isinstance(t.op, Constant)
    }
    lines = tuple(
        _Line({names[tensor]: tensor.type for tensor in node.outputs}, node.op, (*map(names.__getitem__, node.inputs),))
        for node in graph.nodes
    )
    described = _Document(signature, lines, (*map(names.__getitem__, graph.outputs),))
    document = codec.encode(described, _Document, {key: name for key, (name, _) in constants.items()})
    arrays = dict(constants.values())
    codec.decode(document, _Document, "graph", arrays)  # so that nothing is saved that could not be read
    return document, arrays


def from_part(part: Part, threads: int | None = None) -> Model:
    """Raises `ValueError` unless the model is sound. It compiles nothing."""
    data, arrays = part
    for name, array in arrays.items():
        require(not array.size or array.ctypes.data % ALIGNMENT == 0, f"{name!r} is not aligned to {ALIGNMENT} bytes")
    document = codec.decode(data, _Document, "graph", arrays)
    tensors: dict[str, Tensor] = {}

    def found(names: tuple[str, ...]) -> tuple[Tensor, ...]:
        for name in names:
            require(name in tensors, f"the graph reads {name!r} before any node gives it")
        return tuple(tensors[name] for name in names)

    for line in document.nodes:
        outputs = Node(line.op, found(line.inputs)).outputs
        if isinstance(line.op, Search):
            _require_rising(line.op, found(line.inputs))
        given, stated = [tensor.type for tensor in outputs], [*line.results.values()]
        if given != stated:
            raise ValueError(f"{line.op} gives {', '.join(map(str, given))}, not {', '.join(map(str, stated))}")
        require(tensors.keys().isdisjoint(line.results), f"two nodes give one of {[*line.results]}")
        tensors |= zip(line.results, outputs, strict=True)
    inputs = tuple(tensor for tensor in tensors.values() if isinstance(tensor.op, Input))
    return Model(Graph(inputs, found(document.outputs)), document.signature, threads)


def _require_rising(op: Search, inputs: tuple[Tensor, ...]) -> None:
    for table, keys, _, _ in op.grouped(inputs):
        rises = isinstance(keys.op, Constant) and (keys.op.array[:-1] < keys.op.array[1:]).all()
        require(rises, f"the keys of the id map of table {table!r} are not constants that rise")
