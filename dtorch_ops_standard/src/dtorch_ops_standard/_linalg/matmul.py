"""Matrix products. Splitting the summed dim gives a Partial."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

import dtorch_core as dt
from dtorch_ops_standard._common.base import Example, Shards, TorchOperator, aten, overloads
from dtorch_ops_standard._common.shapes import broadcast_shapes, is_safe_factor
from dtorch_ops_standard._compat import OpOverload

_RANKS = {
    "dot": (1, 1),
    "mv": (2, 1),
    "mm": (2, 2),
    "bmm": (3, 3),
    "addmv": (2, 1),
    "addmm": (2, 2),
    "baddbmm": (3, 3),
}


class _Product(TorchOperator):
    """`left @ right`, perhaps plus a bias. The three are given as positions among the inputs."""

    left, right = 0, 1
    bias: int | None = None

    def product_shape(self, right: Sequence[int]) -> tuple[int, ...]:
        left = self.inputs[self.left].shape
        if not left or not right or left[-1] != right[-2 if len(right) > 1 else 0]:
            raise dt.InputError(f"{self.op_name}: shapes {list(left)} and {list(right)} cannot be multiplied")
        return (*broadcast_shapes([left[:-2], right[:-2]]), *left[-2:-1], *right[1:][-1:])

    def result(self, shape: Sequence[int]) -> list[dt.TensorMeta]:
        if self.bias is not None and broadcast_shapes([shape, self.inputs[self.bias].shape]) != tuple(shape):
            raise dt.InputError(
                f"{self.op_name}: a bias of {self.inputs[self.bias].shape} does not fit {shape}"
            )
        return [dt.TensorMeta.contiguous(shape, self.probe().dtype)]

    def rules(self, terms: Sequence[str], result: str) -> dt.PlacementSignature:
        equation = f"{', '.join(terms)} -> {result}"
        left = self.inputs[self.left]
        # With no terms, no device would hold index 0 and so add the bias. `alpha` scales each device's part.
        if not left.shape[-1] or not is_safe_factor(self.options.get("alpha", 1), left.dtype):
            equation = equation.replace("k", "_")
        with_bias = () if self.bias is None else (self.bias,)
        linear = [(self.left, *with_bias), (self.right, *with_bias)]
        return dt.PlacementSignature.builder().einsum(equation, linear=linear, any_split=True).finish()

    def adds_bias(self, shard: dt.ShardInfo) -> bool:
        """Of the devices that share a sum, only the one with its first term adds the bias."""
        held = shard.input_ranges[self.left][-1]
        return held[0][0] == 0 if held else not self.inputs[self.left].shape[-1]

    def cost(self) -> dt.Cost:
        return (
            super().cost()._replace(flops=2 * self.output_metas[0].numel * self.inputs[self.left].shape[-1])
        )


class Linear(_Product):
    """`linear`, with an input of any rank."""

    op_type = "standard::linear"
    torch_ops = overloads("linear")

    @classmethod
    def takes(cls, op: OpOverload, arguments: Mapping[str, Any]) -> bool:
        weight, bias = arguments["weight"], arguments["bias"]
        return bool(
            weight.ndim == 2
            and (bias is None or (bias.shape == weight.shape[:1] and bias.dtype == weight.dtype))
        )

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        self.bias = 2 if len(self.inputs) == 3 else None
        return self.result(self.product_shape(self.inputs[1].shape[::-1]))

    def placement_signature(self) -> dt.PlacementSignature:
        return self.rules(["... k", "n k", "n"], "... n")

    def compute(self, inputs: Shards, shard: dt.ShardInfo) -> Shards:
        return [self.specialize(shard)(*inputs)]

    def specialize(self, shard: dt.ShardInfo) -> Callable[..., torch.Tensor]:
        linear = torch.nn.functional.linear
        return (
            linear if self.bias is None or self.adds_bias(shard) else lambda x, weight, _: linear(x, weight)
        )

    @classmethod
    def examples(cls) -> Iterator[Example]:
        yield cls.example(aten.linear.default, torch.randn(2, 3, 6), torch.randn(5, 6))
        yield cls.example(aten.linear.default, torch.randn(4, 6), torch.randn(5, 6), torch.randn(5))
        yield cls.example(aten.linear.default, torch.randn(6), torch.randn(5, 6), torch.randn(5))


class Matmul(_Product):
    """`matmul`, `mm`, `bmm` and the other products, with or without an addend."""

    op_type = "standard::matmul"
    torch_ops = overloads("matmul mm bmm mv dot addmm addmv baddbmm")

    @classmethod
    def takes(cls, op: OpOverload, arguments: Mapping[str, Any]) -> bool:
        """For a matrix with no elements, the kernel of `addmv` forgets to broadcast the addend."""
        if op is not aten.addmv.default or 0 not in arguments["mat"].shape:
            return True
        return bool(arguments["self"].shape == arguments["mat"].shape[:1])

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        if len(self.inputs) == 3:
            self.bias, self.left, self.right = 0, 1, 2
        a, b = self.inputs[self.left], self.inputs[self.right]
        ranks = _RANKS.get(self.op_name)
        if ranks and ((a.ndim, b.ndim) != ranks or a.shape[:-2] != b.shape[:-2]):
            raise dt.InputError(
                f"{self.op_name} needs {ranks} dims and one batch size, not {a.shape} and {b.shape}"
            )
        return self.result(self.product_shape(b.shape))

    def placement_signature(self) -> dt.PlacementSignature:
        a, b = self.inputs[self.left], self.inputs[self.right]
        batch = "b" if self.op_name == "baddbmm" else "..."
        left = ["k"] if a.ndim == 1 else [batch, "m", "k"]
        right = ["k"] if b.ndim == 1 else [batch, "k", "n"]
        result = [batch, *["m"] * (a.ndim > 1), *["n"] * (b.ndim > 1)]
        terms = [left, right]
        if self.bias is not None:
            terms.insert(0, result[len(result) - self.inputs[self.bias].ndim :])
        return self.rules([" ".join(term) for term in terms], " ".join(result))

    def function(self) -> Callable[..., Any]:
        function: Callable[..., Any] = getattr(torch, self.op_name)
        return function

    def compute(self, inputs: Shards, shard: dt.ShardInfo) -> Shards:
        if self.bias is not None and not self.adds_bias(shard):
            return [self.rerun([inputs[0].new_zeros(shard.output_shapes[0]), *inputs[1:]], beta=0)]
        return [self.call(inputs)]

    @classmethod
    def examples(cls) -> Iterator[Example]:
        def example(name: str, *shapes: Sequence[int], **kwargs: Any) -> Example:
            return cls.example(getattr(aten, name).default, *map(torch.randn, shapes), **kwargs)

        yield example("mm", (4, 6), (6, 5))
        yield example("bmm", (3, 4, 6), (3, 6, 5))
        yield example("mv", (4, 6), (6,))
        yield example("dot", (6,), (6,))
        yield example("matmul", (2, 1, 4, 6), (3, 6, 5))
        yield example("matmul", (6,), (3, 6, 5))
        yield example("matmul", (3, 4, 6), (6,))
        yield example("addmm", (5,), (4, 6), (6, 5))
        yield example("addmm", (4, 1), (4, 6), (6, 5), beta=2, alpha=0.5)
        yield example("addmv", (4,), (4, 6), (6,))
        yield example("baddbmm", (3, 4, 5), (3, 4, 6), (3, 6, 5))
