"""Reads the PTX of one kernel. An instruction is written `@guard name.modifiers.types operands;`."""

import functools
import re
from typing import NamedTuple

TYPE = re.compile(r"pred|[bsuf](8|16|32|64)|bf16|(s|u|f|bf)16x2")
OPERAND = re.compile(r"\{[^}]*\}|\[[^]]*\]|[^,\s]+")
INSTRUCTION = re.compile(r"(?:@(\S+)\s+)?(\S+)(.*)")
JUMP_TABLE = re.compile(r"(\S+):\s*\.branchtargets([^;]*);")


class Fault(Exception):
    """Something that a GPU would refuse or get wrong, or that the emulator does not know."""


class Address(NamedTuple):
    base: str
    offset: int


class Instruction(NamedTuple):
    guard: str | None  # a predicate, as in "%p1" or "!%p1"
    name: str
    modifiers: tuple[str, ...]
    types: tuple[str, ...]
    operands: list  # each a name, the bits of a constant, an Address, or a list for a vector
    origin: str  # the kernel, the line of its source and the instruction's text


class Program(NamedTuple):
    parameters: dict[str, str]  # the type of each, in order
    registers: set[str]  # as declared: "%r" stands for %r1, %r2 and so on
    labels: dict[str, int]
    jump_tables: dict[str, list[str]]  # the labels that `brx.idx` chooses among
    instructions: list[Instruction]


@functools.cache
def parse(ptx: str) -> Program:
    kernel, header, body = re.search(r"\.entry (\S+)\((.*?)\).*?^\{(.*?)^\$L__func_end", ptx, re.S | re.M).groups()
    files = dict(re.findall(r'\.file\s+(\d+) "(.*?)"', ptx))
    parameters = {name: kind for kind, name in re.findall(r"\.param \.(\w+).* (\w+)", header)}
    jump_tables = {name: OPERAND.findall(labels) for name, labels in JUMP_TABLE.findall(body)}
    program = Program(parameters, set(), {}, jump_tables, [])
    source, inline = "an unknown line", False
    for line in JUMP_TABLE.sub("", body).splitlines():
        inline = "begin inline asm" in line or (inline and "end inline asm" not in line)
        for statement in line.partition("//")[0].split(";"):
            text = " ".join(statement.split()).lstrip("{} ")  # braces open and close the scopes of inline assembly
            if text.startswith(".loc "):
                _, file, number, *_ = text.split()
                if not inline and number != "0":  # inline assembly numbers its own lines
                    source = f"{files[file]}:{number}"
            elif text.startswith(".reg "):
                program.registers.update(re.findall(r"[ ,]([%\w]+)", text))
            elif text.endswith(":"):
                program.labels[text[:-1]] = len(program.instructions)
            elif text and not text.startswith(".pragma"):
                program.instructions.append(_instruction(text, f"{kernel} at {source}, `{text}`"))
    return program


def _instruction(text, origin):
    guard, opcode, operands = INSTRUCTION.fullmatch(text).groups()
    name, *words = opcode.split(".")
    types = tuple(filter(TYPE.fullmatch, words))
    modifiers = tuple(word for word in words if word not in types)
    return Instruction(guard, name, modifiers, types, [_operand(each) for each in OPERAND.findall(operands)], origin)


def _operand(text):
    if text.startswith("{") or "|" in text:
        return [_operand(each) for each in re.findall(r"[^{},|\s]+", text)]
    if text.startswith("["):
        base, _, offset = text.strip("[]").replace(" ", "").partition("+")
        return Address(_operand(base), int(offset or 0))
    if text.startswith(("0f", "0d")):
        return int(text[2:], 16)
    return int(text.rstrip("U"), 0) % 2**64 if text[0] in "-0123456789" else text
