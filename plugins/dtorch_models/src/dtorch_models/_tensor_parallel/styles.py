"""How one weight is split over the `tp` dim."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields

from torch import nn

import dtorch_core as dt
from dtorch_models._common.modules import CONVOLUTIONS, is_transposed


def even_shard(dim: int, lengths: Sequence[int], units: Sequence[int], devices: int) -> dt.Shard:
    """Deal each segment's units out to the devices. Unlike `torch.chunk`, counts differ by at most one."""
    sizes = [
        [(count // devices + (k < count % devices)) * (length // max(count, 1)) for k in range(devices)]
        for length, count in zip(lengths, units, strict=True)
    ]
    return dt.Shard(dim, sizes=sizes[0]) if len(sizes) == 1 else dt.Shard(dim, sizes=sizes, groups=lengths)


@dataclass(frozen=True, repr=False)
class Style:
    """How tensor parallelism places one weight. It is the base of the styles that a plan holds."""

    @property
    def replicates_output(self) -> bool:
        """Whether the layer's output is all-reduced or all-gathered at once."""
        return False

    def placement(self, module: nn.Module, shape: Sequence[int], devices: int) -> dt.Placement:
        """The placement on `tp` of a weight of this shape, which `module` owns."""
        raise NotImplementedError

    def __repr__(self) -> str:
        given = [f"{f.name}={value}" for f in fields(self) if (value := getattr(self, f.name)) != f.default]
        return f"{type(self).__name__}({', '.join(given)})"


@dataclass(frozen=True, repr=False)
class Replicated(Style):
    """The style of a weight that every device holds whole."""

    def placement(self, module: nn.Module, shape: Sequence[int], devices: int) -> dt.Placement:
        return dt.Replicate()


@dataclass(frozen=True, repr=False)
class EmbeddingParallel(Style):
    """The style that splits an embedding by vocabulary, and all-reduces the rows that were looked up."""

    @property
    def replicates_output(self) -> bool:
        return True

    def placement(self, module: nn.Module, shape: Sequence[int], devices: int) -> dt.Placement:
        return even_shard(0, shape[:1], shape[:1], devices)


@dataclass(frozen=True, repr=False, kw_only=True)
class FeatureStyle(Style):
    """The base of the styles that split a layer's input or output features."""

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
        """The dim that is split, of a weight with `ndim` dims that `module` owns."""
        if self.dim is not None:
            if type(self.dim) is not int or not -ndim <= self.dim < ndim:
                raise dt.InputError(f"a weight of {ndim} dims has no dim {self.dim!r}")
            return self.dim % ndim
        first = 0 if isinstance(module, CONVOLUTIONS) else ndim - 2  # experts are a stack of matrices
        return first + (isinstance(self, RowParallel) != is_transposed(module))

    def cut(self, dim: int, length: int, devices: int) -> dt.Shard:
        """The Shard of `length` features along `dim`. Raises InputError if groups or units do not fit."""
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
    """The style that splits a layer's output features, and its bias.

    Args:
        units: How many pieces of each segment stay whole, such as heads: one count, or one for each segment.
        groups: How many equal segments are each split, such as 3 for a fused QKV weight, or their lengths.
        dim: The weight's dim to split, where that is not the usual one for its layer.
        gather: Whether to all-gather the output. Otherwise it stays split, for a `RowParallel` layer.
    """

    gather: bool = False

    @property
    def replicates_output(self) -> bool:
        return self.gather


@dataclass(frozen=True, repr=False, kw_only=True)
class RowParallel(FeatureStyle):
    """The style that splits a layer's input features, and all-reduces its output.

    Args:
        units: How many pieces of each segment stay whole, such as heads: one count, or one for each segment.
        groups: How many equal segments are each split, or their lengths.
        dim: The weight's dim to split, where that is not the usual one for its layer.
    """

    @property
    def replicates_output(self) -> bool:
        return True
