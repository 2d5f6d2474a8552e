"""A tensor-parallel plan: the style of each weight, and the placements and hooks that follow from it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from torch import nn

import dtorch_core as dt
from dtorch_models._tensor_parallel.styles import ColumnParallel, Style


class Entry(NamedTuple):
    """`module` is the one whose output the style reduces or gathers, if it does."""

    style: Style
    source: Literal["derived", "config", "override"]
    module: str


@dataclass(frozen=True, eq=False, repr=False)
class TensorParallelPlan(Mapping[str, Style]):
    """Maps the name of each weight that was planned to its style. The others are replicated."""

    devices: int
    entries: dict[str, Entry] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Style:
        return self.entries[name].style

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def __repr__(self) -> str:
        """A table in which layers that differ only in their numbers share a line."""
        alike: dict[tuple[str, ...], list[str]] = {}
        for name, (style, source, _) in self.entries.items():
            name = name.removesuffix(".weight")
            alike.setdefault((re.sub(r"(?<![^.])\d+(?![^.])", "*", name), repr(style), source), []).append(
                name
            )
        rows = [("layer", "count", "style", "from")]
        for (_, shown, note), names in alike.items():
            columns = zip(*(name.split(".") for name in names), strict=True)
            pattern = ".".join(parts[0] if len(set(parts)) == 1 else "*" for parts in columns)
            rows.append((pattern, str(len(names)), shown, note))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([f"tensor-parallel plan for {self.devices} devices", *lines])

    def placements(self, model: nn.Module) -> dict[int, dt.Placement]:
        """By the id of each planned weight and bias. Of a tied weight's styles, the user's wins."""
        found: dict[int, dt.Placement] = {}
        for name, (style, source, _) in sorted(self.entries.items(), key=lambda x: x[1].source != "override"):
            path, _, own = name.rpartition(".")
            module = model.get_submodule(path)
            weight = getattr(module, own)
            try:
                placement = style.placement(module, weight.shape, self.devices)
            except dt.InputError as error:
                raise dt.InputError(f"the {source} style {style} does not fit {name}: {error}") from None
            found.setdefault(id(weight), placement)
            bias = getattr(module, own.removesuffix("weight") + "bias", getattr(module, f"{own}_bias", None))
            if isinstance(style, ColumnParallel) and isinstance(bias, nn.Parameter):
                length = weight.shape[style.split_dim(module, weight.ndim)]
                if bias.shape[-1:] == (length,):
                    found.setdefault(id(bias), style.cut(bias.ndim - 1, length, self.devices))
        return found

    def replicating_modules(self, model: nn.Module) -> set[nn.Module]:
        """The modules whose outputs are reduced or gathered."""
        return {model.get_submodule(e.module) for e in self.entries.values() if e.style.replicates_output}
