"""Run unmodified models across a mesh. The names of the mesh's dims choose the parallelism.

`dp` splits the batch, `fsdp` the batch and the weights' memory, `tp` the weights inside each layer, `ep` a
mixture's experts, `pp` the layers, and `ulysses` and `ring` the sequence.
"""

from importlib import import_module
from typing import TYPE_CHECKING

import dtorch_core  # noqa: F401  # its importer resolves the names in old pickles, by `_released.py`

__all__ = [
    "CapturedGenerate",
    "ColumnParallel",
    "Divergence",
    "EmbeddingParallel",
    "Engine",
    "ModelOptions",
    "Replicated",
    "Reply",
    "RowParallel",
    "Sampling",
    "TensorParallelPlan",
    "Token",
    "find_divergence",
    "from_pretrained",
    "full_state_dict",
    "parallelize",
    "tensor_parallel_plan",
]

if TYPE_CHECKING:
    from dtorch_models._api.find_divergence import Divergence, find_divergence
    from dtorch_models._api.from_pretrained import from_pretrained
    from dtorch_models._api.parallelize import parallelize
    from dtorch_models._checkpoint.saving import full_state_dict
    from dtorch_models._commands.model_options import ModelOptions
    from dtorch_models._engine.engine import Engine
    from dtorch_models._engine.reply import Reply, Token
    from dtorch_models._engine.sampling import Sampling
    from dtorch_models._generation.reserving import CapturedGenerate
    from dtorch_models._tensor_parallel.plan import TensorParallelPlan
    from dtorch_models._tensor_parallel.planner import tensor_parallel_plan
    from dtorch_models._tensor_parallel.styles import (
        ColumnParallel,
        EmbeddingParallel,
        Replicated,
        RowParallel,
    )
else:
    _MODULES = {
        "CapturedGenerate": "_generation.reserving",
        "ColumnParallel": "_tensor_parallel.styles",
        "Divergence": "_api.find_divergence",
        "EmbeddingParallel": "_tensor_parallel.styles",
        "Engine": "_engine.engine",
        "ModelOptions": "_commands.model_options",
        "Replicated": "_tensor_parallel.styles",
        "Reply": "_engine.reply",
        "RowParallel": "_tensor_parallel.styles",
        "Sampling": "_engine.sampling",
        "TensorParallelPlan": "_tensor_parallel.plan",
        "Token": "_engine.reply",
        "find_divergence": "_api.find_divergence",
        "from_pretrained": "_api.from_pretrained",
        "full_state_dict": "_checkpoint.saving",
        "parallelize": "_api.parallelize",
        "tensor_parallel_plan": "_tensor_parallel.planner",
    }

    def __getattr__(name: str) -> object:
        """Import torch and transformers only on use, so that the command checks its arguments at once."""
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
