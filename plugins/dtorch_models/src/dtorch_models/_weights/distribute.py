"""Distributing tensors in place, in such a way that those which share memory go on sharing it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, cast

import torch
from torch import nn

import dtorch_core as dt
from dtorch_models import _compat

Place = Callable[[torch.Tensor, dt.DeviceMesh, Sequence[dt.Placement]], dt.Tensor]
"""Makes the distributed value of one weight or buffer, given its mesh and its placements."""


class Target(NamedTuple):
    """Where a tensor is to lie. With no `placements` it stays plain, unless it shares a weight's memory."""

    tensor: torch.Tensor
    mesh: dt.DeviceMesh
    placements: Sequence[dt.Placement] | None


def copy_weight(tensor: torch.Tensor, mesh: dt.DeviceMesh, placements: Sequence[dt.Placement]) -> dt.Tensor:
    """The usual Place: it copies the plain tensor's values to the devices."""
    return dt.distribute_tensor(tensor.detach(), mesh, placements)


def has_memory(x: torch.Tensor) -> bool:
    """Whether a tensor is a plain, strided one with elements, so that it has addresses."""
    ordinary = type(x).__torch_dispatch__ is torch.Tensor.__torch_dispatch__ and x.layout == torch.strided
    return ordinary and not (x.is_meta or x.is_nested or nn.parameter.is_lazy(x)) and x.numel() > 0


def is_on(tensor: dt.Tensor, mesh: dt.DeviceMesh) -> bool:
    """Whether a tensor is on this mesh, or on a stage of the same pipeline."""
    return (tensor.device_mesh.pipeline or tensor.device_mesh) == (mesh.pipeline or mesh)


def _span(x: torch.Tensor) -> tuple[int, int]:
    """A tensor's first address, and the one after its last."""
    reach = sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr(), x.data_ptr() + (reach + 1) * x.element_size()


def _overlapping(targets: Sequence[Target]) -> Iterator[list[Target]]:
    """Groups of tensors whose addresses overlap, each in the order given."""
    spans: dict[torch.device, list[tuple[int, int, int]]] = defaultdict(list)
    groups: list[list[int]] = []
    for index, (tensor, _, _) in enumerate(targets):
        if has_memory(tensor):
            spans[tensor.device].append((*_span(tensor), index))
        else:
            groups.append([index])
    for found in spans.values():
        end = 0
        for start, stop, index in sorted(found):
            if start >= end:
                groups.append([])
            groups[-1].append(index)
            end = max(end, stop)
    for group in sorted(map(sorted, groups)):
        yield [targets[index] for index in group]


def dim_order(view: torch.Tensor, base: torch.Tensor) -> list[int] | None:
    """The argument of `base.permute` that gives `view`, if there is one."""
    if (view.data_ptr(), view.dtype, view.ndim) != (base.data_ptr(), base.dtype, base.ndim):
        return None
    dims: list[tuple[int, int] | None] = list(zip(base.shape, base.stride(), strict=True))
    order = []
    for dim in zip(view.shape, view.stride(), strict=True):
        if dim not in dims:
            return None
        order.append(dims.index(dim))
        dims[order[-1]] = None
    return order


def permuted(x: dt.Tensor, order: list[int]) -> dt.Tensor:
    return x if order == sorted(order) else cast(dt.Tensor, x.permute(order))


def _distributed_values(group: list[Target], place: Place) -> list[dt.Tensor]:
    """One distributed storage for the group. It is sharded only if all are one tensor or its transposes."""
    placed = [target for target in group if target.placements is not None]
    base, mesh, placements = next(
        (t for t in placed if any(p.is_shard() for p in t.placements or ())), placed[0]
    )
    if len(group) == 1:
        return [place(base, mesh, placements or ())]
    orders = [order for target in group if (order := dim_order(target.tensor, base)) is not None]
    if len(orders) == len(group):
        value = place(base, mesh, placements or ())
        return [permuted(value, order) for order in orders]

    tensors = [target.tensor.detach() for target in group]
    spans, widest = list(map(_span, tensors)), max(x.element_size() for x in tensors)
    start = min(spans)[0] // widest * widest
    raw = torch.zeros(
        -(-(max(stop for _, stop in spans) - start) // widest) * widest, dtype=torch.uint8, device=base.device
    )

    def window(flat: Any, x: torch.Tensor) -> Any:
        flat = flat if flat.dtype == x.dtype else flat.view(x.dtype)
        return flat.as_strided(x.shape, x.stride(), (x.data_ptr() - start) // x.element_size())

    for x in tensors:
        whole = x.as_strided([(_span(x)[1] - x.data_ptr()) // x.element_size()], [1])
        window(raw, whole).copy_(whole)
    flat = dt.distribute_tensor(raw.view(base.dtype), mesh)
    return [window(flat, x) for x in tensors]


def distribute_all(targets: Sequence[Target], place: Place = copy_weight) -> None:
    """Make each target's tensor, and its gradient, distributed. After an error none has changed."""
    changes: dict[int, tuple[torch.Tensor, dt.Tensor]] = {}
    for group in _overlapping(targets):
        if all(target.placements is None for target in group):
            continue
        with torch.inference_mode(group[0].tensor.is_inference()), torch.no_grad():
            for (tensor, _, _), value in zip(group, _distributed_values(group, place), strict=True):
                changes[id(tensor)] = tensor, value
                if (grad := tensor.grad) is not None and grad.is_leaf and has_memory(grad):
                    like = value.placements if grad.shape == value.shape else None
                    changes[id(grad)] = grad, dt.distribute_tensor(grad, value.device_mesh, like)
    for tensor, value in changes.values():
        dt.set_data(tensor, value)


def attribute_tensors(module: nn.Module) -> list[torch.Tensor]:
    """The plain leaf tensors that a module holds without registering them, also in a list or a tuple."""
    held = [
        x for value in vars(module).values() for x in (value if type(value) in (list, tuple) else [value])
    ]
    return [x for x in held if isinstance(x, torch.Tensor) and x.is_leaf and has_memory(x)]


@contextmanager
def refreshing_views(model: nn.Module) -> Iterator[None]:
    """After the block, point views of weights, and scripted modules, at the distributed weights."""
    views = [
        (module, name, base, view.shape, view.stride(), view.storage_offset() - base.storage_offset())
        for module in model.modules()
        for name, view in (vars(module) | _compat.own_tensors(module)).items()
        if isinstance(view, torch.Tensor) and not view.is_leaf and (base := _compat.base_of(view)) is not None
    ]
    scripted = [(x, _compat.own_tensors(x)) for x in model.modules() if isinstance(x, torch.jit.ScriptModule)]
    yield
    with torch.enable_grad():
        for module, name, base, shape, stride, offset in views:
            if isinstance(base, dt.Tensor):
                setattr(module, name, base.as_strided(shape, stride, base.storage_offset() + offset))
    for module, tensors in scripted:
        for name, tensor in tensors.items():
            setattr(module, name, tensor)
