"""How a kernel says that its input was bad: it notes the first fault of each kind, and goes on.

    log := halted, Fault × KINDS        int64, on the device

It also sets a bell, which is in the host's memory, so that the host can listen without waiting for the device.
"""

from typing import NamedTuple

import triton.language as tl

from holdall.kernels.gpu.language import Word, jit, kernel

# The kinds, in the order in which they explain each other: after bad offsets, good ids may reach the wrong table.
FALLING_OFFSETS = tl.constexpr(0)
FIRST_OFFSET = tl.constexpr(1)
LAST_OFFSET = tl.constexpr(2)
MISCOUNTED = tl.constexpr(3)
BAD_ID = tl.constexpr(4)
OTHER = tl.constexpr(5)
KINDS = 6


class Fault(NamedTuple):
    seen: Word
    subject: Word
    feature: Word
    bag: Word
    found: Word  # the offset or the id
    against: Word  # the offset before it, the count of ids or the count of rows


_FIELDS = tl.constexpr(len(Fault._fields))
LOG_WORDS = 1 + KINDS * len(Fault._fields)


class Alarm(NamedTuple):
    log: tl.tensor
    bell: tl.tensor
    subject: tl.tensor  # the host's number for what it launched


@jit
def report(
    alarm: Alarm, KIND: tl.constexpr, feature: tl.tensor, bag: tl.tensor, found: tl.tensor, against: tl.tensor
) -> None:
    fault = alarm.log + 1 + KIND * _FIELDS
    if tl.atomic_xchg(fault, 1) == 0:
        facts = alarm.subject, feature, bag, found, against
        for place in tl.static_range(len(facts)):
            tl.store(fault + 1 + place, facts[place])
        tl.atomic_xchg(alarm.log, 1)  # other programs may be reading it
        tl.store(alarm.bell, 1)


@kernel
def report_if(condition: tl.tensor, log: tl.tensor, bell: tl.tensor, subject: tl.tensor) -> None:
    if tl.load(condition):
        report(Alarm(log, bell, subject), OTHER, 0, 0, 0, 0)
