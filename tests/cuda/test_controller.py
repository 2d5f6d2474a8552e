"""A controller that has no GPU, with workers that have one."""

import os
import subprocess
import sys

import pytest

from on_cuda import NEEDS_GPU, ON_STANDIN
from workers import torchrun

pytestmark = NEEDS_GPU

CONTROLLER = """
import torch
from torch.nn.functional import scaled_dot_product_attention as attention
import dtorch_core as dt
from on_cuda import FLOATS, assert_close

assert not torch.cuda.is_available()
dt.init("cluster", timeout=120)
mesh = dt.init_device_mesh("cuda", (1,))

def gradients(inputs, *args):
    torch.manual_seed(0)
    output = attention(*inputs, *args)
    return output, *torch.autograd.grad(output.float().square().sum(), inputs)

for dtype in (*FLOATS, torch.float64):
    plain = [torch.randn(2, 4, 13, 16, dtype=dtype, requires_grad=True) for _ in range(3)]
    spread = [dt.distribute_tensor(x, mesh) for x in plain]
    with dt.strict(fallbacks=False):
        for args in (), (torch.rand(2, 1, 1, 13) > 0.2,), (None, 0.0, True):
            for ours, theirs in zip(gradients(spread, *args), gradients(plain, *args), strict=True):
                assert_close(ours, theirs)
        first, again = (gradients(spread, None, 0.5) for _ in range(2))
    assert all(torch.equal(a.full_tensor(), b.full_tensor()) for a, b in zip(first, again, strict=True))
    assert not torch.equal(first[0].full_tensor(), attention(*spread).full_tensor())
    # The output is linear in the values, so this holds only if both passes dropped the same weights.
    output, of_values, values = (x.full_tensor().double() for x in (first[0], first[3], spread[2]))
    assert abs((of_values * values).sum() / (2 * output.square().sum()) - 1) < 0.02

with torch.autocast(mesh.controller_device.type, torch.bfloat16):
    assert attention(*[x.float() for x in spread]).full_tensor().dtype == torch.bfloat16
dt.shutdown()
"""


def test_it_trains_attention(tmp_path):
    pytest.importorskip("zmq")
    with torchrun(tmp_path, per_node=1) as cluster:
        hidden = {"STANDIN_GPUS": "0"} if ON_STANDIN else {}
        environment = os.environ | cluster.environ | {"CUDA_VISIBLE_DEVICES": ""} | hidden
        environment.pop("DTORCH_SECRET_FILE", None)
        tests = os.path.dirname(os.path.dirname(__file__))
        subprocess.run([sys.executable, "-c", CONTROLLER], env=environment, cwd=tests, check=True)
