"""`generate()` with a cache of a chosen least size."""

from __future__ import annotations

from typing import Any

from torch import nn

import dtorch_core as dt
from dtorch_models._generation.inputs import plain
from dtorch_models._generation.loop import step_options


class CapturedGenerate:
    """Call it as you would `model.generate`, which it calls with room for `reserve` tokens in the cache.

    A text that stays within those is recorded for one length only. Tokens come back as a plain tensor.
    `compile` is as for `dt.capture`.
    """

    def __init__(self, model: nn.Module, *, compile: bool = True, reserve: int = 0) -> None:
        if not hasattr(model, "generate") or not isinstance(next(model.parameters()), dt.Tensor):
            raise dt.InputError(f"expected a parallelized model that generates, not a {type(model).__name__}")
        if type(reserve) is not int or reserve < 0:
            raise dt.InputError(f"reserve must be a number of tokens, not {reserve!r}")
        self._model: Any = model
        self._options = reserve, bool(compile)

    def __call__(self, *args: Any, **options: Any) -> Any:
        token = step_options.set(self._options)
        try:
            output = self._model.generate(*args, **options)
        finally:
            step_options.reset(token)
        return plain(output)
