"""The compiler's process. It takes a line of JSON for each kernel, and answers with one.

torch.compile rewinds the global random generator and sets flags that all threads see, so it gets a process of
its own. It leaves a folder with `kernel.json`.
"""

from __future__ import annotations

import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from dtorch_ops_fused import _compat
from dtorch_ops_fused._kernels.formulas import FORMULAS, PAIRED, Pair
from dtorch_ops_fused._kernels.spec import KernelSpec, digest_of

_LENGTHS, _DYNAMIC_WIDTH = (2, 3, 131), 1000
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their bytes
_OPTIONS = {
    "size_asserts": False,  # they would refuse lengths of 1, which the loops take like any other
    "alignment_asserts": False,
    "compile_threads": 1,
    # A launch configuration that is chosen by timing would change the order of sums from run to run.
    "triton.autotune_pointwise": False,
    "dynamic_scale_rblock": False,
    "split_reductions": False,
    "deterministic": True,
}


def _samples(spec: KernelSpec) -> list[Any]:
    """Inputs whose lengths and strides all differ, so that the compiler assumes nothing about them."""
    shape, samples = (*_LENGTHS, spec.width or _DYNAMIC_WIDTH), []
    for index, dtype in enumerate(spec.inputs):
        inner = shape[3] + 200 + index
        middle = inner * shape[2] + 1
        stride = (middle * shape[1] + 1, middle, inner, 1)
        count = stride[0] * shape[0] * spec.unit
        memory = torch.randn(count, dtype=getattr(torch, dtype or "float32"), device=spec.device)
        sample = memory.new_empty(0).set_(memory.untyped_storage(), 0, shape, stride)
        for dim in range(3 if spec.width else 4):
            _compat.mark_dynamic(sample, dim)
        samples.append(dtype and sample)
    return samples


def _describe(argument: Any, samples: list[Any]) -> list[Any]:
    """Where a launch finds one of the compiled function's arguments: an input, or its length or stride."""
    for index, sample in enumerate(samples):
        if argument is sample:
            return ["tensor", index, 0]
        if sample is not None and isinstance(argument, int):
            for kind, values in (("length", sample.shape), ("stride", sample.stride())):
                if argument in values:
                    return [kind, index, list(values).index(argument)]
    raise RuntimeError(f"the compiled function takes {argument!r}, which is not among its inputs")


def _split(x: torch.Tensor) -> Pair:
    """Read each pair as one integer. Triton loads every other element singly, and those as vectors."""
    words, half = x.view(_INTEGERS[2 * x.itemsize]), _INTEGERS[x.itemsize]
    return words.to(half).view(x.dtype).float(), (words >> 8 * x.itemsize).to(half).view(x.dtype).float()


def _join(pair: Pair, dtype: torch.dtype) -> torch.Tensor:
    size = dtype.itemsize
    low, high = (y.to(dtype).view(_INTEGERS[size]).to(_INTEGERS[2 * size]) for y in pair)
    words: torch.Tensor = (low & (256**size - 1)) | (high << 8 * size)
    return words.contiguous().view(dtype)


def evaluate(name: str, inputs: list[Any], constants: tuple[float, ...], dtype: torch.dtype) -> Any:
    """What a kernel computes: the elements of a formula's result, in order."""
    if name in PAIRED:
        return _join(FORMULAS[name](*[_split(x) for x in inputs]), dtype)
    return FORMULAS[name](*[x if x is None else x.float() for x in inputs], *constants).to(dtype).contiguous()


def compile_kernel(spec: KernelSpec) -> tuple[dict[str, Any], torch.Tensor, torch.Tensor]:
    """A kernel's source and arguments, its result on samples, and the formula's."""
    name, dtype, samples = spec.formula, getattr(torch, spec.output), _samples(spec)
    constants = tuple(spec.constants)
    unit, last = spec.unit, 1 if spec.width else spec.unit

    def read(x: torch.Tensor) -> torch.Tensor:
        """Multiplying by the unit here is what tells the compiler that each row is aligned."""
        shape, stride = (*x.shape[:3], x.shape[3] * last), (*[x.stride(dim) * unit for dim in range(3)], 1)
        return x.as_strided(shape, stride)

    def function(*inputs: Any) -> Any:
        return evaluate(name, [x if x is None else read(x) for x in inputs], constants, dtype)

    result, source, arguments = _compat.compile_to_source(function, samples, _OPTIONS)
    record = {"arguments": [_describe(x, samples) for x in arguments], "source": source}
    record["digest"] = digest_of(source, record["arguments"])
    return record, result, function(*samples)


def build(spec: KernelSpec, folder: Path) -> None:
    """Compile a kernel, check it against its formula, and store it in `folder`."""
    record, result, expected = compile_kernel(spec)
    rounding = 8 * max(torch.finfo(expected.dtype).eps, 1e-5)
    torch.testing.assert_close(result, expected, rtol=rounding, atol=rounding)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        draft = Path(scratch, "draft")
        draft.mkdir()
        (draft / "kernel.json").write_text(json.dumps(record))
        try:
            draft.rename(folder)
        except OSError:
            if not (folder / "kernel.json").exists():  # or another process was quicker, with the same kernel
                raise


def main() -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # so that nothing that the compiler prints passes for an answer
    for line in sys.stdin:
        fields, folder = json.loads(line)
        try:
            build(KernelSpec(*fields), Path(folder))
            problem = None
        except Exception as error:
            problem = f"{type(error).__name__}: {error}"
        print(json.dumps(problem), file=answers)


if __name__ == "__main__":
    main()
