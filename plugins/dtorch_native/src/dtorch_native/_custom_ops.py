"""Building another pack's C++ operators through the same cache."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch

from dtorch_native import _instruction_sets, _loader
from dtorch_native._cache import Build, BuildError, Library, torch_compile_flags, torch_link_flags


def load_ops(
    name: str,
    sources: Iterable[str | os.PathLike[str]],
    flags: Sequence[str] = ("-O2",),
    *,
    vectors: bool = False,
) -> None:
    """Build C++ files that define `TORCH_LIBRARY` operators, unless the cache has them, and load them.

    The operators are then in `torch.ops`.

    Args:
        name: Names the library in the cache and in messages. Letters, digits, `_` and `-`.
        sources: The C++ files, and your own headers too, so that a change in one builds them again.
        flags: Passed to the compiler and the linker.
        vectors: Build for the instruction set of this pack's own kernels. The files may then include their
            portable vector types, as `<kernels/vector.h>` and `<kernels/memory.h>`.

    Raises:
        BuildError: The files cannot be built, or the library cannot be loaded.
    """
    if not re.fullmatch(r"[\w-]+", name):
        raise ValueError(f"a library's name must be letters, digits, _ and -, not {name!r}")
    if isinstance(sources, str | os.PathLike) or isinstance(flags, str):
        raise TypeError("sources and flags must each be a list")
    paths = [Path(source).absolute() for source in sources]
    headers = [path for path in paths if path.suffix in (".h", ".hh", ".hpp")]
    compiling = [*flags, *torch_compile_flags()]
    if vectors:
        compiling = [*_loader.kernel_flags(_instruction_sets.chosen()), f"-I{_loader.SOURCES}", *compiling]
        headers += [_loader.SOURCES / "kernels" / file for file in ("api.h", "memory.h", "vector.h")]
    units = {path: compiling for path in paths if path not in headers}
    if not units:
        raise ValueError(f"{name} needs at least one source file that is not a header")
    (library,) = Build(name, [Library(f"ops-{name}", units, headers, [*flags, *torch_link_flags()])]).wait()
    try:
        torch.ops.load_library(str(library))
    except OSError as error:
        raise BuildError(f"the built library cannot be loaded: {error.__cause__ or error}") from None
