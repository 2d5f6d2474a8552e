"""Reductions that no Partial can finish. Over a sharded dim the devices exchange summaries."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, cast

import torch

import dtorch_core as dt
from dtorch_ops_standard._common.base import Example, Results, Shards, TorchCall, aten, overloads
from dtorch_ops_standard._common.segments import SegmentTotalsParam, bounds_of, gathered, total
from dtorch_ops_standard._common.shapes import accumulator, is_half, is_inexact, is_sharded, reduced
from dtorch_ops_standard._compat import OpOverload
from dtorch_ops_standard._reductions.reduce import Reduction


class Fold(Reduction):
    """Products, norms and logsumexp, whose value on the whole is their value on those of the parts."""

    op_type = "standard::fold"
    torch_ops = overloads("""
        prod prod.dim_int logsumexp linalg_vector_norm
        norm.Scalar norm.ScalarOpt_dim norm.ScalarOpt_dtype norm.ScalarOpt_dim_dtype
    """)

    @classmethod
    def takes(cls, op: OpOverload, arguments: Mapping[str, Any]) -> bool:
        """The logsumexp of integers has the default dtype, which may change before a worker runs."""
        return op is not aten.logsumexp.default or is_inexact(arguments["self"].dtype)

    def decompose(self, inputs: Sequence[torch.Tensor]) -> Results:
        (x,), (meta,) = inputs, self.output_metas
        cut = [dim for dim in self.dims if is_sharded(x, [dim])]
        if not cut or not x.numel() or meta.dtype == torch.bool:
            return None
        function = "norm" if "norm" in self.op_name else self.op_name
        order = self.options.get("ord", self.options.get("p"))
        order = 2 if order is None else order
        x = reduced(x).to(self.options.get("dtype") or (x.dtype if function == "norm" else meta.dtype))
        if function == "norm" and order == 0:
            return reduced(torch.count_nonzero(x, self.dims)).to(meta.dtype).view(meta.shape)
        x = x.float() if is_half(x.dtype) else x
        if whole := [dim for dim in self.dims if dim not in cut]:
            x = total(x, function, whole, order)
        for dim in cut:
            x = dt.call(SegmentTotalsParam(dim, bounds_of(self.inputs[0], dim), function, order), x)
        return total(gathered(x, cut), function, cut, order).to(meta.dtype).view(meta.shape)

    @classmethod
    def examples(cls) -> Iterator[Example]:
        yield cls.example(aten.prod.default, torch.randn(4, 3))
        yield cls.example(aten.prod.dim_int, torch.randint(-2, 3, (4, 6)), 1, True)
        yield cls.example(aten.prod.dim_int, torch.randn(4, 6), 0, dtype=torch.float64)
        yield cls.example(aten.logsumexp.default, torch.randn(3, 4, 6), [0, -1])
        yield cls.example(aten.linalg_vector_norm.default, torch.randn(4, 6, dtype=torch.complex64))
        for order in (2, 1, 0, 3.5, -1, math.inf, -math.inf):
            yield cls.example(
                aten.linalg_vector_norm.default, torch.randn(3, 4, 6), order, [0, 2], order == 1
            )
        yield cls.example(aten.norm.Scalar, torch.randn(4, 6))
        yield cls.example(aten.norm.ScalarOpt_dim, torch.randn(4, 6), None, [1])
        yield cls.example(aten.norm.ScalarOpt_dtype, torch.randn(4, 6), 1, dtype=torch.float64)
        yield cls.example(aten.norm.ScalarOpt_dim_dtype, torch.randn(4, 6), 3, [0], True, dtype=torch.float64)


class Moments(Reduction):
    """Variances and standard deviations, with or without the mean."""

    op_type = "standard::moments"
    torch_ops = overloads("var.correction std.correction var_mean.correction std_mean.correction")

    def probe(self, shapes: Iterable[Sequence[int]] | None = None, **changes: Any) -> Any:
        return super().probe([[1] * self.inputs[0].ndim], correction=0)  # or torch would warn of one sample

    def decompose(self, inputs: Sequence[torch.Tensor]) -> Results:
        """Reduce to the mean, then sum the squared distances from it."""
        (x,), correction = inputs, self.options["correction"]
        if not is_sharded(x, self.dims) or not x.numel():
            return None
        freedom = math.prod(x.shape[dim] for dim in self.dims) - (1 if correction is None else correction)
        x = reduced(x).to(accumulator(x.dtype, self.device_mesh))
        terms = self._like_welford(x) if self.op_name.endswith("_mean") else x
        mean = reduced(terms.mean(self.dims, keepdim=True))
        distances = (x - mean).abs() if x.is_complex() else x - mean
        variance = reduced(distances.square().sum(self.dims, keepdim=True)) / max(freedom, 0)
        results = [variance.sqrt() if self.op_name.startswith("std") else variance, mean]
        return [
            y.to(meta.dtype).view(meta.shape) for y, meta in zip(results, self.output_metas, strict=False)
        ]

    def _like_welford(self, x: torch.Tensor) -> torch.Tensor:
        """Torch keeps a running mean, which an infinity turns into NaN unless it is the last term."""
        poisoned = x + (x - x)
        for dim in self.dims:
            last = torch.nn.functional.pad(x.new_ones(1, dtype=torch.bool), (x.shape[dim] - 1, 0))
            x = torch.where(last.view(-1, *[1] * (x.ndim - dim - 1)), x, poisoned)
        return x

    @classmethod
    def examples(cls) -> Iterator[Example]:
        for op in cls.torch_ops:
            yield cls.example(op, torch.randn(4, 6))
            yield cls.example(op, torch.randn(3, 4, 6) + 100, [0, -1], correction=0, keepdim=True)
        yield cls.example(aten.var.correction, torch.randn(4, 6, dtype=torch.complex64), [1], correction=0.5)


class AMinMax(Reduction):
    op_type = "standard::aminmax"
    torch_ops = overloads("aminmax")

    @cached_property
    def options(self) -> dict[str, Any]:
        """With no `dim`, CUDA's kernel gives scalars whatever `keepdim` says."""
        given = super().options
        scalars = given["dim"] is None and self.device_mesh.device_type == "cuda"
        return given | {"keepdim": False} if scalars else given

    def compute(self, inputs: Shards, shard: dt.ShardInfo) -> Shards:
        return cast(Shards, self.rerun(inputs, keepdim=self.options["keepdim"]))

    def decompose(self, inputs: Sequence[torch.Tensor]) -> Results:
        (x,), keepdim = inputs, self.options["keepdim"]
        if not is_sharded(x, self.dims) or not x.numel():
            return None
        return x.amin(self.dims, keepdim), x.amax(self.dims, keepdim)

    @classmethod
    def examples(cls) -> Iterator[Example]:
        yield cls.example(aten.aminmax.default, torch.randn(4, 6))
        yield cls.example(aten.aminmax.default, torch.randint(0, 9, (3, 4, 6)), dim=1, keepdim=True)


class OrderStatistic(Reduction):
    """`median`, `kthvalue` and the like, which need all the values along their dim."""

    op_type = "standard::order_statistic"
    torch_ops = overloads("kthvalue median.dim nanmedian.dim mode")

    def probe(self, shapes: Iterable[Sequence[int]] | None = None, **changes: Any) -> Any:
        return super().probe(k=1) if "k" in self.options else super().probe()

    def check_input(self) -> None:
        length = math.prod(self.inputs[0].shape[dim] for dim in self.dims)
        if length and not 1 <= self.options.get("k", 1) <= length:
            raise dt.InputError(
                f"kthvalue(): selected number k out of range for dimension {self.options['dim']}"
            )

    def compute(self, inputs: Shards, shard: dt.ShardInfo) -> Shards:
        return cast(Shards, self.call([inputs[0].contiguous()] if 0 in inputs[0].stride() else inputs))

    @classmethod
    def check_hints(cls, param: TorchCall) -> dt.CheckHints:
        """Torch's median reads past the end of a broadcast dim, so it is no oracle there."""
        return dt.CheckHints(keep_layouts=[0] if "median" in param.op else [])

    @classmethod
    def examples(cls) -> Iterator[Example]:
        yield cls.example(aten.kthvalue.default, torch.randn(3, 4, 6), 2, 1)
        for op in overloads("median.dim nanmedian.dim mode"):
            yield cls.example(op, torch.randint(0, 4, (3, 4, 6)), -1)
            yield cls.example(op, torch.randn(4, 6), 0, True)
