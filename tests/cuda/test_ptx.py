"""The code that Triton makes of the fused kernels. It needs CUDA's compiler, and looks at no values."""

import os
import re
import subprocess
import sys

import pytest

from dtorch_ops_fused._kernels.spec import KernelSpec
from on_cuda import NEEDS_GPU, ON_STANDIN

pytestmark = NEEDS_GPU
HALF = "bfloat16"
SPECS = [
    KernelSpec("rms_norm", "cuda:0", (HALF,) * 2, HALF, 4096, (1e-6,), 16),
    KernelSpec("layer_norm_mul_add", "cuda:0", (HALF, HALF, HALF, None, None), HALF, 1536, (1e-6,), 16),
    KernelSpec("silu_mul", "cuda:0", (HALF,) * 2, HALF, None, (), 16),
    KernelSpec("rotary_halves", "cuda:0", (HALF,) * 3, HALF, 128, (), 16),
    KernelSpec("rotary_pairs", "cuda:0", (HALF,) * 3, HALF, 128, (), 16),
]
PROGRAM = f"""
import os, sys
from dtorch_ops_fused._kernels.build import KernelSpec, compile_kernel
for spec in {SPECS!r}:
    os.environ["TRITON_CACHE_DIR"] = os.path.join(sys.argv[1], spec.formula)
    compile_kernel(spec)
"""


@pytest.mark.timeout(900)
def test_kernels_load_and_store_whole_vectors(tmp_path):
    pytest.importorskip("triton")
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor")}
    if ON_STANDIN:  # what gives it values cannot take the compiler's fake tensors
        del environment["STANDIN_GPUS"]
    done = subprocess.run([sys.executable, "-c", PROGRAM, tmp_path], env=environment, capture_output=True)
    assert not done.returncode, done.stderr.decode()
    for spec in SPECS:
        ptx = "".join(file.read_text() for file in (tmp_path / spec.formula).rglob("*.ptx"))
        accesses = re.findall(r"(?:ld|st)\.global\S*", ptx)
        wide = [each for each in accesses if re.search(r"\.v[24]\.b32$", each)]
        assert wide and wide == accesses, spec
