"""Losses that compare element with element and then take a sum or a mean, and their gradients."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch

import dtorch_core as dt
from dtorch_ops_standard._common.base import Example, Results, Shards, TorchCall, aten, overloads
from dtorch_ops_standard._common.layers import Layer, is_split, resized, widened
from dtorch_ops_standard._common.shapes import along, broadcast_shapes, is_half, reduced
from dtorch_ops_standard._compat import OpOverload

NONE, MEAN, SUM = range(3)  # torch's numbers for a reduction

# Each loss with the arguments that follow its reduction. `l1_loss` and `kl_div` are torch's own composites.
_LOSSES: dict[str, tuple[float, ...]] = {
    "mse_loss": (),
    "smooth_l1_loss": (0.5,),
    "huber_loss": (0.5,),
    "soft_margin_loss": (),
    "binary_cross_entropy": (),
}


class _Elementwise(Layer):
    @classmethod
    def takes(cls, op: OpOverload, arguments: Mapping[str, Any]) -> bool:
        """Not a negative threshold, at which the gradient jumps where a shard's wider floats would not."""
        return bool(arguments.get("delta", arguments.get("beta", 0)) >= 0)

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return broadcast_shapes(x.shape for x in self.inputs)

    def check_input(self) -> None:
        if self.options["reduction"] not in (NONE, MEAN, SUM):  # torch's kernels disagree on any other
            raise dt.InputError(f"reduction must be 0, 1 or 2, not {self.options['reduction']}")
        if self.op_name.removesuffix("_backward") == "binary_cross_entropy":
            self.expect("self target", self.shape)
            if "grad_output" in self.slots and self.inputs[0].meta.numel != 1:  # the kernel squeezes it
                self.expect("grad_output", self.shape)

    def shared_rows(self, sums: bool) -> dt.PlacementSignature:
        rules = dt.PlacementSignature.builder()
        for dim in range(-len(self.shape), 0) if math.prod(self.shape) else ():
            inputs = [along(x, dim, self.shape[dim]) for x in self.inputs]
            rules.add(inputs, [dt.Partial() if sums else dt.Shard(dim)], any_split=True)
        return rules.finish()

    def compute(self, inputs: Shards, shard: dt.ShardInfo) -> Shards:
        count = math.prod(self.shape)
        if self.options["reduction"] != MEAN or shard.input_shapes == tuple(x.shape for x in self.inputs):
            return super().compute(inputs, shard)
        if self.has_empty_shard(inputs):
            return self.zeros(shard)
        # The kernel would divide by the shard's count. Half precision could overflow before the division.
        return [
            (self.rerun([widened(x) for x in inputs], reduction=SUM) / count).to(self.output_metas[0].dtype)
        ]

    @classmethod
    def check_hints(cls, param: TorchCall) -> dt.CheckHints:
        """`F.binary_cross_entropy` checks the shapes, and the overloads behind it do not."""
        trusts = "binary_cross_entropy" in param.op and "logits" not in param.op
        return dt.CheckHints(params={"reduction": (NONE, MEAN, SUM)}, trusts_arguments=trusts)

    @staticmethod
    def cases() -> Iterator[tuple[str, tuple[Any, ...]]]:
        for name, rest in _LOSSES.items():
            weight = [torch.rand(6)] * (name == "binary_cross_entropy")
            for reduction in (NONE, MEAN, SUM):
                yield name, (torch.rand(4, 6) * 0.8 + 0.1, torch.rand(4, 6), *weight, reduction, *rest)


class Loss(_Elementwise):
    """An elementwise loss, such as `mse_loss`, with its reduction."""

    op_type = "standard::loss"
    torch_ops = overloads(" ".join([*_LOSSES, "binary_cross_entropy_with_logits"]))

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        shape, (meta,) = self.shape, self.dry_run()
        return [resized(meta, shape) if meta.ndim else meta]

    def placement_signature(self) -> dt.PlacementSignature:
        sums = self.options["reduction"] != NONE
        return (
            dt.PlacementSignature()
            if sums and is_half(self.output_metas[0].dtype)
            else self.shared_rows(sums)
        )

    def decompose(self, inputs: Sequence[torch.Tensor]) -> Results:
        """Sum half-precision terms in float32."""
        dtype, reduction = self.output_metas[0].dtype, self.options["reduction"]
        if reduction == NONE or not is_half(dtype) or not math.prod(self.shape):
            return None
        if not any(is_split(x, range(x.ndim)) for x in inputs):
            return None
        terms = self.rerun(inputs, reduction=NONE).float()
        return reduced(terms.mean() if reduction == MEAN else terms.sum()).to(dtype)

    @classmethod
    def examples(cls) -> Iterator[Example]:
        for name, args in cls.cases():
            yield cls.example(getattr(aten, name).default, *args)
        yield cls.example(aten.mse_loss.default, torch.randn(4, 6), torch.randn(4, 1))
        for reduction in (NONE, MEAN):
            args = torch.randn(4, 6), torch.rand(4, 6), torch.rand(4, 1), torch.rand(6), reduction
            yield cls.example(aten.binary_cross_entropy_with_logits.default, *args)


class LossBackward(_Elementwise):
    """The gradient of an elementwise loss."""

    op_type = "standard::loss_backward"
    torch_ops = overloads(" ".join(f"{name}_backward" for name in _LOSSES))

    @classmethod
    def takes(cls, op: OpOverload, arguments: Mapping[str, Any]) -> bool:
        """Decline a broadcast input, for which torch's kernels divide a mean by the wrong count."""
        x, *others = (arguments[name] for name in ("self", "target", "grad_output"))
        return super().takes(op, arguments) and broadcast_shapes(y.shape for y in (x, *others)) == x.shape

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        return [resized(self.dry_run()[0], self.shape)]

    def placement_signature(self) -> dt.PlacementSignature:
        # These overflow inside their float16 kernels, and the wider sum of a shard would hide torch's NaNs.
        fragile = self.op_name in ("soft_margin_loss_backward", "binary_cross_entropy_backward")
        if fragile and self.options["reduction"] == MEAN and self.output_metas[0].dtype == torch.float16:
            return dt.PlacementSignature()
        return self.shared_rows(sums=False)

    @classmethod
    def examples(cls) -> Iterator[Example]:
        for name, args in cls.cases():
            grad = torch.randn_like(getattr(aten, name)(*args))
            yield cls.example(getattr(aten, f"{name}_backward").default, grad, *args)
