"""Any text as an identifier, a string or a comment that both C and C++ accept."""

import re
from collections.abc import Iterable

from holdall.graph.export.ports import distinct

# Keywords, and the lower-case macros of compilers and their libraries.
_TAKEN = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char class co_await co_return co_yield compl
    complex concept const const_cast consteval constexpr constinit continue contract_assert decltype default delete do
    double dynamic_cast else enum errno explicit export extern false far float for friend goto i386 if imaginary inline
    int interface linux long math_errhandling mutable namespace near new noexcept noreturn not not_eq nullptr operator
    or or_eq private protected public register reinterpret_cast requires restrict return short signed sizeof small
    static static_assert static_cast stderr stdin stdout struct switch template this thread_local throw true try typedef
    typeid typename typeof typeof_unqual union unix unsigned using virtual void volatile while xor xor_eq
"""


def identifiers(names: Iterable[str]) -> list[str]:
    """All different, and in lower case, where few macros are."""
    return distinct(map(_identifier, names))


def _identifier(name: str) -> str:
    word = "_".join(re.findall("[a-z0-9]+", name.lower()))
    word = word if word[:1].isalpha() else f"x{word}"
    return f"{word}_" if word in _TAKEN.split() or word.endswith("_t") else word


def utf8(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


def string(text: str) -> str:
    """An octal escape ends after three digits, as a hexadecimal one does not. `?` could start a trigraph."""
    plain = {*range(0x20, 0x7F)} - {*b'"\\?'}
    return '"' + "".join(chr(byte) if byte in plain else f"\\{byte:03o}" for byte in utf8(text)) + '"'


def comment(text: str) -> str:
    """On one line, with nothing inside that opens or closes a comment or is a trigraph."""
    printable = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
    return "/* " + re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", " ", printable) + " */"
