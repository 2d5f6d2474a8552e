"""How one weight is split over the `tp` dim."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from torch import nn

import dtorch_core as dt
from dtorch_models._common.meshes import moved

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def is_transposed(module: nn.Module) -> bool:
    """Whether a layer's weight has its inputs first, as transformers' Conv1D, a linear layer, does."""
    return type(module).__name__ == "Conv1D" or (isinstance(module, CONVOLUTIONS) and module.transposed)


def is_layer(module: object) -> bool:
    """Whether it is a linear layer, or a convolution that mixes all channels."""
    if isinstance(module, CONVOLUTIONS):
        return module.groups == 1
    return isinstance(module, nn.Module) and (isinstance(module, nn.Linear) or is_transposed(module))


def even_shard(dim: int, lengths: Sequence[int], units: Sequence[int], devices: int) -> dt.Shard:
    """Unlike torch.chunk, this leaves no device empty while another holds two units more."""
    sizes = [
        [(count // devices + (k < count % devices)) * (length // max(count, 1)) for k in range(devices)]
        for length, count in zip(lengths, units, strict=True)
    ]
    return dt.Shard(dim, sizes=sizes[0]) if len(sizes) == 1 else dt.Shard(dim, sizes=sizes, groups=lengths)


@dataclass(frozen=True, repr=False)
class Style:
    """The base of the styles that a plan holds."""

    @property
    def replicates_output(self) -> bool:
        return False

    def placement(self, module: nn.Module, shape: Sequence[int], devices: int) -> dt.Placement:
        raise NotImplementedError

    def __repr__(self) -> str:
        given = [f"{f.name}={value}" for f in fields(self) if (value := getattr(self, f.name)) != f.default]
        return f"{type(self).__name__}({', '.join(given)})"


@dataclass(frozen=True, repr=False)
class Replicated(Style):
    """Every device holds the whole weight."""

    def placement(self, module: nn.Module, shape: Sequence[int], devices: int) -> dt.Placement:
        return dt.Replicate()


@dataclass(frozen=True, repr=False)
class EmbeddingParallel(Style):
    """Splits a table by vocabulary, and all-reduces the rows that were looked up."""

    @property
    def replicates_output(self) -> bool:
        return True

    def placement(self, module: nn.Module, shape: Sequence[int], devices: int) -> dt.Placement:
        return even_shard(0, shape[:1], shape[:1], devices)


@dataclass(frozen=True, repr=False, kw_only=True)
class FeatureStyle(Style):
    """Splits features, which are `groups` equal segments, or segments of the lengths given.

    Each segment is `units` pieces that stay whole, such as attention heads. Give one count for all segments,
    or one for each. `dim` is the weight's dim, where that is not the usual one.
    """

    units: int | tuple[int, ...] | None = None
    groups: int | tuple[int, ...] = 1
    dim: int | None = None

    def __post_init__(self) -> None:
        for name, value in (("units", 1 if self.units is None else self.units), ("groups", self.groups)):
            counts = tuple(value) if isinstance(value, list | tuple) else (value,)
            if not counts or any(type(count) is not int or count < 1 for count in counts):
                raise dt.InputError(f"{name} must be a positive integer or a tuple of them, not {value!r}")
            if isinstance(value, list):
                object.__setattr__(self, name, counts)

    def split_dim(self, module: nn.Module, ndim: int) -> int:
        if self.dim is not None:
            if type(self.dim) is not int or not -ndim <= self.dim < ndim:
                raise dt.InputError(f"a weight of {ndim} dims has no dim {self.dim!r}")
            return self.dim % ndim
        first = 0 if isinstance(module, CONVOLUTIONS) else ndim - 2  # experts are a stack of matrices
        return first + (isinstance(self, RowParallel) != is_transposed(module))

    def cut(self, dim: int, length: int, devices: int) -> dt.Shard:
        lengths = [length // self.groups] * self.groups if isinstance(self.groups, int) else self.groups
        units = [self.units] * len(lengths) if isinstance(self.units, int) else self.units or lengths
        if sum(lengths) != length or len(units) != len(lengths):
            raise dt.InputError(f"its groups do not make up {length} features, with one count of units each")
        if any(count and segment % count for segment, count in zip(lengths, units, strict=True)):
            raise dt.InputError(f"its units do not divide {' + '.join(map(str, lengths))} features")
        return even_shard(dim, lengths, units, devices)

    def placement(self, module: nn.Module, shape: Sequence[int], devices: int) -> dt.Placement:
        dim = self.split_dim(module, len(shape))
        return self.cut(dim, shape[dim], devices)


@dataclass(frozen=True, repr=False, kw_only=True)
class ColumnParallel(FeatureStyle):
    """Splits a layer's output features, and its bias. With `gather`, the output is all-gathered."""

    gather: bool = False

    @property
    def replicates_output(self) -> bool:
        return self.gather


@dataclass(frozen=True, repr=False, kw_only=True)
class RowParallel(FeatureStyle):
    """Splits a layer's input features, and all-reduces its output."""

    @property
    def replicates_output(self) -> bool:
        return True


@dataclass(frozen=True)
class ReplicateOutput:
    """A forward hook that reduces or gathers a layer's output on some mesh dims."""

    mesh_dims: Sequence[str]

    def __call__(self, module: nn.Module, args: Any, output: Any) -> Any:
        if isinstance(output, dt.Tensor):
            return moved(output, dt.Replicate(), *self.mesh_dims)
        return tuple([self(module, args, item) for item in output]) if type(output) is tuple else output
