"""The line of the user's program that made a call."""

import os
import sys
from functools import lru_cache
from types import CodeType, FrameType

import torch

Site = tuple[CodeType, int] | str | None
"""A code object and a bytecode offset. Finding the line number is slow, so it waits until it is needed.

What `describe_site` gives is a Site too, and one that pickles.
"""

_library_folders = {
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(__file__) + os.sep,
}
_is_library: dict[str, bool] = {}


def hide_folder(folder: str) -> None:
    """Never report a line in this folder: calls that a pack makes belong to the pack's caller."""
    _library_folders.add(folder + os.sep)
    _is_library.clear()


def current_site(skip: int = 1) -> Site:
    """The innermost frame outside torch, the core and the packs. The first `skip` are known to be ours."""
    try:
        frame: FrameType | None = sys._getframe(skip)
    except ValueError:  # autograd's own threads have no Python caller
        return None
    while frame is not None:
        code = frame.f_code
        hidden = _is_library.get(code.co_filename)
        if hidden is None:
            hidden = _is_library[code.co_filename] = code.co_filename.startswith(tuple(_library_folders))
        if not hidden:
            return code, frame.f_lasti
        frame = frame.f_back
    return None


def describe_site(site: Site) -> str:
    """A site as "file:line"."""
    if site is None:
        return "an unknown line"
    if isinstance(site, str):
        return site
    return _describe(site[0].co_filename, *site)


@lru_cache(maxsize=4096)
def _describe(filename: str, code: CodeType, offset: int) -> str:
    """The filename is in the key because code objects of different files can be equal."""
    line = next((line for start, stop, line in code.co_lines() if start <= offset < stop), None)
    return f"{filename}:{line or code.co_firstlineno}"
