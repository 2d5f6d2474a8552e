"""What every entry to the kit needs: its operators, their examples, and a runtime of its own."""

from __future__ import annotations

import gc
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from difflib import get_close_matches

import torch

import dtorch_core as dt
from dtorch_core import extend
from dtorch_testing._call import Call
from dtorch_testing._errors import Fault, blame

Target = str | type[dt.Operator]
NO_GPU = "torch sees no GPU"


def select(targets: Sequence[Target]) -> list[type[dt.Operator]]:
    """The operators that are named by class, `op_type` or plugin. With no target, all of them."""
    factory = dt.OperatorFactory.default()
    known = factory.operators()
    found = [] if targets else known
    for target in targets:
        matches = [cls for cls in known if target in (cls, cls.op_type, factory.plugin_of(cls))]
        if not matches and not isinstance(target, str):
            raise dt.InputError(f"{target!r} is not a registered operator: pass it to dt.register first")
        if not matches:
            plugins = sorted({factory.plugin_of(cls) for cls in known})
            close = get_close_matches(str(target), [*plugins, *(cls.op_type for cls in known)], 1)
            hint = f"Did you mean {close[0]!r}?" if close else "See `dtorch plugins` and `dtorch ops`."
            raise dt.InputError(f"no operator has the op_type or plugin {target!r}. {hint}")
        found += matches
    return list(dict.fromkeys(found))


def select_one(target: Target) -> type[dt.Operator]:
    found = select([target])
    if len(found) != 1:
        raise dt.InputError(f"{target!r} names {len(found)} operators: for a plugin, use checks()")
    return found[0]


def check_device(device: str) -> None:
    if device not in ("cpu", "cuda"):
        raise dt.InputError(f"device must be 'cpu' or 'cuda', not {device!r}")
    if device == "cuda" and not torch.cuda.is_available():
        raise dt.DeviceError(f"cannot check on cuda: {NO_GPU}")


@contextmanager
def session(device: str) -> Iterator[None]:
    """Leave the caller's runtime and generators as they are. Meshes are folded onto the GPUs present."""
    check_device(device)
    with ExitStack() as stack:
        stack.enter_context(extend.scratch_runtime("inline", fold=True))
        stack.enter_context(torch.random.fork_rng([0] if device == "cuda" else []))
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)  # on tensors this small, more threads only wait for each other
        stack.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(50_000)  # at Python's 700, collections take an eighth of the time
        # Torch warns of many odd cases that the kit makes on purpose.
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        if device == "cuda":  # with TF32, a float32 convolution is only as exact as a float16 one
            stack.enter_context(torch.backends.cudnn.flags(enabled=True, allow_tf32=False))
        yield


def as_call(cls: type[dt.Operator], pair: object, device: str, example: int | None = None) -> Call:
    """The call of a `(param, inputs)` that a pack gave."""
    if not (
        isinstance(pair, list | tuple)
        and len(pair) == 2
        and isinstance(pair[1], list | tuple)
        and all(x is None or (isinstance(x, torch.Tensor) and not isinstance(x, dt.Tensor)) for x in pair[1])
    ):
        raise Fault("contract", f"an example is a param and a list of plain tensors or None, not {pair!r}")
    inputs = [None if x is None else x.detach().cpu().resolve_conj().resolve_neg() for x in pair[1]]
    return Call(cls, pair[0], inputs, device, example=example)


def examples_of(cls: type[dt.Operator], device: str) -> list[Call]:
    """The examples, which are the same every time even if they draw random values."""
    with torch.random.fork_rng([]), blame("contract", "examples()"):
        torch.default_generator.manual_seed(0)
        return [as_call(cls, pair, device, index) for index, pair in enumerate(cls.examples())]
