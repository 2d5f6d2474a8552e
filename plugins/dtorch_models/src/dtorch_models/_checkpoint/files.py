"""Finding the files of a checkpoint, in a folder or on the hub, and saying what is wrong with them."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import torch

import dtorch_core as dt
from dtorch_models import _compat
from dtorch_models._checkpoint.matching import Shapes, check_optimizer_state, listed, shapes_of
from dtorch_models._checkpoint.sources import Source, file_sources

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


def weights_name(stem: str, variant: str | None) -> str:
    return f"{stem}.{variant}.safetensors" if variant else f"{stem}.safetensors"


def index_name(stem: str, variant: str | None) -> str:
    return f"{stem}.safetensors.index.{variant}.json" if variant else f"{stem}.safetensors.index.json"


def read_json(path: str | Path) -> dict[str, Any]:
    """The JSON object in a file. Raises InputError if it holds anything else."""
    try:
        content = json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise dt.InputError(f"{path} is truncated, or is not JSON: {error}") from None
    if not isinstance(content, dict):
        raise dt.InputError(f"{path} must hold a JSON object")
    return content


def read_index(path: str | Path) -> dict[str, str]:
    """The file of each weight, from the index of a sharded checkpoint."""
    files = read_json(path).get("weight_map")
    if not files or not isinstance(files, dict) or not all(isinstance(x, str) for x in files.values()):
        raise dt.InputError(f"{path} has no weight_map from keys to file names")
    for name in files.values():
        if os.path.isabs(name) or ".." in PurePosixPath(name).parts:
            raise dt.InputError(f"{path} names {name!r}, which lies outside its folder")
    return files


def _unpickled(path: str | Path, load: Callable[..., Any]) -> Any:
    try:
        return load(path)
    except OSError as error:
        raise dt.InputError(f"cannot read {path}: {error}") from None
    except Exception as error:  # unpickling a damaged file raises almost any type
        raise dt.InputError(f"{path} is truncated, or is no file of weights: {error}") from error


def stored_shapes(path: str | Path) -> Shapes:
    """What a file of weights holds, without their values. Raises InputError if it is damaged."""
    if str(path).endswith(".safetensors"):
        return shapes_of(file_sources(str(path)))
    return shapes_of(_unpickled(path, partial(torch.load, map_location="meta", weights_only=True)))


def check_optimizer_file(
    path: str | Path, optimizer: torch.optim.Optimizer, load: Callable[..., Any]
) -> None:
    """Raise InputError if the state that `load` maps from a file is damaged, or does not fit."""
    saved = _unpickled(path, partial(load, map_location="cpu"))
    if not _compat.has_loading_hooks(optimizer):
        check_optimizer_state(str(path), optimizer, saved)


def is_path(name: str) -> bool:
    """Whether a model's name must be a path, and not a name on the hub."""
    return os.path.isabs(name) or name[:1] in ("", ".") or name.count("/") > 1 or os.path.exists(name)


class Checkpoint:
    """The files of one model, in a folder or on the hub. `options` are those of `from_pretrained`."""

    def __init__(self, name: str, options: Mapping[str, Any]) -> None:
        self.name, self.is_local = name, os.path.isdir(name)
        self.hub = {key: options[key] for key in HUB_OPTIONS if options.get(key) is not None}
        self._variant = options.get("variant")

    def __str__(self) -> str:
        return os.path.join(self.name, self.hub["subfolder"]) if self.hub.get("subfolder") else self.name

    def find(self, filename: str) -> str | None:
        """A file's path, after downloading it if need be. Workers may have another working directory."""
        if self.is_local:
            path = os.path.abspath(os.path.join(str(self), filename))
            return path if os.path.isfile(path) else None
        from transformers.utils.hub import cached_file

        found = cached_file(self.name, filename, _raise_exceptions_for_missing_entries=False, **self.hub)
        return found and os.path.abspath(found)

    def sources(self, stem: str, index_first: bool = False) -> dict[str, Source] | None:
        """Every tensor in the safetensors files, or None if there are none."""
        single, index = weights_name(stem, self._variant), index_name(stem, self._variant)
        for filename in (index, single) if index_first else (single, index):
            if path := self.find(filename):
                return file_sources(path) if filename == single else self._sharded(path)
        return None

    def _sharded(self, index: str) -> dict[str, Source]:
        files, sources = read_index(index), dict[str, Source]()
        for filename in sorted(set(files.values())):
            path = self.find(filename)
            if path is None:
                raise dt.InputError(
                    f"{self} lacks the file {filename}, which {os.path.basename(index)} names"
                )
            held = file_sources(path)
            if absent := [key for key, file in files.items() if file == filename and key not in held]:
                raise dt.InputError(f"{path} lacks {listed(absent)}, which the index puts there")
            sources |= {key: source for key, source in held.items() if files.get(key, filename) == filename}
        return sources

    def check_files(self, stem: str) -> None:
        """After a library's own loader has failed, name the file that is absent or damaged, if one is."""
        if self.sources(stem) is not None:
            return
        pickled = "pytorch_model" if stem == "model" else stem
        single, index = (
            name(pickled, self._variant).replace(".safetensors", ".bin")
            for name in (weights_name, index_name)
        )
        if self.find(single):
            names = {single}
        elif path := self.find(index):
            names = set(read_index(path).values())
        else:
            usual = f"{weights_name(stem, self._variant)}, {index_name(stem, self._variant)}"
            raise dt.InputError(f"{self} has no {usual} or {single}")
        for name in sorted(names):
            if not (path := self.find(name)):
                raise dt.InputError(f"{self} lacks the file {name}, which {index} names")
            stored_shapes(path)

    def check_fit(
        self,
        cls: type,
        missing: Iterable[str],
        mismatched: Iterable[tuple[str, Sequence[int], Sequence[int]]],
    ) -> None:
        """Raise InputError for `missing` keys, or `mismatched` ones with their stored and wanted shapes."""
        faults = []
        if missing := list(missing):
            faults.append(f"it lacks {listed(missing)}")
        if shapes := [
            f"{key} is {tuple(got)} and should be {tuple(wanted)}" for key, got, wanted in mismatched
        ]:
            faults.append(listed(shapes))
        if faults:
            raise dt.InputError(f"the checkpoint {self} does not fit {cls.__name__}: {'; '.join(faults)}")
