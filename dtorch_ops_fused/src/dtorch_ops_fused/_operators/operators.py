"""The five fused operators."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import torch

import dtorch_core as dt
from dtorch_ops_fused._kernels import selection
from dtorch_ops_fused._kernels.spec import KernelSpec
from dtorch_ops_fused._operators import checks, composites

_Example = tuple[dt.OpParam, list[torch.Tensor | None]]


@dataclass(frozen=True)
class RotaryParam(dt.OpParam):
    interleaved: bool


@dataclass(frozen=True)
class RmsNormParam(dt.OpParam):
    eps: float


@dataclass(frozen=True)
class LayerNormMulAddParam(dt.OpParam):
    eps: float


@dataclass(frozen=True)
class SiluMulParam(dt.OpParam):
    pass


@dataclass(frozen=True)
class SiluLinearChunkParam(dt.OpParam):
    chunks: int


def _rules(equation: str, linear: Sequence[int] = ()) -> dt.PlacementSignature:
    return dt.PlacementSignature.builder().einsum(equation, linear=linear, any_split=True).finish()


class _Fused(dt.Operator):
    """An operator that stands for several torch calls."""

    @abstractmethod
    def composite(self, inputs: Sequence[Any]) -> Any:
        """The result, or results, as separate torch calls."""

    def describe(self) -> str:
        return self.op_type.removeprefix("fused::")

    def backward(self, grads: Sequence[Any], inputs: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
        """Run the composite again and differentiate it, since the forward keeps only its inputs."""
        higher = torch.is_grad_enabled()
        with torch.enable_grad():
            # A view of each, or a tensor that is given twice would get its whole gradient twice.
            own = [x.view_as(x) if x is not None and x.requires_grad else x for x in inputs]
            wanted = [x for x in own if x is not None and x.requires_grad]
            found = iter(torch.autograd.grad(self.composite(own), wanted, grads, create_graph=higher))
        return [next(found) if x is not None and x.requires_grad else None for x in own]


class Rowwise(_Fused):
    """A fused operator with a kernel that acts along the last dim.

    Its result has the first input's shape and dtype, and as far as the kernel can its order of dims.
    """

    flops_each: ClassVar[int]

    @staticmethod
    @abstractmethod
    def formula(param: Any) -> tuple[str, Sequence[float]]:
        """The kernel's formula and its constants."""

    @staticmethod
    def arguments(param: Any, inputs: Sequence[Any]) -> Sequence[Any]:
        """The formula's tensors."""
        return inputs

    @cached_property
    def _kernel(self) -> KernelSpec | None:
        (y,), (name, constants) = self.outputs, self.formula(self.param)
        if not selection.is_worthwhile(name, y):
            return None
        tiny = [x and torch.zeros([1] * x.ndim, dtype=x.dtype, device="cpu") for x in self.inputs]
        arguments = self.arguments(self.param, tiny)
        return selection.choose(name, arguments, constants, y)

    @property
    def uses_kernel(self) -> bool:
        return self._kernel is not None and selection.runs(self._kernel)

    @property
    def traceable(self) -> bool:
        return selection.is_traceable(self._kernel)

    @cached_property
    def _dims(self) -> tuple[int, ...]:
        return selection.memory_order(self.formula(self.param)[0], self.inputs[0].meta.compact().stride)

    def infer_output_meta(self) -> list[dt.TensorMeta]:
        return [dt.TensorMeta.dense(self.inputs[0].shape, self.inputs[0].dtype, self._dims)]

    def compute(self, inputs: Sequence[Any], shard: dt.ShardInfo) -> list[torch.Tensor]:
        y = (
            selection.launch(self._kernel, self.arguments(self.param, inputs), self._dims)
            if self._kernel
            else None
        )
        if y is None:
            y = self.composite(inputs)
            if not dt.TensorMeta.of(y).has_order(self._dims):
                stride = dt.TensorMeta.dense(y.shape, y.dtype, self._dims).stride
                y = y.new_empty_strided(y.shape, stride).copy_(y)
        return [y]

    def cost(self) -> dt.Cost:
        return super().cost()._replace(flops=self.flops_each * self.output_metas[0].numel)


class Rotary(Rowwise):
    op_type = "fused::apply_rotary_emb"
    param_type = RotaryParam
    flops_each = 3

    def check_input(self) -> None:
        checks.rotary(*self.inputs)

    def placement_signature(self) -> dt.PlacementSignature:
        return _rules("b h s _, s _, s _ -> b h s _", [0])

    def composite(self, inputs: Sequence[Any]) -> torch.Tensor:
        x, cos, sin = inputs
        return composites.rotary(x, cos, sin, self.param.interleaved)

    @staticmethod
    def formula(param: RotaryParam) -> tuple[str, Sequence[float]]:
        return "rotary_pairs" if param.interleaved else "rotary_halves", ()

    @staticmethod
    def arguments(param: RotaryParam, inputs: Sequence[Any]) -> Sequence[Any]:
        x, cos, sin = inputs
        return inputs if sin is not None else [x, *composites.tables(cos, param.interleaved)]

    @classmethod
    def examples(cls) -> Iterator[_Example]:
        x = torch.randn(2, 3, 5, 8)
        for interleaved in (True, False):
            yield RotaryParam(interleaved), [x, torch.randn(5, 8), torch.randn(5, 8)]
            yield RotaryParam(interleaved), [x, torch.randn(5, 4, dtype=torch.complex64), None]


class RmsNorm(Rowwise):
    op_type = "fused::rms_norm"
    param_type = RmsNormParam
    flops_each = 4

    def check_input(self) -> None:
        x, weight = self.inputs
        checks.rms_norm(x, weight, self.param.eps)

    def placement_signature(self) -> dt.PlacementSignature:
        return _rules("... _, _ -> ... _")

    def composite(self, inputs: Sequence[Any]) -> torch.Tensor:
        return composites.rms_norm(inputs[0], inputs[1], self.param.eps)

    @staticmethod
    def formula(param: RmsNormParam) -> tuple[str, Sequence[float]]:
        return "rms_norm", (param.eps,)

    @classmethod
    def examples(cls) -> Iterator[_Example]:
        yield RmsNormParam(1e-6), [torch.randn(3, 4, 6), torch.randn(6)]
        yield RmsNormParam(1e-3), [torch.randn(4, 6), None]


class LayerNormMulAdd(Rowwise):
    op_type = "fused::layer_norm_mul_add"
    param_type = LayerNormMulAddParam
    flops_each = 7

    def check_input(self) -> None:
        x, scale, shift, weight, bias = self.inputs
        checks.layer_norm_mul_add(x, scale, shift, weight, bias, self.param.eps)

    def placement_signature(self) -> dt.PlacementSignature:
        return _rules("b s _, b _, b _, _, _ -> b s _")

    def composite(self, inputs: Sequence[Any]) -> torch.Tensor:
        x, scale, shift, weight, bias = inputs
        return composites.layer_norm_mul_add(x, scale, shift, weight, bias, self.param.eps)

    @staticmethod
    def formula(param: LayerNormMulAddParam) -> tuple[str, Sequence[float]]:
        return "layer_norm_mul_add", (param.eps,)

    @staticmethod
    def arguments(param: LayerNormMulAddParam, inputs: Sequence[Any]) -> Sequence[Any]:
        x, scale, shift, weight, bias = inputs
        return x, composites.gain(scale), shift.unsqueeze(1), weight, bias

    @classmethod
    def examples(cls) -> Iterator[_Example]:
        inputs = [torch.randn(3, 4, 6), torch.randn(3, 6), torch.randn(3, 6)]
        yield LayerNormMulAddParam(1e-6), [*inputs, None, None]
        yield LayerNormMulAddParam(1e-3), [*inputs, torch.randn(6), torch.randn(6)]


class SiluMul(Rowwise):
    op_type = "fused::silu_mul"
    param_type = SiluMulParam
    flops_each = 5

    def check_input(self) -> None:
        checks.silu_mul(*self.inputs)

    def placement_signature(self) -> dt.PlacementSignature:
        return _rules("..., ... -> ...", [1])

    def composite(self, inputs: Sequence[Any]) -> torch.Tensor:
        return composites.silu_mul(*inputs)

    @staticmethod
    def formula(param: SiluMulParam) -> tuple[str, Sequence[float]]:
        return "silu_mul", ()

    @classmethod
    def examples(cls) -> Iterator[_Example]:
        yield SiluMulParam(), [torch.randn(3, 4, 6), torch.randn(3, 4, 6)]


class SiluLinearChunk(_Fused):
    """`silu`, `linear` and `chunk`. It has no kernel, since none reads the weight faster than the BLAS."""

    op_type = "fused::silu_linear_chunk"
    param_type = SiluLinearChunkParam

    @property
    def uses_kernel(self) -> bool:
        return False

    @property
    def traceable(self) -> bool:
        return True

    def check_input(self) -> None:
        x, weight, bias = self.inputs
        checks.silu_linear_chunk(x, weight, bias, self.param.chunks)

    @cached_property
    def _windows(self) -> list[tuple[int, int]]:
        """The start and length of each chunk, as torch.chunk cuts."""
        total, chunks = self.inputs[1].shape[0], self.param.chunks
        step = -(-total // chunks)
        return [(at, min(step, total - at)) for at in range(0, total, step)] if total else [(0, 0)] * chunks

    def infer_output_size(self) -> int:
        return len(self._windows)

    def infer_output_meta(self) -> list[dt.TensorMeta]:
        x = self.inputs[0]
        return [dt.TensorMeta.contiguous((*x.shape[:-1], length), x.dtype) for _, length in self._windows]

    def placement_signature(self) -> dt.PlacementSignature:
        def derive(held: dt.Ranges, *of_bias: dt.Ranges) -> list[dt.Ranges] | None:
            if any(other != held for other in of_bias):
                return None
            return [held.shift(-start) & dt.Ranges.span(0, length) for start, length in self._windows]

        rules, count, whole = dt.PlacementSignature.builder(), len(self._windows), dt.Replicate()
        for dim in range(self.inputs[0].ndim - 1):
            rules.add([dt.Shard(dim), whole, whole], [dt.Shard(dim)] * count, any_split=True)
        for bias in [dt.Shard(0), whole] if self.inputs[2] else [whole]:
            rules.add([whole, dt.Shard(0), bias], [dt.Shard(-1)] * count, any_split=True, derive=derive)
        return rules.finish()

    def composite(self, inputs: Sequence[Any]) -> tuple[torch.Tensor, ...]:
        return composites.silu_linear(*inputs).chunk(self.param.chunks, -1)

    def compute(self, inputs: Sequence[Any], shard: dt.ShardInfo) -> list[torch.Tensor]:
        x, weight, bias = inputs
        if bias is not None and len(bias) != len(weight):
            bias = bias[shard.input_ranges[1][0].indices(shard.device)]
        chunks = composites.silu_linear(x, weight, bias).split([y[-1] for y in shard.output_shapes], -1)
        return [chunk.clone(memory_format=torch.contiguous_format) for chunk in chunks]

    def cost(self) -> dt.Cost:
        x, weight, _ = self.inputs
        return super().cost()._replace(flops=x.meta.numel * (4 + 2 * weight.shape[0]))

    @classmethod
    def examples(cls) -> Iterator[_Example]:
        yield SiluLinearChunkParam(3), [torch.randn(4, 5), torch.randn(12, 5), torch.randn(12)]
        yield SiluLinearChunkParam(2), [torch.randn(2, 3, 5), torch.randn(7, 5), None]
