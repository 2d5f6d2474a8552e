"""The composites that are fused, as models spell them. The first pattern that matches wins."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

import dtorch_core as dt
from dtorch_ops_fused._rewrites.terms import Call, Either, Input, Number, Pattern, Term

_Bound = int | Callable[[int | None, dt.Operator], bool]  # the end of a slice, or a test of it


def _anything(value: object, call: dt.Operator) -> bool:
    return True


def _last(dim: int, call: dt.Operator) -> bool:
    return dim in (-1, call.inputs[0].ndim - 1)


def _only_last(dims: Sequence[int] | None, call: dt.Operator) -> bool:
    return dims is not None and len(dims) == 1 and _last(dims[0], call)


def _one_dim(shape: Sequence[int], call: dt.Operator) -> bool:
    return len(shape) == 1


def _start(index: int | None, call: dt.Operator) -> bool:
    return not index


def _middle(index: int | None, call: dt.Operator) -> bool:
    return bool(index == call.inputs[0].shape[-1] / 2)


def _end(index: int | None, call: dt.Operator) -> bool:
    return bool(index is None or index >= call.inputs[0].shape[-1])


def _mul(a: Term, b: Term) -> Term:
    return Either(Call("mul.Tensor", {"self": a, "other": b}), Call("mul.Tensor", {"self": b, "other": a}))


def _add(a: Term, b: Term) -> Term:
    return Either(Call("add.Tensor", {"self": a, "other": b}), Call("add.Tensor", {"self": b, "other": a}))


def _maybe_cast(term: Term, widens: bool) -> Term:
    def fits(dtype: torch.dtype | None, call: dt.Operator) -> bool:
        half, single = (call.inputs[0].dtype, dtype) if widens else (dtype, call.inputs[0].dtype)
        return half in (torch.float16, torch.bfloat16) and single == torch.float32

    rest = dict.fromkeys(["layout", "device", "non_blocking"], _anything)
    return Either(Call("_to_copy", {"self": term, "dtype": fits, **rest}), term)


def _widened(term: Term) -> Term:
    return _maybe_cast(term, widens=True)


def _narrowed(term: Term) -> Term:
    return _maybe_cast(term, widens=False)


def _rms_norm() -> Pattern:
    x, weight, eps = Input("x"), Input("weight"), Number("eps")
    wide = _widened(x)
    square = Either(Call("pow.Tensor_Scalar", {"self": wide, "exponent": 2}), _mul(wide, wide))
    mean = Call("mean.dim", {"self": square, "dim": _only_last, "keepdim": True})
    unit = _narrowed(_mul(wide, Call("rsqrt", {"self": Call("add.Tensor", {"self": mean, "other": eps})})))
    whole = {"input": x, "normalized_shape": _one_dim, "weight": Either(weight, None), "eps": eps}
    root = Either(_narrowed(_mul(_widened(weight), unit)), unit, Call("rms_norm", whole))
    return Pattern("rms_norm", root, ("mean.dim", "rms_norm"), "rms_norm", ("x", "weight"), ("eps",))


_HEADS = Input("x", lambda x: x.ndim >= 3 and x.shape[-1] % 2 == 0)


def _cut(start: _Bound, end: _Bound, step: int = 1) -> Call:
    return Call("slice.Tensor", {"self": _HEADS, "dim": _last, "start": start, "end": end, "step": step})


def _unbound(dim: int) -> list[Call]:
    """The last dim as two, of which `dim` has length 2, taken apart along that."""

    def unflattens(size: Sequence[int], call: dt.Operator) -> bool:
        before, after = call.inputs[0].shape, call.outputs[0].shape
        return bool(len(after) == len(before) + 1 > 1 and after[:-2] == before[:-1] and after[dim] == 2)

    def is_dim(given: int, call: dt.Operator) -> bool:
        return given in (dim, call.inputs[0].ndim + dim)

    arguments = {"self": Call("view", {"self": _HEADS, "size": unflattens}), "dim": is_dim}
    return [Call("unbind.int", arguments, output) for output in (0, 1)]


def _joined(a: Term, b: Term) -> Call:
    return Call("cat", {"tensors": [a, b], "dim": _last})


def _turned_halves() -> Term:
    chunks = [Call("split.Tensor", {"self": _HEADS, "split_size": _middle, "dim": _last}, k) for k in (0, 1)]
    a, b = map(Either, (_cut(_start, _middle), _cut(_middle, _end)), chunks, _unbound(-2))
    return _joined(Call("neg", {"self": b}), a)


def _turned_pairs() -> Term:
    def appends(dim: int, call: dt.Operator) -> bool:
        return dim in (-1, call.inputs[0].ndim)

    def flattens(size: Sequence[int], call: dt.Operator) -> bool:
        before = call.inputs[0].shape
        return bool(len(before) > 3 and call.outputs[0].shape == (*before[:-2], 2 * before[-2]))

    a, b = map(Either, _unbound(-1), (_cut(_start, _end, 2), _cut(1, _end, 2)))
    columns = [Call("unsqueeze", {"self": each, "dim": appends}) for each in (Call("neg", {"self": b}), a)]
    return Call("view", {"self": _joined(*columns), "size": flattens})


def _rotary(formula: str, turned: Term) -> Pattern:
    root = _narrowed(_add(_mul(_widened(_HEADS), Input("cos")), _mul(_widened(turned), Input("sin"))))
    return Pattern("apply_rotary_emb", root, ("neg",), formula, ("x", "cos", "sin"))


def _layer_norm_mul_add() -> Pattern:
    # `gain` is the small `1 + scale`. It stays outside, since a redistribution often follows it.
    arguments = {"input": _widened(Input("x")), "normalized_shape": _one_dim, "eps": Number("eps")}
    arguments |= {name: Either(Input(name), None) for name in ("weight", "bias")}
    norm = Either(
        Call("layer_norm", arguments | {"cudnn_enable": _anything}), Call("native_layer_norm", arguments)
    )
    root = _narrowed(_add(_mul(_narrowed(norm), Input("gain")), Input("shift")))
    inputs, dominant = ("x", "gain", "shift", "weight", "bias"), ("layer_norm", "native_layer_norm")
    return Pattern("layer_norm_mul_add", root, dominant, "layer_norm_mul_add", inputs, ("eps",))


_SILU = Call("silu", {"self": Input("x")}, outlasts_kernel=True)

# The chunks are views of the product, which cost nothing, so they stay outside.
_PRODUCT = Either(
    Call("linear", {"input": _SILU, "weight": Input("weight"), "bias": Either(Input("bias"), None)}),
    Call("addmm", {"self": Input("bias"), "mat1": _SILU, "mat2": Input("weight")}),
)

PATTERNS = (
    _rms_norm(),
    _rotary("rotary_halves", _turned_halves()),
    _rotary("rotary_pairs", _turned_pairs()),
    _layer_norm_mul_add(),
    Pattern("silu_mul", _mul(_SILU, Input("up")), ("silu",), "silu_mul", ("x", "up")),
    Pattern("silu_linear_chunk", _PRODUCT, ("linear", "addmm")),
)
