"""The ways in which a call may differ from an example, and the call that a set of changes leads to."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, NamedTuple

import torch
from hypothesis import strategies as st

from dtorch_testing._call import Call
from dtorch_testing._memory import is_inexact, laid_out_like, rearranged
from dtorch_testing._strategies import params, tensors
from dtorch_testing._strategies.shapes import LARGE_LENGTHS, SMALL_LENGTHS, chance, fits, pick

Kind = Literal["rank", "size", "broadcast", "dtype", "layout", "param", "values"]

_NEW_DIM = -1  # among the example's lengths, stands for that of an added dim
_VALUES = st.none() | tensors.values | tensors.values | tensors.values


@dataclass
class _Sketch:
    """A call before its tensors are made. `dims` are the example's lengths, and `lengths` new ones."""

    dims: dict[int, list[int]]
    lengths: dict[int, int] = field(default_factory=dict)
    dtypes: dict[int, torch.dtype] = field(default_factory=dict)
    layouts: dict[int, tuple[str, int]] = field(default_factory=dict)
    fields: dict[str, object] = field(default_factory=dict)
    values: tensors.Values | None = None

    def shape(self, index: int) -> list[int]:
        return [self.lengths.get(n, n) for n in self.dims[index]]


class Change(NamedTuple):
    """One difference from an example. Any subset of the changes that were drawn together is a call too."""

    kind: Kind
    apply: Callable[[_Sketch], None]


@dataclass(frozen=True)
class Variations:
    """The changes that one example allows. `siblings` are all the examples of its operator."""

    example: Call
    siblings: Sequence[Variations] = ()

    @cached_property
    def _inputs(self) -> dict[int, torch.Tensor]:
        return {index: x for index, x in enumerate(self.example.inputs) if x is not None}

    @cached_property
    def space(self) -> params.ParamSpace:
        return params.ParamSpace.of(self.example)

    @cached_property
    def _lengths(self) -> list[int]:
        """The lengths that may vary. Dims of length 1 stay, since they are what broadcasts."""
        kept = [x for index, x in self._inputs.items() if index in self.example.hints.keep_values]
        if not all(map(is_inexact, kept)):
            return []  # they may be indices into any dim, which an unchecked kernel would then overrun
        return sorted(
            {n for x in self.example.tensors for n in x.shape if n > 1} - {n for x in kept for n in x.shape}
        )

    @cached_property
    def _field_strategies(self) -> dict[int, dict[str, st.SearchStrategy[object]]]:
        return {}

    def field_strategies(self, ndim: int) -> Mapping[str, st.SearchStrategy[object]]:
        """The fields of the param that vary, for inputs of this rank."""
        if ndim not in self._field_strategies:
            narrowed, found = self.example.hints.params, {}
            for name, own in self.space.fields.items():
                if name in narrowed:
                    found[name] = st.sampled_from(narrowed[name]) if narrowed[name] else None
                    continue
                seen = self._seen(name) if "str" in str(own.annotation) else ()
                found[name] = params.alternatives(own, params.Context(ndim, seen))
            self._field_strategies[ndim] = {name: each for name, each in found.items() if each is not None}
        return self._field_strategies[ndim]

    def fixed_fields(self) -> set[str]:
        """The fields that nothing offers other values for, except those that a hint fixes."""
        return self.space.fields.keys() - self.field_strategies(1).keys() - self.example.hints.params.keys()

    def _seen(self, name: str) -> list[object]:
        return [each.space.fields[name].value for each in self.siblings if name in each.space.fields]

    def draw(self, draw: st.DrawFn, kinds: Collection[Kind] | None = None) -> list[Change]:
        hints, changes = self.example.hints, []
        ndim = max((x.ndim for x in self.example.tensors), default=0)
        reshapes = bool(self._inputs) and not (hints.keep_values or hints.keep_layouts)
        if reshapes and draw(chance(3)):
            change, ndim = self._rank(draw, ndim)
            changes.append(change)
        changes += self._sizes(draw)
        if reshapes and len(self._inputs) > 1 and draw(chance(6)):
            changes.append(self._broadcast(draw))
        changes += self._dtypes(draw)
        changes += self._layouts(draw)
        for name, value in params.changes(draw, self.field_strategies(ndim)):
            changes.append(Change("param", lambda sketch, new={name: value}: sketch.fields.update(new)))  # type: ignore[misc]
        if (values := draw(_VALUES)) is not None:
            changes.append(Change("values", lambda sketch: setattr(sketch, "values", values)))
        return [change for change in changes if kinds is None or change.kind in kinds]

    def _rank(self, draw: st.DrawFn, ndim: int) -> tuple[Change, int]:
        """Drop one dim or add one or two: in the inputs of the largest rank, in all inputs, or in one."""
        widest = [index for index, x in self._inputs.items() if x.ndim == ndim]
        chosen = pick(draw, [widest, widest, list(self._inputs), widest[:1], list(self._inputs)[-1:]])
        step = pick(draw, [-1, 1, -1, 1, 1, 2, -2])
        at = pick(draw, [0, 0, *range(ndim + (step > 0))])
        length = pick(draw, (2, 3, 1))

        def apply(sketch: _Sketch) -> None:
            sketch.lengths[_NEW_DIM] = length
            for index in chosen:
                sketch.dims[index][at : at + max(-step, 0)] = [_NEW_DIM] * max(step, 0)

        return Change("rank", apply), max(ndim + step, 1)

    def _sizes(self, draw: st.DrawFn) -> Iterator[Change]:
        """Dims of equal length vary together. Multiples, and ints of that value in the param, may follow."""
        large = pick(draw, self._lengths) if len(self._lengths) > 0 and draw(chance(3)) else None
        for old in self._lengths:
            # The example's own length comes last, so that shrinking makes tensors smaller than the example's.
            new = pick(draw, LARGE_LENGTHS if old == large else (*SMALL_LENGTHS, *[old] * 3))
            multiples = [n for n in self._lengths if n > old and n % old == 0]
            lengths = {
                n: n // old * new
                for n in [old, *(multiples if len(multiples) > 0 and draw(chance(3)) else [])]
            }
            restated = self._restated(lengths)
            fields = restated if len(restated) > 0 and draw(st.booleans()) else {}
            if new != old:
                yield Change("size", lambda sketch, n=lengths, f=fields: self._resize(sketch, n, f))  # type: ignore[misc]

    def _restated(self, lengths: Mapping[int, int]) -> dict[str, Callable[[object], object]]:
        def follow(value: object) -> object:
            if isinstance(value, tuple | list) and type(value) in (tuple, list):
                return tuple(map(follow, value))
            return lengths.get(value, value) if type(value) is int else value

        def mentions(value: object) -> bool:
            if isinstance(value, tuple | list) and type(value) in (tuple, list):
                return any(map(mentions, value))
            return type(value) is int and value in lengths

        narrowed = self.example.hints.params
        return {
            name: follow
            for name, own in self.space.fields.items()
            if mentions(own.value) and name not in narrowed and "Annotated" not in str(own.annotation)
        }

    def _resize(
        self, sketch: _Sketch, lengths: Mapping[int, int], fields: Mapping[str, Callable[[object], object]]
    ) -> None:
        sketch.lengths = dict(lengths) | sketch.lengths
        for name, follow in fields.items():
            sketch.fields[name] = follow(sketch.fields.get(name, self.space.fields[name].value))

    def _broadcast(self, draw: st.DrawFn) -> Change:
        """Give one dim of one input the length 1."""
        index = pick(draw, list(self._inputs))
        dim = draw(st.integers(0, max(self._inputs[index].ndim - 1, 0)))

        def apply(sketch: _Sketch) -> None:
            sketch.dims[index] = [1 if at == dim else n for at, n in enumerate(sketch.dims[index])]

        return Change("broadcast", apply)

    def _dtypes(self, draw: st.DrawFn) -> Iterator[Change]:
        """Inputs of one dtype vary together, and now and then one of them alone."""
        for dtype in dict.fromkeys(x.dtype for x in self.example.tensors):
            group = [index for index, x in self._inputs.items() if x.dtype == dtype]
            others = tensors.dtypes_like(dtype, self.example.device)
            changes = [dict.fromkeys(group, pick(draw, [dtype, dtype, *others]))]
            if len(group) > 1 and draw(chance(6)):
                changes.append({pick(draw, group): pick(draw, others)})
            for new in changes:
                if new != dict.fromkeys(group, dtype):
                    yield Change("dtype", lambda sketch, new=new: sketch.dtypes.update(new))  # type: ignore[misc]

    def _layouts(self, draw: st.DrawFn) -> Iterator[Change]:
        hints = self.example.hints
        for index, x in self._inputs.items():
            if x.ndim and index not in hints.keep_layouts and draw(chance(max(2, len(self._inputs)))):
                new = {index: draw(tensors.layouts(x.ndim))}
                if new[index][0] != "broadcast" or index not in hints.keep_values:
                    yield Change("layout", lambda sketch, new=new: sketch.layouts.update(new))  # type: ignore[misc]

    def in_dtype(self, dtype: torch.dtype) -> Call:
        """The example with its floats in another dtype."""
        floats = {index: dtype for index, x in self._inputs.items() if x.is_floating_point()}
        return self.apply([Change("dtype", lambda sketch: sketch.dtypes.update(floats))], self.example.seed)

    def apply(self, changes: Sequence[Change], seed: int) -> Call:
        """Raises Refused if no param has these values."""
        sketch = _Sketch({index: list(x.shape) for index, x in self._inputs.items()})
        for change in changes:
            change.apply(sketch)
        self._make_small(sketch)
        generator = torch.Generator().manual_seed(seed)
        inputs = [
            x if x is None else self._tensor(k, sketch, generator) for k, x in enumerate(self.example.inputs)
        ]
        param = self.space.build(sketch.fields, inputs) if sketch.fields else self.example.param
        return replace(self.example, param=param, inputs=inputs, seed=seed)

    def _make_small(self, sketch: _Sketch) -> None:
        """Until the inputs fit, undo the growth of small dims, and then halve the large one."""
        while not fits([sketch.shape(index) for index in sketch.dims]):
            grown = [(new, old) for old, new in sketch.lengths.items() if new > max(old, 1)]
            if not grown:
                return
            new, old = min(grown)
            sketch.lengths[old] = max(old, new // 2 + 1 if new > max(SMALL_LENGTHS) else 1)

    def _tensor(self, index: int, sketch: _Sketch, generator: torch.Generator) -> torch.Tensor:
        x, shape, hints = self._inputs[index], sketch.shape(index), self.example.hints
        dtype = sketch.dtypes.get(index, x.dtype)
        if index in hints.keep_values or (sketch.values is None and shape == list(x.shape)):
            values = x.to(dtype)
        else:
            how = sketch.values or tensors.Values()
            bound = None if is_inexact(x) or x.dtype == torch.bool else self._indexed_length(x)
            length = max(sketch.lengths.get(bound, bound), 1) if bound else None
            integers = _integer_range(x, how.style, length)
            values = tensors.filled(
                shape, dtype, how, generator, example=x, integers=integers, finite=hints.finite
            )
            if length and bound in sketch.lengths and how.style == "resampled" and dtype != torch.bool:
                values = values.long().fmod(length).to(dtype)
        if index in sketch.layouts and values.ndim:
            layout, dim = sketch.layouts[index]
            return rearranged(values, layout, dim % values.ndim)
        return values if values is x or values.ndim != x.ndim else laid_out_like(values, x, "cpu")

    def _indexed_length(self, x: torch.Tensor) -> int | None:
        """If `x` holds indices, the likeliest length for them to index: the least that fits them all."""
        needed = max(int(x.max()) + 1, -int(x.min())) if x.numel() else 0
        return min(
            (n for y in self.example.tensors if y is not x for n in y.shape if n >= needed), default=None
        )


def _integer_range(x: torch.Tensor, style: str, indexed: int | None) -> tuple[int, int] | None:
    """Indices stay within the dim that they may index, but some are negative or just past its end."""
    if indexed is not None:
        return {"special": (-indexed, indexed), "shifted": (-indexed, indexed - 1)}.get(
            style, (0, indexed - 1)
        )
    if style in ("integers", "special") or is_inexact(x) or not x.numel():
        return None
    return int(x.min()), min(int(x.max()), 2**62)
