"""Saving and loading with `torch.distributed.checkpoint`."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import torch

import dtorch_core as dt
from dtorch_models import _compat
from dtorch_models._checkpoint.deferred import Deferred
from dtorch_models._checkpoint.saving import in_memory
from dtorch_models._checkpoint.staging import staged
from dtorch_models._common.patching import Function, overriding, wrap


def _has_distributed(state_dict: Any) -> bool:
    return any(isinstance(x, dt.Tensor) for x in _compat.tree_leaves(state_dict))


def _save(save: Function, /, state_dict: Any, storage_writer: Any, *args: Any, **kwargs: Any) -> Any:
    from torch.distributed.checkpoint.filesystem import FileSystemWriter, SerializationFormat

    writer = storage_writer
    if not (_has_distributed(state_dict) and isinstance(writer, FileSystemWriter)):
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


def _read_if_whole(reader: Any, read: Function, /, plan: Any, *args: Any, **kwargs: Any) -> Any:
    """The reader copies into one tensor after another, and would find a short file only at its end."""
    for item in plan.items:
        place = reader.storage_data[item.storage_index]
        path = reader.path / place.relative_path
        if not path.is_file() or path.stat().st_size < place.offset + place.length:
            raise dt.InputError(f"{path} is missing or cut short, and no tensor was loaded")
    return read(plan, *args, **kwargs)


def _load(load: Function, /, state_dict: Any, storage_reader: Any, *args: Any, **kwargs: Any) -> Any:
    from torch.distributed.checkpoint.filesystem import FileSystemReader

    reader = storage_reader
    if type(reader) is not FileSystemReader or not _has_distributed(state_dict):
        return load(state_dict, reader, *args, **kwargs)
    with overriding(reader, read_data=partial(_read_if_whole, reader, reader.read_data)):
        return load(state_dict, reader, *args, **kwargs)


def _copy_for_later(offload: Function, /, self: Any, x: Any, memo: Any, *args: Any, **kwargs: Any) -> Any:
    """`async_save` saves a copy. That of a distributed tensor stays on its devices."""
    return x.detach().clone() if isinstance(x, dt.Tensor) else offload(self, x, memo, *args, **kwargs)


def patch_saver(module: Any) -> None:
    wrap(module, "_save_state_dict", _save)


def patch_loader(module: Any) -> None:
    wrap(module, "_load_state_dict", _load)


def patch_stager(module: Any) -> None:
    wrap(module.StateDictStager, "_offload_tensor", _copy_for_later)
