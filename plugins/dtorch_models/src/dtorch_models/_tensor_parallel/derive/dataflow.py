"""Following each weight's output features through the calls of a dry run.

A call that is not understood keeps its inputs' features whole, which costs a gather and nothing else.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from dtorch_models import _compat
from dtorch_models._tensor_parallel.derive.features import Axis, Features, compact, narrowed, varies
from dtorch_models._tensor_parallel.derive.tracing import DataflowTensor, dry_run, fake_if_float

_RESHAPES = {"view", "_unsafe_view", "_reshape_alias"}
_VIEWS = {"t", "transpose", "permute", "slice", "select", "unsqueeze", "squeeze", "expand", "unfold"}
_VIEWS |= {"split", "split_with_sizes", "unsafe_split", "unbind", "repeat"}
_COPIES = {"alias", "detach", "clone", "_to_copy", "_conj", "lift_fresh", "native_batch_norm"}
_COPIES |= {"_native_batch_norm_legit_no_training", "_prelu_kernel", "log_sigmoid_forward", "native_dropout"}
_POINTWISE = {"copy", "masked_fill", "hardswish", "hardsigmoid", "gelu", "leaky_relu", "hardtanh", "relu"}
_ALIGNMENT = 16  # bytes, of the rows that a grouped product takes

Labels = torch.Tensor | None


class _Flow(NamedTuple):
    """What a run knows of a fake tensor. A view of a weight has labels for each of the weight's dims."""

    run: Dataflow
    labels: Labels = None
    axes: Sequence[tuple[Axis, torch.Tensor]] = ()


@dataclass(frozen=True)
class WeightUse:
    """A weight in a product: the dims that it gives and takes, and the innermost module that was running."""

    gives: Axis
    takes: Axis
    module: str


class Attention(NamedTuple):
    """A product of activations: one of their labels, the two head sizes, and the lengths that it saw."""

    label: int
    key_size: int
    value_size: int
    lengths: tuple[int, ...]


class Dataflow:
    """Dry-runs the submodule at `path` of a weightless copy, and holds what the run showed.

    Attributes:
        features: Which features of which weights must lie on one device.
        uses: How each weight, by name, entered a product.
        attentions: The products of two activations.
        called: The names of the modules that ran.
    """

    def __init__(self, model: nn.Module, path: str, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.features = Features()
        self.uses: dict[str, WeightUse] = {}
        self.attentions: list[Attention] = []
        self.called: set[str] = set()
        self._running = [path]
        self._model = model
        self._rules: dict[str, Callable[..., Labels]] = {
            "mm": self._product,
            "bmm": self._product,
            "addmm": self._product_with_bias,
            "baddbmm": self._product_with_bias,
            "_grouped_mm": self._grouped_product,
            "convolution": self._convolution,
            "_scaled_dot_product_flash_attention_for_cpu": self._attention,
            "cat": self._cat,
            "stack": self._stack,
            "glu": self._glu,
            "index": self._index,
            "native_layer_norm": self._norm,
            "_fused_rms_norm": self._norm,
            "native_group_norm": self._group_norm,
            "view_as_complex": lambda out, x: self._mixed(x, [-1]).squeeze(-1),
            "view_as_real": lambda out, x: self._labels(x).unsqueeze(-1),
        }
        module = model.get_submodule(path)
        hooks = [
            hook
            for name, inner in module.named_modules(prefix=path)
            for hook in self._track_module(name, inner)
        ]
        try:
            with dry_run(self._observe):
                args, kwargs = _compat.tree_map_only(torch.Tensor, fake_if_float, (args, kwargs))
                self._keep_whole(_compat.tensor_leaves(module(*args, **kwargs)))
        finally:
            for hook in hooks:
                hook.remove()

    def _track_module(self, name: str, module: nn.Module) -> list[RemovableHandle]:
        def enter(*_: object) -> None:
            self._running.append(name)
            self.called.add(name)

        def leave(*_: object) -> None:
            self._running.pop()

        return [
            module.register_forward_pre_hook(enter),
            module.register_forward_hook(leave, always_call=True),
        ]

    def _flow(self, x: torch.Tensor) -> _Flow:
        if not isinstance(x, DataflowTensor) or not x.numel():
            return _Flow(self)
        if x.flow is None or x.flow.run is not self:
            axes = []
            for dim in range(x.ndim if x.weight_name and x.ndim > 1 else 0):
                axis = Axis(str(x.weight_name), dim)
                labels = self.features.labels(axis, x.shape[dim])
                axes.append((axis, labels.view(-1, *[1] * (x.ndim - dim - 1)).expand(x.shape)))
            x.flow = _Flow(self, None, axes)
        flow: _Flow = x.flow
        if flow.labels is not None and self.features.is_whole(flow.labels):
            x.flow = flow = _Flow(self)
        return flow

    def _labels(self, x: torch.Tensor) -> torch.Tensor:
        labels = self._flow(x).labels
        return torch.zeros((), dtype=torch.int32).expand(x.shape) if labels is None else labels

    def _keep_whole(self, tensors: Iterable[torch.Tensor]) -> None:
        for x in tensors:
            self.features.keep_whole(self._labels(x))

    def _observe(self, op: _compat.OpOverload, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        """Give a call's outputs their labels, and join the features that it mixes."""
        name = op.overloadpacket.__name__.removesuffix("_")
        inputs, outputs = _compat.tensor_leaves((args, kwargs)), _compat.tensor_leaves(result)
        if (
            name == "embedding"
            or name.startswith("new_")
            or (outputs and not any(x.numel() for x in outputs))
            or (name == "mean" and self._in_torch_attention())
        ):
            return
        flows = [self._flow(x) for x in inputs]
        pointwise = torch.Tag.pointwise in op.tags or name in _POINTWISE
        if not all(isinstance(out, DataflowTensor) for out in outputs) or not outputs:
            self._keep_whole(inputs)
        elif name in _RESHAPES | _VIEWS | _COPIES or name.endswith("_like"):
            self._rearrange(name, op, flows[0], args, kwargs, outputs)
        elif name == "index" and flows[0].axes:
            self._pick_experts(flows[0], args[1], result)
        elif any(flow.labels is not None or (flow.axes and name in self._rules) for flow in flows):
            out = outputs[0]
            if out is inputs[0] and flows[0].labels is None:  # a write keeps its target's placements
                labels = None
            elif name in self._rules:
                labels = self._rules[name](out, *args)
            else:
                labels = (
                    self._joined(map(self._labels, inputs)) if pointwise else self._along_dims(op, args, out)
                )
            if labels is None:
                self._keep_whole(inputs)
            for other in outputs:
                if labels is not None and other.shape == out.shape:
                    other.flow = _Flow(self, labels.expand(out.shape))

    def _in_torch_attention(self) -> bool:
        """Whether torch's attention layer is running, whose mean over heads need not keep them whole."""
        return isinstance(self._model.get_submodule(self._running[-1]), nn.MultiheadAttention)

    def _rearrange(
        self, name: str, op: _compat.OpOverload, flow: _Flow, args: Any, kwargs: Any, outputs: list[Any]
    ) -> None:
        """Follow a view or a copy, by doing the same to the labels."""

        def moved(labels: torch.Tensor) -> list[Any]:
            if name in _VIEWS:
                return _compat.tensor_leaves(op(labels.view(labels.shape), *args[1:], **kwargs))
            if name not in _RESHAPES:
                return [labels if out.shape == labels.shape else None for out in outputs]
            try:
                return [labels.view(outputs[0].shape)]
            except RuntimeError:  # it merges a dim that varies with one that does not
                return [None if flow.axes else compact(labels.reshape(outputs[0].shape))]

        if flow.labels is not None:
            for out, labels in zip(outputs, moved(flow.labels), strict=True):
                out.flow = _Flow(self, labels)
        elif flow.axes and name != "repeat":
            each = [(axis, moved(labels)) for axis, labels in flow.axes]
            for k, out in enumerate(outputs):
                out.flow = _Flow(
                    self, None, [(axis, found[k]) for axis, found in each if found[k] is not None]
                )

    def _pick_experts(self, flow: _Flow, indices: Sequence[Any], out: DataflowTensor) -> None:
        if len(indices) == 1:
            kept = [
                (axis, labels[0].expand(out.shape)) for axis, labels in flow.axes if not varies(labels, 0)
            ]
            out.flow = _Flow(self, None, kept)

    def _joined(self, operands: Iterable[torch.Tensor]) -> torch.Tensor:
        def pair(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
            self.features.join(a, b)
            return torch.maximum(a, b)

        return reduce(pair, map(narrowed, operands))

    def _mixed(self, x: torch.Tensor, dims: Iterable[int]) -> torch.Tensor:
        return self.features.mix(self._labels(x), dims)

    def _along_dims(self, op: _compat.OpOverload, args: Any, out: torch.Tensor) -> Labels:
        """Follow a reduction, softmax, scan, pooling or padding, which mixes some dims only."""
        x, *others = _compat.tensor_leaves(args)
        if x is not args[0] or any(self._flow(other).labels is not None for other in others):
            return None
        declared = [argument.name for argument in _compat.schema(op).arguments]
        given = dict(zip(declared, args, strict=False))
        if {"dim", "dims"} & set(declared):
            dims = given.get("dim", given.get("dims"))
            dims = [dims] if isinstance(dims, int) else dims or range(x.ndim)
        elif x.ndim == out.ndim and ("pool" in str(op) or "upsample" in str(op)):
            dims = range(2, x.ndim)
        elif x.ndim == out.ndim and "pad" in str(op):
            dims = [dim for dim in range(x.ndim) if x.shape[dim] != out.shape[dim]]
        else:
            return None
        labels = self._mixed(x, dims)
        labels = labels if out.ndim == x.ndim else labels.squeeze(list(dims))
        fits = labels.ndim == out.ndim and all(
            a in (1, b) for a, b in zip(labels.shape, out.shape, strict=True)
        )
        return labels if fits else None

    def _apply_weight(
        self, x: torch.Tensor, x_dim: int, weight: torch.Tensor, takes: int, gives: int
    ) -> Labels:
        """Tie the features of `x` to the weight's dim `takes`, and return the labels of its dim `gives`."""
        found = {
            dim: (axis, narrowed(labels).flatten())
            for axis, labels in self._flow(weight).axes
            for dim in (takes, gives)
            if varies(labels, dim) and narrowed(labels).numel() == labels.shape[dim]
        }
        if len(found) < 2:
            return None
        (inner, wanted), (outer, given) = found[takes], found[gives]
        self.uses.setdefault(inner.weight, WeightUse(outer, inner, self._running[-1]))
        labels = self._mixed(x, [dim for dim in range(x.ndim) if dim != x_dim % x.ndim]).flatten()
        units = self.features.roots(labels.numpy())
        # Several query heads may read one KV head, which can be repeated.
        attended = self.attentions and units[0] == self.features.roots([self.attentions[-1].label])[0]
        if units.min() == 0 or (units.min() == units.max() and not attended):
            self.features.keep_whole(labels)
            self.features.whole.add(inner)
        else:
            self.features.join(wanted, labels)
        return given

    def _product(self, out: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> Labels:
        if self._flow(b).axes:
            return self._apply_weight(a, -1, b, -2, -1)
        if self._flow(a).axes:
            labels = self._apply_weight(b, -2, a, -1, -2)
            return None if labels is None else labels[:, None]
        if out.ndim == 2:
            return None
        labels = self._joined([self._mixed(a, [1, 2]), self._mixed(b, [1, 2])])
        self.attentions.append(Attention(int(labels.max()), b.shape[1], b.shape[2], tuple(a.shape)))
        return labels

    def _product_with_bias(
        self, out: torch.Tensor, bias: torch.Tensor, a: torch.Tensor, b: torch.Tensor
    ) -> Labels:
        labels = self._product(out, a, b)
        return None if labels is None else self._joined([labels, self._labels(bias)])

    def _grouped_product(
        self, out: torch.Tensor, tokens: torch.Tensor, experts: torch.Tensor, *_: object
    ) -> Labels:
        labels, block = self._apply_weight(tokens, -1, experts, -2, -1), _ALIGNMENT // out.element_size()
        if labels is None or len(labels) % block:
            return None
        self.features.mix(labels.view(-1, block), [1])
        return labels

    def _convolution(self, out: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, *rest: Any) -> Labels:
        transposed, groups = rest[4], rest[6]
        if groups > 1:
            return self._mixed(x, range(2, x.ndim)) if groups == x.shape[1] == out.shape[1] else None
        labels = self._apply_weight(x, 1, weight, int(not transposed), int(transposed))
        return None if labels is None else labels.view(-1, *[1] * (out.ndim - 2))

    def _attention(
        self, out: torch.Tensor, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: object
    ) -> Labels:
        heads = [self._mixed(x, [2, 3]).expand(-1, x.shape[1], 1, 1) for x in (q, k, v)]
        labels = self._joined(x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in heads)
        self.attentions.append(Attention(int(labels.max()), k.shape[3], v.shape[3], (*q.shape, k.shape[2])))
        return labels

    def _cat(self, out: torch.Tensor, parts: Sequence[torch.Tensor], dim: int = 0) -> Labels:
        return self._concatenated([self._labels(x) for x in parts if x.numel()], dim)

    def _stack(self, out: torch.Tensor, parts: Sequence[torch.Tensor], dim: int = 0) -> Labels:
        return self._concatenated([self._labels(x).unsqueeze(dim) for x in parts], dim)

    def _concatenated(self, parts: Sequence[torch.Tensor], dim: int) -> torch.Tensor:
        dim, small = dim % parts[0].ndim, [narrowed(x) for x in parts]
        if not any(varies(x, dim) for x in parts):  # as with text and image tokens, which need one cut
            return self._joined(small)
        corner = [slice(max(x.shape[k] for x in small) if k != dim else None) for k in range(parts[0].ndim)]
        return compact(torch.cat([x[tuple(corner)] for x in parts], dim))

    def _glu(self, out: torch.Tensor, x: torch.Tensor, dim: int = -1) -> Labels:
        return self._joined(self._labels(x).chunk(2, dim))

    def _index(self, out: torch.Tensor, x: torch.Tensor, indices: Sequence[Any]) -> Labels:
        if any(index is None or index.dtype == torch.bool for index in indices):
            return None
        return self._mixed(x, range(len(indices)))[(0,) * len(indices)]

    def _norm(self, out: torch.Tensor, x: torch.Tensor, shape: Sequence[int], *_: object) -> Labels:
        return self._mixed(x, range(-len(shape), 0))

    def _group_norm(self, out: torch.Tensor, x: torch.Tensor, *rest: Any) -> Labels:
        labels = self._mixed(x, [0, *range(2, x.ndim)])
        self.features.mix(labels.flatten().expand(x.shape[1]).reshape(rest[5], -1), [1])
        return labels
