"""Torch calls whose inputs lie on several stages of one pipeline. Only `DeviceMesh.stages` makes those."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from dtorch_core._compat import OpOverload
from dtorch_core._dispatch.arguments import map_tensors, written_tensors
from dtorch_core._errors import PlacementError
from dtorch_core._layout.mesh import DeviceMesh
from dtorch_core._layout.spec import Spec
from dtorch_core._tensor.tensor import Tensor


def spans_stages(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether the distributed tensors lie on several stages of one pipeline."""
    meshes = {x.device_mesh for x in tensors if isinstance(x, Tensor)}
    return len(meshes) > 1 and len({mesh.pipeline or mesh for mesh in meshes}) == 1


def meeting_stage(
    op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], tensors: Sequence[torch.Tensor]
) -> DeviceMesh:
    """The stage of what the call writes, or else the last of those that hold most of its bytes."""
    written = {x.device_mesh for x in written_tensors(op, args, kwargs) if isinstance(x, Tensor)}
    if len(written) > 1:
        raise PlacementError(f"{op} writes to tensors on several stages at once. Call it for each stage.")
    held = Counter[DeviceMesh]()
    for x in tensors:
        if isinstance(x, Tensor):
            held[x.device_mesh] += x._spec.meta.nbytes
    return max(written or held, key=lambda mesh: (held[mesh], mesh.stage))


def run_on_stage(op: OpOverload, mesh: DeviceMesh, /, *args: Any, **kwargs: Any) -> Any:
    """Send the other stages' tensors to `mesh`, and make the call there.

    Autograd has seen the call already. Gradients find their way back by the same rule.
    """

    def send(x: torch.Tensor) -> torch.Tensor:
        if not isinstance(x, Tensor) or x.device_mesh == mesh:
            return x
        return x._copy_to(Spec.of(x._spec.meta.compact(), mesh, x._spec.layout.reduced()))

    args, kwargs = map_tensors(send, args, kwargs)
    return op(*args, **kwargs)
