"""Pickling and copying, in such a way that tensors which share a storage go on sharing one."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from dtorch_core import _compat
from dtorch_core._call_site import Site, current_site
from dtorch_core._runtime import data_movement
from dtorch_core._runtime.runtime import Runtime, runtime
from dtorch_core._tensor import aliasing
from dtorch_core._tensor.addresses import byte_offset
from dtorch_core._tensor.aliasing import Ref
from dtorch_core._tensor.valueless import is_valueless, valueless_ref


class _Unread(torch.UntypedStorage):
    """An empty storage that stands for a distributed one while `torch.save` pickles.

    It claims to lie on another device. `torch.save` fetches such storages with `cpu()`, one at a time.
    """

    root: Ref
    device = torch.device("meta")

    def nbytes(self) -> int:
        return self.root.operand.meta.nbytes

    def cpu(self) -> torch.UntypedStorage:
        return _read(runtime(), self.root, current_site(), on_cpu=True)


def _location(storage: object) -> str | None:
    """The device that the file names for a storage."""
    return str(storage.root.operand.spec.mesh.controller_device) if isinstance(storage, _Unread) else None


torch.serialization.register_package(1, _location, lambda storage, location: None)


def _read(rt: Runtime, root: Ref, site: Site, on_cpu: bool = False) -> torch.UntypedStorage:
    with rt.lock:
        future = data_movement.read(rt, root.operand, site, None, on_cpu)
    return future.result().untyped_storage()


def plain_view(rt: Runtime, ref: Ref, site: Site, lazily: bool) -> torch.Tensor | None:
    """The tensor as a view of a plain copy of its storage, or None if it cannot be one.

    A pickler holds on to what it has seen, so one file gets one copy of each storage. With `lazily` the copy
    is only made when `torch.save` writes it, and the result must not be read.
    """
    root, meta = aliasing.root_of(ref), ref.operand.meta
    if root.operand.dtype != meta.dtype or root.operand.meta.compact() is not root.operand.meta:
        return None
    root.operand.spec.check_live()
    version = root.writes, lazily
    seen, held = root.saved or (None, None)
    memory = held() if held and seen == version else None
    if memory is None or memory.is_shared():
        memory = _Unread() if lazily else _read(rt, root, site)  # type: ignore[no-untyped-call]
        root.saved = version, weakref.ref(memory)
    with _compat.plain_torch():
        view = torch.empty(0, dtype=meta.dtype, device="cpu" if lazily else memory.device)
        view.set_(memory, byte_offset(ref) // meta.dtype.itemsize, meta.shape, meta.stride)
    if isinstance(memory, _Unread):
        memory.root = root
        memory.resize_(0)  # `set_` has grown it
    return view


def deep_copy(rt: Runtime, ref: Ref, memo: dict[Any, Any], site: Site) -> Ref:
    """Copy the storage where it lies, once for each `memo`, and make the same views of the copy."""
    chain = []
    while ref.parent is not None:
        chain.append(ref)
        ref = ref.parent
    if is_valueless(ref):
        return memo.setdefault(ref, valueless_ref(ref.operand.spec))  # type: ignore[no-any-return]
    if ref not in memo:
        ref.operand.spec.check_live()
        memo[ref] = Ref(data_movement.copy_to(rt, ref.operand, ref.operand.spec, site))
    result: Ref = memo[ref]
    for link in reversed(chain):
        result = aliasing.view_ref(result, link.strategy, link.position, link.operand)
        result.seen = -1  # outdated from the start, so it is made from the copy
    aliasing.current(rt, result, site)
    return result
