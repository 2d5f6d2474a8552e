"""Writing a failing case down as a script."""

from __future__ import annotations

import pickle
import re
import traceback
from pathlib import Path
from typing import Any

import torch

import dtorch_core as dt
from dtorch_testing._binding import stand_ins
from dtorch_testing._case import Case, Fault
from dtorch_testing._memory import same_strides
from dtorch_testing._report import Failure

_FRAMEWORKS = tuple(str(Path(file).parent) for file in (torch.__file__, dt.__file__, __file__))


def describe(case: Case) -> str:
    """How traces name this call."""
    try:
        mesh = dt.DeviceMesh(case.device, [0])
        return str(case.cls(case.param, stand_ins(case.inputs, mesh), mesh).describe())
    except Exception:
        return case.cls.op_type


def _literal(value: Any) -> str:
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


def _param(case: Case) -> list[str]:
    kind, text = type(case.param), repr(case.param)
    try:
        readable = (
            kind.__module__ != "__main__" and eval(text, {kind.__name__: kind, "torch": torch}) == case.param
        )
    except Exception:
        readable = False
    if readable and not any(part.startswith("_") for part in kind.__module__.split(".")):
        return [f"from {kind.__module__} import {kind.__name__}", f"param = {text}"]
    comment = " ".join(text.split())[:200]
    if case.example is not None:
        return [f"param, _ = dtorch_testing.example({case.cls.op_type!r}, {case.example})  # {comment}"]
    try:
        return ["import pickle", f"param = pickle.loads({pickle.dumps(case.param)!r})  # {comment}"]
    except Exception:
        return [f"param = {text}"]


def snippet(case: Case) -> str:
    lines = ["import torch, dtorch_core as dt, dtorch_testing", *_param(case)]
    lines += ["inputs = [", *(f"    {_tensor(x)}," for x in case.inputs), "]"]
    options = f"seed={case.seed}" + ("" if case.device == "cpu" else f", device={case.device!r}")
    if case.placements is not None:
        listed = repr([on and list(on) for on in case.placements])
        lines.append("placements = " + re.sub(r"Shard|Replicate|Partial", r"dt.\g<0>", listed))
        options = f"{case.mesh_shape}, placements, {options}"
    return "\n".join([*lines, f"dtorch_testing.check_call(param, inputs, {options})"])


def failure_of(fault: Fault, op_type: str) -> Failure:
    frames = traceback.extract_tb(fault.__cause__.__traceback__) if fault.__cause__ else []
    own = [
        frame
        for frame in frames
        if not frame.filename.startswith(_FRAMEWORKS) and "contextlib" not in frame.filename
    ]
    values = [f"raised at {frame.filename}:{frame.lineno}: {frame.line}" for frame in own[-1:]] + fault.values
    if fault.case is None:
        return Failure(fault.check, op_type, fault.problem, values=values)
    return Failure(fault.check, describe(fault.case), fault.problem, fault.rows, values, snippet(fault.case))
