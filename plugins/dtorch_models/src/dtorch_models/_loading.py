"""Loading a transformers checkpoint onto a mesh."""

from __future__ import annotations

import os
from typing import Any

import transformers

import dtorch_core as dt
from dtorch_models._parallelize import dim_names, parallelize

_HUB_OPTIONS = ("cache_dir", "local_files_only", "revision", "subfolder", "token", "trust_remote_code")


def from_pretrained(name_or_path: str | os.PathLike[str], mesh: dt.DeviceMesh, **options: Any) -> Any:
    """Load a hub name or folder as the class that its config names, and `parallelize` it.

    The options, such as `dtype`, go to transformers. The whole model passes through this process's memory.
    """
    dim_names(mesh)
    hub = {name: options[name] for name in _HUB_OPTIONS if name in options}
    config = options.get("config") or transformers.AutoConfig.from_pretrained(name_or_path, **hub)
    named = (getattr(transformers, name, None) for name in config.architectures or ())
    cls: Any = next(filter(None, named), transformers.AutoModelForCausalLM)
    return parallelize(cls.from_pretrained(name_or_path, **options), mesh)
