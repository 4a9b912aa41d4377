"""Codes of less than a byte, to and from a vector with a byte for each. Only their own bytes are touched."""

import operator
from functools import reduce

from holdall.codegen import Pointer, Value, u8, u32


def load_packed(address: Pointer, lanes: int, bits: int) -> Value:
    """Each lane takes a copy of the word that holds its code and shifts it down, so no code changes its lane."""
    size, in_a_word = -(-lanes * bits // 8), u32.bits // bits
    words = address.load(size).padded(size + -size % u32.size).view(u32)
    shifts = address.k.lane_numbers(u32.vector(lanes)) % in_a_word * bits
    return (words.shuffle([lane // in_a_word for lane in range(lanes)]) >> shifts & (1 << bits) - 1).to(u8)


def store_packed(address: Pointer, codes: Value, bits: int) -> None:
    """What is left of the last byte is zero."""
    lanes, in_a_byte = codes.type.lanes or 1, u8.bits // bits
    places = (
        codes.shuffle([min(first + place, lanes) for first in range(0, lanes, in_a_byte)]) << place * bits
        for place in range(in_a_byte)
    )
    address.store(reduce(operator.or_, places))
