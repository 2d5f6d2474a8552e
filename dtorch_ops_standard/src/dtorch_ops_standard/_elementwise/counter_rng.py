"""Random numbers that depend only on a seed and on an element's place in the whole tensor.

Element i gets output i of the SplitMix64 generator, which needs none of the outputs before it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import torch

import dtorch_core as dt
from dtorch_ops_standard._common.base import Example, Shards
from dtorch_ops_standard._common.shapes import along, partials

Distribution = Literal[
    "uniform", "integers", "normal", "log_normal", "exponential", "cauchy", "geometric", "bernoulli"
]

_CHUNK = 1 << 16  # elements at a time, so that the 64-bit temporaries stay small


def _signed(value: int) -> int:
    return value - (1 << 64) if value >> 63 else value


def _top(bits: torch.Tensor, count: int) -> torch.Tensor:
    """The highest `count` of 64 bits, as a number from 0 up."""
    return (bits >> (64 - count)).bitwise_and_((1 << count) - 1)


def splitmix(seed: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """The 64 random bits that SplitMix64 gives at each position, as int64."""
    state = (positions + 1).mul_(_signed(0x9E3779B97F4A7C15)).add_(seed)
    state.bitwise_xor_(_top(state, 34)).mul_(_signed(0xBF58476D1CE4E5B9))
    state.bitwise_xor_(_top(state, 37)).mul_(_signed(0x94D049BB133111EB))
    return state.bitwise_xor_(_top(state, 33))


def digits(dtype: torch.dtype) -> int:
    """The bits of a float's significand."""
    return 1 - round(math.log2(torch.finfo(dtype).eps))


def _uniform(bits: torch.Tensor, dtype: torch.dtype, low: float, high: float) -> torch.Tensor:
    count = digits(dtype)
    values = _top(bits, count).double().mul_((high - low) / (1 << count)).add_(low).to(dtype)
    return values.masked_fill_(values == high, low)  # rounding may reach the end that is left out


# Each turns a number between 0 and 1, both left out, into a sample.
_QUANTILES: dict[str, Callable[..., torch.Tensor]] = {
    "normal": lambda u, mean, std: torch.special.ndtri(u) * std + mean,
    "log_normal": lambda u, mean, std: (torch.special.ndtri(u) * std + mean).exp(),
    "exponential": lambda u, rate: u.log() / -rate,
    "cauchy": lambda u, median, scale: ((u - 0.5) * math.pi).tan() * scale + median,
    "geometric": lambda u, p: (u.log() / math.log1p(-p)).ceil(),
    "bernoulli": lambda u, p: u < p,
}


def _positions(ranges: Sequence[dt.Ranges], shape: Sequence[int], device: torch.device) -> torch.Tensor:
    """The row-major positions of the elements that these ranges pick."""
    positions = torch.zeros(1, dtype=torch.int64, device=device)
    for held, length in zip(ranges, shape, strict=True):
        positions = (positions[:, None] * length + held.indices(device)).flatten()
    return positions


@dataclass(frozen=True)
class CounterDrawParam(dt.OpParam):
    distribution: Distribution
    arguments: tuple[float, ...]


class CounterDraw(dt.Operator):
    """Draws samples with the first input's shape and dtype, from the seed in the second.

    A third input gives `bernoulli` a probability for each element.
    """

    op_type = "standard::counter_draw"
    param_type = CounterDrawParam

    @property
    def traceable(self) -> bool:
        return len(self.inputs) == 2  # probabilities are read, to check their range

    def check_input(self) -> None:
        like, seed, *probabilities = self.inputs
        if seed.shape or seed.dtype != torch.int64:
            raise dt.InputError(f"a seed is one int64, not {seed.dtype} {seed.shape}")
        if any(p.shape != like.shape or not p.dtype.is_floating_point for p in probabilities):
            raise dt.InputError(f"probabilities must be floats of shape {like.shape}")
        name, arguments = self.param.distribution, self.param.arguments
        count = 1 if name in ("exponential", "geometric", "bernoulli") else 2
        given = len(arguments) + len(probabilities)
        if given != count or (probabilities and name != "bernoulli"):
            raise dt.InputError(f"{name} samples take {count} arguments, not {given}")
        if name == "integers" and not (all(type(n) is int for n in arguments) and arguments[1] > 0):
            raise dt.InputError(f"integers need the least one and a positive count, not {arguments}")
        if name == "geometric" and not 0 < arguments[0] < 1:
            raise dt.InputError(f"geometric samples need a probability between 0 and 1, not {arguments[0]}")
        discrete = self.param.distribution in ("bernoulli", "geometric", "integers")
        if like.dtype.is_complex or not (discrete or like.dtype.is_floating_point):
            raise dt.InputError(f"cannot draw {self.param.distribution} samples of {like.dtype}")

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        return [dt.TensorMeta.contiguous(self.inputs[0].shape, self.inputs[0].dtype)]

    def placement_signature(self) -> dt.PlacementSignature:
        like, rules = self.inputs[0], dt.PlacementSignature.builder()
        for dim in range(-like.ndim, 0):
            rules.add([along(x, dim, like.shape[dim]) for x in self.inputs], [dt.Shard(dim)], any_split=True)
        for partial in partials(like.dtype):
            rules.add([partial, *[dt.Replicate()] * (len(self.inputs) - 1)], [dt.Replicate()])
        return rules.finish()

    def _sample(self, bits: torch.Tensor, probabilities: Sequence[torch.Tensor]) -> torch.Tensor:
        name, arguments = self.param.distribution, self.param.arguments
        if name == "uniform":
            return _uniform(bits, self.inputs[0].dtype, *arguments)
        if name == "integers":
            low, count = arguments
            return (_top(bits, 63) if count >> 63 else _top(bits, 63) % count).add_(low)
        return _QUANTILES[name](_top(bits, 52).double().add_(0.5).div_(1 << 52), *arguments, *probabilities)

    def compute(self, inputs: Shards, shard: dt.ShardInfo) -> Shards:
        like, seed, *probabilities = inputs
        if not all(((p >= 0) & (p <= 1)).all() for p in probabilities):
            raise dt.InputError("bernoulli expects every probability to be between 0 and 1")
        shape = self.inputs[0].shape or (1,)
        ranges = shard.output_ranges[0] or (dt.Ranges.span(0, 1),)
        rows = _positions(ranges[:-1], shape[:-1], shard.device)[:, None] * shape[-1]
        columns = ranges[-1].indices(shard.device)
        result = torch.empty(len(rows), len(columns), dtype=like.dtype, device=shard.device)
        probabilities = [p.reshape(result.shape) for p in probabilities]
        height = max(1, _CHUNK // max(1, len(columns)))
        for top in range(0, len(rows), height):
            for left in range(0, len(columns), _CHUNK):
                down, across = slice(top, top + height), slice(left, left + _CHUNK)
                bits = splitmix(seed, rows[down] + columns[across])
                result[down, across] = self._sample(bits, [p[down, across] for p in probabilities])
        return [result.view(like.shape)]

    @classmethod
    def examples(cls) -> Iterator[Example]:
        seed = torch.tensor(1234567)
        yield CounterDrawParam("uniform", (-1.0, 3.0)), [torch.zeros(4, 6), seed]
        yield CounterDrawParam("normal", (1.0, 2.0)), [torch.zeros(3, 4, 5), seed]
        yield CounterDrawParam("exponential", (2.0,)), [torch.zeros(7), seed]
        yield CounterDrawParam("integers", (-3, 10)), [torch.zeros(4, 6, dtype=torch.int64), seed]
        yield CounterDrawParam("bernoulli", ()), [torch.zeros(4, 6), seed, torch.rand(4, 6)]
