"""Devices arranged in a grid."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any, ClassVar, NamedTuple, Protocol

import torch

from dtorch_core._errors import InputError

_DEVICE_TYPES = ("cpu", "cuda")
_MOST_DEVICES = 1 << 17


class _Name(str):
    """A mesh dim's name as it was typed, such as "TP". It equals the plain spelling that packs look for."""

    __slots__ = ()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, str) and self.strip().lower() == other.strip().lower()

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.strip().lower())


def _lenient(names: tuple[str, ...]) -> tuple[str, ...]:
    """Make names match in any letter case, unless two of them would then be equal."""
    found = tuple([_Name(x) if isinstance(x, str) and x != x.strip().lower() else x for x in names])
    return found if len(set(found)) == len(names) else names


class Device(NamedTuple):
    """One device of a mesh. CPU devices are numbered too, and each has a worker of its own.

    Attributes:
        type: "cpu" or "cuda".
        id: Its number, from 0.
    """

    type: str
    id: int

    def __str__(self) -> str:
        return f"{self.type}:{self.id}"


class _Host(Protocol):
    """What a mesh asks of the executor."""

    def check_mesh(self, mesh: DeviceMesh) -> None: ...

    def controller_device(self, mesh: DeviceMesh) -> torch.device: ...


class DeviceMesh:
    """An N-D grid of devices. `init_device_mesh` makes one from a shape.

    Args:
        device_type: "cpu" or "cuda".
        mesh: The device numbers, as nested lists or a tensor.
        mesh_dim_names: A name for each dim, such as `("dp", "tp")`.

    Attributes:
        shape: The number of devices along each dim.
        devices: Every `Device`, in row-major order.
        coordinates: The position in the grid of each of `devices`.
    """

    # The runtime sets this, since which devices exist depends on the executor.
    _executor: ClassVar[Callable[[], _Host]]

    # Only of a mesh made by `stages`: a token that all those stages share, and its position among them.
    pipeline: object = None
    stage = 0
    _whole: DeviceMesh | None = None  # the mesh that the stages were cut from

    def __init__(
        self,
        device_type: str,
        mesh: Sequence[Any] | torch.Tensor,
        *,
        mesh_dim_names: Sequence[str] | None = None,
    ) -> None:
        device_type = str(device_type).strip().lower()
        if device_type not in _DEVICE_TYPES:
            raise InputError(f"device_type must be 'cpu' or 'cuda', not {device_type!r}")
        try:
            grid = torch.as_tensor(mesh, device="cpu")
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"a mesh is a rectangular grid of device numbers, not {mesh!r}") from error
        ids = grid.flatten().tolist()
        if (
            not grid.ndim
            or not ids
            or any(type(i) is not int or i < 0 for i in ids)
            or len(set(ids)) < len(ids)
        ):
            raise InputError(f"a mesh needs one or more distinct device numbers from 0 up, not {mesh!r}")
        names = None if mesh_dim_names is None else _lenient(tuple(mesh_dim_names))
        if names is not None and (
            isinstance(mesh_dim_names, str) or not len(set(names)) == len(names) == grid.ndim
        ):
            raise InputError(
                f"a mesh of {grid.ndim} dims needs as many distinct names, not {mesh_dim_names!r}"
            )
        self.device_type = device_type
        self.shape = tuple(grid.shape)
        self.mesh_dim_names = names
        self.devices = tuple(Device(device_type, i) for i in ids)
        self.coordinates = tuple(product(*map(range, self.shape)))
        self._key: tuple[object, ...] = (device_type, self.shape, tuple(ids), names)
        self._hash = hash((self.shape, tuple(ids)))
        DeviceMesh._executor().check_mesh(self)

    @property
    def ndim(self) -> int:
        """The number of mesh dims."""
        return len(self.shape)

    @property
    def mesh(self) -> torch.Tensor:
        """The device numbers, in the mesh's shape."""
        return torch.tensor([device.id for device in self.devices], device="cpu").reshape(self.shape)

    @property
    def controller_device(self) -> torch.device:
        """What `tensor.device` is on this mesh: a device that this process can allocate on.

        All stages of a pipeline report one, so their tensors mix, and draw from one generator.
        """
        return DeviceMesh._executor().controller_device(self._whole or self)

    def size(self, mesh_dim: int | str | None = None) -> int:
        """The number of devices, in all or along one dim."""
        return len(self.devices) if mesh_dim is None else self.shape[self._dim(mesh_dim)]

    def unbind(self, mesh_dim: int | str = 0) -> tuple[DeviceMesh, ...]:
        """The sub-meshes left by removing a dim, one for each of its positions.

        A 1-D mesh gives meshes of one device.
        """
        dim = self._dim(mesh_dim)
        if self.ndim == 1:
            return tuple(DeviceMesh(self.device_type, [device.id]) for device in self.devices)
        names = self.mesh_dim_names and self.mesh_dim_names[:dim] + self.mesh_dim_names[dim + 1 :]
        return tuple(
            DeviceMesh(self.device_type, part, mesh_dim_names=names) for part in self.mesh.unbind(dim)
        )

    def stages(self, mesh_dim: int | str = 0) -> tuple[DeviceMesh, ...]:
        """Like `unbind`, but a torch call may mix tensors of these sub-meshes, and sends what it must.

        They are therefore not equal to those of `unbind`.
        """
        meshes = self.unbind(mesh_dim)
        for index, mesh in enumerate(meshes):
            mesh.pipeline, mesh.stage = (self._key, self._dim(mesh_dim)), index
            mesh._key += (mesh.pipeline,)
            mesh._whole = self._whole or self
        return meshes

    def __getitem__(self, names: str | tuple[str, ...]) -> DeviceMesh:
        """The sub-mesh with just these dims, in this order, that holds the first device."""
        kept = [self._dim(name) for name in (names if isinstance(names, tuple) else (names,))]
        if len(set(kept)) < len(kept):
            raise InputError(f"{names!r} names a mesh dim twice")
        others = [dim for dim in range(self.ndim) if dim not in kept]
        grid = self.mesh.permute(others + kept)[(0,) * len(others)]
        kept_names = self.mesh_dim_names and [self.mesh_dim_names[dim] for dim in kept]
        return DeviceMesh(self.device_type, grid, mesh_dim_names=kept_names)

    def _dim(self, mesh_dim: int | str) -> int:
        if isinstance(mesh_dim, int) and -self.ndim <= mesh_dim < self.ndim:
            return mesh_dim % self.ndim
        if self.mesh_dim_names and mesh_dim in self.mesh_dim_names:
            return self.mesh_dim_names.index(mesh_dim)
        raise InputError(f"{self} has no dim {mesh_dim!r}")

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, DeviceMesh) and self._key == other._key)

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        names = f", mesh_dim_names={self.mesh_dim_names}" if self.mesh_dim_names else ""
        stage = f", stage={self.stage}" if self.pipeline else ""
        return f"DeviceMesh({self.device_type!r}, {self.mesh.tolist()}{names}{stage})"


def init_device_mesh(
    device_type: str, mesh_shape: Sequence[int], *, mesh_dim_names: Sequence[str] | None = None
) -> DeviceMesh:
    """A mesh of this shape over devices 0, 1, 2 and so on, in row-major order."""
    if (
        not isinstance(mesh_shape, Sequence)
        or not mesh_shape
        or any(type(n) is not int or n < 1 for n in mesh_shape)
    ):
        raise InputError(
            f"mesh_shape must be a tuple of positive integers, such as (2, 4), not {mesh_shape!r}"
        )
    if math.prod(mesh_shape) > _MOST_DEVICES:
        raise InputError(
            f"{mesh_shape} makes {math.prod(mesh_shape):,} devices, and the most is {_MOST_DEVICES:,}"
        )
    grid = torch.arange(math.prod(mesh_shape), device="cpu").reshape(tuple(mesh_shape))
    return DeviceMesh(device_type, grid, mesh_dim_names=mesh_dim_names)
