"""The names by which a piece of code can reach Python state."""

from __future__ import annotations

import dis
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

_BY_COMPUTED_NAME = frozenset(
    {"getattr", "hasattr", "setattr", "vars", "dir", "globals", "attrgetter", "__dict__"}
)


class Names(NamedTuple):
    """`attributes` include the code's strings, as for `getattr`. `computed`: it may use other names too."""

    globals: tuple[str, ...]
    attributes: frozenset[str]
    imports: tuple[str, ...]
    computed: bool


@lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    variables, imports = dict[str, None](), []
    attributes = {constant for constant in code.co_consts if type(constant) is str}
    for instruction in dis.get_instructions(code):
        if instruction.opname == "IMPORT_NAME":
            imports.append(instruction.argval)
        elif instruction.opname.endswith(("_GLOBAL", "_NAME", "_GLOBALS")):
            variables[instruction.argval] = None
        elif instruction.opcode in dis.hasname:
            attributes.add(instruction.argval)
    computed = not _BY_COMPUTED_NAME.isdisjoint(code.co_names)
    return Names(tuple(variables), frozenset(attributes), tuple(imports), computed)
