"""Loading a state into a distributed model: all of it or none, and with little of a file in memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from dtorch_models._checkpoint.host_memory import MappedFiles
from dtorch_models._checkpoint.matching import check_weights, shapes_of
from dtorch_models._common.patching import Function, is_distributed, wrap


def _release(files: MappedFiles, tensors: list[torch.Tensor], *_: object) -> None:
    for tensor in tensors:
        files.release(tensor)


def _load_state_dict(
    load: Function, /, self: nn.Module, state_dict: Any, strict: bool = True, assign: bool = False
) -> Any:
    with ExitStack() as hooks:
        if isinstance(state_dict, Mapping) and is_distributed(self):
            check_weights("the state", self, shapes_of(state_dict), strict)
            files, mapped = MappedFiles(), defaultdict(list)
            for key, value in state_dict.items():
                if files.holds(value):
                    mapped[key.rpartition(".")[0]].append(value)
            for path, module in self.named_modules(remove_duplicate=False):
                if path in mapped and not isinstance(module, torch.jit.ScriptModule):
                    release = partial(_release, files, mapped[path])
                    hooks.enter_context(module.register_load_state_dict_post_hook(release))
        return load(self, state_dict, strict, assign)


@cache
def install_state_loading() -> None:
    """Wrap torch's method, since a hook sees neither `strict` nor the keys of a wrapper such as peft's."""
    wrap(nn.Module, "load_state_dict", _load_state_dict)
