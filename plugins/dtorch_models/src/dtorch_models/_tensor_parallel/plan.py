"""A tensor-parallel plan: the style of each weight, and the placements and hooks that follow from it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from torch import nn

import dtorch_core as dt
from dtorch_models._tensor_parallel.styles import ColumnParallel, Style

PLAN_ATTRIBUTE = "_tensor_parallel_plan"  # where a distributed model keeps its plan


class Entry(NamedTuple):
    """One weight's style, where the style came from, and the module whose output it reduces or gathers."""

    style: Style
    source: Literal["derived", "config", "override"]
    module: str


@dataclass(frozen=True, eq=False, repr=False)
class TensorParallelPlan(Mapping[str, Style]):
    """A read-only mapping from the names of a model's weights to their styles. It prints as a table.

    Weights that it does not name are replicated. `tensor_parallel_plan` makes one, and `parallelize` takes
    one as `plan`.

    Attributes:
        devices: The size of the `tp` dim that it was made for.
        entries: For each weight, its style and whether that was derived, from the config or an override.
    """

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
        """The placement of each weight and bias, by its id. Of a tied weight's styles, the user's wins."""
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
