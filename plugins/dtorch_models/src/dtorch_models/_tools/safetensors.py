"""safetensors' writers, which read a tensor's memory, for distributed tensors."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import dtorch_core as dt
from dtorch_models._checkpoint.saving import full_state_dict, in_memory
from dtorch_models._checkpoint.staging import staged
from dtorch_models._checkpoint.writing import write_file
from dtorch_models._common.patching import Function, wrap

_ALIASES = ("save_file", "safe_save_file")


def _has_distributed(tensors: object) -> bool:
    return isinstance(tensors, dict) and any(isinstance(x, dt.Tensor) for x in tensors.values())


def _save_file(
    save: Function, /, tensors: Any, filename: str | os.PathLike[str], metadata: Any = None, **options: Any
) -> None:
    if not _has_distributed(tensors):
        save(tensors, filename, metadata, **options)
        return
    path = Path(filename)
    with staged(path.parent) as staging:
        write_file(staging / path.name, {key: in_memory(x) for key, x in tensors.items()}, metadata)


def _save(save: Function, /, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    if _has_distributed(tensors):
        tensors = full_state_dict(tensors)
    return save(tensors, *args, **kwargs)


def patch(module: Any) -> None:
    original = module.save_file
    wrap(module, "save_file", _save_file)
    wrap(module, "save", _save)
    for other in list(sys.modules.values()):  # nearly every caller has imported the function by name
        for name in _ALIASES if type(other) is ModuleType else ():
            if vars(other).get(name) is original:
                setattr(other, name, module.save_file)
