"""Writing a failing call down as a script."""

from __future__ import annotations

import pickle
import re
import traceback
from pathlib import Path

import torch

import dtorch_core as dt
from dtorch_testing._binding import stand_ins
from dtorch_testing._call import Call
from dtorch_testing._errors import Fault
from dtorch_testing._memory import same_strides
from dtorch_testing._report import Failure
from dtorch_testing._session import examples_of

_FRAMEWORKS = tuple(str(Path(file).parent) for file in (torch.__file__, dt.__file__, __file__))


def describe(call: Call) -> str:
    """How traces name this call."""
    try:
        mesh = dt.DeviceMesh(call.device, [0])
        return str(call.operator(call.param, stand_ins(call.inputs, mesh), mesh).describe())
    except Exception:
        return call.operator.op_type


def _literal(value: object) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, complex):
        return f"complex({_literal(value.real)}, {_literal(value.imag)})"
    return re.sub(r"inf|nan", r"torch.\g<0>", repr(value))


def _tensor(x: torch.Tensor | None) -> str:
    if x is None:
        return "None"
    shape = tuple(x.shape)
    if not x.numel():
        return f"torch.empty_strided({shape}, {x.stride()}, dtype={x.dtype})"
    if same_strides(shape, x.stride(), dt.TensorMeta.contiguous(shape, x.dtype).stride):
        plain = f"torch.tensor({_literal(x.tolist())}, dtype={x.dtype})"
        return (
            plain
            if x.stride() == torch.empty(shape).stride()
            else f"{plain}.as_strided({shape}, {x.stride()})"
        )
    flat = torch.zeros(
        1 + sum((n - 1) * step for n, step in zip(shape, x.stride(), strict=True)), dtype=x.dtype
    )
    flat[torch.arange(len(flat)).as_strided(shape, x.stride())] = x
    return f"torch.tensor({_literal(flat.tolist())}, dtype={x.dtype}).as_strided({shape}, {x.stride()})"


def _param(call: Call) -> list[str]:
    kind, text = type(call.param), repr(call.param)
    try:
        readable = (
            kind.__module__ != "__main__" and eval(text, {kind.__name__: kind, "torch": torch}) == call.param
        )
    except Exception:
        readable = False
    if readable and not any(part.startswith("_") for part in kind.__module__.split(".")):
        return [f"from {kind.__module__} import {kind.__name__}", f"param = {text}"]
    comment = " ".join(text.split())[:200]
    try:
        if call.example is None or examples_of(call.operator, call.device)[call.example].param != call.param:
            return [f"# {comment}", "import pickle", f"param = pickle.loads({pickle.dumps(call.param)!r})"]
    except Exception:
        if call.example is None:
            return [f"param = {text}"]
    return [f"param, _ = dtorch_testing.example({call.operator.op_type!r}, {call.example})  # {comment}"]


def snippet(call: Call) -> str:
    lines = ["import torch, dtorch_core as dt, dtorch_testing", *_param(call)]
    lines += ["inputs = [", *(f"    {_tensor(x)}," for x in call.inputs), "]"]
    options = f"seed={call.seed}" + ("" if call.device == "cpu" else f", device={call.device!r}")
    if call.placements is not None:
        listed = repr([on and list(on) for on in call.placements])
        lines.append("placements = " + re.sub(r"Shard|Replicate|Partial", r"dt.\g<0>", listed))
        options = f"{call.mesh_shape}, placements, {options}"
    return "\n".join([*lines, f"dtorch_testing.check_call(param, inputs, {options})"])


def failure_of(fault: Fault, op_type: str) -> Failure:
    frames = traceback.extract_tb(fault.__cause__.__traceback__) if fault.__cause__ else []
    own = [
        frame
        for frame in frames
        if not frame.filename.startswith(_FRAMEWORKS) and "contextlib" not in frame.filename
    ]
    values = [f"raised at {frame.filename}:{frame.lineno}: {frame.line}" for frame in own[-1:]]
    values += [_shown(label, tensor) for label, tensor in fault.values.items()]
    if fault.call is None:
        return Failure(fault.check, op_type, fault.problem, values=values)
    falsifying = "\n".join(getattr(fault, "__notes__", ()))
    return Failure(
        fault.check, describe(fault.call), fault.problem, fault.rows, values, snippet(fault.call), falsifying
    )


def _shown(label: str, tensor: torch.Tensor) -> str:
    return f"{label}: " + repr(tensor.detach().cpu()).replace("\n", "\n" + " " * (len(label) + 2))
