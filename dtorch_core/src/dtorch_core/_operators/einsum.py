"""The einsum-like shorthand for placement rules: parsing it, and expanding it to rows."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from dtorch_core._errors import PluginError
from dtorch_core._layout.placement import Partial, Placement, Replicate, Shard
from dtorch_core._layout.tensor_meta import TensorMeta

_Term = tuple[tuple[str, ...], ...]
"""The dims of one operand, each a tuple of factors with the outermost first."""

_ELLIPSIS = ("...",)
_DIM = re.compile(r"\.\.\.|\w+|\(\s*\w+(?:\s+\w+)*\s*\)")


@lru_cache(maxsize=1024)
def _parse_terms(text: str) -> tuple[tuple[_Term, ...], ...]:
    def term(source: str) -> _Term:
        dims = tuple(tuple(dim.strip("()").split()) for dim in _DIM.findall(source))
        letters = [letter for dim in dims for letter in dim if letter != "_"]
        if _DIM.sub("", source).strip() or len(set(letters)) < len(letters):
            raise PluginError(
                f"cannot read {source.strip()!r} in {text!r}: expected distinct names, _, ... or (g h)"
            )
        return dims

    if text.count("->") != 1:
        raise PluginError(f"the rule {text!r} needs one '->'")
    return tuple(tuple(term(source) for source in side.split(",")) for side in text.split("->"))


@dataclass(frozen=True)
class Equation:
    """A parsed rule such as `"... k, n k -> ... n"`. See `Builder.einsum`."""

    text: str
    inputs: tuple[_Term, ...]
    outputs: tuple[_Term, ...]
    linear: tuple[tuple[int, ...], ...]
    any_split: bool

    @classmethod
    def parse(cls, text: str, linear: Iterable[int | Sequence[int]], any_split: bool) -> Equation:
        inputs, outputs = _parse_terms(text)
        groups = tuple((entry,) if isinstance(entry, int) else tuple(entry) for entry in linear)
        if any(not 0 <= index < len(inputs) for group in groups for index in group):
            raise PluginError(f"linear={list(groups)} names an input that {text!r} lacks")
        return cls(text, inputs, outputs, groups, any_split)

    def fits_ranks(self, inputs: Sequence[TensorMeta | None], outputs: Sequence[TensorMeta]) -> bool:
        """Whether each operand has as many dims as its term."""
        pairs = [*zip(self.inputs, inputs, strict=False), *zip(self.outputs, outputs, strict=False)]
        return all(
            meta.ndim >= len(term) - 1 if _ELLIPSIS in term else meta.ndim == len(term)
            for term, meta in pairs
            if meta
        )

    def expand(
        self, inputs: Sequence[TensorMeta | None], outputs: Sequence[TensorMeta]
    ) -> Iterator[tuple[tuple[Placement, ...], tuple[Placement, ...]]]:
        """The input and output placements of each row that the rule gives for operands of these shapes."""
        results = () if not outputs and self.outputs == ((),) else self.outputs  # "a ->" may have no output
        if len(inputs) > len(self.inputs) or len(outputs) != len(results):
            raise PluginError(f"{self.text!r} does not cover {len(inputs)} inputs and {len(outputs)} outputs")
        count = len(inputs)
        terms = zip((*self.inputs[:count], *results), (*inputs, *outputs), strict=True)
        operands = [self._bind(term, meta) if meta else [] for term, meta in terms]
        letters = dict.fromkeys(factors[0] for dims in operands[:count] for factors, _ in dims)
        for letter in letters:
            if letter != "_" and (shards := _split(letter, operands)):
                yield (
                    tuple(shard or Replicate() for shard in shards[:count]),
                    tuple(shard or Partial() for shard in shards[count:]),
                )
        for group in self.linear:
            placements = tuple(Partial() if index in group else Replicate() for index in range(count))
            yield placements, (Partial(),) * len(outputs)

    def _bind(self, term: _Term, meta: TensorMeta) -> list[tuple[tuple[str, ...], int]]:
        """Pair each dim's factors with its length, naming the dims of `...` from the right."""
        dims = list(term)
        if _ELLIPSIS in dims:
            at = dims.index(_ELLIPSIS)
            dims[at : at + 1] = [(f"...{k}",) for k in reversed(range(meta.ndim - len(dims) + 1))]
        if len(dims) != meta.ndim:
            raise PluginError(f"{self.text!r} does not fit an operand of shape {meta.shape}")
        return list(zip(dims, meta.shape, strict=True))


def _split(letter: str, operands: list[list[tuple[tuple[str, ...], int]]]) -> list[Shard | None] | None:
    """How each operand is sharded when `letter` is split, or None if it cannot be."""
    uses = [
        (index, dim, factors, length)
        for index, dims in enumerate(operands)
        for dim, (factors, length) in enumerate(dims)
        if letter in factors
    ]
    if any(factors[0] != letter for _, _, factors, _ in uses):
        return None
    alone = {length for _, _, factors, length in uses if len(factors) == 1}
    if not alone or len(alone - {1}) > 1:
        return None
    units = min(alone - {1}, default=1)
    shards: list[Shard | None] = [None] * len(operands)
    for index, dim, factors, length in uses:
        if len(factors) > 1:
            if not units or not length or length % units:
                return None
            shards[index] = Shard(dim, block=length // units)
        elif length == units:  # otherwise it is broadcast, and every device needs it
            shards[index] = Shard(dim)
    return shards
