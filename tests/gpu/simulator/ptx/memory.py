"""Raw memory, and the checks on the global part of it."""

from types import SimpleNamespace

import numpy as np

from .parsing import Fault

WIDEST = 16  # bytes in an access. Since each is aligned, it lies within one line of this size.
READ = 256  # stands in for the byte that an access writes, if it only reads


def cells(addresses, dtype):
    """Gives an array that spans some aligned addresses, and the index of each. Nothing between may be touched."""
    size, first = np.dtype(dtype).itemsize, int(addresses.min())
    indices = (addresses - first) // size
    interface = {"data": (first, False), "shape": (int(indices.max()) + 1,), "typestr": np.dtype(dtype).str}
    return np.asarray(SimpleNamespace(__array_interface__=interface)), indices


def load(addresses, size):
    """Gives bytes, shaped (addresses, size)."""
    array, indices = cells(addresses, f"V{size}")
    return array[indices].view(np.uint8).reshape(-1, size)


def store(addresses, data):
    array, indices = cells(addresses, f"V{data.shape[1]}")
    array[indices] = data.view(array.dtype)[:, 0]


def refuse(wrong, addresses, size, reason):
    if wrong.any():
        raise Fault(f"the access of {size} bytes at {addresses[wrong][0]:#x} is {reason}")


class GlobalMemory:
    """Checks each access against the allocations, and logs it so as to find races when the launch ends."""

    def __init__(self, allocations):
        allocations = [(1, 2**62)] if allocations is None else [(0, 0), *sorted(allocations)]
        self.starts, stops = np.array(allocations, np.int64).T
        self.stops = np.maximum.accumulate(stops)  # allocations may nest
        self.log = []

    def access(self, origin, addresses, size, block, warp, barriers, written=None):
        """An atomic counts as a read, since it too conflicts with plain writes alone."""
        stops = self.stops[np.searchsorted(self.starts, addresses, "right") - 1]
        refuse((addresses <= 0) | (addresses > stops - size), addresses, size, "outside every allocation")
        self.log.append((origin, size, written, np.stack([addresses, block, warp, barriers])))

    def check_races(self):
        """A byte is raced for if it has two users and two uses: for then some pair of accesses differs in both."""
        if (suspects := self._suspects()) is None:
            return
        address, block, warp, barriers, value, entry = suspects
        for scope, user, users in (
            ([address], block, "blocks"),
            ([address, block, barriers], warp, "warps, with no barrier between,"),
        ):
            group = _groups(*scope)
            if (raced := _varies(user, group) & _varies(value, group)).any():
                members = np.flatnonzero(group == group[raced][0])
                a, b = next((a, b) for a in members for b in members if user[a] != user[b] and value[a] != value[b])
                raise Fault(
                    f"two {users} race for the byte at {address[a]:#x}:"
                    + "".join(f"\n  block {block[i]}, warp {warp[i]}: {self.log[entry[i]][0]}" for i in (a, b))
                )

    def _suspects(self):
        """Spells out, byte by byte, the accesses to lines that are written and that several warps use."""
        if all(written is None for _, _, written, _ in self.log):
            return None
        address, block, warp, _ = np.hstack([table for *_, table in self.log])
        counts = [table.shape[1] for *_, table in self.log]
        writes = np.repeat([written is not None for _, _, written, _ in self.log], counts)
        line = _groups(address // WIDEST)
        suspect = _varies(32 * block + warp, line) & (np.bincount(line, writes) > 0)[line]
        columns = []
        for entry, keep in enumerate(np.split(suspect, np.cumsum(counts)[:-1])):
            if keep.any():
                _, size, written, table = self.log[entry]
                table = table[:, keep].repeat(size, 1)
                table[0] += np.arange(table.shape[1]) % size
                value = np.full_like(table[0], READ) if written is None else written[keep].ravel()
                columns.append(np.vstack([table, value, np.full_like(table[0], entry)]))
        return np.hstack(columns) if columns else None


def _groups(*keys):
    """Numbers the distinct combinations of keys, and gives each element the number of its own."""
    order = np.lexsort(keys)
    group = np.zeros_like(order)
    group[order[1:]] = np.diff(np.stack(keys)[:, order]).any(0).cumsum()
    return group


def _varies(values, group):
    """Says of each element whether its group holds more than one value."""
    sample = np.empty_like(values)
    sample[group] = values
    return (np.bincount(group, values != sample[group]) > 0)[group]
