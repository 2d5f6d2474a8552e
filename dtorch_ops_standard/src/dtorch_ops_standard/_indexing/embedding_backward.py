"""The gradient of an embedding table."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

import dtorch_core as dt
from dtorch_ops_standard._common.base import Example, overloads
from dtorch_ops_standard._common.layers import Layer


class EmbeddingBackward(Layer):
    """`embedding_dense_backward`. Each device sums its own tokens' rows, so sharded tokens give a Partial."""

    op_type = "standard::embedding_backward"
    torch_ops = overloads("embedding_dense_backward")

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        (grad, index), rows = self.inputs, self.options["num_weights"]
        if not grad.ndim or grad.shape[:-1] != index.shape or rows < 0:
            raise dt.InputError(
                f"a gradient of {grad.shape} does not fit lookups of {index.shape} in a table of {rows} rows"
            )
        (meta,) = self.dry_run(num_weights=1, padding_idx=-1)
        return [dt.TensorMeta.contiguous((rows, grad.shape[-1]), meta.dtype)]

    def placement_signature(self) -> dt.PlacementSignature:
        rules, whole = dt.PlacementSignature.builder(), dt.Replicate()
        if not self.options["scale_grad_by_freq"]:  # which counts over all the tokens
            for dim in range(self.inputs[1].ndim):
                rules.add([dt.Shard(dim)] * 2, [dt.Partial()], any_split=True)
        rules.add([dt.Shard(-1), whole], [dt.Shard(1)], any_split=True)
        return rules.add([dt.Partial(), whole], [dt.Partial()], safe=True).finish()

    @classmethod
    def examples(cls) -> Iterator[Example]:
        (op,) = cls.torch_ops
        yield cls.example(op, torch.randn(3, 4, 6), torch.randint(0, 6, (3, 4)), 13, -1, False)
        yield cls.example(op, torch.randn(4, 6), torch.randint(0, 6, (4,)), 13, 2, True)

    @classmethod
    def check_hints(cls, param: object) -> dt.CheckHints:
        """The kernel trusts the indices to lie in the table, as they did in the forward pass."""
        return dt.CheckHints(keep_values=[1], params={"num_weights": range(6, 18)})
