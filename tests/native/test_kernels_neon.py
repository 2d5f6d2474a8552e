"""The NEON kernels under qemu, against plain torch. On an ARM machine, test_kernels.py runs them directly."""

import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from dtorch_native import _loader
from native.test_kernels import FORMULAS, assert_rounds, attention_by_torch, wide

COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
DTYPES = [torch.float32, torch.bfloat16, torch.float16]  # in the order of the kernels' Type

pytestmark = [
    pytest.mark.skipif(
        not (shutil.which(COMPILER) and shutil.which(EMULATOR)),
        reason="needs Debian's g++-aarch64-linux-gnu and qemu-user",
    ),
    pytest.mark.parametrize("dtype", DTYPES),
]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    driver, kernels = tmp_path_factory.mktemp("neon") / "driver", _loader.SOURCES / "kernels"
    flags = [
        "-std=c++20",
        "-static",
        "-Wall",
        "-Wextra",
        "-Werror",
        *_loader.kernel_flags("neon"),
        f"-I{kernels}",
    ]
    sources = [Path(__file__).with_name("kernel_driver.cpp"), kernels / "kernels.cpp"]
    subprocess.run([COMPILER, *flags, *sources, "-o", driver], check=True)

    def run(kernel, dtype, numbers, inputs, like):
        command = [EMULATOR, driver, kernel, *map(str, [DTYPES.index(dtype), *numbers])]
        data = b"".join(x.view(torch.uint8).numpy().tobytes() for x in inputs)
        output = subprocess.run(command, input=data, capture_output=True, check=True).stdout
        return torch.frombuffer(bytearray(output), dtype=like)

    torch.manual_seed(0)
    return run


@pytest.mark.parametrize("transposed", [0, 1])
def test_products(run, dtype, transposed):
    for rows, depth, columns in [(1, 67, 21), (3, 64, 8), (14, 5, 35), (20, 803, 39)]:
        x, bias = torch.randn(rows, depth), torch.randn(columns).to(dtype)
        weight = torch.randn((columns, depth) if transposed else (depth, columns)).to(dtype)
        got = run("product", dtype, [rows, depth, columns, transposed], [x, weight, bias], torch.float32)
        exact = F.linear(*wide(x, weight if transposed else weight.T, bias))
        assert_rounds(got, exact.flatten(), torch.float32, 1 + depth / 8)


@pytest.mark.parametrize("skip_masked", [0, 1])
def test_attention(run, dtype, skip_masked):
    for queries, keys, depth in [(1, 300, 64), (2, 9, 7), (21, 270, 18)]:
        qkv = [torch.randn(1, *shape, depth).to(dtype) for shape in [(3, queries), (1, keys), (1, keys)]]
        mask = (torch.rand(queries, keys) > 0.3) & (torch.rand(keys) > 0.1)
        got = run("attention", dtype, [3, queries, keys, depth, skip_masked], [*qkv, mask], dtype)
        assert_rounds(got, attention_by_torch(*qkv, mask, False).flatten(), dtype, 5)


@pytest.mark.parametrize(("number", "formula"), list(enumerate(FORMULAS)))
def test_formulas_of_rows(run, dtype, number, formula):
    _, plain, count, _, constants = FORMULAS[formula]
    inputs = [torch.randn(4, 70).to(dtype) for _ in range(count + 1)]
    inputs[0][0, 1], inputs[0][1, 69] = torch.nan, torch.inf
    got = run("rowwise", dtype, [number, count + 1, 4, 70], inputs, dtype)
    assert_rounds(got, plain(*wide(*inputs), *constants).flatten(), dtype, 10)
