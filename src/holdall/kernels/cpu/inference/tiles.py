"""The inside of a matrix product: a block of the result, made one register tile at a time.

Each element is one chain of multiply-adds, in the order of the depth, whatever tile it falls in. So a row's result
does not depend on the rows beside it, on the size of the batch or on the count of threads.
"""

from collections.abc import Sequence
from typing import NamedTuple

from holdall.codegen import Builder, Operand, Pointer, Target, Value, Variable, f32, i16, i32, i64, routine, u64
from holdall.kernels import terms
from holdall.kernels.cpu.inference.panels import WIDTH
from holdall.kernels.cpu.inference.views import View, at_run_time, known
from holdall.kernels.terms import Term

TALLEST = 6  # rows in a tile
WIDEST = 4  # panels in a tile
UNROLL = 4  # of the tallest tile's loop. It counts where another thread shares the core


class Block(NamedTuple):
    """out = epilogue(left · panels, *operands).

    `left` is [rows, depth] of f32 or, against int8 panels, of int32 that each hold two int16.
    """

    left: View
    panels: Pointer
    panel_stride: Operand
    out: View  # with contiguous rows
    epilogue: Term
    operands: Sequence[View]
    resumes: Value  # whether `out` holds the sums over the depth before this
    finishes: Value  # whether this is the last of the depth
    finite: bool = False  # whether the panels are known to be, so that a zero on the left can be passed over

    def moved(self, row: Operand, column: Operand) -> "Block":
        return self._replace(
            left=self.left.moved(row),
            panels=self.panels + column // WIDTH * self.panel_stride,
            out=self.out.moved(row, column),
            operands=[operand.moved(row, column) for operand in self.operands],
        )


def shapes(target: Target) -> list[tuple[int, int]]:
    """The (rows, panels) of the tiles, tallest first. Their sums take three quarters of the registers at most."""
    room = max(1, target.registers * 3 // 4 * target.lanes // WIDTH)  # in rows of one panel
    heights = [height for height in (TALLEST, 4, 2, 1) if height <= room]
    return [(height, max(count for count in (1, 2, WIDEST) if height * count <= room)) for height in heights]


def multiply_block(k: Builder, block: Block) -> None:
    left, out, *operands = (at_run_time(k, view) for view in (block.left, block.out, *block.operands))
    _sweep(k, block._replace(left=left, panel_stride=k.coerce(block.panel_stride, i64), out=out, operands=operands))


@routine
def _sweep(k: Builder, block: Block) -> None:
    """A panel stays in the first cache while all the rows pass it. Layers with the same epilogue share this code."""
    rows, columns = block.out.shape
    first = k.constant(0, i64)
    for height, count in shapes(k.target):
        last, whole = rows - (rows - first) % height, columns - columns % (count * WIDTH)
        with k.when(first < last):
            with k.loop(0, whole, count * WIDTH) as column, k.loop(first, last, height) as row:
                _tile(k, block.moved(row, column), height, count)
            with k.loop(whole, columns, WIDTH) as column, k.loop(first, last, height) as row:
                _tile(k, block.moved(row, column), height, 1, columns - column)
        first = last


@routine
def _tile(k: Builder, block: Block, height: int, count: int, columns: Value | None = None) -> None:
    """`height` rows of `count` panels, or just so many `columns` of one."""
    lanes, element = k.target.lanes, block.left.address.element
    starts = range(0, count * WIDTH, lanes)
    sums = {(row, start): k.variable(0, element.vector(lanes)) for row in range(height) for start in starts}

    def load(view: View, row: int, start: int) -> Value:
        return view.at(row).load(start, lanes, None if columns is None else columns - start)

    def store(row: int, start: int, vector: Value) -> None:
        place = block.out.moved(row).address + start
        place.store(vector) if columns is None else place.store_first(columns - start, vector)

    with k.when(block.resumes, rarely=True):
        for place, total in sums.items():
            total.set(load(block.out, *place).broadcast(lanes).view(element))
    depth, done = block.left.shape[1], 0
    if height == 1 and block.finite and known(block.left.strides[1], 1):
        # One row waits for the weights to arrive, and after a ReLU it has no use for half of them.
        done = depth - depth % u64.bits
        with k.loop(0, done, u64.bits) as first:
            needed = k.variable((block.left.at(0).load(first, u64.bits) != 0).view(u64).lane(0))
            with k.while_(lambda: needed != 0, step=lambda: needed.set(needed & needed - 1)):
                _accumulate(k, block, sums, first + (needed & -needed).bit_length().view(i64) - 1)
    elif height == TALLEST and element.is_float:  # LLVM would reorder integer sums, and run out of registers
        done = depth - depth % UNROLL
        with k.loop(0, done, UNROLL) as level:
            for further in range(UNROLL):
                _accumulate(k, block, sums, level + further)
    with k.loop(done, depth) as level:
        _accumulate(k, block, sums, level)
    with k.when(block.finishes):
        for place, total in sums.items():
            operands = [load(operand, *place) for operand in block.operands]
            store(*place, terms.emit(k, block.epilogue, [total, *operands]).broadcast(lanes))
    with k.otherwise():
        for place, total in sums.items():
            store(*place, total.view(f32))


def _accumulate(k: Builder, block: Block, sums: dict[tuple[int, int], Variable], level: Value) -> None:
    """Add one level of the depth to each sum."""
    lanes, together = k.target.lanes, 1 if block.left.dtype == "float32" else 2
    panels = block.panels + level * (WIDTH * together)
    places = {start: panels + start // WIDTH * block.panel_stride + start % WIDTH * together for _, start in sums}
    weights = {start: place.load(lanes * together) for start, place in places.items()}
    for (row, start), total in sums.items():
        factor = block.left.at(row).load(level).broadcast(lanes)
        if together == 1:
            total.set(weights[start].to(f32).multiply_add(factor, total))
        else:
            total += _pair_products(weights[start].to(i16), factor.view(i16))


def _pair_products(a: Value, b: Value) -> Value:
    """a₀b₀ + a₁b₁, a₂b₂ + a₃b₃, ...: one instruction on x86."""
    products, lanes = a.to(i32) * b.to(i32), a.type.lanes or 0
    return products.shuffle([*range(0, lanes, 2)]) + products.shuffle([*range(1, lanes, 2)])
