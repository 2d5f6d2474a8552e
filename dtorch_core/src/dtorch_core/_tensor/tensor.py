"""The distributed tensor."""

from __future__ import annotations

import copy
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from dtorch_core import _compat
from dtorch_core._call_site import Site, current_site
from dtorch_core._errors import DTorchError, PlacementError
from dtorch_core._execution.future import Future
from dtorch_core._interrupts import uninterrupted
from dtorch_core._layout.layout import Layout, check_placements
from dtorch_core._layout.mesh import DeviceMesh
from dtorch_core._layout.placement import Placement, Replicate, Shard, placement_key
from dtorch_core._layout.spec import Spec
from dtorch_core._layout.tensor_meta import TensorMeta
from dtorch_core._runtime import data_movement
from dtorch_core._runtime.runtime import Runtime, runtime
from dtorch_core._tensor import saving
from dtorch_core._tensor.addresses import NO_STORAGE, Address, Storage, byte_offset, storage_bytes
from dtorch_core._tensor.aliasing import Ref, current, has_moved, new_epoch, root_of
from dtorch_core._tensor.valueless import is_valueless, valueless_ref

_make_wrapper, _forbid_data_ptr = _compat.make_wrapper, _compat.forbid_data_ptr
_SHORT_CHAIN = 16
_requires_grad: Any = torch.Tensor.requires_grad


class Tensor(torch.Tensor):
    """A torch.Tensor whose elements lie on a mesh of devices. Its shape and values are the global ones.

    Make one with `distribute_tensor`, `from_local_tensors` or a factory such as `dt.zeros`.
    """

    _ref: Ref
    _plain_class: type[torch.Tensor] | None = None  # of a subclass that `set_data` made: the user's class
    __torch_function__ = _compat.disabled_torch_function
    _gradient_hook: Any  # gradients.py adds this and `grad`, and torch_dispatch.py `__torch_dispatch__`

    def __new__(cls, *args: Any, **kwargs: Any) -> Tensor:
        raise DTorchError("make a dt.Tensor with dt.distribute_tensor, dt.from_local_tensors or a factory")

    @property
    def _spec(self) -> Spec:
        ref = self._ref
        if ref.parent is not None and ref.seen != ref.root.writes and has_moved(ref):
            rt = runtime()
            with rt.lock:  # a write may have reduced the base, and with it this view
                current(rt, ref, current_site())
        return ref.operand.spec

    @property
    def device_mesh(self) -> DeviceMesh:
        """The mesh that it lies on."""
        return self._ref.operand.spec.mesh

    @property
    def placements(self) -> tuple[Placement, ...]:
        """Its placement on each mesh dim."""
        return self._spec.placements

    @property
    def local_shapes(self) -> list[tuple[int, ...]]:
        """The shape of each device's shard, in the mesh's row-major order."""
        spec = self._spec
        return [spec.local_shape(index) for index in range(spec.mesh.size())]

    @property
    def has_values(self) -> bool:
        """False from when a tensor on torch's meta device is distributed until all of it is written."""
        return not is_valueless(self._ref)

    @property
    def write_count(self) -> int:
        """A number that grows with each write to the storage, through any view and in any mode."""
        root = root_of(self._ref)
        return root.writes - root.recordings

    def redistribute(
        self, device_mesh: DeviceMesh | None = None, placements: Sequence[Placement] | None = None
    ) -> Tensor:
        """The same value on another mesh or layout: a copy, or this tensor itself if nothing changes.

        By default the mesh stays and the result is replicated.
        """
        rt, source = runtime(), self._spec
        mesh = source.mesh if device_mesh is None else device_mesh
        if not isinstance(mesh, DeviceMesh):
            raise PlacementError(f"expected a dt.DeviceMesh, not {mesh!r}; pass placements as placements=")
        if placements is not None:
            check_placements(placements, mesh, len(source.meta.shape))
        key = ("redistribute", source, mesh, tuple([placement_key(p) for p in placements or ()]))
        target = rt.strategies.get(key)
        if target is None:
            source.check_live()
            rt.executor.check_mesh(mesh)
            layout = Layout.of(placements, mesh, source.meta.shape)
            same = mesh == source.mesh and layout == source.layout
            with rt.lock:
                target = rt.strategies.remember(
                    key, source if same else Spec.of(source.meta.compact(), mesh, layout)
                )
        if target is source:
            return self
        if (self.requires_grad and torch.is_grad_enabled()) or _compat.has_tangent(self):
            return _compat.outside_transforms(_Redistribute.apply, self, target)  # type: ignore[no-any-return]
        return self._copy_to(target)

    def redistribute_(self, placements: Sequence[Placement]) -> Tensor:
        """Lay the storage out anew on its mesh. Every alias and view of it follows. It takes no view."""
        rt, ref, site = runtime(), self._ref, current_site()
        source = ref.operand.spec
        source.check_live()
        if ref.parent is not None or source.meta.compact() is not source.meta:
            raise PlacementError("redistribute_ cannot move a view: move its base, or call redistribute()")
        target = Spec.of(source.meta, source.mesh, Layout.of(placements, source.mesh, source.meta.shape))
        with rt.lock, uninterrupted():
            if recorder := rt.recorder():
                recorder.refuse("it changes the placements of a tensor in place")
            ref.operand = data_movement.copy_to(rt, current(rt, ref, site), target, site)
            ref.writes += 1  # which outdates its views
            new_epoch()
        return self

    def _copy_to(self, spec: Spec) -> Tensor:
        rt, site = runtime(), current_site()
        if is_valueless(self._ref):
            return wrap(rt, valueless_ref(spec))
        with rt.lock:
            return wrap(rt, Ref(data_movement.copy_to(rt, current(rt, self._ref, site), spec, site)))

    def full_tensor(self) -> torch.Tensor:
        """Wait for the global value, and return it as a new plain tensor. Gradients flow through it."""
        if (self.requires_grad and torch.is_grad_enabled()) or _compat.has_tangent(self):
            return _compat.outside_transforms(_Gather.apply, self)  # type: ignore[no-any-return]
        return self._read()

    def full_tensor_async(self, *, on_cpu: bool = False) -> Future[torch.Tensor]:
        """Start reading the value that the tensor has now. The result is detached.

        With `on_cpu` it arrives in the host's memory, without passing through a GPU of this process.
        """
        rt, site = runtime(), current_site()
        with rt.lock:
            return data_movement.read(rt, current(rt, self._ref, site), site, None, on_cpu)

    def _read(self, on_cpu: bool = False) -> torch.Tensor:
        return self.full_tensor_async(on_cpu=on_cpu).result()

    def _resolved(self) -> Tensor:
        """The same value with no conjugate or negative flag."""
        return self

    def local_tensors(self) -> list[torch.Tensor]:
        """A copy of each device's shard, in the mesh's row-major order."""
        rt, site = runtime(), current_site()
        with rt.lock:
            future = data_movement.read_shards(rt, current(rt, self._ref, site), site)
        return future.result()

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        """As in torch. A leaf's gradient gets the leaf's placements, so that optimisers move nothing."""
        torch.Tensor.requires_grad_(self, requires_grad)
        if requires_grad and self.is_leaf and not _compat.has_gradient_hooks(self):
            self.register_hook(self._gradient_hook(vars(self)))  # type: ignore[no-untyped-call]
        return self

    def _set_requires_grad(self, value: bool) -> None:
        _requires_grad.__set__(self, value)
        _compat.outside_transforms(self.requires_grad_, value)

    if not TYPE_CHECKING:
        requires_grad = property(_requires_grad.__get__, _set_requires_grad)

    # What follows would otherwise look for data in the wrapper, which has none.

    @property
    def data(self) -> torch.Tensor:
        """An alias that is detached from autograd. A plain tensor assigned to it is distributed alike."""
        return _compat.get_data(self)

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if not isinstance(value, Tensor):
            meta, mesh = TensorMeta.of(value).compact(), self.device_mesh
            layout = Layout.of(placements_like(self, meta.shape), mesh, meta.shape)
            value = lift(value, Spec.of(meta, mesh, layout))
        rebind(self, value)

    def storage_offset(self) -> int:
        """The offset that it would have on one device."""
        return byte_offset(self._ref) // self.dtype.itemsize

    def data_ptr(self) -> Any:
        """A value that is equal for tensors that start at one address. It is no number."""
        return Address(id(root_of(self._ref)), byte_offset(self._ref))

    const_data_ptr = data_ptr

    def untyped_storage(self) -> Any:
        """The `data_ptr()` and size of the storage that it would have on one device. It has no memory."""
        return Storage(Address(id(root_of(self._ref)), 0), storage_bytes(self._ref))

    def share_memory_(self) -> NoReturn:
        """Raise DTorchError: a distributed tensor has no single storage."""
        raise DTorchError(NO_STORAGE)

    storage = _typed_storage = share_memory_

    def is_shared(self) -> bool:
        """False: it is never in shared memory."""
        return False

    # Torch takes the device of these two from the tensor's dispatch keys, and cannot read ours.

    def new_tensor(self, data: Any, **options: Any) -> torch.Tensor:  # type: ignore[override]
        """As in torch. The result is replicated on this tensor's mesh."""
        if isinstance(data, Tensor):
            result = data.detach().to(options.get("device"), options.get("dtype") or self.dtype, copy=True)
            return result.requires_grad_(options.get("requires_grad", False))
        return self._beside(self._plain_empty().new_tensor(data, **options))

    def new(self, *args: Any, **options: Any) -> torch.Tensor:  # type: ignore[override]
        """As in torch. A new tensor is replicated on this tensor's mesh."""
        if len(args) == 1 and isinstance(args[0], torch.Tensor):
            if args[0].dtype != self.dtype:
                raise TypeError(f"expected a tensor of {self.dtype}, not {args[0].dtype}")
            return args[0][...]
        return self._beside(self._plain_empty().new(*args, **options))

    def _plain_empty(self) -> torch.Tensor:
        return torch.empty(0, dtype=self.dtype, device=self.device)

    def _beside(self, value: torch.Tensor) -> torch.Tensor:
        """Replicate a new plain tensor on this one's mesh, unless it was asked for on another device."""
        if value.device != self.device:
            return value
        return lift(value, Spec.of(TensorMeta.of(value), self.device_mesh)).requires_grad_(
            value.requires_grad
        )

    # torch.tensor([x, y]) converts its elements while dispatch is switched off.

    def __bool__(self) -> bool:
        return bool(self._single())

    def __int__(self) -> int:
        return int(self._single())

    def __index__(self) -> int:
        return self._single().__index__()

    def __float__(self) -> float:
        return float(self._single())

    def __complex__(self) -> complex:
        return complex(self._single())

    def _single(self) -> torch.Tensor:
        """The value if it is one element. Otherwise a dummy of its shape, for which torch raises."""
        if self.numel() == 1:
            return self._read(on_cpu=True)
        return torch.zeros((), dtype=self.dtype, device="cpu").expand(self.shape)

    def tolist(self) -> Any:
        """Wait for the global value, and return it as nested lists."""
        return self._read(on_cpu=True).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        """A copy of the global value. It is read-only where a plain tensor's array would share its memory."""
        value = self._read().requires_grad_(self.requires_grad and torch.is_grad_enabled())
        array = value.numpy(force=force)
        array.flags.writeable = not value.is_cpu
        return array

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        """Consumers such as torch ignore DLPack's read-only flag, so they must ask for a copy."""
        if not kwargs.get("copy"):
            raise BufferError(
                "a distributed tensor has no single memory to share: export tensor.full_tensor(), "
                "or pass copy=True to from_dlpack"
            )
        return self._read().requires_grad_(self.requires_grad).__dlpack__(*args, **kwargs)

    def __format__(self, format_spec: str) -> str:
        return format(self._read(on_cpu=True), format_spec) if format_spec or not self.ndim else repr(self)

    def __repr__(self) -> str:  # type: ignore[override]
        spec = self._spec
        if spec.retired or not runtime().executor.holds_values:
            value = f"tensor(..., size={tuple(self.shape)}, dtype={self.dtype})"
        else:
            value = repr(self._read().requires_grad_(self.requires_grad))
        value = value.removeprefix("tensor(")[:-1].replace("\n ", "\n    ")
        return f"dt.Tensor({value}, placements={spec.placements}, device_mesh={spec.mesh})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle the global value, so that the file opens anywhere, without DTorch."""
        flagged = self.is_conj() or self.is_neg()
        lazily = _compat.is_archiver(sys._getframe().f_back)
        value = None if flagged else saving.plain_view(runtime(), self._ref, current_site(), lazily)
        value = (self._read() if value is None else value).requires_grad_(self.requires_grad)
        if self._plain_class:
            value = _compat.make_subclass(self._plain_class, value, self.requires_grad)
        elif _compat.is_parameter(self):
            value = torch.nn.Parameter(value, self.requires_grad)
        vars(value).update({k: v for k, v in vars(self).items() if k not in ("_ref", _compat.PARAMETER_FLAG)})
        return value.__reduce_ex__(protocol)

    def __copy__(self) -> Tensor:
        result: Any = self.data.requires_grad_(self.requires_grad)
        vars(result).update(vars(self))
        result.__class__ = type(self)
        return result  # type: ignore[no-any-return]

    def __deepcopy__(self, memo: dict[Any, Any]) -> Tensor:
        if not self.is_leaf:
            raise DTorchError("only tensors that are graph leaves support deepcopy: detach() it first")
        if _compat.is_parameter(self):  # torch copies only its values: no gradient, attribute or sharing
            copied = memo[id(self)] = self._copy_to(self._spec).requires_grad_(self.requires_grad)
            setattr(copied, _compat.PARAMETER_FLAG, True)
            copied.__class__ = class_for(self, copied)
            return copied
        rt, source = runtime(), self._resolved()._ref
        with rt.lock:
            result = memo[id(self)] = wrap(rt, saving.deep_copy(rt, source, memo, current_site()))
        result.__class__ = class_for(self, result)
        result.requires_grad_(self.requires_grad)
        result.grad = copy.deepcopy(self.grad, memo)
        result.__dict__.update(copy.deepcopy({k: v for k, v in self.__dict__.items() if k != "_ref"}, memo))
        return result


def rebind(tensor: Tensor, value: Tensor) -> None:
    """Make `tensor` an alias of `value`, keeping its identity and its place in autograd's graph."""
    if tensor.is_leaf:
        _ = tensor.grad  # which reduces a gradient that waits, while it still fits
    with uninterrupted():
        _compat.set_data(tensor, value)
        root_of(tensor._ref).rebinds += 1
        tensor._ref = value._ref
        tensor.__class__ = class_for(tensor, value)
        new_epoch()


def class_for(tensor: Tensor, value: Tensor) -> type[Tensor]:
    """The class of `tensor` as an alias of `value`. A user's class stays with its own object."""
    if value.is_conj() or value.is_neg():
        return type(value)
    return type(tensor) if tensor._plain_class else Tensor


def placements_like(old: Tensor, shape: Sequence[int]) -> list[Placement]:
    """The placements for a tensor of `shape` that takes the place of `old` on its mesh.

    A sharded dim keeps its cut, or is cut evenly if its length differs. A Partial becomes Replicate, and so
    does everything if the number of dims differs.
    """
    return [
        (p if shape[p.dim] == old.shape[p.dim] else Shard(p.dim, stored=p.stored))
        if isinstance(p, Shard) and len(shape) == old.ndim
        else Replicate()
        for p in old.placements
    ]


def wrap(rt: Runtime, ref: Ref) -> Tensor:
    """A new dt.Tensor for a Ref."""
    spec = ref.operand.spec
    arguments = spec.wrapper_args
    if arguments is None:
        meta, device = spec.meta, spec.mesh.controller_device
        arguments = spec.wrapper_args = (
            Tensor,
            *_compat.wrapper_args(meta.shape, meta.stride, meta.dtype, device),
        )
    if ref.depth > _SHORT_CHAIN and not ref.depth % _SHORT_CHAIN:  # see view_chains.py
        arguments = (*arguments[:-1], _compat.MARKED_KEYS)
    tensor: Tensor = _make_wrapper(*arguments)
    _forbid_data_ptr(tensor)
    tensor._ref = ref
    return tensor


def wrap_view(rt: Runtime, ref: Ref, base: torch.Tensor) -> Tensor:
    """A new dt.Tensor for a view. It takes its base's inference mode, as they share a version counter."""
    inference = base.is_inference()
    if inference == torch.is_inference_mode_enabled():
        return wrap(rt, ref)
    with torch.inference_mode(inference):
        return wrap(rt, ref)


def lift(value: torch.Tensor, spec: Spec) -> Tensor:
    """Distribute a plain tensor at the user's request."""
    rt, site = runtime(), current_site()
    rt.executor.check_mesh(spec.mesh)
    if value.is_meta and rt.executor.holds_values:
        return wrap(rt, valueless_ref(spec))
    with rt.lock:
        tensor = wrap(rt, Ref(data_movement.upload(rt, value, spec, site)))
    data_movement.note_shards("scatter", spec, None, site)
    return tensor


def gather(rt: Runtime, values: Sequence[Any], site: Site, name: str) -> list[Any]:
    """`values` with each distributed tensor replaced by its global value. It waits without the lock."""
    tensors = {id(x): x for x in values if isinstance(x, Tensor)}
    with rt.lock:
        futures = {
            k: data_movement.read(rt, current(rt, x._ref, site), site, name) for k, x in tensors.items()
        }
    return [futures[id(x)].result() if isinstance(x, Tensor) else x for x in values]


def as_gradient(grad: torch.Tensor, like: Spec) -> Tensor:
    """The gradient placed as `like`. Values are global, so moving a tensor has the identity derivative."""
    spec = Spec.of(like.meta.compact(), like.mesh, like.layout.reduced())
    if isinstance(grad, Tensor):
        return grad.redistribute(spec.mesh, spec.placements)
    return lift(grad, spec)


class _Redistribute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, target: Spec) -> Tensor:
        ctx.source, ctx.target = tensor._spec, target
        return tensor._copy_to(target)

    @staticmethod
    def jvp(ctx: Any, *tangents: torch.Tensor) -> torch.Tensor:
        return as_gradient(tangents[0], ctx.target).clone()

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[Tensor, None]:
        return as_gradient(grads[0], ctx.source), None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> torch.Tensor:
        ctx.source = tensor._spec
        return tensor._read()

    @staticmethod
    def jvp(ctx: Any, *tangents: torch.Tensor) -> torch.Tensor:
        return tangents[0].full_tensor() if isinstance(tangents[0], Tensor) else tangents[0].clone()

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Tensor:
        return as_gradient(grads[0], ctx.source)
