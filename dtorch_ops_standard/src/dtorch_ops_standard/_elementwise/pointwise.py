"""Operators that work element by element on broadcast inputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch

import dtorch_core as dt
from dtorch_ops_standard import _compat
from dtorch_ops_standard._common.base import (
    Example,
    MaybeInPlace,
    Shards,
    Slot,
    TorchOperator,
    aten,
    overloads,
)
from dtorch_ops_standard._common.shapes import (
    along,
    broadcast_shapes,
    formatted_meta,
    is_safe_factor,
    partials,
    pointwise_meta,
)
from dtorch_ops_standard._compat import OpOverload

# To add a pointwise operator, add its name here. That covers its overloads and its in-place form.
_MATHS = """
    abs acos acosh add addcdiv addcmul angle asin asinh atan atan2 atanh ceil clamp clamp_max clamp_min
    conj_physical copysign cos cosh deg2rad digamma div erf erfc erfinv exp exp2 expm1 floor floor_divide fmax
    fmin fmod frac heaviside hypot i0 igamma igammac lerp lgamma log log10 log1p log2 logaddexp logaddexp2
    logit maximum minimum mul nan_to_num neg nextafter pow rad2deg reciprocal remainder round rsqrt rsub sgn
    sign signbit sin sinc sinh sqrt sub tan tanh trunc xlogy
    _conj_physical complex ldexp mvlgamma polar polygamma
"""
_SPECIAL = """
    airy_ai bessel_j0 bessel_j1 bessel_y0 bessel_y1 chebyshev_polynomial_t chebyshev_polynomial_u
    chebyshev_polynomial_v chebyshev_polynomial_w entr erfcx hermite_polynomial_h hermite_polynomial_he i0e i1
    i1e laguerre_polynomial_l legendre_polynomial_p log_ndtr modified_bessel_i0 modified_bessel_i1
    modified_bessel_k0 modified_bessel_k1 ndtri scaled_modified_bessel_k0 scaled_modified_bessel_k1
    shifted_chebyshev_polynomial_t shifted_chebyshev_polynomial_u shifted_chebyshev_polynomial_v
    shifted_chebyshev_polynomial_w spherical_bessel_j0 xlog1py zeta
"""
_ACTIVATIONS = """
    celu elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu mish relu sigmoid silu softplus
    softshrink threshold
"""
# Each has a `_backward` that is linear in its first argument, the gradient.
_WITH_BACKWARD = """
    elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu logit mish native_dropout sigmoid silu
    softplus softshrink tanh threshold
"""
_PREDICATES = """
    eq ge gt le lt ne isinf isnan isneginf isposinf logical_and logical_not logical_or logical_xor
"""
_BITS = """
    bitwise_and bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor gcd lcm
    __lshift__ __rshift__ __ilshift__ __irshift__
"""
_SELECTIONS = "where masked_fill copy fill zero"

# The only writes that torch allows to an expanded tensor. They are derived from a write to a part of it.
FILLS = overloads("fill_.Scalar fill_.Tensor zero_")

# Their Python bindings take the overloads' own arguments, and cost a third less.
_PYTHON_BINDINGS = frozenset(["add", "sub", "mul", "div", "neg", "pow", "rsqrt", "tanh", "cos", "sin"])


def _members() -> list[OpOverload]:
    names = f"{_MATHS} {_ACTIVATIONS} {_PREDICATES} {_BITS} {_SELECTIONS}".split()
    names += [f"special_{name}" for name in _SPECIAL.split()]
    packets = [getattr(aten, name + suffix, None) for name in names for suffix in ("", "_")]
    found = [
        getattr(packet, variant)
        for packet in packets
        if packet
        for variant in packet.overloads()
        if "out" not in variant
    ]
    found += overloads(" ".join(f"{name}_backward" for name in _WITH_BACKWARD.split()))
    return [
        op
        for op in found
        if (_compat.has_own_kernel(op) or op.__name__.endswith("_backward.default"))
        and not any(argument.is_out for argument in _compat.schema(op).arguments)
        and op is not aten.copy.default
    ]


class Pointwise(MaybeInPlace):
    """All pointwise overloads with one output. Any sharding works, and linear ones keep a Partial."""

    op_type = "standard::pointwise"
    torch_ops = _members()

    @classmethod
    def takes(cls, op: OpOverload, arguments: Mapping[str, Any]) -> bool:
        if op in FILLS and isinstance(arguments["self"], dt.Operand) and arguments["self"].meta.overlaps:
            return False
        # Whether this one broadcasts depends on the library that torch was built with.
        return (
            op is not aten.gelu_backward.default or arguments["self"].shape == arguments["grad_output"].shape
        )

    @cached_property
    def _dtype(self) -> torch.dtype:
        dtype: torch.dtype = self.probe([[1] * min(x.ndim, 1) for x in self.inputs]).dtype
        return dtype

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        first, shape = self.inputs[0], broadcast_shapes(x.shape for x in self.inputs)
        if self.mutates and shape != first.shape:
            raise dt.InputError(
                f"output with shape {list(first.shape)} doesn't match the broadcast shape {list(shape)}"
            )
        dtype = self._dtype
        self._cast = self._implied_dtype()
        if self.mutates:
            return [first.meta]
        if self.op_name == "masked_fill":
            return [dt.TensorMeta.contiguous(shape, dtype)]
        return [pointwise_meta(shape, dtype, self.inputs[::-1] if self.op_name == "rsub" else self.inputs)]

    def _implied_dtype(self) -> torch.dtype | None:
        """The dtype that integers are computed in, if it comes from a default that may change before then."""
        if self.mutates or any(x.dtype.is_floating_point or x.dtype.is_complex for x in self.inputs):
            return None
        if self._dtype.is_floating_point or self._dtype.is_complex:
            return self._dtype
        compares = self.op_name in _PREDICATES.split() and isinstance(self.options.get("other"), float)
        return torch.get_default_dtype() if compares else None

    def placement_signature(self) -> dt.PlacementSignature:
        rules, shape = dt.PlacementSignature.builder(), self.output_metas[0].shape
        for dim in range(-len(shape), 0):
            rules.add([along(x, dim, shape[dim]) for x in self.inputs], [dt.Shard(dim)], any_split=True)
        for partial, carriers in self._pending():
            if all(self.inputs[index].dtype == self._dtype for index in carriers):
                inputs = [partial if k in carriers else dt.Replicate() for k in range(len(self.inputs))]
                rules.add(inputs, [partial], safe=self._is_safe())
        return rules.finish()

    def _pending(self) -> Iterator[tuple[dt.Partial, Sequence[int]]]:
        """Each reduction that commutes with this call, and the inputs that must all carry it."""
        name, count, total = self.op_name.removesuffix("_"), len(self.inputs), dt.Partial()
        if (name == "copy" and count == 2) or name == "zero":
            yield from ((partial, range(count)) for partial in partials(self._dtype))
        elif name in ("maximum", "minimum"):
            yield dt.Partial(name[:3]), (0, 1)
        elif self._dtype == torch.bool:
            return
        elif name == "neg" or (name in ("add", "sub", "rsub") and count == 2):
            yield total, range(count)
        elif name == "mul":
            yield from ((total, (index,)) for index in range(1 if self.mutates else count))
        elif name == "div" and self.options.get("rounding_mode") is None and self.options["self"] == Slot(0):
            yield total, (0,)
        elif name == "where":
            yield total, (1, 2)
        elif name.endswith("_backward") or (name == "masked_fill" and self.options["value"] == 0):
            yield total, (0,)

    def _is_safe(self) -> bool | None:
        """Whether the call may scale the parts of a pending sum. None lets the core judge by its tensors."""
        if self.op_name in ("threshold_backward", "hardtanh_backward"):  # these only select
            return True
        names = ("other", "alpha", "scale", "self")
        numbers = [x for name in names if isinstance(x := self.options.get(name), int | float | complex)]
        if self.op_name.removesuffix("_") == "div":
            numbers = [x and 1 / x for x in numbers]
        return None if all(is_safe_factor(x, self._dtype) for x in numbers) else False

    def function(self) -> Callable[..., Any]:
        bound = self.op_name in _PYTHON_BINDINGS and len(self.param.args) <= 2
        function: Callable[..., Any] = getattr(torch, self.op_name) if bound else super().function()
        return function

    def compute(self, inputs: Shards, shard: dt.ShardInfo) -> Shards:
        if self._cast is not None:
            inputs = [x.to(self._cast) for x in inputs]
        return [self.call(inputs)]

    def specialize(self, shard: dt.ShardInfo) -> Callable[..., torch.Tensor] | None:
        return self.direct if self._cast is None else None

    @classmethod
    def examples(cls) -> Iterator[Example]:
        integral = {name + suffix for name in _BITS.split() for suffix in ("", "_")}
        for op in cls.torch_ops:
            name, whole = op.__name__.split(".")[0], op.__name__.split(".")[0] in integral
            shapes = iter([(4, 6), (4, 6) if name == "gelu_backward" else (6,), (4, 1)])
            args, kwargs = [], {}
            for argument in _compat.schema(op).arguments:
                kind, needed = str(argument.type), not argument.has_default_value()
                value: Any
                if "Tensor" in kind:
                    shape = () if argument.name == "value" else next(shapes)
                    value = torch.randint(1, 5, shape) if whole else torch.randn(shape)
                    value = value > 0 if argument.name in ("mask", "condition") else value
                elif argument.name == "rounding_mode":
                    value = "floor"
                elif kind == "bool" and needed:
                    value = False
                elif needed or name.startswith("clamp"):
                    value = 2 if whole or kind == "int" else 0.5
                else:
                    continue
                if argument.kwarg_only:
                    kwargs[argument.name] = value
                else:
                    args.append(value)
            yield cls.example(op, *args, **kwargs)
        yield cls.example(aten.add.Tensor, torch.randint(-9, 9, (4, 6)), 0.5)
        yield cls.example(aten.sub.Tensor, torch.randn(2, 4, 6), torch.randint(-9, 9, (4, 6)), alpha=3)
        yield cls.example(aten.mul.Tensor, torch.randn(4, 6, dtype=torch.complex64), torch.randn(()))
        yield cls.example(aten.div.Tensor, torch.randint(-9, 9, (4, 6)), 4)
        yield cls.example(aten.gelu.default, torch.randn(4, 6), approximate="tanh")
        yield cls.example(aten.masked_fill.Scalar, torch.randn(4, 6), torch.rand(4, 1) > 0.5, 0.0)
        yield cls.example(aten.lt.Scalar, torch.randint(-9, 9, (4, 6)), 0.5)
        yield cls.example(aten.add.Tensor, torch.rand(4, 6) > 0.5, torch.rand(6) > 0.5)


class Frexp(TorchOperator):
    """`frexp`, the pointwise overload with two outputs."""

    op_type = "standard::frexp"
    torch_ops = overloads("frexp.Tensor")

    def infer_output_size(self) -> int:
        return 2

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        return [formatted_meta(self.inputs[0], y.dtype, None) for y in self.probe()]

    def placement_signature(self) -> dt.PlacementSignature:
        return dt.PlacementSignature.builder().einsum("... -> ..., ...", any_split=True).finish()

    @classmethod
    def examples(cls) -> Iterator[Example]:
        yield cls.example(aten.frexp.Tensor, torch.randn(4, 6))


class LogSigmoid(TorchOperator):
    """`log_sigmoid`. On the CPU its forward keeps a buffer for the backward; elsewhere that is empty."""

    op_type = "standard::log_sigmoid"
    torch_ops = overloads("log_sigmoid_forward log_sigmoid_backward")

    @classmethod
    def takes(cls, op: OpOverload, arguments: Mapping[str, Any]) -> bool:
        x = arguments["self"]
        shapes = arguments.get("grad_output", x).shape, arguments.get("buffer", x).shape
        return shapes in [(x.shape, x.shape), (x.shape, (0,))]

    def infer_output_size(self) -> int:
        return 1 if "buffer" in self.options else 2

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        x, on_cpu = self.inputs[0], self.device_mesh.device_type == "cpu"
        shapes = [x.shape and [1]] * len(self.inputs)
        if "buffer" not in self.options:
            self.probe(shapes)
            return [
                dt.TensorMeta.contiguous(shape, x.dtype) for shape in (x.shape, x.shape if on_cpu else (0,))
            ]
        if on_cpu and self.inputs[2].shape != x.shape:
            raise dt.InputError(f"{self.op_name}: on the CPU the buffer must have the shape {list(x.shape)}")
        unread = {} if on_cpu else {"buffer": torch.ones((), dtype=x.dtype, device="cpu")}
        return [formatted_meta(x, self.probe(shapes, **unread).dtype, None)]

    def placement_signature(self) -> dt.PlacementSignature:
        rules, shape = dt.PlacementSignature.builder(), self.inputs[0].shape
        for dim in range(len(shape)):
            inputs, outputs = (
                [dt.Shard(dim) if x.shape == shape else dt.Replicate() for x in side]
                for side in (self.inputs, self.output_metas)
            )
            rules.add(inputs, outputs, any_split=True)
        return rules.finish()

    @classmethod
    def examples(cls) -> Iterator[Example]:
        yield cls.example(aten.log_sigmoid_forward.default, torch.randn(4, 6))
        yield cls.example(aten.log_sigmoid_backward.default, *(torch.rand(4, 6) for _ in range(3)))
