"""This package's uses of private torch names."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch

_C: Any = torch._C

silu: Callable[..., torch.Tensor] = _C._nn.silu  # its Python wrapper costs as much as a tiny kernel
is_transformed: Callable[[], bool] = _C._are_functorch_transforms_active


def is_intercepted() -> bool:
    """Whether a dispatch mode, a transform or a tracer is watching, which would not see a compiled kernel."""
    return bool(_C._len_torch_dispatch_stack() or is_transformed() or _C._get_tracing_state())


@cache
def defaults(op: Any) -> dict[str, Any]:
    """The names of an overload's arguments, in order, with their defaults."""
    return {argument.name: argument.default_value for argument in op._schema.arguments}


# The rest imports the compiler.


def mark_dynamic(tensor: torch.Tensor, dim: int) -> None:
    from torch import _dynamo

    _dynamo.mark_dynamic(tensor, dim)


def compile_to_source(
    function: Callable[..., Any], inputs: Sequence[Any], options: Mapping[str, Any]
) -> tuple[Any, str, list[Any]]:
    """Run a function through torch.compile. Gives its result, the module written, and what its `call` got."""
    from torch import _dynamo, _inductor
    from torch._inductor.utils import run_and_get_code

    _dynamo.reset()  # or it would count each kernel as a recompilation of the same function, and give up
    known = {name: value for name, value in options.items() if name in _inductor.list_options()}
    arguments: list[Any] = []

    def backend(graph: Any, examples: Any) -> Any:
        compiled: Any = _inductor.compile(graph, examples, known)

        def run(*given: Any) -> Any:
            arguments[:] = given
            return compiled(*given)

        return run

    with torch.no_grad(), _dynamo.config.patch(automatic_dynamic_shapes=False, specialize_float=True):
        result, (source,) = run_and_get_code(
            torch.compile(function, backend=backend, fullgraph=True), *inputs
        )
    return result, source, arguments


def load_module(source: str) -> Any:
    from torch._inductor.codecache import PyCodeCache

    return PyCodeCache.load(source)
