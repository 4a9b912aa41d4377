"""A gradient by distinct row: for each row, a chain of the terms that add up to it."""

from holdall.codegen import AddressOf, ArrayOf, Builder, Number, Record, Value, f32, i32, i64, u64
from holdall.kernels.cpu.matrix import CACHE_LINE, Accumulator, Row, leading_tile, tiles

# A fuller hash table probes more often, and each probe is a branch that cannot be predicted; an emptier one takes
# more of the cache. So it has this many slots an id at least, but half as many once it is past `ROOMY_BITS`.
SLOTS_AN_ID = 4
ROOMY_BITS = 16
CHAINS_AHEAD = 8  # how far ahead a chain's gradient is prefetched

_END = -1


class Term(Record):
    """`factor` times the gradient of one bag."""

    gradient = AddressOf(f32)
    factor = Number(f32)
    next = Number(i32)


class Chain(Record):
    row = Number(i64)
    head = Number(i32)


class Workspace(Record):
    """One thread's memory."""

    slots = AddressOf(i32)  # the hash table: a chain's number plus one, or zero
    chains = ArrayOf(Chain)
    terms = ArrayOf(Term)
    row = AddressOf(f32)


def workspace_sizes(ids: int, width: int) -> list[int]:
    """The bytes behind each field of a workspace for so many ids, in whole cache lines."""
    ids += 1  # a chain is always made ready beyond the last
    sizes = 2 * SLOTS_AN_ID * ids * i32.size, ids * Chain.itemsize, ids * Term.itemsize, width * f32.size
    return [size + -size % CACHE_LINE for size in sizes]


class ChainBuilder:
    """An open-addressing hash table from a row to its chain, for at most `ids` terms."""

    def __init__(self, k: Builder, workspace: Workspace, ids: Value) -> None:
        self._k, self._slots, self._chains, self._terms = k, workspace.slots, workspace.chains, workspace.terms
        bits = (SLOTS_AN_ID * ids.maximum(1) - 1).bit_length()
        self._bits = (bits > ROOMY_BITS).where(bits - 1, bits)
        self._slots.fill_with_zeros(1 << self._bits)
        self._term_count, self.count = k.variable(0), k.variable(0)

    def add(self, row: Value) -> Term:
        """A new term, at the head of the row's chain."""
        k, chains = self._k, self._chains
        mixed = row.view(u64) * 0xBF58476D1CE4E5B9  # unrelated to the hash that a part's rows have in common
        slot = k.variable(((mixed ^ mixed >> 32) * 0x94D049BB133111EB >> (64 - self._bits).view(u64)).view(i64))
        # Whether a row is new cannot be predicted, so nothing branches on it: an empty slot stands for the next
        # free chain, which is made ready for this row in case it is needed.
        chains[self.count].assign(row=row, head=_END)

        def chain_at_slot() -> Value:
            return (self._slots[slot] == 0).where(self.count, self._slots[slot].to(i64) - 1)

        with k.while_(lambda: chains[chain_at_slot()].row != row):
            slot.set(slot + 1 & (1 << self._bits) - 1)
        number = chain_at_slot()
        self._slots[slot] = (number + 1).to(i32)
        self.count += (number == self.count).to(i64)

        term = self._terms[self._term_count].assign(next=chains[number].head)
        chains[number].head = self._term_count.to(i32)
        self._term_count += 1
        return term


class DistinctRows:
    """Reads the `count` chains in a workspace."""

    def __init__(self, k: Builder, workspace: Workspace, count: Value, width: int) -> None:
        self._k, self._count, self._width = k, count, width
        self._chains, self._terms, self.scratch = workspace.chains, workspace.terms, Row(workspace.row)
        self.first_tile = leading_tile(width)

    def peek(self, number: Value) -> Chain:
        return self._chains[number.minimum(self._count - 1)]

    def sum_gradient(self, number: Value, into: Row) -> Value:
        """Add up a chain's terms, and give its row."""
        k, chain = self._k, self._chains[number]
        row, head, link = chain.row, chain.head, k.variable(_END, i32)
        Row(self._terms[self.peek(number + CHAINS_AHEAD).head].gradient).prefetch(self.first_tile)
        for tile in tiles(k, self._width, plain_sum=True):
            total = Accumulator(k, tile)
            link.set(head)
            with k.while_(lambda: link != _END):
                term = self._terms[link]
                total.add(Row(term.gradient), term.factor)
                link.set(term.next)
            total.store(into)
        return row
