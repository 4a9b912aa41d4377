"""Some blocks of threads: their registers, their shared memory, and which of them runs next."""

import numpy as np

from .instructions import TEAMS, execute
from .memory import refuse
from .parsing import Fault
from .values import decode, encode

GARBAGE = np.random.default_rng(0).integers(2**64, size=2**15, dtype=np.uint64)


class Machine:
    def __init__(self, program, heap, blocks, threads, shared_bytes):
        self.program, self.heap, self.threads, self.shared_bytes = program, heap, threads, shared_bytes
        self.count = len(blocks) * threads
        self.block, self.thread = blocks.repeat(threads), np.arange(self.count) % threads
        self.barriers = np.zeros(self.count, np.int64)  # how many each thread has passed
        self.shared = np.resize(GARBAGE, (len(blocks), shared_bytes // 16 * 2 + 2))  # each starts aligned
        self.registers = {}
        self.lanes = np.arange(self.count)  # the threads that run the present instruction

    def prepare(self, grid, arguments):
        """Parameters and symbols are kept as registers. Triton adds parameters for scratch space, which stay null."""
        given = {"%tid.x": self.thread, "%ntid.x": self.threads, "%laneid": self.thread % 32, "global_smem": 0}
        for axis, size, index in zip("xyz", grid, np.unravel_index(self.block, grid, order="F"), strict=False):
            given |= {f"%nctaid.{axis}": size, f"%ctaid.{axis}": index}
        arguments = iter(arguments)
        for name, kind in self.program.parameters.items():
            value = next(arguments, 0)
            given[name] = encode(np.array([value.data_ptr() if hasattr(value, "data_ptr") else value]), kind)
        self.registers = {name: np.full(self.count, value, np.uint64) for name, value in given.items()}

    def run(self):
        """Always runs the threads that are furthest behind, so that those which part at a branch meet again."""
        waiting = {0: np.ones(self.count, bool)}  # the threads that stand before each instruction
        while waiting:
            at, ready = self._choose(waiting)
            for target, threads in [(at, waiting.pop(at) & ~ready), *self._advance(at, ready)]:
                if threads.any():
                    waiting[target] = waiting.get(target, False) | threads

    def _choose(self, waiting):
        for at in sorted(waiting):
            team = self._team(at)
            if (ready := waiting[at].reshape(-1, team).all(1).repeat(team)).any():
                return at, ready
        raise Fault(f"{self.program.instructions[min(waiting)].origin}: threads wait for others that never come")

    def _team(self, at):
        """How many threads must run an instruction together."""
        return TEAMS.get(self.program.instructions[at].name, 1) or self.threads

    def _advance(self, start, ready):
        """Runs threads until they may part, meet others or have to wait, and says where they then stand."""
        active, meetings = np.flatnonzero(ready), set(self.program.labels.values())
        for at in range(start, len(self.program.instructions)):
            if at > start and (at in meetings or self._team(at) > self._team(start)):
                return [(at, ready)]
            instruction, self.lanes = self.program.instructions[at], active
            try:
                if instruction.guard:
                    self.lanes = active[self.read(instruction.guard, "pred")]
                if instruction.name in ("bra", "ret") and instruction.modifiers in ((), ("uni",)):
                    taken = self._mask(self.lanes)
                    jumps = [(self.program.labels[label], taken) for label in instruction.operands]
                    return [*jumps, (at + 1, ready & ~taken)]
                if instruction.name == "brx" and instruction.modifiers in (("idx",), ("idx", "uni")):
                    return [*self._switch(*instruction.operands), (at + 1, ready & ~self._mask(self.lanes))]
                if len(self.lanes):
                    execute(self, instruction)
            except Exception as error:  # with no traceback, for its frames hold arrays that are not safe to print
                reason = error if isinstance(error, Fault) else f"the emulator cannot run this ({error!r})"
                raise Fault(f"{instruction.origin}: {reason}") from None
        raise Fault(f"{instruction.origin}: threads run past the end")

    def _switch(self, index, table):
        choices, labels = self.read(index, "u32"), self.program.jump_tables[table]
        if (choices >= len(labels)).any():
            raise Fault("the index is beyond its table of labels")
        return [(self.program.labels[label], self._mask(self.lanes[choices == at])) for at, label in enumerate(labels)]

    def _mask(self, lanes):
        return np.bincount(lanes, minlength=self.count) > 0

    def read(self, operand, kind):
        """Gives an operand's value in each running thread, with a second axis for a vector."""
        if isinstance(operand, list):
            return np.stack([self.read(each, kind) for each in operand], -1)
        if isinstance(operand, int):
            return decode(np.full(len(self.lanes), operand, np.uint64), kind)
        if operand.startswith("!"):
            return ~self.read(operand[1:], kind)
        return decode(self._register(operand)[self._index()], kind)

    def write(self, operand, values, kind):
        if isinstance(operand, list):
            for each, column in zip(operand, values.T, strict=True):
                self.write(each, column, kind)
        elif operand != "_":
            self._register(operand)[self._index()] = encode(values, kind)

    def _index(self):
        return slice(None) if len(self.lanes) == self.count else self.lanes  # a slice is several times faster

    def _register(self, name):
        if name not in self.registers:
            if not {name, name.rstrip("0123456789")} & self.program.registers:
                raise Fault(f"the emulator does not know {name}")
            self.registers[name] = GARBAGE[len(self.registers) % 4096 :][: self.count].copy()
        return self.registers[name]

    def locate(self, instruction, address, size, written=None):
        """Checks an access by the running threads, and gives its addresses on the host."""
        shared, lanes = any(word.startswith("shared") for word in instruction.modifiers), self.lanes
        addresses = (self.read(address.base, "s32" if shared else "s64") + address.offset).astype(np.int64)
        refuse(addresses % size != 0, addresses, size, "misaligned")
        if shared:
            refuse((addresses < 0) | (addresses + size > self.shared_bytes), addresses, size, "outside shared memory")
            return self.shared.ctypes.data + lanes // self.threads * self.shared.strides[0] + addresses
        users = self.block[lanes], self.thread[lanes] // 32, self.barriers[lanes]
        self.heap.access(instruction.origin, addresses, size, *users, written)
        return addresses
