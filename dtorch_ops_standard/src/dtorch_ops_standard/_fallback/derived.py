"""In-place and `out=` overloads, built from the functional ones so that they share their rules."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any

import torch

import dtorch_core as dt
from dtorch_ops_standard import _compat
from dtorch_ops_standard._common.base import as_input_errors, aten
from dtorch_ops_standard._common.shapes import looks_channels_last, wrap_dim
from dtorch_ops_standard._compat import OpOverload
from dtorch_ops_standard._elementwise import sampling
from dtorch_ops_standard._elementwise.pointwise import FILLS
from dtorch_ops_standard._reshaping import as_strided

# With no `dtype`, these compute in that of the tensor they write to.
_ACCUMULATES_IN_TARGET = frozenset(["sum", "nansum", "mean", "prod", "cumsum", "cumprod"])


def _is_out(argument: torch.Argument) -> bool:
    return bool(argument.kwarg_only and argument.alias_info and argument.alias_info.is_write)


def _functional(op: OpOverload, name: str) -> OpOverload | None:
    """The overload called `name` that takes the same arguments, less the `out` ones."""

    def signature(overload: OpOverload) -> list[tuple[str, str]]:
        return [(a.name, str(a.type)) for a in _compat.schema(overload).arguments if not _is_out(a)]

    packet = getattr(getattr(torch.ops, op.namespace), name, None)
    candidates = [getattr(packet, variant) for variant in packet.overloads()] if packet else []
    matching = (
        c
        for c in candidates
        if signature(c) == signature(op) and not any(map(_is_out, _compat.schema(c).arguments))
    )
    return next(matching, None)


def _map(function: Callable[[torch.Tensor], Any], value: object) -> Any:
    if isinstance(value, dict):
        return {name: _map(function, item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map(function, item) for item in value]
    return function(value) if isinstance(value, torch.Tensor) else value


def _tensors(value: object) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    _map(found.append, value)
    return found


def _constant(longest: int, value: int, x: torch.Tensor) -> torch.Tensor:
    return torch.full([min(length, longest) for length in x.shape], value, dtype=x.dtype, device="cpu")


def _check_dtypes(
    op: OpOverload, functional: OpOverload, args: Any, kwargs: Any, outs: Mapping[str, Any]
) -> bool:
    """Let torch's own kernel refuse targets of these dtypes. Returns whether it could be asked."""
    # Tiny tensors will do, unless an argument such as `k` needs the shapes. Indices need zeros, pivots ones.
    for longest, value in product((1, sys.maxsize), (1, 0)):
        plain_args, plain_kwargs = _map(partial(_constant, longest, value), (args, kwargs))
        try:
            functional(*plain_args, **plain_kwargs)
        except (RuntimeError, IndexError):
            continue
        with as_input_errors():
            op(
                *plain_args,
                **plain_kwargs,
                **_map(lambda x: torch.empty(0, dtype=x.dtype, device="cpu"), outs),
            )
        return True
    return False


def _results(
    op: OpOverload, functional: OpOverload, args: Any, kwargs: Any, outs: Mapping[str, Any]
) -> list[torch.Tensor]:
    """What the functional overload gives for the targets: `outs`, or if there are none the first argument."""
    targets, options = _tensors(outs or args[0]), dict(kwargs)
    if str(functional).split(".")[1] in _ACCUMULATES_IN_TARGET and options.get("dtype") is None:
        options["dtype"] = targets[0].dtype
    results = _tensors(functional(*args, **options))
    if len(results) != len(targets):
        raise dt.InputError(f"{op} gives {len(results)} tensors, but got {len(targets)} to write them to")
    casts = [
        (y.dtype, target.dtype) for y, target in zip(results, targets, strict=True) if y.dtype != target.dtype
    ]
    implied = options.get("dtype") != kwargs.get("dtype") and options["dtype"] != args[0].dtype
    if (casts or implied) and not _check_dtypes(op, functional, args, kwargs, outs):
        for made, wanted in casts:
            if not torch.can_cast(made, wanted):
                raise dt.InputError(f"result type {made} can't be cast to the desired output type {wanted}")
    return results


def _in_place(op: OpOverload, functional: OpOverload, /, *args: Any, **kwargs: Any) -> torch.Tensor:
    target: torch.Tensor = args[0]
    (result,) = _results(op, functional, args, kwargs, {})
    if result.shape != target.shape:
        raise dt.InputError(
            f"output with shape {list(target.shape)} doesn't match the result's {list(result.shape)}"
        )
    return target.copy_(result)


def _in_place_view(
    functional: OpOverload, target: torch.Tensor, /, *args: Any, **kwargs: Any
) -> torch.Tensor:
    target.data = functional(target, *args, **kwargs)
    return target


def _store(op: OpOverload, outs: Mapping[str, Any], results: Sequence[torch.Tensor]) -> Any:
    for target, result in zip(_tensors(outs), results, strict=True):
        if target.shape != result.shape:
            target.resize_as_(result, memory_format=torch.preserve_format)
        target.copy_(result)
    returned = tuple(outs.values())[: len(_compat.schema(op).returns)]
    return returned if len(returned) > 1 else next(iter(returned), None)


def _into(
    op: OpOverload, functional: OpOverload | None, names: list[str], /, *args: Any, **kwargs: Any
) -> Any:
    outs = {name: kwargs.pop(name) for name in names}
    if functional is None or not any(isinstance(x, dt.Tensor) for x in _tensors((args, kwargs))):
        stand_ins = _map(_plain_like, outs)
        op(*args, **kwargs, **stand_ins)
        return _store(op, outs, _tensors(stand_ins))
    results = _results(op, functional, args, kwargs, outs)
    for target, result in zip(_tensors(outs), results, strict=True):
        if target.numel() and target.shape != result.shape:
            warnings.warn(
                f"An output with one or more elements was resized since it had shape {list(target.shape)}, "
                f"which does not match the required output shape {list(result.shape)}.",
                stacklevel=1,
            )
    return _store(op, outs, results)


def _plain_like(x: torch.Tensor) -> torch.Tensor:
    """A plain tensor to stand in for `x`. It keeps the strides, which order a random kernel's draws."""
    if not isinstance(x, dt.Tensor):
        return x
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)


def _fill_expanded(op: OpOverload, target: torch.Tensor, /, *args: Any) -> torch.Tensor:
    """Fill an expanded tensor, by writing only the first of the elements that share memory."""
    once = target
    for dim, step in enumerate(target.stride()):
        once = once if step else once.narrow(dim, 0, 1)
    op(once, *args)
    return target


def _stack(tensors: list[torch.Tensor], dim: int = 0) -> Any:
    if len({tensor.shape for tensor in tensors}) > 1:
        raise dt.InputError(
            f"stack expects each tensor to be equal size, but got {[list(t.shape) for t in tensors]}"
        )
    first = tensors[0]
    dim = wrap_dim(dim, first.ndim + 1)
    # The strides are torch's, which joins along an existing dim where it can, and then splits that.
    if dim < first.ndim and all(map(looks_channels_last, map(dt.TensorMeta.of, tensors))):
        return torch.cat(tensors, dim).unflatten(dim, (len(tensors), first.shape[dim]))
    result = torch.cat([tensor.unsqueeze(dim) for tensor in tensors], dim)
    return result.contiguous() if dim < first.ndim else result


_DERIVED: dict[OpOverload, Callable[..., Any]] = {
    aten.stack.default: _stack,
    aten.addmv.default: lambda x, mat, vec, **scales: torch.addmv(x.expand(len(mat)), mat, vec, **scales),
    aten.is_same_size.default: lambda a, b: a.shape == b.shape,
    aten.equal.default: lambda a, b: a.shape == b.shape and bool((a == b).all()),
    aten.lift_fresh.default: lambda x: x,
    **{op: partial(_fill_expanded, op) for op in FILLS},
    **sampling.DERIVED,
    **as_strided.DERIVED,
}


def derive(op: OpOverload) -> Callable[..., Any] | None:
    """A function that serves `op` through other overloads, or None."""
    if op in _DERIVED:
        return _DERIVED[op]
    name, arguments = str(op).split(".")[1], _compat.schema(op).arguments
    random = torch.Tag.nondeterministic_seeded in op.tags
    if outs := [argument.name for argument in arguments if _is_out(argument)]:
        functional = _functional(op, name)
        if any(a.alias_info and a.alias_info.is_write and not _is_out(a) for a in arguments):
            return functional and partial(_into, op, functional, outs)  # stand-ins would not take that write
        return partial(_into, op, None if random else functional, outs)
    functional = _functional(op, name[:-1]) if name.endswith("_") and not random else None
    if functional and torch.Tag.inplace_view in op.tags and _compat.schema(functional).returns[0].alias_info:
        return partial(_in_place_view, functional)
    if (
        functional
        and dt.OperatorFactory.default().for_torch(functional)
        and str(arguments[0].type) == "Tensor"
    ):
        return partial(_in_place, op, functional)
    return None
