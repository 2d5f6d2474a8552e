"""Loading a folder that holds a PEFT adapter: its base model first, and then the adapter onto the mesh."""

from __future__ import annotations

from typing import Any

import dtorch_core as dt
from dtorch_models._checkpoint.files import Checkpoint, is_path, read_json, stored_shapes
from dtorch_models._checkpoint.matching import check_keys


def find_adapter(checkpoint: Checkpoint) -> dict[str, Any] | None:
    """The config of the checkpoint's adapter, if it has one. Raises InputError for damaged files."""
    if (path := checkpoint.find("adapter_config.json")) is None:
        return None
    weights = checkpoint.find("adapter_model.safetensors") or checkpoint.find("adapter_model.bin")
    if weights is None:
        raise dt.InputError(f"{checkpoint} has an adapter_config.json, and no adapter_model.safetensors")
    stored_shapes(weights)
    return read_json(path)


def base_of(checkpoint: Checkpoint, adapter: dict[str, Any], options: dict[str, Any]) -> Checkpoint:
    """The checkpoint that an adapter belongs on. `options` become those for it."""
    if checkpoint.find("config.json"):
        return checkpoint
    if not isinstance(name := adapter.get("base_model_name_or_path"), str) or not name:
        raise dt.InputError(f"the adapter {checkpoint} names no base_model_name_or_path in its config")
    for key in ("revision", "subfolder"):
        options.pop(key, None)
    if adapter.get("revision"):
        options["revision"] = adapter["revision"]
    base = Checkpoint(name, options)
    if is_path(name) and not base.is_local:
        raise dt.InputError(f"there is no folder {name}, which the adapter {checkpoint} names as its base")
    return base


def load_adapter(model: Any, checkpoint: Checkpoint, strict: bool) -> None:
    """Add the adapter to a distributed transformers model, as that library's `from_pretrained` does."""
    if getattr(model, "peft_config", None):  # the library's ordinary loader has done it
        return
    report = model.load_adapter(checkpoint.name, adapter_kwargs=checkpoint.hub, ignore_mismatched_sizes=True)
    wanted = {key: shape for key, _, shape in report.mismatched_keys} | dict.fromkeys(report.missing_keys)
    stored = {key: shape for key, shape, _ in report.mismatched_keys} | dict.fromkeys(report.unexpected_keys)
    check_keys(f"the adapter {checkpoint}", model, wanted, stored, () if strict else {*wanted, *stored})
