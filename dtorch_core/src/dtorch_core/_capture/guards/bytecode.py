"""Whose a piece of code is, and the names by which it can reach Python state."""

from __future__ import annotations

import dis
import sys
import sysconfig
from collections.abc import Mapping
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_BY_COMPUTED_NAME = frozenset(
    {"getattr", "hasattr", "setattr", "vars", "dir", "globals", "attrgetter", "__dict__"}
)


def is_users(namespace: Mapping[str, Any]) -> bool:
    """Whether these are the globals of a module that is no installed library's."""
    name, file = str(namespace.get("__name__")), str(namespace.get("__file__"))
    package = name.partition(".")[0]
    known = package.startswith("dtorch_") or package == "torch" or package in sys.stdlib_module_names
    return not known and not file.startswith(_LIBRARIES)


class Names(NamedTuple):
    """The names that a piece of code uses.

    `attributes` include its strings, as for `getattr`. If `computed`, it may build other names too.
    """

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
