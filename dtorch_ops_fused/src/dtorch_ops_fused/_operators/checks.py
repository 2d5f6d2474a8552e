"""What each operator takes. The checks read only `shape` and `dtype`, so they serve tensors and operands."""

from __future__ import annotations

import math

import torch

import dtorch_core as dt

_Input = torch.Tensor | dt.Operand
FLOATS = frozenset([torch.float16, torch.bfloat16, torch.float32, torch.float64])


def _expect(
    call: str,
    name: str,
    x: _Input | None,
    shape: tuple[int, ...],
    form: str,
    dtype: torch.dtype | None = None,
) -> None:
    if x is not None and (x.shape != shape or x.dtype not in FLOATS or (dtype and x.dtype != dtype)):
        raise dt.InputError(
            f"{call} needs {name} to be {dtype or 'floats'} of shape {form} = {list(shape)}, not {_show(x)}"
        )


def _expect_eps(call: str, eps: object) -> None:
    if not isinstance(eps, (float, int)) or not 0 <= eps < math.inf:
        raise dt.InputError(f"{call} needs eps to be a finite number from 0 up, not {eps!r}")


def _refuse(call: str, x: _Input, form: str) -> dt.InputError:
    return dt.InputError(f"{call} needs its first argument to be floats of shape {form}, not {_show(x)}")


def _show(x: _Input | None) -> str:
    return "None" if x is None else f"{x.dtype} {list(x.shape)}"


def rotary(x: _Input, cos: _Input, sin: _Input | None) -> None:
    shape = x.shape
    if len(shape) != 4 or shape[3] % 2 or x.dtype not in FLOATS:
        raise _refuse("apply_rotary_emb", x, "[B, H, S, D] with an even D")
    if sin is not None:
        _expect("apply_rotary_emb", "cos", cos, shape[2:], "[S, D]")
        _expect("apply_rotary_emb", "sin", sin, shape[2:], "[S, D]")
    elif cos.dtype not in (torch.complex64, torch.complex128) or cos.shape != (shape[2], shape[3] // 2):
        raise dt.InputError(
            "apply_rotary_emb needs cos and sin, or else complex frequencies of shape [S, D / 2] = "
            f"{[shape[2], shape[3] // 2]}, not {_show(cos)} alone"
        )


def rms_norm(x: _Input, weight: _Input | None, eps: object) -> None:
    _expect_eps("rms_norm", eps)
    if not x.shape or x.dtype not in FLOATS:
        raise _refuse("rms_norm", x, "[..., C]")
    _expect("rms_norm", "weight", weight, (x.shape[-1],), "[C]")


def layer_norm_mul_add(
    x: _Input, scale: _Input, shift: _Input, weight: _Input | None, bias: _Input | None, eps: object
) -> None:
    _expect_eps("layer_norm_mul_add", eps)
    if len(x.shape) != 3 or x.dtype not in FLOATS:
        raise _refuse("layer_norm_mul_add", x, "[B, S, C]")
    batch, _, channels = x.shape
    _expect("layer_norm_mul_add", "scale", scale, (batch, channels), "[B, C]")
    _expect("layer_norm_mul_add", "shift", shift, (batch, channels), "[B, C]")
    if weight is not None or bias is not None:
        _expect("layer_norm_mul_add", "weight", weight, (channels,), "[C]")
        _expect("layer_norm_mul_add", "bias", bias, (channels,), "[C]")


def silu_mul(a: _Input, b: _Input) -> None:
    if a.dtype not in FLOATS:
        raise _refuse("silu_mul", a, "[...]")
    _expect("silu_mul", "b", b, a.shape, "a.shape", a.dtype)


def silu_linear_chunk(x: _Input, weight: _Input, bias: _Input | None, chunks: object) -> None:
    if type(chunks) is not int or chunks < 1:
        raise dt.InputError(f"silu_linear_chunk needs chunks to be an int from 1 up, not {chunks!r}")
    if not x.shape or x.dtype not in FLOATS:
        raise _refuse("silu_linear_chunk", x, "[..., C]")
    rows = weight.shape[0] if weight.shape else 1
    _expect("silu_linear_chunk", "weight", weight, (rows, x.shape[-1]), "[N, C]", x.dtype)
    _expect("silu_linear_chunk", "bias", bias, (rows,), "[N]", x.dtype)
