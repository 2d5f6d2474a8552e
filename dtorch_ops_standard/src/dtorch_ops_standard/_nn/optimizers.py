"""The foreach and fused operators of `torch.optim`. Each tensor of a list keeps its own placements."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import torch

import dtorch_core as dt
from dtorch_ops_standard import _compat
from dtorch_ops_standard._common.base import (
    Example,
    Shards,
    Slot,
    TorchCall,
    TorchOperator,
    as_input_errors,
    aten,
    named,
    overloads,
)
from dtorch_ops_standard._common.shapes import reduced
from dtorch_ops_standard._compat import OpOverload

# The lists that a step writes. It also writes the gradients if it has to unscale them.
_STATE = ("self", "exp_avgs", "exp_avg_sqs", "max_exp_avg_sqs", "momentum_buffer_list", "state_sums")


class FusedStep(TorchOperator):
    """A fused optimiser's step on one weight. It works element by element, given a few scalars."""

    op_type = "standard::fused_step"
    torch_ops = overloads(
        " ".join(f"_fused_{name}_ _fused_{name}_.tensor_lr" for name in ("adam", "adamw", "sgd", "adagrad"))
    )

    @classmethod
    def takes(cls, op: OpOverload, arguments: Mapping[str, Any]) -> bool:
        """The kernels walk through memory, whatever the strides say, so all must lie as the weight does."""
        if len(arguments["self"]) != 1:
            return False
        mesh = getattr(arguments["self"][0], "device_mesh", None)
        steps = arguments.get("state_steps", ())
        if mesh and mesh.device_type == "cuda" and any(x.dtype != torch.float32 for x in steps):
            return False  # the kernel would read the count's bytes as float32
        tensors = [x for name in (*_STATE, "grads") for x in arguments.get(name, ())]
        metas = [x.meta if isinstance(x, dt.Operand) else dt.TensorMeta.of(x) for x in tensors]
        order = metas[0].dim_order
        return all(
            (x.shape, x.dtype) == (metas[0].shape, metas[0].dtype) and x.has_order(order) for x in metas
        )

    def _positions(self, names: Sequence[str]) -> list[int]:
        return [slot.index for name in names for slot in self.options.get(name, ())]

    @cached_property
    def mutates(self) -> Sequence[int]:
        unscales = isinstance(self.options["grad_scale"], Slot)
        return sorted(self._positions([*_STATE, *["grads"] * unscales]))

    def check_input(self) -> None:
        alike = self._positions([*_STATE, "grads"])
        for index, x in enumerate(self.inputs):
            if index not in alike and x.meta.numel != 1:
                raise dt.InputError(f"{self.op_name}: a step, rate or scale is one number, not {x.shape}")
        self.probe()
        if self.device_mesh.device_type == "cuda":
            self._check_for_cuda(self._positions([*_STATE, "grads"]))

    def _check_for_cuda(self, alike: Sequence[int]) -> None:
        numbers = {x.dtype for index, x in enumerate(self.inputs) if index not in alike}
        if numbers - {torch.float32}:
            raise dt.InputError(f"{self.op_name}: CUDA takes float32 steps, rates and scales, not {numbers}")
        # It compares the strides even of tensors with no elements.
        dims = [dim for dim, length in enumerate(self.inputs[0].shape) if length != 1]
        if len({tuple(self.inputs[index].stride[dim] for dim in dims) for index in alike}) > 1:
            raise dt.InputError(f"{self.op_name}: a weight, its gradient and its state must have one layout")

    @property
    def answers(self) -> bool:
        return False

    def infer_output_size(self) -> int:
        return 0

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        return []

    def placement_signature(self) -> dt.PlacementSignature:
        rules, alike = dt.PlacementSignature.builder(), self._positions([*_STATE, "grads"])
        for dim in range(self.inputs[0].ndim):
            inputs = [dt.Shard(dim) if k in alike else dt.Replicate() for k in range(len(self.inputs))]
            rules.add(inputs, [], any_split=True)
        return rules.finish()

    def compute(self, inputs: Shards, shard: dt.ShardInfo) -> None:  # type: ignore[override]  # it has no outputs
        if inputs[0].numel():
            self.rerun(inputs)

    @classmethod
    def examples(cls) -> Iterator[Example]:
        def lists(count: int) -> list[list[torch.Tensor]]:
            return [[torch.rand(4, 6) + 0.5] for _ in range(count)]

        shared = {"weight_decay": 0.1, "maximize": False}
        adam = {"beta1": 0.9, "beta2": 0.99, "eps": 1e-8, **shared}
        sgd = {"momentum": 0.9, "dampening": 0.0, "nesterov": True, "is_first_step": False, **shared}
        step, scale = [torch.tensor(3.0)], torch.tensor(2.0)
        yield cls.example(aten._fused_adamw_.default, *lists(4), [], step, lr=0.1, amsgrad=False, **adam)
        yield cls.example(aten._fused_adam_.tensor_lr, *lists(5), step, lr=scale, amsgrad=True, **adam)
        yield cls.example(aten._fused_sgd_.default, *lists(3), lr=0.1, grad_scale=scale, **sgd)
        yield cls.example(
            aten._fused_adagrad_.default, *lists(3), step, lr=0.1, lr_decay=0.1, eps=1e-8, **shared
        )

    @classmethod
    def check_hints(cls, param: TorchCall) -> dt.CheckHints:
        """Torch's vector and scalar loops disagree on the maximum of NaN."""
        return dt.CheckHints(finite=dict(param.kwargs).get("amsgrad", False), trusts_arguments=True)


def _step_each(op: OpOverload, /, *lists: Sequence[torch.Tensor], **kwargs: Any) -> None:
    if len({len(each) for each in lists if each}) > 1:
        raise dt.InputError(f"{op} needs lists of one length, not {[len(each) for each in lists]}")
    if len(lists[0]) == 1:  # FusedStep declined it
        raise dt.InputError(
            f"{op} needs a weight, gradient and state without gaps and of one shape, dtype and "
            f"memory layout, not {[dt.TensorMeta.of(x) for each in lists for x in each]}"
            ". On CUDA its count of steps must be float32"
        )
    for index in range(len(lists[0])):
        op(*[each[index : index + 1] for each in lists], **kwargs)


def _for_each(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    """Torch's own loop over the lists, which calls the ordinary operator on each tensor."""
    if isinstance(scalars := named(op, args, kwargs).get("scalars"), dt.Tensor):  # the loop reads its memory
        args = tuple([x.full_tensor().cpu() if x is scalars else x for x in args])
    with as_input_errors():
        return _compat.run_generic(op, args, kwargs)


def _unscale(grads: Sequence[torch.Tensor], found_inf: torch.Tensor, inv_scale: torch.Tensor) -> None:
    """What a GradScaler does before a step. Its flag is a plain tensor, so there is one read for all."""
    flags = [
        reduced(grad.isfinite().all()) if isinstance(grad, dt.Tensor) else grad.isfinite().all()
        for grad in grads
    ]
    for grad in grads:
        grad.mul_(inv_scale.reshape(()))
    if not torch.stack(flags).all():
        found_inf.fill_(1)


def over_lists(op: OpOverload) -> Callable[..., Any] | None:
    """A function that serves an overload on lists of tensors one tensor at a time, or None."""
    if op in FusedStep.torch_ops:
        return partial(_step_each, op)
    if op is aten._amp_foreach_non_finite_check_and_unscale_.default:
        return _unscale
    if (
        str(op).startswith("aten._foreach_")
        and not str(op).endswith("out")
        and _compat.has_generic_kernel(op)
    ):
        return partial(_for_each, op)
    return None
