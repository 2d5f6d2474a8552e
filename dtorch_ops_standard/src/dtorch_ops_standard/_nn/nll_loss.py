"""The negative log-likelihood behind `cross_entropy`, over a sharded batch or sharded classes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

import dtorch_core as dt
from dtorch_ops_standard._common.base import Example, Results, Shards, TorchCall, aten, overloads
from dtorch_ops_standard._common.layers import Layer, is_split, resized, widened
from dtorch_ops_standard._common.shapes import is_half, reduced
from dtorch_ops_standard._compat import OpOverload
from dtorch_ops_standard._nn.losses import MEAN, NONE, SUM

_IGNORED = torch.iinfo(torch.int64).min


class _NllLossBase(Layer):
    """Scores are [classes], [batch, classes] or [batch, classes, height, width]; targets lack the classes."""

    @classmethod
    def takes(cls, op: OpOverload, arguments: Mapping[str, Any]) -> bool:
        """Decline scores without classes, for which only the targets' values tell if the call is wrong."""
        return 0 not in arguments["self"].shape[:2][-1:]

    def check_input(self) -> None:
        x, target = self.given("self target")
        ranks = (4,) if "2d" in self.op_name else (1, 2)
        if x.ndim not in ranks:
            raise dt.InputError(f"{self.op_name} needs an input of {ranks} dims, not {list(x.shape)}")
        self._classes = classes = min(x.ndim - 1, 1)
        self._batch = x.shape[:classes] + x.shape[classes + 1 :]
        if x.ndim > 1 or target.shape != (1,):
            self.expect("target", self._batch)
        self.expect("weight", [x.shape[classes]])
        self._reduces = self.options["reduction"] != NONE

    def batch_dims(self) -> Iterator[tuple[dt.Shard, dt.Shard]]:
        """How the scores and the targets are sharded along each dim that they share."""
        for dim in range(len(self._batch)):
            yield dt.Shard(dim + bool(dim)), dt.Shard(dim)

    def compute(self, inputs: Shards, shard: dt.ShardInfo) -> Shards:
        held = shard.input_ranges[self.slots["self"]][self._classes]
        count = self.given("self")[0].shape[self._classes]
        if held.size == count or self.has_empty_shard(inputs):
            return super().compute(inputs, shard)
        # Ignore the classes of other devices. A target outside all classes stays so, and is refused.
        target = inputs[self.slots["target"]].long()
        valid = (target >= 0) & (target < count)
        local = torch.where(valid, target - held.start, target)
        elsewhere = valid & ((local < 0) | (local >= held.size))
        local.masked_fill_(elsewhere | (target == self.options["ignore_index"]), _IGNORED)
        result = self.rerun(inputs, target=local, ignore_index=_IGNORED)
        return [result] if isinstance(result, torch.Tensor) else result

    @staticmethod
    def cases() -> Iterator[tuple[str, tuple[Any, ...]]]:
        for reduction in (NONE, MEAN, SUM):
            yield "nll_loss", (torch.randn(4, 6), torch.randint(0, 6, (4,)), torch.rand(6) + 1, reduction, 2)
            yield (
                "nll_loss2d",
                (torch.randn(2, 6, 3, 4), torch.randint(0, 6, (2, 3, 4)), None, reduction, -100),
            )
        yield "nll_loss", (torch.randn(6), torch.tensor(4), None, SUM, -100)


class NllLoss(_NllLossBase):
    """`nll_loss`, which also gives the total weight of the targets that count."""

    op_type = "standard::nll_loss"
    torch_ops = overloads("nll_loss_forward nll_loss2d_forward")

    def infer_output_size(self) -> int:
        return 2

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        loss, total = self.dry_run()
        return [dt.TensorMeta.contiguous(() if self._reduces else self._batch, loss.dtype), total]

    def placement_signature(self) -> dt.PlacementSignature:
        rules, total, x = dt.PlacementSignature.builder(), dt.Partial(), self.inputs[0]
        rules.add(self.placed({"self": total}), [total, dt.Replicate()], safe="weight" not in self.slots)
        outputs: list[dt.Placement]
        if not self._reduces or (self.options["reduction"] == SUM and not is_half(x.dtype)):
            for scores, targets in self.batch_dims():
                outputs = [total, total] if self._reduces else [targets, dt.Replicate()]
                rules.add(self.placed({"self": scores, "target": targets}), outputs, any_split=True)
            # Without a reduction, a batch's total weight is always 0.
            outputs = [total, total if self._reduces or x.ndim == 1 else dt.Replicate()]
            rules.add(self.placed({"self": dt.Shard(self._classes), "weight": dt.Shard(0)}), outputs)
        return rules.finish()

    def decompose(self, inputs: Sequence[torch.Tensor]) -> Results:
        """Compute a mean as the ratio of two sums. The mean of each device's mean would be wrong."""
        x, target, weight = self.given("self target weight", inputs)
        if not self._reduces or not x.numel() or not is_split(x, range(x.ndim)):
            return None
        if self.options["reduction"] == SUM and not is_half(x.dtype):
            return None
        sums = self.op(widened(x), target, widened(weight), SUM, self.options["ignore_index"])
        loss, total = map(reduced, sums)
        return (loss / total if self.options["reduction"] == MEAN else loss).to(x.dtype), total.to(x.dtype)

    @classmethod
    def examples(cls) -> Iterator[Example]:
        for name, args in cls.cases():
            yield cls.example(getattr(aten, f"{name}_forward").default, *args)


class NllLossBackward(_NllLossBase):
    """The gradient of `nll_loss` with respect to the scores."""

    op_type = "standard::nll_loss_backward"
    torch_ops = overloads("nll_loss_backward nll_loss2d_backward")

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        (x,) = self.given("self")
        if not self._reduces and x.ndim > 1:
            self.expect("grad_output", self._batch)
        (meta,) = self.dry_run()
        return [resized(meta, x.shape)]

    def placement_signature(self) -> dt.PlacementSignature:
        rules, classes = dt.PlacementSignature.builder(), dt.Shard(self._classes)
        for scores, targets in self.batch_dims():
            inputs = self.placed(
                {"self": scores, "target" if self._reduces else "target grad_output": targets}
            )
            rules.add(inputs, [scores], any_split=True)
        return rules.add(self.placed({"self": classes, "weight": dt.Shard(0)}), [classes]).finish()

    @classmethod
    def examples(cls) -> Iterator[Example]:
        for name, args in cls.cases():
            loss, total = getattr(aten, f"{name}_forward")(*args)
            yield cls.example(getattr(aten, f"{name}_backward").default, torch.randn_like(loss), *args, total)

    @classmethod
    def check_hints(cls, param: TorchCall) -> dt.CheckHints:
        return dt.CheckHints(keep_values=[1, 2])  # the kernel trusts the targets that the forward pass took
