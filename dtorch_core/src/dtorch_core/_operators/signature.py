"""The one format for placement rules."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import torch

from dtorch_core._errors import PluginError
from dtorch_core._layout.placement import Partial, Placement, Replicate, Shard
from dtorch_core._layout.ranges import Ranges
from dtorch_core._layout.tensor_meta import TensorMeta
from dtorch_core._operators.einsum import Equation

Derive = Callable[..., Sequence[Ranges] | None]


@dataclass(frozen=True, eq=False)
class Row:
    """On one mesh dim, these input placements give these output placements. See `Builder.add`."""

    inputs: tuple[Placement | None, ...]
    outputs: tuple[Placement, ...]
    any_split: bool = False
    derive: Derive | None = None
    safe: bool | None = None

    def __str__(self) -> str:
        note = " (any split)" if self.any_split else ""
        return f"{list(self.inputs)} -> {list(self.outputs)}{note}"

    def reduces_first(self, inputs: Sequence[TensorMeta | None]) -> bool:
        """Whether a pending sum of floats must be reduced before this row, which may scale its parts.

        Parts of 3 and -1, times infinity, add up to NaN. So do parts that overflow where their sum does not.
        """
        placed = [(p, meta.dtype) for p, meta in zip(self.inputs, inputs, strict=True) if p and meta]
        if (
            any(p.is_shard() for p, _ in placed)
            or (self.outputs and Partial() not in self.outputs)
            or not any(
                p == Partial() and (dtype.is_floating_point or dtype.is_complex) for p, dtype in placed
            )
        ):
            return False
        if self.safe is None:
            return any(p.is_replicate() and dtype != torch.bool for p, dtype in placed)
        return not self.safe


class Builder:
    """Collects the rows of a PlacementSignature."""

    def __init__(self) -> None:
        self._rules: list[Row | Equation] = []

    def add(
        self,
        inputs: Iterable[Placement | None],
        outputs: Iterable[Placement],
        *,
        any_split: bool = False,
        derive: Derive | None = None,
        safe: bool | None = None,
    ) -> Builder:
        """Declare that `compute` on shards placed as `inputs` gives shards placed as `outputs`.

        The row's sharded dims are cut alike, one contiguous range on each device. `any_split` allows
        several ranges. `Shard(d, block=b)` says that b indices of that dim go with one of a dim that has
        no block. The entry for an optional input is ignored when the input is absent.

        With `derive`, the dims are not cut alike. It is called for each device with the Ranges of the
        sharded inputs, and returns those of the sharded outputs, or None if the row cannot take that cut.

        A pending sum of floats passes through a row only if it is `safe`: the kernel scales it by no factor
        above 1 in size. Otherwise it is reduced first. By default a row is safe unless it has a replicated
        input that is not boolean, which may be such a factor.
        """
        row = Row(tuple(inputs), tuple(outputs), any_split, derive, safe)
        for placement in (*(p for p in row.inputs if p is not None), *row.outputs):
            if not isinstance(placement, Placement):
                raise PluginError(f"a row holds dt.Shard, dt.Replicate and dt.Partial, not {placement!r}")
            if isinstance(placement, Shard) and (placement.sizes is not None or placement.groups != 1):
                raise PluginError(
                    f"a row cannot fix a cut as {placement} does: use block=, any_split= or derive="
                )
        self._rules.append(row)
        return self

    def einsum(
        self, equation: str, *, linear: Iterable[int | Sequence[int]] = (), any_split: bool = False
    ) -> Builder:
        """Declare a row for each letter of an equation such as `"... k, n k -> ... n"`.

        An operand that has the letter is sharded there. An input without it is replicated, and an output
        without it is a Partial sum. `_` is a dim that is never split, `...` any dims that broadcast from
        the right, and `(g h)` a dim that is split only between its g blocks.

        Each entry of `linear` is an input, or a tuple of inputs taken together, in which the operator is
        linear. It then takes a Partial sum there, which is reduced first if another input may scale it.
        """
        self._rules.append(Equation.parse(equation, linear, any_split))
        return self

    def finish(self) -> PlacementSignature:
        """The PlacementSignature with the rows declared so far."""
        return PlacementSignature(tuple(self._rules))


@dataclass(frozen=True)
class PlacementSignature:
    """The placements that an operator can run on, as rows for one mesh dim.

    Make one with `PlacementSignature.builder()`. The row with every tensor replicated is always there.
    """

    rules: tuple[Row | Equation, ...] = ()

    @staticmethod
    def builder() -> Builder:
        """A builder: call its `add` and `einsum` to declare rows, and then `finish`."""
        return Builder()

    def rows(self, inputs: Sequence[TensorMeta | None], outputs: Sequence[TensorMeta]) -> list[Row]:
        """The rows for operands of these shapes, all-Replicate first, with dims counted from 0."""
        rows = [Row((Replicate(),) * len(inputs), (Replicate(),) * len(outputs))]
        for rule in self.rules:
            if isinstance(rule, Row):
                rows.append(rule)
            else:
                rows += [Row(ins, outs, rule.any_split) for ins, outs in rule.expand(inputs, outputs)]
        return [_fit(row, inputs, outputs) for row in rows]


def _fit(row: Row, inputs: Sequence[TensorMeta | None], outputs: Sequence[TensorMeta]) -> Row:
    given = (*row.inputs, *(None,) * len(inputs))[: len(inputs)]
    if len(row.outputs) != len(outputs) or any(p is None and x for p, x in zip(given, inputs, strict=True)):
        count = sum(meta is not None for meta in inputs)
        raise PluginError(
            f"the row {row} does not cover a call with {count} inputs and {len(outputs)} outputs"
        )

    def fit(placement: Placement, meta: TensorMeta) -> Placement:
        if not isinstance(placement, Shard) or 0 <= placement.dim < meta.ndim:
            return placement
        if not -meta.ndim <= placement.dim < 0:
            raise PluginError(f"the row {row} shards a dim that a tensor of shape {meta.shape} lacks")
        return Shard(placement.dim + meta.ndim, block=placement.block)

    return replace(
        row,
        inputs=tuple([fit(p, x) if p and x else None for p, x in zip(given, inputs, strict=True)]),
        outputs=tuple([fit(p, y) for p, y in zip(row.outputs, outputs, strict=True)]),
    )
