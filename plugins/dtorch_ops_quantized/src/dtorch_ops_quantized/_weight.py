"""What a quantized layer has as its `weight`, so that its own code runs unchanged."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional

import dtorch_core as dt
from dtorch_ops_quantized import _compat
from dtorch_ops_quantized._formats import codes_per_byte
from dtorch_ops_quantized._operators import dequantize, embedding, linear

_CODES, _SCALES = "weight_codes", "weight_scales"
_VIEWS = ("T", "mT", "H", "mH", "real")  # the only attributes that have values
_WITHOUT_VALUES = {
    "__len__",
    "dim",
    "element_size",
    "is_contiguous",
    "is_floating_point",
    "is_inference",
    "numel",
    "size",
    "storage_offset",
    "stride",
}


def _written() -> dt.InputError:
    return dt.InputError(
        "a quantized weight cannot be changed. To edit one, or to merge an adapter into it, "
        "load the model without quantization"
    )


class _Frozen(torch.autograd.Function):
    """Runs `call`, which reads a weight. If that is a product, its input and bias get gradients."""

    @staticmethod
    def forward(ctx: Any, call: Callable[[], torch.Tensor], *tensors: Any) -> torch.Tensor:
        ctx.save_for_backward(*tensors[:2])
        return call()

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (grad,), (_, _, to_scales, to_input, to_bias) = grads, ctx.needs_input_grad
        if to_scales:
            raise dt.InputError(
                "a quantized weight cannot be trained. Train an adapter such as LoRA on top of it, freeze it "
                "with requires_grad_(False), or load the model without quantization"
            )
        of_input = grad @ dequantize(*ctx.saved_tensors).to(grad.dtype) if to_input else None
        return None, None, None, of_input, grad.sum_to_size(grad.shape[-1]) if to_bias else None


class _ReadOnly(torch.Tensor):
    """A quantized weight or a view of one. A call on it gets a copy in floats, and must not write to that."""

    _floats: torch.Tensor

    def dequantize(self) -> torch.Tensor:
        """A copy in floats."""
        return self._floats.clone()

    @property
    def data(self) -> torch.Tensor:
        return self

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        raise _written()

    def detach(self) -> torch.Tensor:
        return _read_only(self.dequantize().detach())

    def __repr__(self) -> str:  # type: ignore[override]
        return f"QuantizedWeight({list(self.shape)}, {self.dtype})"

    @classmethod
    def __torch_function__(cls, func: Any, types: Sequence[type], args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _WITHOUT_VALUES or (name == "__get__" and func.__self__.__name__ not in _VIEWS):
            return _compat.call_as_tensor(func, args, kwargs or {})
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Sequence[type], args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        copies: list[torch.Tensor] = []

        def copied(weight: _ReadOnly) -> torch.Tensor:
            grad = torch.is_grad_enabled()
            with torch.inference_mode(False), torch.set_grad_enabled(grad):  # so that writes are counted
                copies.append(weight.dequantize())
            return copies[-1]

        def guarded(result: torch.Tensor) -> torch.Tensor:
            return _read_only(result) if any(_compat.shares_memory(result, x) for x in copies) else result

        dt.note_fallback(getattr(func, "__name__", str(func)), "it takes a float copy of a quantized weight")
        args, kwargs = _compat.tree_map_only(_ReadOnly, copied, (args, kwargs or {}))
        counts = list(map(_compat.write_count, copies))
        result = func(*args, **kwargs)
        if counts != list(map(_compat.write_count, copies)):
            raise _written()
        return _compat.tree_map_only(torch.Tensor, guarded, result)


def _read_only(values: torch.Tensor) -> _ReadOnly:
    view: _ReadOnly = _compat.make_wrapper(_ReadOnly, values.shape, dtype=values.dtype, device=values.device)
    view._floats = values
    return view


class QuantizedWeight(_ReadOnly):
    """Stands for the float weight of the layer that has these parameters, whatever later replaces them."""

    _parameters: dict[str, Any]
    _transposed: bool
    _exact: bool

    def __new__(cls, parameters: dict[str, Any], transposed: bool, exact: bool) -> QuantizedWeight:
        codes, scales = parameters[_CODES], parameters[_SCALES]
        shape = len(codes), codes.shape[1] * codes_per_byte(codes.dtype)
        weight: QuantizedWeight = _compat.make_wrapper(
            cls, shape[::-1] if transposed else shape, dtype=scales.dtype, device=scales.device
        )
        weight._parameters, weight._transposed, weight._exact = parameters, transposed, exact
        return weight

    def __reduce_ex__(self, protocol: Any) -> Any:
        return QuantizedWeight, (self._parameters, self._transposed, self._exact)

    def __deepcopy__(self, memo: dict[int, Any]) -> QuantizedWeight:
        return QuantizedWeight(copy.deepcopy(self._parameters, memo), self._transposed, self._exact)

    @property
    def _scales(self) -> torch.Tensor:
        scales: torch.Tensor = self._parameters[_SCALES]
        return scales

    dtype = property(lambda self: self._scales.dtype)
    device = property(lambda self: self._scales.device)
    requires_grad = property(
        lambda self: self._scales.requires_grad, lambda self, value: self.requires_grad_(value)
    )

    def requires_grad_(self, requires_grad: bool = True) -> QuantizedWeight:
        self._scales.requires_grad_(requires_grad)
        return self

    def t(self) -> QuantizedWeight:
        return QuantizedWeight(self._parameters, not self._transposed, self._exact)

    T = property(t)

    def _read(self, op: Any, before: Sequence[Any] = (), after: Sequence[Any] = ()) -> torch.Tensor:
        """Call `op` with the codes and scales between its other arguments."""
        codes, scales = self._parameters[_CODES], self._scales
        x, bias = (before[0], after[0]) if op is linear else (None, None)
        result: torch.Tensor
        if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (scales, x, bias)):
            call = partial(op, *before, codes, scales, *after)
            result = _Frozen.apply(call, codes, scales, x, bias)  # type: ignore[no-untyped-call]
        else:
            result = op(*before, codes, scales, *after)
        return result

    def dequantize(self) -> torch.Tensor:
        """A copy in floats."""
        values = self._read(dequantize)
        return values.t() if self._transposed else values

    @classmethod
    def __torch_function__(cls, func: Any, types: Sequence[type], args: Any = (), kwargs: Any = None) -> Any:
        direct = _DIRECT.get(func)
        result = direct(*args, **kwargs or {}) if direct else None
        return super().__torch_function__(func, types, args, kwargs) if result is None else result


def _product(x: Any, weight: Any, bias: Any, transposed: bool) -> torch.Tensor | None:
    if not isinstance(weight, QuantizedWeight) or weight._transposed != transposed:
        return None
    if isinstance(x, _ReadOnly) or (bias is not None and bias.shape != weight._scales.shape[:1]):
        return None
    if torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64:
        x = x.to(torch.get_autocast_dtype(x.device.type))
    return weight._read(linear, [x], [bias, weight._exact])


def _linear(input: Any, weight: Any, bias: Any = None) -> torch.Tensor | None:
    return _product(input, weight, bias, False)


def _addmm(input: Any, mat1: Any, mat2: Any, **options: Any) -> torch.Tensor | None:
    return None if options else _product(mat1, mat2, input, True)


def _matmul(input: Any, other: Any, **options: Any) -> torch.Tensor | None:
    return None if options else _product(input, other, None, True)


def _embedding(input: Any, weight: Any, max_norm: float | None = None, **options: Any) -> torch.Tensor | None:
    return None if max_norm is not None or weight._transposed else weight._read(embedding, [input])


# The calls that need no float copy. Each gives None for arguments that it does not take.
_DIRECT: dict[Any, Callable[..., torch.Tensor | None]] = {
    functional.linear: _linear,
    functional.embedding: _embedding,
    torch.addmm: _addmm,
    torch.matmul: _matmul,
    torch.Tensor.matmul: _matmul,
}


def set_weight(
    layer: nn.Module,
    codes: torch.Tensor,
    scales: torch.Tensor,
    *,
    transposed: bool = False,
    exact: bool = False,
) -> None:
    """Replace a layer's parameter `weight` by the parameters `weight_scales` and `weight_codes`.

    `layer.weight` is then a read-only stand-in with the old shape and the dtype of the scales. `linear`,
    `embedding`, `addmm` and `matmul` read the codes in place. Other calls get a float copy, as traces show.

    Args:
        layer: A module with a matrix `weight`.
        codes: A parameter with codes, as `quantize` gives them.
        scales: One with their scales. While it requires a gradient, `backward` raises InputError.
        transposed: The layer's weight is `[K, N]`, as that of transformers' Conv1D is.
        exact: Products are as precise as in float32. Otherwise a CPU rounds their inputs to 16 bits.
    """
    del layer.weight
    parameters = _compat.parameter_table(layer)
    parameters.update({_SCALES: scales, _CODES: codes})  # code takes a model's dtype from its first one
    vars(layer)["weight"] = QuantizedWeight(parameters, transposed, exact)
