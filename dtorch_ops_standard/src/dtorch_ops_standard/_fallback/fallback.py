"""Serving the overloads that no family has rules for."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, cast

import torch

import dtorch_core as dt
from dtorch_ops_standard import _compat
from dtorch_ops_standard._common.base import Results, Shards, Slot, TorchOperator, as_input_errors, named
from dtorch_ops_standard._compat import OpOverload
from dtorch_ops_standard._fallback import decompositions, derived
from dtorch_ops_standard._indexing import masks

# Kernels that write to arguments which their schemas do not mark.
_HIDDEN_WRITES = {"native_batch_norm", "cudnn_batch_norm", "batch_norm_update_stats"}

# Their meta kernels give other shapes than the real ones.
_UNINFERRED = {"_embedding_bag", "_embedding_bag_forward_only"}

# They make tensors that are not dense, and so cannot be distributed.
_NOT_DENSE = ("_to_sparse", "to_mkldnn", "quantize_per_", "_make_per_", "_nested_tensor_from", "sparse_mask")


def _slots(value: object) -> list[int]:
    items = value if isinstance(value, list) else [value]
    return [item.index for item in items if isinstance(item, Slot)]


def _has_mixed_results(op: OpOverload) -> bool:
    """Whether it returns numbers or lists among several results, so that they are no row of tensors."""
    kinds = [str(result.type) for result in _compat.schema(op).returns]
    return len(kinds) > 1 and any("Tensor" not in kind or "List" in kind for kind in kinds)


class Fallback(TorchOperator):
    """Runs any overload whole on every device, or on the controller if torch cannot infer its results."""

    op_type = "standard::fallback"
    fallback = True

    @cached_property
    def _metas(self) -> list[dt.TensorMeta] | None:
        if self.op_name in _UNINFERRED or _has_mixed_results(self.op):
            return None
        try:
            metas = self.on_meta(**self._on(torch.device("meta")))
        except (dt.DTorchError, AttributeError, AssertionError):
            return None  # the real kernel will say whether the call was wrong, or only hard to infer

        def inexact(values: Sequence[Any]) -> bool:
            return any(x.dtype.is_floating_point or x.dtype.is_complex for x in values)

        # A float made of integers has the default dtype, which may have changed by the time a worker runs.
        return None if inexact(metas) and not inexact(self.inputs) and not self._views else metas

    def _on(self, device: torch.device) -> dict[str, Any]:
        return {"device": device} if self.options.get("device") is not None else {}

    @cached_property
    def _views(self) -> bool:
        returns = _compat.schema(self.op).returns
        return any(result.alias_info is not None and not result.alias_info.is_write for result in returns)

    @property
    def random(self) -> bool:
        return torch.Tag.nondeterministic_seeded in self.op.tags and self.options.get("dropout_p") != 0

    @property
    def data_dependent(self) -> bool:
        return not self._views and not self._metas

    @cached_property
    def mutates(self) -> Sequence[int]:
        names = [a.name for a in _compat.schema(self.op).arguments if a.alias_info and a.alias_info.is_write]
        if self.op_name in _HIDDEN_WRITES and self.options.get("training", True):
            names += ["running_mean", "running_var"]
        return [index for name in names for index in _slots(self.options[name])]

    @cached_property
    def aliases(self) -> Mapping[int, int]:
        if self._views:
            return dict.fromkeys(range(self.infer_output_size()), 0)
        schema = _compat.schema(self.op)
        return {
            position: self.options[argument.name].index
            for position, result in enumerate(schema.returns)
            for argument in schema.arguments
            if result.alias_info
            and argument.alias_info
            and result.alias_info.before_set == argument.alias_info.before_set
        }

    def infer_output_size(self) -> int:
        return len(self.infer_output_meta())

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        return self._metas or self.on_meta()

    def compute(self, inputs: Shards, shard: dt.ShardInfo) -> Shards:
        result = self.rerun(inputs, **self._on(shard.device))
        return [result] if isinstance(result, torch.Tensor) else result or ()


class Decomposed(Fallback):
    """Runs an overload through torch's decomposition, or on replicated inputs through its kernel."""

    op_type = "standard::decomposed"

    def decompose(self, inputs: Sequence[torch.Tensor]) -> Results:
        function = _compat.decomposition(self.op)
        if function is None or not decompositions.is_decomposable(self.op, self.inputs):
            return None
        _, args, kwargs = self.to_torch(self.param, inputs)
        return cast(Results, function(*args, **kwargs))


def _on_values(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    """Run a call on gathered tensors, since its result is a Python value or a tensor off the mesh."""
    on_cpu = op is torch.ops.aten._to_copy.default and kwargs.get("device") == torch.device("cpu")

    def whole(value: object) -> Any:
        if isinstance(value, list | tuple):
            return [whole(item) for item in value]
        return value.full_tensor_async(on_cpu=on_cpu).result() if isinstance(value, dt.Tensor) else value

    given = next(iter(args), None)
    args, kwargs = whole(args), {name: whole(value) for name, value in kwargs.items()}
    with as_input_errors():
        result = op(*args, **kwargs)
    if isinstance(result, torch.Tensor) and not _moves_to_other_type(given, result):
        dt.note_fallback(str(op), "its result cannot lie on the mesh, so it is a plain tensor")
    return result


def _moves_to_other_type(x: object, result: torch.Tensor) -> bool:
    """Whether the call is such as `x.cpu()` on a GPU mesh, which is a read, as `full_tensor` is."""
    return isinstance(x, torch.Tensor) and x.device.type != result.device.type


def _off_mesh(op: OpOverload) -> Callable[..., Any]:
    function = partial(_on_values, op)
    vars(function)["fallback"] = True
    return function


def fallback_for(op: OpOverload) -> Callable[..., Any]:
    """The Operator class or function that serves an overload with no rules of its own."""
    returns = _compat.schema(op).returns
    if function := masks.MASKED.get(op) or derived.derive(op):
        return function
    if op.__name__.startswith(_NOT_DENSE):
        return _off_mesh(op)
    if returns and not any("Tensor" in str(result.type) for result in returns):
        return _off_mesh(op)
    if op in dt.OperatorFactory.default().torch_ops() and "device" in named(op, (), {}):
        return _off_mesh(op)  # its family declined it because of `stays_on_mesh`
    return Decomposed if op in decompositions.DECOMPOSED else Fallback
