"""Tensors that came from torch's meta device. They have placements, and no memory until they are written.

Such a tensor has a retired Spec of its own, so it misses every cache, and whatever would read it raises.
"""

from __future__ import annotations

from dtorch_core._layout.spec import Spec
from dtorch_core._operators.operand import Operand
from dtorch_core._tensor.aliasing import Ref

_REASON = (
    "came from torch's meta device, and has no values yet. Load a state into it, or call the module's "
    "to_empty() and then initialise it."
)


def valueless_ref(like: Spec) -> Ref:
    spec = Spec(like.meta, like.mesh, like.layout)
    spec.retired = _REASON
    return Ref(Operand(spec))


def is_valueless(ref: Ref) -> bool:
    return ref.operand.spec.retired is _REASON
