"""Writing safetensors a few rows at a time, and swapping a finished checkpoint for the one before."""

from __future__ import annotations

import json
import math
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import torch

import dtorch_core as dt
from dtorch_models._checkpoint.files import index_name, read_index, weights_name
from dtorch_models._checkpoint.sources import DTYPES, Source

_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def _size(source: Source) -> int:
    return math.prod(source.shape) * source.dtype.itemsize


def _write_file(path: Path, sources: Mapping[str, Source]) -> None:
    """Write one safetensors file, block by block. The library's writer needs all tensors in memory."""
    keys = sorted(sources, key=lambda key: (-sources[key].dtype.itemsize, key))  # so that each is aligned
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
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
        return _write_file(folder / single, sources)
    files: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        name = f"{single.removesuffix('.safetensors')}-{number:05}-of-{len(shards):05}.safetensors"
        _write_file(folder / name, shard)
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


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _publish(staging: Path, folder: Path, single: str, index: str) -> None:
    """Move a staged checkpoint into `folder`. At each moment a loader finds all old weights, or all new."""
    old, new = _shards(folder / index), _shards(staging / index)
    if old & new:  # overwriting them one by one would leave a mixture that loads without complaint
        names = {name: name.replace("-", "-b-", 1) for name in new}
        content = json.loads((staging / index).read_text("utf-8"))
        content["weight_map"] = {key: names[name] for key, name in content["weight_map"].items()}
        (staging / index).write_text(json.dumps(content, indent=2, sort_keys=True) + "\n", "utf-8")
        new = {(staging / name).rename(staging / other).name for name, other in names.items()}
    files = [path.relative_to(staging) for path in staging.rglob("*") if path.is_file()]
    for file in files:
        _flush(staging / file)
    for file in sorted(files, key=lambda file: (file.name not in new, file.name not in (single, index))):
        (folder / file).parent.mkdir(exist_ok=True, parents=True)
        os.replace(staging / file, folder / file)
    with suppress(OSError):  # not every system can flush a folder
        _flush(folder)
    if new or Path(single) in files:
        for name in (single if new else index, *sorted(old - new - {single})):
            (folder / name).unlink(missing_ok=True)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Make saves into one folder take turns. The system frees the lock of a process that dies."""
    with ExitStack() as held:
        with suppress(ImportError, OSError):  # not every system can lock a folder
            import fcntl

            descriptor = os.open(folder, os.O_RDONLY)
            held.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            held.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a forked child shares the descriptor
        yield


@contextmanager
def staged(folder: Path, stem: str, variant: str | None) -> Iterator[Path]:
    """A hidden folder to write into. Its files go to `folder` only if the block ends well."""
    if variant and (os.sep in variant or "/" in variant):
        raise dt.InputError(f"variant is part of a file's name, such as 'fp16', and cannot be {variant!r}")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except (FileExistsError, NotADirectoryError):
        raise dt.InputError(f"cannot save into {folder}, which is not a folder") from None
    hidden = folder / ".dtorch-saving"
    staging = hidden / (folder.resolve().name or "model")  # push_to_hub names the repository after it
    with _locked(folder):
        shutil.rmtree(hidden, ignore_errors=True)  # left by a save that was killed
        staging.mkdir(parents=True)
        try:
            yield staging
            _publish(staging, folder, weights_name(stem, variant), index_name(stem, variant))
        finally:
            shutil.rmtree(hidden, ignore_errors=True)
