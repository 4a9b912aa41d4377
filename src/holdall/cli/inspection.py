"""What `holdall inspect` prints. Names come from the model's file, so none is trusted to be printable."""

from collections.abc import Iterable, Sequence

from rich.filesize import decimal
from rich.table import Column

from holdall.app.inspect import Inspection, Timing
from holdall.cli.display import console, new_table, printable, say
from holdall.graph.tables import tables_of

_NUMBERS = {"size", "rows", "width", "bytes"}


def show_inspection(found: Inspection) -> None:
    graph, timing = found.graph, found.timing
    _show(("part", "size"), ((part, decimal(size)) for part, size in found.part_bytes.items()))

    columns = {key: feature.column for key, feature in found.encoding.features.items()} if found.encoding else {}
    if tables := tables_of(graph):
        rows = [
            (t.name, ", ".join(columns.get(key, key) for key in t.keys), t.format, t.rows, t.width, t.bytes)
            for t in tables
        ]
        total = ("all", "", "", sum(table.rows for table in tables), "", sum(table.bytes for table in tables))
        _show(("table", "column" if columns else "feature", "format", "rows", "width", "bytes"), [*rows, total])

    shapes = [[*shape] for shape in timing.shapes] if isinstance(timing, Timing) else [""] * len(graph.inputs)
    inputs = ((t.op.name, t.type, shape) for t, shape in zip(graph.inputs, shapes, strict=True))  # type: ignore[attr-defined]
    _show(("input", "type", "timed at"), inputs)
    _show(("output", "type"), ((number, tensor.type) for number, tensor in enumerate(graph.outputs)))

    seconds = timing.seconds if isinstance(timing, Timing) else {}
    whole = sum(seconds.values())
    for node, line in graph.lines().items():
        cost = f"{seconds[node] * 1e6:,.1f} µs {seconds[node] / whole:4.0%}" if seconds.get(node) else ""
        say(f"{cost:>17}  {printable(line)}", style=None if cost or not seconds else "dim")
    if isinstance(timing, Timing):
        say(f"\n{whole * 1e6:,.1f} µs in all, on one thread and generated inputs. Timing adds about 1 µs a step.")
    else:
        say(f"\nNot timed, since the generated inputs do not suit the model: {printable(timing)}")


def _show(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = new_table(
        *(Column(name, justify="right" if name in _NUMBERS else "left", overflow="fold") for name in headers)
    )
    for row in rows:
        table.add_row(*(f"{cell:,}" if isinstance(cell, int) else printable(str(cell)) for cell in row))
    console().print(table)
    say("")
