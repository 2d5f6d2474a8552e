"""Making distributed tensors."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from dtorch_core._call_site import current_site
from dtorch_core._errors import InputError, PlacementError
from dtorch_core._layout.layout import Layout, check_placements, kind_of
from dtorch_core._layout.mesh import DeviceMesh
from dtorch_core._layout.placement import Placement, Shard
from dtorch_core._layout.ranges import consecutive
from dtorch_core._layout.spec import Spec
from dtorch_core._layout.tensor_meta import TensorMeta
from dtorch_core._operators.factory import dense_meta
from dtorch_core._operators.inferred import InferredOp
from dtorch_core._operators.movement_ops import Arange, fill_op
from dtorch_core._runtime import data_movement
from dtorch_core._runtime.runtime import runtime
from dtorch_core._tensor.aliasing import Ref
from dtorch_core._tensor.tensor import Tensor, lift, wrap

_Placements = Sequence[Placement] | None


def _spec(meta: TensorMeta, mesh: DeviceMesh, placements: _Placements) -> Spec:
    if not isinstance(mesh, DeviceMesh):
        raise PlacementError(f"device_mesh must be a dt.DeviceMesh, not {mesh!r}")
    runtime().executor.check_mesh(mesh)
    return Spec.of(meta, mesh, Layout.of(placements, mesh, meta.shape))


def _plain_meta(tensor: torch.Tensor) -> TensorMeta:
    if not isinstance(tensor, torch.Tensor) or isinstance(tensor, Tensor):
        raise InputError(
            f"expected a plain torch.Tensor, not a {type(tensor).__module__}.{type(tensor).__name__}"
        )
    return dense_meta(tensor).compact()


def distribute_tensor(
    tensor: torch.Tensor, device_mesh: DeviceMesh, placements: _Placements = None
) -> Tensor:
    """Copy a tensor onto a mesh, by default replicated. The result is a leaf that keeps `requires_grad`."""
    if isinstance(tensor, Tensor):
        spec = _spec(tensor._spec.meta.compact(), device_mesh, placements)
        tensor._spec.check_live()
        result = tensor._copy_to(spec)
    else:
        result = lift(tensor, _spec(_plain_meta(tensor), device_mesh, placements))
    result.requires_grad = tensor.requires_grad
    return result


def from_local_tensors(
    tensors: Sequence[torch.Tensor], device_mesh: DeviceMesh, placements: Sequence[Placement]
) -> Tensor:
    """Build a tensor from copies of its shards, one for each device in row-major order.

    A plain `Shard(dim)` takes its cut from the shards' lengths. Replicas must be equal.
    """
    check_placements(
        placements, device_mesh, tensors[0].ndim if len(tensors) and torch.is_tensor(tensors[0]) else 0
    )
    metas = [_plain_meta(tensor) for tensor in tensors]
    if len(metas) != device_mesh.size() or len({(meta.ndim, meta.dtype) for meta in metas}) != 1:
        given = ", ".join(f"{meta.dtype} {meta.shape}" for meta in metas)
        raise PlacementError(
            f"{device_mesh} needs {device_mesh.size()} shards of one dtype and rank, not [{given}]"
        )
    spec = _spec_from_shards(metas, device_mesh, placements)
    for index, meta in enumerate(metas):
        if meta.shape != spec.local_shape(index):
            raise PlacementError(
                f"shard {index} has shape {meta.shape}, but {spec} needs {spec.local_shape(index)}"
            )
    rt, site = runtime(), current_site()
    if rt.executor.holds_values:
        _check_replicas(tensors, spec)
    with rt.lock:
        return wrap(rt, Ref(data_movement.upload_shards(rt, tensors, spec, site)))


def _spec_from_shards(metas: list[TensorMeta], mesh: DeviceMesh, placements: Sequence[Placement]) -> Spec:
    ndim = metas[0].ndim
    kinds = tuple(p.dim % ndim if isinstance(p, Shard) else kind_of(p) for p in placements)
    lengths = []
    for dim in range(ndim):
        along = [
            all(kind == dim or not at for kind, at in zip(kinds, c, strict=True)) for c in mesh.coordinates
        ]
        lengths.append([meta.shape[dim] for meta, counts in zip(metas, along, strict=True) if counts])
    meta = TensorMeta.contiguous([sum(sizes) for sizes in lengths], metas[0].dtype)
    spec = _spec(meta, mesh, placements)
    spelt = {
        p.dim % ndim
        for p in placements
        if isinstance(p, Shard) and repr(p) != repr(Shard(p.dim, stored=p.stored))
    }
    pieces = (
        cut if dim in spelt or not cut else tuple(consecutive(lengths[dim]))
        for dim, cut in enumerate(spec.layout.pieces)
    )
    return spec.moved(Layout(kinds, tuple(pieces), spec.layout.stored))


def _check_replicas(tensors: Sequence[torch.Tensor], spec: Spec) -> None:
    first: dict[tuple[int, ...], int] = {}
    for index, coordinate in enumerate(spec.mesh.coordinates):
        key = tuple(at for kind, at in zip(spec.layout.kinds, coordinate, strict=True) if kind is not None)
        a, b = tensors[first.setdefault(key, index)], tensors[index]
        if a is not b:
            b = b.to(a.device)
            if not bool(((a == b) | ((a != a) & (b != b))).all()):
                raise PlacementError(f"shards {first[key]} and {index} are replicas, but their values differ")


def full(
    size: Sequence[int],
    fill_value: complex,
    *,
    device_mesh: DeviceMesh,
    placements: _Placements = None,
    dtype: torch.dtype | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Like `torch.full`. Each device fills only its shard."""
    dtype = dtype or torch.full((), fill_value, device="cpu").dtype
    return _fill(size, fill_value, device_mesh, placements, dtype, requires_grad)


def _fill(
    size: object,
    value: complex | None,
    mesh: DeviceMesh,
    placements: _Placements,
    dtype: torch.dtype | None,
    grad: bool,
) -> Tensor:
    if not isinstance(size, Sequence) or any(type(n) is not int or n < 0 for n in size):
        raise InputError(f"a size is a sequence of integers from 0 up, not {size!r}")
    spec = _spec(TensorMeta.contiguous(size, dtype or torch.get_default_dtype()), mesh, placements)
    return _emit(fill_op(spec, value), grad)


def _emit(inferred: InferredOp, grad: bool) -> Tensor:
    rt = runtime()
    with rt.lock:
        tensor = wrap(rt, Ref(rt.emit(inferred, (), current_site())[0]))
    tensor.requires_grad = grad
    return tensor


def _shape(size: Sequence[object]) -> object:
    return size[0] if len(size) == 1 and isinstance(size[0], Sequence) else size


def empty(
    *size: int | Sequence[int],
    device_mesh: DeviceMesh,
    placements: _Placements = None,
    dtype: torch.dtype | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Like `torch.empty`. Each device allocates only its shard."""
    return _fill(_shape(size), None, device_mesh, placements, dtype, requires_grad)


def zeros(
    *size: int | Sequence[int],
    device_mesh: DeviceMesh,
    placements: _Placements = None,
    dtype: torch.dtype | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Like `torch.zeros`. Each device allocates only its shard."""
    return _fill(_shape(size), 0, device_mesh, placements, dtype, requires_grad)


def ones(
    *size: int | Sequence[int],
    device_mesh: DeviceMesh,
    placements: _Placements = None,
    dtype: torch.dtype | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Like `torch.ones`. Each device allocates only its shard."""
    return _fill(_shape(size), 1, device_mesh, placements, dtype, requires_grad)


def _scattered(
    make: partial[torch.Tensor], mesh: DeviceMesh, placements: _Placements, device: torch.device | str = "cpu"
) -> Tensor:
    if "device" in make.keywords:
        raise TypeError("a distributed factory takes device_mesh=, not device=")
    return distribute_tensor(
        make(device=device if runtime().executor.holds_values else "meta"), mesh, placements
    )


def linspace(*args: Any, device_mesh: DeviceMesh, placements: _Placements = None, **kwargs: Any) -> Tensor:
    """`torch.linspace`, run once on the controller's CPU and scattered, so the same on every layout."""
    return _scattered(partial(torch.linspace, *args, **kwargs), device_mesh, placements)


def eye(*args: Any, device_mesh: DeviceMesh, placements: _Placements = None, **kwargs: Any) -> Tensor:
    """`torch.eye`, run once on the controller's CPU and scattered, so the same on every layout."""
    return _scattered(partial(torch.eye, *args, **kwargs), device_mesh, placements)


def _random(
    name: str, fill: str, args: tuple[Any, ...], mesh: DeviceMesh, placements: _Placements, **kwargs: Any
) -> Tensor:
    """Call `torch.<name>` on the controller, or with `rng="sharded"` the method `fill` on each shard."""
    generator = kwargs.pop("generator", None)
    if runtime().rng != "sharded":
        draw = partial(getattr(torch, name), *args, generator=generator, **kwargs)
        device = generator.device if generator else getattr(mesh, "controller_device", "cpu")
        return _scattered(draw, mesh, placements, device)
    bounds: Sequence[int] = ()
    if name == "randint":
        args += tuple(kwargs.pop(key) for key in ("low", "high", "size") if key in kwargs)
        if len(args) not in (2, 3):
            raise InputError(f"randint takes (high, size) or (low, high, size), not {args}")
        bounds, args, kwargs["dtype"] = args[:-1], args[-1:], kwargs.get("dtype") or torch.int64
    elif "size" in kwargs:
        args += (kwargs.pop("size"),)
    tensor = empty(*args, device_mesh=mesh, placements=placements, **kwargs)
    getattr(tensor.data, fill)(*bounds, generator=generator)
    return tensor


def rand(*args: Any, device_mesh: DeviceMesh, placements: _Placements = None, **kwargs: Any) -> Tensor:
    """Like `torch.rand`, and the same on every layout. See `rng` in `dt.init`."""
    return _random("rand", "uniform_", args, device_mesh, placements, **kwargs)


def randn(*args: Any, device_mesh: DeviceMesh, placements: _Placements = None, **kwargs: Any) -> Tensor:
    """Like `torch.randn`, and the same on every layout. See `rng` in `dt.init`."""
    return _random("randn", "normal_", args, device_mesh, placements, **kwargs)


def randint(*args: Any, device_mesh: DeviceMesh, placements: _Placements = None, **kwargs: Any) -> Tensor:
    """Like `torch.randint`, and the same on every layout. See `rng` in `dt.init`."""
    return _random("randint", "random_", args, device_mesh, placements, **kwargs)


def _counts_exactly(values: range, dtype: torch.dtype) -> bool:
    """Whether no way of computing these values in `dtype` can round or overflow."""
    ends = (values.start, values.stop, values.stop - values.start)
    if dtype.is_floating_point:
        return all(abs(end) <= 2 / torch.finfo(dtype).eps for end in ends)
    if dtype.is_complex or dtype == torch.bool:
        return False
    return all(torch.iinfo(dtype).min <= end <= min(torch.iinfo(dtype).max, 1 << 53) for end in ends)


def arange(*args: Any, device_mesh: DeviceMesh, placements: _Placements = None, **kwargs: Any) -> Tensor:
    """Like `torch.arange`. Each device counts its own shard, unless rounding could change a value."""
    dtype = kwargs.get("dtype") or torch.int64
    simple = 1 <= len(args) <= 3 and kwargs.keys() <= {"dtype", "requires_grad"}
    if simple and all(type(n) is int and abs(n) < 1 << 53 for n in args) and 0 not in args[2:]:
        values = range(*args)
        if values and _counts_exactly(values, dtype):
            spec = _spec(TensorMeta.contiguous([len(values)], dtype), device_mesh, placements)
            if not spec.partial:
                inferred = Arange.inferred([], [spec], (values.start, values.step))
                return _emit(inferred, kwargs.get("requires_grad", False))
    return _scattered(partial(torch.arange, *args, **kwargs), device_mesh, placements)
