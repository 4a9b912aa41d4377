"""The inspecting job: what a saved model holds, and where its time goes."""

from dataclasses import dataclass
from pathlib import Path
from statistics import median

from holdall.app.saved import open_model
from holdall.data.encoding import Encoding
from holdall.errors import HoldallError, InputError
from holdall.graph.ir import Graph, Node
from holdall.graph.model import Model
from holdall.graph.samples import Samples, batch_symbols
from holdall.graph.signature import Signature
from holdall.graph.stored.manifest import read_manifest

BATCH = 64
CALLS = 15  # each on inputs of its own, so that one call's rows do not wait in the cache for the next


@dataclass(frozen=True)
class Timing:
    shapes: list[tuple[int, ...]]  # of the inputs
    seconds: dict[Node, float]  # of the nodes that run a kernel


@dataclass(frozen=True)
class Inspection:
    part_bytes: dict[str, int]
    encoding: Encoding | None
    graph: Graph
    signature: Signature
    timing: Timing | str  # or why there is none


def inspect(path: Path, batch: int | None = None) -> Inspection:
    model, encoding = open_model(path)
    if batch is not None and not batch_symbols(model._graph):
        raise InputError(f"{path} was compiled for one batch size alone; leave --batch out")
    part_bytes = {part: sum(entry.size for entry in files.values()) for part, files in read_manifest(path).items()}
    try:
        timing: Timing | str = _timed(model, batch or BATCH)
    except (HoldallError, MemoryError) as error:
        timing = str(error)
    return Inspection(part_bytes, encoding, model._graph, model._signature, timing)


def _timed(model: Model, batch: int) -> Timing:
    samples = Samples(model._graph, model._signature, batch)
    for _ in range(2):  # the first round maps the pages in
        calls = [model._seconds_by_node(samples.draw(seed)) for seed in range(CALLS)]
    seconds = {node: float(median(call[node] for call in calls)) for node in calls[0]}
    return Timing([array.shape for array in samples.draw(0)], seconds)
