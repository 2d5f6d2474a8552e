"""The calls that the sweep makes, and how it judges one."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

PLACEMENTS = ("first", "last", "partial")


class Verdict(NamedTuple):
    """`kind` is local or communicates for a right call, and otherwise raises, hangs or wrong."""

    kind: str
    detail: str = ""


@dataclass
class Sample:
    operator: str
    number: int
    function: Callable[..., Any]
    arguments: tuple[Any, dict[str, Any]]
    backward: bool

    def copies(self, copy: Callable[[torch.Tensor], Any]) -> Any:
        """The arguments with a dense copy of each tensor, so that no call sees another's writes."""
        return tree_map_only(torch.Tensor, lambda x: copy(x.detach().clone()), self.arguments)

    def run(self, arguments: Any) -> list[Any]:
        """The results, any gradients, and then the tensor arguments as the call left them."""
        tensors = tensors_in(arguments)
        wanted = [
            x.requires_grad_()
            for x, own in zip(tensors, tensors_in(self.arguments), strict=True)
            if own.requires_grad
        ]
        results = tree_leaves(self.function(*arguments[0], **arguments[1]))
        if self.backward:
            ends = [y for y in tensors_in(results) if y.requires_grad]
            seeds = [torch.ones_like(y) if y.is_complex() else y.detach().tanh() + 2 for y in ends]
            results += torch.autograd.grad(ends, wanted, seeds, allow_unused=True)
        return tree_map_only(torch.Tensor, torch.detach, results + tensors)

    def expected(self) -> list[Any]:
        return self.run(self.copies(lambda x: x))


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _is_random(info: Any) -> bool:
    """The database calls an operator that draws random numbers through this wrapper."""
    return "wrapper_set_seed" in getattr(getattr(info.op, "__code__", None), "co_names", ())


def operators() -> dict[str, Any]:
    """The deterministic operators that take float32 on the CPU, by name."""
    return {
        info.full_name: info
        for info in op_db
        if torch.float32 in info.supported_dtypes("cpu")
        and not (info.has_nondeterministic_output or _is_random(info))
    }


def _usable(sample: Sample) -> bool:
    tensors = tensors_in(sample.arguments)
    if not tensors or any(x.layout != torch.strided for x in tensors):
        return False
    try:
        sample.expected()
    except Exception:
        return False
    return True


def samples(name: str, info: Any, count: int, seed: int, backward: bool) -> Iterator[Sample]:
    """A seeded draw of `count` samples, or all for 0, of those with dense tensors that plain torch takes."""
    if backward and not info.supports_autograd:
        return
    torch.manual_seed(seed)
    found = [
        Sample(name, number, info.op, ((each.input, *each.args), each.kwargs), backward)
        for number, each in enumerate(info.sample_inputs_func(info, "cpu", torch.float32, backward))
    ]
    random.Random(f"{name} {seed}").shuffle(found)
    for taken, sample in enumerate(filter(_usable, found), 1):
        yield sample
        if taken == count:
            return


def summands(x: torch.Tensor, count: int) -> Sequence[torch.Tensor]:
    """Parts such as 4x, -2x and -x. Their sum in order is exactly x, and only a linear map passes through."""
    splits = (x != 0) & (x * 2**count).isfinite()
    first = torch.where(splits, x * 2 ** (count - 1), x)
    return [first, *(torch.where(splits, x * -(2**power), -0.0) for power in reversed(range(count - 1)))]


def judge(sample: Sample, got: list[Any], communicated: bool) -> Verdict:
    """Integers must be equal. Floats get `assert_close`'s tolerance, scaled for the longest possible sum."""
    scale = math.sqrt(max(1, *(x.numel() for x in tensors_in(sample.arguments))))
    expected = sample.expected()
    if len(got) != len(expected):
        return Verdict("wrong", f"{len(got)} results and arguments, not {len(expected)}")
    for position, (a, b) in enumerate(zip(got, expected, strict=True)):
        if not isinstance(b, torch.Tensor | float | complex):
            if a != b:
                return Verdict("wrong", f"result {position} is {a}, not {b}")
            continue
        dtype = torch.as_tensor(b).dtype
        rtol = {torch.float16: 1e-3, torch.bfloat16: 1.6e-2, torch.complex32: 1e-3}.get(dtype, 1.3e-6 * scale)
        inexact = dtype.is_floating_point or dtype.is_complex
        try:
            torch.testing.assert_close(a, b, rtol=rtol * inexact, atol=1e-5 * scale * inexact, equal_nan=True)
        except (AssertionError, TypeError) as error:
            return Verdict("wrong", f"result {position}: {' '.join(str(error).split())}")
    return Verdict("communicates" if communicated else "local")
