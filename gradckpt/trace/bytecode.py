"""The names that a piece of Python code reads and writes."""

import dis
import itertools
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType

_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "LOAD_DEREF", "LOAD_GLOBAL", "IMPORT_FROM")
_STORES = ("STORE_ATTR", "STORE_DEREF", "STORE_GLOBAL", "DELETE_ATTR")


@dataclass
class Names:
    read: dict[str, int] = field(default_factory=dict)  # each with its first line
    written: dict[str, int] = field(default_factory=dict)
    imports: set[str] = field(default_factory=set)
    globals: set[str] = field(default_factory=set)


@lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    names = Names()
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for instruction, following in itertools.pairwise(instructions):
        line = (instruction.positions and instruction.positions.lineno) or code.co_firstlineno
        appends = following.opname in _LOADS[:2] and following.argval == "append"
        if instruction.opname in _STORES or (appends and instruction.opname in _LOADS):
            names.written.setdefault(instruction.argval, line)
        elif instruction.opname in _LOADS or (
            instruction.opname == "LOAD_CONST" and isinstance(instruction.argval, str)
        ):
            names.read.setdefault(instruction.argval, line)  # any string may be an argument of getattr
        if instruction.opname == "IMPORT_NAME":
            names.imports.add(instruction.argval)
        if instruction.opname.endswith("_GLOBAL"):
            names.globals.add(instruction.argval)
    return names
