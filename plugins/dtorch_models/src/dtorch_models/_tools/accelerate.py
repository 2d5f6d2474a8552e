"""accelerate's `save_state` and `load_state`."""

from __future__ import annotations

import os
import re
import shutil
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

import dtorch_core as dt
from dtorch_models._checkpoint.files import check_optimizer_file, stored_shapes
from dtorch_models._checkpoint.matching import check_weights, tied_keys
from dtorch_models._checkpoint.staging import staged
from dtorch_models._common.patching import Function, is_distributed, overriding, wrap


def _serves(accelerator: Any) -> bool:
    return accelerator.num_processes == 1 and any(map(is_distributed, accelerator._models))


def _over_the_limit(folder: Path, limit: int | None) -> list[Path]:
    """The numbered checkpoints that make room for one more."""
    numbers = {path: re.fullmatch(r"checkpoint_(\d+)", path.name) for path in folder.glob("checkpoint_*")}
    ordered = sorted((int(number[1]), path) for path, number in numbers.items() if number)
    return [] if limit is None else [path for _, path in ordered[: max(0, len(ordered) + 1 - limit)]]


def _save_state(save: Function, /, self: Any, output_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
    config, beside, surplus = self.project_configuration, None, []
    if not _serves(self) or (output_dir is None and not config.automatic_checkpoint_naming):
        return save(self, output_dir, *args, **kwargs)
    if config.automatic_checkpoint_naming:  # accelerate would delete the earlier ones first
        beside = Path(self.project_dir)  # it takes all that is in `checkpoints` for a checkpoint
        output_dir = beside / "checkpoints" / f"checkpoint_{self.save_iteration}"
        output_dir.parent.mkdir(parents=True, exist_ok=True)
        surplus = _over_the_limit(output_dir.parent, config.total_limit)
        if output_dir.exists() and output_dir not in surplus:
            raise dt.InputError(f"{output_dir} already exists: set project_configuration.iteration past it")
    with staged(output_dir, beside=beside) as staging, overriding(config, automatic_checkpoint_naming=False):
        save(self, str(staging), *args, **kwargs)
    for path in surplus:
        if path != output_dir:
            shutil.rmtree(path)
    return Path(output_dir)


def _check(accelerator: Any, options: Any, strict: bool, models: list[nn.Module], folder: str) -> None:
    from accelerate.utils import load  # type: ignore[import-untyped]

    def numbered(stem: str, number: int, suffix: str) -> str:
        return os.path.join(folder, f"{stem}_{number}{suffix}" if number else stem + suffix)

    for number, model in enumerate(models):
        path, pickled = numbered("model", number, ".safetensors"), numbered("pytorch_model", number, ".bin")
        path = pickled if os.path.exists(pickled) and not os.path.exists(path) else path
        stored = stored_shapes(path)
        check_weights(path, model, stored, strict, tied_keys(model, stored))
    for number, wrapper in enumerate(accelerator._optimizers):
        path = numbered("optimizer", number, ".bin")
        check_optimizer_file(path, wrapper.optimizer, partial(load, **options))


def _load_state(
    load: Function, /, self: Any, input_dir: Any = None, load_kwargs: Any = None, **kw: Any
) -> Any:
    if not _serves(self):
        return load(self, input_dir, load_kwargs, **kw)
    options = {"mmap": True} | (load_kwargs or {})
    with self.register_load_state_pre_hook(partial(_check, self, options, kw.get("strict", True))):
        return load(self, input_dir, options, **kw)


def patch(module: Any) -> None:
    wrap(module.Accelerator, "save_state", _save_state)
    wrap(module.Accelerator, "load_state", _load_state)
