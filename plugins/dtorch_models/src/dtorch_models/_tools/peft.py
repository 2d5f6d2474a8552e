"""PEFT's `save_pretrained`, which writes an adapter's weights and config together or not at all."""

from __future__ import annotations

import inspect
import shutil
from pathlib import Path
from typing import Any

from dtorch_models._checkpoint.staging import staged
from dtorch_models._common.patching import Function, is_distributed, wrap


def _save_pretrained(save: Function, /, self: Any, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(save).bind(self, save_directory, *args, **kwargs).arguments
    if not (is_distributed(self) and given.get("is_main_process", True)):
        return save(self, save_directory, *args, **kwargs)
    with staged(save_directory) as staging:
        if (card := Path(save_directory, "README.md")).is_file():  # peft adds to the user's text
            shutil.copyfile(card, staging / card.name)
        return save(self, str(staging), *args, **kwargs)


def patch(module: Any) -> None:
    wrap(module.PeftModel, "save_pretrained", _save_pretrained)
