"""Keeping a chain of views, as from `x = x[1:]` in a loop, from growing with the square of its length.

For a tensor subclass, autograd copies into each view the steps from its base. So now and then a view is made
from a twin of its input that is one step from the base.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

from dtorch_core import _compat
from dtorch_core._dispatch import storage_calls
from dtorch_core._tensor.aliasing import root_of
from dtorch_core._tensor.tensor import Tensor


def _from_twin(proceed: Callable[..., Any], x: Any, *args: Any, **kwargs: Any) -> Any:
    """Make a view from a twin of `x`, unless a gradient must pass through every view of the chain."""
    base: Any = _compat.base_of(x)
    alike = (
        type(x) is type(base) is Tensor and base.dtype == x.dtype and root_of(base._ref) is root_of(x._ref)
    )
    if not alike or x.requires_grad or base.requires_grad or not _compat.bypassable((x,), {}):
        return proceed(x, *args, **kwargs)
    return proceed(storage_calls.known_window(base, x), *args, **kwargs)


@cache
def install() -> None:
    _compat.intercept_marked_views(_from_twin)
