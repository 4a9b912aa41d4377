"""out = epilogue(left · right), for the three products of a layer that trains. Either side may be stored transposed.

A task packs its own columns of the right side, so no thread waits for another. Each element is one chain of
multiply-adds, so the result does not depend on the tasks.
"""

from typing import Literal, NamedTuple

from holdall.codegen import AddressOf, Builder, Job, Number, Operand, Tasks, f32, generated, i64
from holdall.kernels import terms
from holdall.kernels.cpu.inference.panels import WIDTH, pack_now
from holdall.kernels.cpu.inference.tiles import COLUMNS, ROWS, Block, multiply_block
from holdall.kernels.cpu.inference.views import View, parts

DEPTH = (
    256  # of the right side that is packed at once. More revisit the output less; a panel must stay in the first cache
)
SCRATCH = DEPTH * (COLUMNS + ROWS)  # numbers for each thread

_SUM, _OTHER, _ZERO = terms.Argument(0, "float32"), terms.Argument(1, "float32"), terms.Literal.of(0, "float32")
_EPILOGUES: dict[str, terms.Term] = {
    "none": _SUM,
    "bias and relu": terms.Call("max", "float32", (terms.Call("add", "float32", (_SUM, _OTHER)), _ZERO)),
    "where active": terms.Call("where", "float32", (terms.Call("le", "bool", (_OTHER, _ZERO)), _ZERO, _SUM)),
}


class Spec(NamedTuple):
    transposed: Literal["left", "right", "neither"]
    epilogue: Literal["none", "bias and relu", "where active"]  # the last is the derivative of a ReLU


class Product(Job):
    """Every matrix is contiguous."""

    left = AddressOf(f32)
    right = AddressOf(f32)
    out = AddressOf(f32)
    other = AddressOf(f32)  # the bias [columns], or a ReLU's output [rows, columns]
    rows = Number(i64)
    depth = Number(i64)  # at least 1
    columns = Number(i64)
    task_rows = Number(i64)
    scratch = AddressOf(f32)


@generated
def multiply(k: Builder, spec: Spec, job: Product) -> None:
    rows, depth, columns, task_rows = job.rows, job.depth, job.columns, job.task_rows
    left = View(job.left, "float32", (rows, depth), (1, rows) if spec.transposed == "left" else (depth, 1))
    right = View(job.right, "float32", (depth, columns), (1, depth) if spec.transposed == "right" else (columns, 1))
    out = View(job.out, "float32", (rows, columns), (columns, 1))
    other = out._replace(address=job.other, strides=(0 if spec.epilogue == "bias and relu" else columns, 1))
    panels = job.scratch + job.worker() * SCRATCH
    strips = parts(columns, COLUMNS)

    with Tasks(k, job).claim(parts(rows, task_rows) * strips) as task:
        first, column = task // strips * task_rows, task % strips * COLUMNS
        last, strip = (first + task_rows).minimum(rows), (column, (columns - column).minimum(COLUMNS))
        with k.loop(0, depth, DEPTH) as level:
            levels = level, (depth - level).minimum(DEPTH)
            pack_now(k, right.part(levels, strip), panels)
            with k.loop(first, last, ROWS) as row:
                own: tuple[Operand, Operand] = row, (last - row).minimum(ROWS)
                factors = left.part(own, levels)
                if spec.transposed == "left":
                    factors = _gathered(
                        k, factors, factors._replace(address=panels + DEPTH * COLUMNS, strides=(1, ROWS))
                    )
                operands = [] if spec.epilogue == "none" else [other.part(own, strip)]
                ends = level > 0, level + DEPTH >= depth
                epilogue = _EPILOGUES[spec.epilogue]
                multiply_block(
                    k, Block(factors, panels, levels[1] * WIDTH, out.part(own, strip), epilogue, operands, *ends)
                )


def _gathered(k: Builder, scattered: View, compact: View) -> View:
    """In place, each level would lie in another page, and at a power of two all in one set of the cache."""
    rows, depth = scattered.shape
    with k.loop(depth) as level, k.loop(0, rows, WIDTH) as row:
        compact.moved(row, level).address.store(scattered.moved(row, level).address.load_first(rows - row, WIDTH))
    return compact
