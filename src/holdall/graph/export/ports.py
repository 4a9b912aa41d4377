"""A model's inputs and outputs as flat lists of named arrays."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from holdall.graph.ir import Graph, Tensor
from holdall.graph.signature import Array, Form, Jagged, Keyed, Signature, leaves


class Port(NamedTuple):
    name: str
    tensor: Tensor
    note: str  # what its type does not say, such as the order of its keys


def inputs_of(graph: Graph, signature: Signature) -> list[Port]:
    names = [name or "input" for name in graph.input_names]
    notes = {index: note for index, _, note in _arrays(signature.parameters, "")}
    return _ports(graph.inputs, names, notes)


def outputs_of(graph: Graph, signature: Signature) -> list[Port]:
    """Each is named by its path in the result: `output`, `output.0`, `output.scores.values`."""
    found = [*_arrays(signature.result, "output")][::-1]  # an output that is there twice keeps its first name
    paths = {index: path for index, path, _ in found}
    names = [paths.get(index, f"output.{index}") for index in range(len(graph.outputs))]
    return _ports(graph.outputs, names, {index: note for index, _, note in found})


def distinct(names: Iterable[str]) -> list[str]:
    """A name that is taken gets a number."""
    taken: dict[str, None] = {}
    for name in names:
        candidates = (f"{name}_{number}" if number > 1 else name for number in range(1, len(taken) + 2))
        taken[next(candidate for candidate in candidates if candidate not in taken)] = None
    return [*taken]


def _ports(tensors: Sequence[Tensor], names: Sequence[str], notes: dict[int, str]) -> list[Port]:
    return [Port(name, tensors[index], notes.get(index, "")) for index, name in enumerate(distinct(names))]


def _arrays(form: Form, root: str) -> Iterator[tuple[int, str, str]]:
    """The index, path and note of each."""
    for path, leaf in leaves(form, root):
        match leaf:
            case Array(index):
                yield index, path, ""
            case Keyed(values, keys, widths, axis):
                yield values, path, f"along axis {axis}: {', '.join(map('{} of {!r}'.format, widths, keys))}"
            case Jagged(values, offsets, weights, keys):
                order = f"; all bags of one key, then of the next: {', '.join(map(repr, keys))}" if keys else ""
                yield values, f"{path}.values", "bag after bag"
                yield offsets, f"{path}.offsets", f"where each bag starts, and where the last ends{order}"
                if weights is not None:
                    yield weights, f"{path}.weights", "one for each value"
