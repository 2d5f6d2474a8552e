"""Random operators. As in torch, all come down to a few that fill a tensor in place."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch

import dtorch_core as dt
from dtorch_ops_standard._common.base import Example, MaybeInPlace, Shards, aten, named, overloads
from dtorch_ops_standard._common.shapes import broadcast_shapes, formatted_meta
from dtorch_ops_standard._compat import OpOverload
from dtorch_ops_standard._elementwise.counter_rng import CounterDrawParam, Distribution, digits


class Sample(MaybeInPlace):
    """Overwrites a tensor with random samples. Its old values do not matter, so they are never gathered."""

    op_type = "standard::sample"
    torch_ops = overloads("""
        uniform_ normal_ log_normal_ exponential_ cauchy_ geometric_ bernoulli_.float bernoulli_.Tensor
        random_ random_.from random_.to
    """)
    random = True
    ignores = (0,)

    def check_input(self) -> None:
        shapes = [x.shape for x in self.inputs]
        if broadcast_shapes(shapes) != shapes[0]:
            raise dt.InputError(f"probabilities of shape {shapes[1]} do not broadcast to {shapes[0]}")
        self.probe(generator=torch.Generator())

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        return [self.inputs[0].meta]

    def _integers(self) -> tuple[int, int] | None:
        """The least value and the number of values, unless the dtype or 63 bits cannot count them."""
        dtype, low, high = self.inputs[0].dtype, self.options.get("from", 0), self.options.get("to")
        if dtype.is_floating_point:
            most = 1 << digits(dtype)
        else:
            most = 1 if dtype == torch.bool else torch.iinfo(dtype).max
        high = most + 1 if high is None else high
        return (low, high - low) if -most - 1 <= low and high <= most + 1 and high - low <= 1 << 63 else None

    def draw_sharded(self, inputs: Sequence[torch.Tensor]) -> Any:
        x, *probabilities = inputs
        name, generator = cast(Distribution, self.op_name.removesuffix("_")), self.options["generator"]
        arguments: Any = [v for v in self.options.values() if isinstance(v, int | float)]
        if self.op_name == "random_":
            name, arguments = "integers", self._integers()
        if arguments is None or not isinstance(x, dt.Tensor):
            return None
        target = torch.view_as_real(x) if x.is_complex() else x
        if x.is_complex() and name == "normal":  # the two parts share the variance
            arguments[1] /= math.sqrt(2)
        seed = torch.empty((), dtype=torch.int64, device=generator.device if generator else "cpu")
        seed.random_(generator=generator)
        with torch.no_grad():
            param = CounterDrawParam(name, tuple(arguments))
            target.copy_(dt.call(param, target, seed, *[p.expand(x.shape) for p in probabilities]))
        return x

    @classmethod
    def examples(cls) -> Iterator[Example]:
        yield cls.example(aten.uniform_.default, torch.zeros(4, 6), -1.0, 2.0)
        yield cls.example(aten.normal_.default, torch.zeros(5, 6))
        yield cls.example(aten.log_normal_.default, torch.zeros(4, 6), 0.5, 0.5)
        yield cls.example(aten.cauchy_.default, torch.zeros(4, 6), 1.0, 2.0)
        yield cls.example(aten.geometric_.default, torch.zeros(4, 6), 0.25)
        yield cls.example(aten.exponential_.default, torch.zeros(4, 6), 2.0)
        yield cls.example(aten.bernoulli_.float, torch.zeros(4, 6), 0.3)
        yield cls.example(aten.bernoulli_.Tensor, torch.zeros(4, 6), torch.rand(6))
        yield cls.example(aten.random_.to, torch.zeros(4, 6, dtype=torch.int64), 9)


@dataclass(frozen=True)
class DropoutMaskParam(dt.OpParam):
    p: float


class DropoutMask(dt.Operator):
    """The elements that `native_dropout` keeps. CUDA's fused kernel draws others than `bernoulli_` does."""

    op_type = "standard::dropout_mask"
    param_type = DropoutMaskParam
    random = True
    ignores = (0,)

    def check_input(self) -> None:
        if not (self.inputs[0].dtype.is_floating_point and 0 <= self.param.p <= 1):
            raise dt.InputError(
                f"dropout takes floats and a probability, not {self.inputs[0].dtype} and {self.param.p}"
            )

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        return [formatted_meta(self.inputs[0], torch.bool, None)]

    def compute(self, inputs: Shards, shard: dt.ShardInfo) -> Shards:
        return [aten.native_dropout.default(inputs[0], self.param.p, True)[1].bool()]

    def draw_sharded(self, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        return torch.empty_like(inputs[0], dtype=torch.bool).bernoulli_(1 - self.param.p)

    @classmethod
    def examples(cls) -> Iterator[Example]:
        yield DropoutMaskParam(0.3), [torch.zeros(4, 6)]


def _like(op: OpOverload, /, *args: Any, **kwargs: Any) -> torch.Tensor:
    given = named(op, args, kwargs)
    options = {key: given[key] for key in ("dtype", "layout", "device", "pin_memory", "memory_format")}
    result, generator = aten.empty_like.default(given["self"], **options), given.get("generator")
    if "high" in given:
        return result.random_(given.get("low", 0), int(given["high"]), generator=generator)  # type: ignore[no-any-return]
    fill = result.normal_ if "randn" in op.name() else result.uniform_
    return fill(generator=generator)  # type: ignore[no-any-return]


def _empty_like(x: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    return torch.empty_like(x, dtype=dtype, memory_format=torch.contiguous_format)


def _bernoulli(
    x: torch.Tensor, p: float | None = None, *, generator: torch.Generator | None = None
) -> torch.Tensor:
    return _empty_like(x).bernoulli_(x if p is None else p, generator=generator)


def _normal(mean: Any, std: Any = 1.0, *, generator: torch.Generator | None = None) -> torch.Tensor:
    if not isinstance(std, torch.Tensor):
        return _empty_like(mean).normal_(0, std, generator=generator).add_(mean)
    if std.is_complex() or not (std >= 0).all():
        raise dt.InputError("normal expects all elements of std to be real and >= 0.0")
    given = [x for x in (mean, std) if isinstance(x, torch.Tensor)]
    like = next(x for x in given if isinstance(x, dt.Tensor)).expand(broadcast_shapes(x.shape for x in given))
    return _empty_like(like, given[0].dtype).normal_(generator=generator).mul_(std).add_(mean)


def _dropout(x: torch.Tensor, p: float, train: bool | None) -> tuple[torch.Tensor, torch.Tensor]:
    if not x.numel():
        return x.clone(), torch.empty_like(x)
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    if x.is_cuda and 0 < p < 1:
        mask = dt.call(DropoutMaskParam(p), x)
    else:
        mask = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - p)
    return x.mul(mask).mul_(0.0 if p == 1 else 1 / (1 - p)), mask


_LIKES = overloads("""
    rand_like rand_like.generator randn_like randn_like.generator randint_like randint_like.generator
    randint_like.Tensor randint_like.Tensor_generator randint_like.low_dtype randint_like.low_generator_dtype
""")

DERIVED: dict[OpOverload, Callable[..., Any]] = {
    **{op: partial(_like, op) for op in _LIKES},
    **dict.fromkeys(overloads("bernoulli bernoulli.p"), _bernoulli),
    **dict.fromkeys(overloads("normal.Tensor_float normal.float_Tensor normal.Tensor_Tensor"), _normal),
    aten.native_dropout.default: _dropout,
}
