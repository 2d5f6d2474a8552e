"""Writing safetensors a few rows at a time, in the place of a folder's earlier weights."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import Path

import torch

import dtorch_core as dt
from dtorch_models._checkpoint.files import index_name, read_index, weights_name
from dtorch_models._checkpoint.sources import DTYPES, Source
from dtorch_models._checkpoint.staging import staged

_METADATA = {"format": "pt"}
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def _size(source: Source) -> int:
    return math.prod(source.shape) * source.dtype.itemsize


def write_file(path: Path, sources: Mapping[str, Source], metadata: Mapping[str, str] | None) -> None:
    """Write one safetensors file, block by block. The library's writer needs all tensors in memory."""
    keys = sorted(sources, key=lambda key: (-sources[key].dtype.itemsize, key))  # so that each is aligned
    header: dict[str, object] = {"__metadata__": dict(metadata)} if metadata else {}
    end = 0
    for key in keys:
        source, start, end = sources[key], end, end + _size(sources[key])
        if source.dtype not in _DTYPE_NAMES:
            raise dt.InputError(f"safetensors cannot hold {key}, which is {source.dtype}")
        header[key] = {
            "dtype": _DTYPE_NAMES[source.dtype],
            "shape": source.shape,
            "data_offsets": (start, end),
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for key in keys:
            for block in sources[key].blocks():
                file.write(block.reshape(-1).view(torch.uint8).numpy().data)


def write_weights(
    folder: Path, sources: Mapping[str, Source], stem: str, variant: str | None, limit: int
) -> None:
    """Write one file, or several of at most `limit` bytes and their index. A larger tensor gets its own."""
    shards: list[dict[str, Source]] = [{}]
    held = 0
    for key, source in sources.items():
        if shards[-1] and held + _size(source) > limit:
            shards.append({})
            held = 0
        shards[-1][key] = source
        held += _size(source)
    single = weights_name(stem, variant)
    if len(shards) == 1:
        return write_file(folder / single, sources, _METADATA)
    files: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        name = f"{single.removesuffix('.safetensors')}-{number:05}-of-{len(shards):05}.safetensors"
        write_file(folder / name, shard, _METADATA)
        files |= dict.fromkeys(shard, name)
    index = {"metadata": {"total_size": sum(map(_size, sources.values()))}, "weight_map": files}
    (folder / index_name(stem, variant)).write_text(
        json.dumps(index, indent=2, sort_keys=True) + "\n", "utf-8"
    )


def _shards(index: Path) -> set[str]:
    """The files that an index names."""
    with suppress(dt.InputError, OSError):  # an index that is absent or broken has no files to protect
        return {name for name in read_index(index).values() if name.endswith(".safetensors")}
    return set()


def _stale_weights(single: str, index: str, staging: Path, folder: Path) -> set[str]:
    """The files of the earlier weights. New shards get other names, for a file system that has no links."""
    old, new = _shards(folder / index), _shards(staging / index)
    if old & new:  # overwriting them one by one would leave a mixture that loads without complaint
        names = {name: name.replace("-", "-b-", 1) for name in new}
        content = json.loads((staging / index).read_text("utf-8"))
        content["weight_map"] = {key: names[name] for key, name in content["weight_map"].items()}
        (staging / index).write_text(json.dumps(content, indent=2, sort_keys=True) + "\n", "utf-8")
        for name, other in names.items():
            (staging / name).rename(staging / other)
    return {single, index, *old} if new or (staging / single).exists() else set()


def staged_weights(folder: str | Path, stem: str, variant: str | None) -> AbstractContextManager[Path]:
    """A hidden folder to write a model into. Its weights replace those in `folder`, sharded or not."""
    if variant and (os.sep in variant or "/" in variant):
        raise dt.InputError(f"variant is part of a file's name, such as 'fp16', and cannot be {variant!r}")
    return staged(folder, partial(_stale_weights, weights_name(stem, variant), index_name(stem, variant)))
