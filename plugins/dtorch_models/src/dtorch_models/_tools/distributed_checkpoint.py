"""Saving with `torch.distributed.checkpoint`. Its loader copies into each tensor, which needs no help."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

import dtorch_core as dt
from dtorch_models import _compat
from dtorch_models._checkpoint.deferred import Deferred
from dtorch_models._checkpoint.saving import in_memory
from dtorch_models._checkpoint.staging import staged
from dtorch_models._common.patching import Function, overriding, wrap


def _save(save: Function, /, state_dict: Any, storage_writer: Any, *args: Any, **kwargs: Any) -> Any:
    from torch.distributed.checkpoint.filesystem import FileSystemWriter, SerializationFormat

    writer = storage_writer
    distributed = any(isinstance(x, dt.Tensor) for x in _compat.tree_leaves(state_dict))
    if not (distributed and isinstance(writer, FileSystemWriter)):
        return save(state_dict, writer, *args, **kwargs)
    if writer.serialization_format == SerializationFormat.TORCH_SAVE:
        # The writer keeps the CPU copy of each tensor until its file is closed. A Deferred is its own copy.
        state_dict = _compat.tree_map_only(dt.Tensor, lambda x: Deferred(in_memory(x)), state_dict)
    folder, among_ranks = writer.path, torch.distributed.is_initialized() and not kwargs.get("no_dist")
    if not isinstance(folder, Path) or among_ranks or (not writer.overwrite and folder.exists()):
        return save(state_dict, writer, *args, **kwargs)
    meta = writer.storage_meta()
    with staged(folder) as staging, overriding(writer, path=staging, storage_meta=lambda: meta):
        return save(state_dict, writer, *args, **kwargs)


def _copy_for_later(offload: Function, /, self: Any, x: Any, memo: Any, *args: Any, **kwargs: Any) -> Any:
    """`async_save` saves a copy. That of a distributed tensor stays on its devices."""
    return x.detach().clone() if isinstance(x, dt.Tensor) else offload(self, x, memo, *args, **kwargs)


def patch_saver(module: Any) -> None:
    wrap(module, "_save_state_dict", _save)


def patch_stager(module: Any) -> None:
    wrap(module.StateDictStager, "_offload_tensor", _copy_for_later)
