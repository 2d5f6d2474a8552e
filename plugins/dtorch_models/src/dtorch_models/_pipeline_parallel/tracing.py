"""Listing the torch calls that a stack would make, on tensors that have no values."""

from __future__ import annotations

import sys
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from types import FrameType, MethodType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import nn

import dtorch_core as dt
from dtorch_core import extend
from dtorch_models import _compat
from dtorch_models._dry_run.fake import FakeTensor, call_key, meta_result
from dtorch_models._dry_run.libraries import is_library
from dtorch_models._pipeline_parallel.micro_batches import UnsplittableError

RESHAPES = frozenset({"view", "_unsafe_view", "reshape", "view_as", "reshape_as", "flatten", "unflatten"})
FILLS = frozenset(
    form.format(name) for name in ("empty", "zeros", "ones", "full") for form in ("{}", "new_{}", "{}_like")
)
COPIES = frozenset({"alias", "clone", "contiguous", "detach", "lift_fresh"})
DRAWS = "it draws random numbers, as dropout does, and would draw others"
_READS = "it reads values, so one row may decide what is done with another"
# transformers builds masks and routes tokens to experts across the whole batch, yet with each row to itself.
_TRUSTED = ("transformers.masking_utils", "transformers.integrations.moe")
_TRUSTED_CHECK = "warn_if_padding_and_no_attention_mask"
_MOST_COMPARED = 4096  # elements of a plain tensor that is known by its values


class _NoDecomposition(Exception):
    """No pack makes this call out of others, so it is listed as it is."""


class TracedTensor(FakeTensor):
    """A fake tensor whose values may not be read. Equal labels in two runs mean that equal calls made it.

    `owner` is whose memory it would be in: "argument", "cache", "model", or None if the run made it.
    """

    label: object
    owner: str | None
    used = False  # whether a call has read it

    @staticmethod
    def like(
        tensor: torch.Tensor, label: object, owner: str | None, device: torch.device | str | None = None
    ) -> TracedTensor:
        fake = TracedTensor.shaped_like(tensor, device or tensor.device)
        fake.label, fake.owner = label, owner
        return fake

    @classmethod
    def __torch_dispatch__(cls, op: _compat.OpOverload, *_: object, **__: object) -> NoReturn:  # type: ignore[override]
        raise UnsplittableError(f"it calls {op} in a way that a dry run cannot follow")

    def _read(self, *_: object, **__: object) -> NoReturn:
        raise UnsplittableError(_READS)

    def _hook(self, *_: object) -> NoReturn:
        raise UnsplittableError("a hook on a tensor's gradient would see only some rows")

    tolist = numpy = data_ptr = _read
    register_hook = retain_grad = _hook

    @property
    def requires_grad(self) -> bool:
        return torch.is_grad_enabled() and self.is_floating_point()

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        """There is no backward pass."""


class TracedCall(NamedTuple):
    """One torch call of a dry run. `outputs` are the tensors that it writes, or else returns."""

    op: _compat.OpOverload
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    inputs: Sequence[TracedTensor]
    outputs: Sequence[TracedTensor]

    @property
    def name(self) -> str:
        return str(self.op.overloadpacket.__name__)


def fake_copy(value: Any, memo: dict[int, Any]) -> Any:
    """Copy modules and their lists and dicts, with fake tensors and none of DTorch's own hooks.

    Unlike `copy_model` it shares all other objects, so it is cheap, and never copies a distributed tensor.
    """
    if id(value) in memo:
        return memo[id(value)]
    if isinstance(value, torch.Tensor):
        memo[id(value)] = fake = TracedTensor.like(value, ("model", id(value)), "model")
        for name, item in vars(value).items():  # the code may branch on an attribute of a weight
            if not hasattr(fake, name):
                setattr(fake, name, item)
    elif isinstance(value, nn.Module):
        memo[id(value)] = copy = object.__new__(type(value))
        vars(copy).update(fake_copy(dict(vars(value)), memo))
    elif type(value) in (dict, OrderedDict):
        copy = value.copy()
        for key, item in value.items():
            if is_own(item):
                del copy[key]
            else:
                copy[key] = fake_copy(item, memo)
        return copy
    elif type(value) in (list, tuple):
        return type(value)([fake_copy(item, memo) for item in value])
    elif isinstance(value, MethodType):
        return MethodType(value.__func__, fake_copy(value.__self__, memo))
    return memo.get(id(value), value)


def is_own(value: object) -> bool:
    """Whether a value is a hook or a `forward` of DTorch's, which only moves data."""
    value = value.func if isinstance(value, partial) else value
    return (
        callable(value)
        and not isinstance(value, nn.Module)
        and str(getattr(value, "__module__", "")).startswith("dtorch_")
    )


def _draws(op: _compat.OpOverload, named: Mapping[str, Any]) -> bool:
    """Whether a call with these named arguments draws random numbers."""
    if torch.Tag.nondeterministic_seeded not in op.tags or named.get("train", named.get("training")) is False:
        return False
    name = op.overloadpacket.__name__
    if "attention" in name or "dropout" in name or "dropout" in named:
        return any(named.get(rate) for rate in ("dropout_p", "dropout", "p"))
    return True


def _is_trusted() -> bool:
    """Whether the call comes from transformers' code that is known to keep rows apart."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        module, name = frame.f_globals.get("__name__"), frame.f_code.co_name
        if module in _TRUSTED or name == _TRUSTED_CHECK:
            return True
        if module == "torch.autograd.function" and not is_library(
            cls := frame.f_locals.get("cls", nn.Module)
        ):
            raise UnsplittableError(f"the backward of {cls.__name__} would see only some rows")
        frame = frame.f_back
    return False


class Tracer(extend.DispatchMode):
    """A mode that answers each torch call with fake tensors, and lists it in `steps`.

    `metas` caches inferred shapes, and runs may share it.
    """

    def __init__(self, metas: dict[Any, Any], mesh: dt.DeviceMesh) -> None:
        super().__init__()
        self.steps: list[TracedCall] = []
        self._metas, self._mesh = metas, mesh
        self._inside: set[object] = set()

    def __torch_dispatch__(
        self, op: _compat.OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, schema = kwargs or {}, _compat.schema(op)
        named = dict(zip([each.name for each in schema.arguments], args, strict=False)) | kwargs
        if _draws(op, named):
            raise UnsplittableError(DRAWS)
        if self._needs_decomposing(op, args, kwargs):
            with self:
                return _compat.run_composite(op, args, kwargs)
        trusted = _is_trusted()
        if torch.Tag.data_dependent_output in op.tags:
            if trusted:
                return False  # no shortcut applies, so the general mask is built
            raise UnsplittableError(_READS)
        if torch.Tag.inplace_view in op.tags and op.overloadpacket.__name__ != "detach_":
            raise UnsplittableError(f"it changes a tensor's shape in place, with {op}")
        aliased = [each for each in schema.arguments if each.alias_info and each.name in named]
        written = _compat.tensor_leaves([named[each.name] for each in aliased if each.alias_info.is_write])
        for owner in [self._traced(x).owner for x in written]:
            if owner in ("model", "argument"):
                changed = "its arguments" if owner == "argument" else "its buffers, such as statistics"
                raise UnsplittableError(f"it changes {changed}")
        args, kwargs = _compat.tree_map_only(torch.Tensor, self._traced, (args, kwargs))
        inputs, name = _compat.tensor_leaves((args, kwargs)), op.overloadpacket.__name__
        if inputs and not (trusted or aliased or name in COPIES) and "device" not in named:
            with suppress(_NoDecomposition):
                return self._by_fallback(op, args, kwargs)
        if written and len(schema.returns) <= 1:
            result = written[0] if schema.returns else None
        else:
            owner = next(
                (self._traced(x).owner for x in _compat.tensor_leaves([named[a.name] for a in aliased])), None
            )
            result = self._result(op, args, kwargs, inputs, None if name == "lift_fresh" else owner)
        for x in inputs:
            x.used = True
        outputs = _compat.tensor_leaves(result)
        if name in COPIES:  # they come and go with the strides, which depend on the batch size
            outputs[0].label = inputs[0].label
        elif trusted:
            for y in outputs:
                y.label = "trusted"
        else:
            self.steps.append(TracedCall(op, args, kwargs, inputs, written or outputs))
        return result

    def _needs_decomposing(self, op: _compat.OpOverload, args: Any, kwargs: Any) -> bool:
        """Whether a call is a composite that no operator serves whole, so only its parts have rules."""
        if op.overloadpacket.__name__ in RESHAPES | COPIES or not _compat.is_composite(op):
            return False
        key = "parts", op, call_key(args), call_key(kwargs)
        if key not in self._metas:
            cls = dt.OperatorFactory.default().for_torch(op)
            shown = _compat.tree_map_only(
                torch.Tensor, lambda x: dt.Operand.of(dt.TensorMeta.of(x), self._mesh), (args, kwargs)
            )
            self._metas[key] = cls is None or cls.from_torch(op, *shown) is None
        return bool(self._metas[key])

    def _by_fallback(self, op: _compat.OpOverload, args: Any, kwargs: Any) -> Any:
        """Trace the calls that a pack's fallback makes for an overload, as `stack` is made of `cat`."""
        factory, start = dt.OperatorFactory.default(), len(self.steps)
        function = None if factory.for_torch(op) or op in self._inside else factory.fallback(op)
        if function is None or isinstance(function, type):
            raise _NoDecomposition
        self._inside.add(op)
        try:
            with self:
                return function(*args, **kwargs)
        except Exception:  # it needs distributed tensors
            del self.steps[start:]
            raise _NoDecomposition from None
        finally:
            self._inside.remove(op)

    def _result(
        self,
        op: _compat.OpOverload,
        args: Any,
        kwargs: Any,
        inputs: Sequence[TracedTensor],
        owner: str | None,
    ) -> Any:
        key = op, call_key(args), call_key(kwargs)
        if key not in self._metas:
            try:
                self._metas[key] = meta_result(op, args, kwargs)
            except RuntimeError:
                gives_flag = [str(each.type) for each in _compat.schema(op).returns] == ["bool"]
                if gives_flag or torch.Tag.dynamic_output_shape in op.tags:
                    raise UnsplittableError(_READS) from None
                raise
        device = kwargs.get("device") or max(
            (x.device for x in inputs), key=lambda each: each.type != "cpu", default="cpu"
        )
        labels = ((len(self.steps), position) for position in range(sys.maxsize))
        return _compat.tree_map_only(
            torch.Tensor, lambda y: TracedTensor.like(y, next(labels), owner, device), self._metas[key]
        )

    def _traced(self, tensor: torch.Tensor) -> TracedTensor:
        """A fake for a tensor that the run found elsewhere, such as in a global or a literal."""
        if isinstance(tensor, TracedTensor):
            return tensor
        if type(tensor) is torch.Tensor and tensor.numel() <= _MOST_COMPARED and not tensor.is_meta:
            return TracedTensor.like(tensor, ("model", repr(tensor.tolist())), "model")
        self._metas[id(tensor)] = tensor  # so that its id is not used again
        return TracedTensor.like(tensor, ("model", id(tensor)), "model")
