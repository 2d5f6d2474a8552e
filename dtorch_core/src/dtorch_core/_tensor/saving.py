"""Pickling and copying, in such a way that tensors which share a storage go on sharing one."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from dtorch_core import _compat
from dtorch_core._call_site import Site
from dtorch_core._runtime import data_movement
from dtorch_core._runtime.runtime import Runtime
from dtorch_core._tensor import aliasing
from dtorch_core._tensor.addresses import byte_offset
from dtorch_core._tensor.aliasing import Ref


def plain_view(rt: Runtime, ref: Ref, site: Site) -> torch.Tensor | None:
    """The tensor as a view of a plain copy of its storage, or None if it cannot be one.

    A pickler holds on to what it has seen, so one file gets one copy of each storage.
    """
    root, meta = aliasing.root_of(ref), ref.operand.meta
    if root.operand.dtype != meta.dtype or root.operand.meta.compact() is not root.operand.meta:
        return None
    writes, held = root.saved or (None, None)
    memory = held() if held and writes == root.writes else None
    if memory is None or memory.is_shared():
        with rt.lock:
            writes, future = root.writes, data_movement.read(rt, root.operand, site)
        memory = future.result().untyped_storage()
        root.saved = writes, weakref.ref(memory)
    with _compat.plain_torch():
        empty = torch.empty(0, dtype=meta.dtype, device=memory.device)
        return empty.set_(memory, byte_offset(ref) // meta.dtype.itemsize, meta.shape, meta.stride)


def deep_copy(rt: Runtime, ref: Ref, memo: dict[Any, Any], site: Site) -> Ref:
    """Copy the storage where it lies, once for each `memo`, and make the same views of the copy."""
    chain = []
    while ref.parent is not None:
        chain.append(ref)
        ref = ref.parent
    if ref not in memo:
        ref.operand.spec.check_live()
        memo[ref] = Ref(data_movement.copy_to(rt, ref.operand, ref.operand.spec, site))
    result: Ref = memo[ref]
    for link in reversed(chain):
        result = aliasing.view_ref(result, link.strategy, link.position, link.operand)
        result.seen = -1  # outdated from the start, so it is made from the copy
    aliasing.current(rt, result, site)
    return result
