"""The vector kernel of quantized products, against plain torch in float64."""

import math
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import dtorch_core as dt
import dtorch_ops_quantized as dq
from dtorch_native import _instruction_sets, _loader, _quantized
from dtorch_ops_quantized import _native
from quantized.test_quantized_models import values

EXAMPLES = os.environ.get("DTORCH_TEST_EXAMPLES")
dtypes = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])


@pytest.fixture(scope="module")
def kernel():
    if not _native.available():
        pytest.skip("needs the native pack")
    return torch.ops.dtorch_native.quantized_linear


@st.composite
def products(draw):
    """An input whose groups differ widely in size, codes and scales."""
    torch.manual_seed(draw(st.integers(0, 99)))
    rows, columns = draw(st.sampled_from([1, 2, 3, 5, 35])), draw(st.integers(1, 70))
    groups, width = draw(st.integers(1, 19)), 32 * draw(st.sampled_from([1, 1, 2, 9]))
    x = torch.randn(rows, groups * width // 32, 32) * torch.randn(rows, groups * width // 32, 1).mul(2).exp()
    codes = torch.randint(-128, 128, (columns, groups * width), dtype=torch.int8)
    codes = codes[:, ::2].contiguous().view(torch.uint8) if draw(st.booleans()) else codes
    return x.flatten(1).clamp(-99, 99), codes, torch.randn(columns, groups) / 1024


def assert_rounds(found, x, codes, scales, bias=0, exact=False):
    """Each input may be off by half a step under its group's largest: one of 16 bits, or of 23."""
    weight = values(codes, scales.double())
    wanted, steps = x.double() @ weight.T + bias, x.double().unflatten(1, (-1, 32)).abs().amax(2) / 32767
    bound = 0.6 / (128 if exact else 1) * steps.repeat_interleave(32, 1) @ weight.abs().T
    kind = torch.finfo(found.dtype)
    assert ((found - wanted).abs() <= bound + kind.eps * (wanted.abs() + kind.tiny)).all()


@settings(max_examples=int(EXAMPLES or 25))
@given(products(), dtypes, dtypes, st.booleans(), st.booleans())
def test_it_rounds_only_its_input_and_each_row_alone(kernel, product, dtype, scale_dtype, biased, exact):
    x, codes, scales = product[0].to(dtype), product[1], product[2].to(scale_dtype)
    bias = torch.randn(len(codes), dtype=scale_dtype) if biased else None
    found = kernel(x, codes, scales, bias, exact)
    assert_rounds(found, x, codes, scales, bias if biased else 0, exact)
    assert found.dtype == dtype and torch.equal(found[-1], kernel(x[-1], codes, scales, bias, exact))


def test_zeros_stay_zeros_and_what_is_not_finite_spreads_along_its_row(kernel):
    x = torch.ones(5, 64)
    x[0], x[1], x[2, 40], x[3, 3] = 0, 1e-25, math.nan, math.inf
    found = kernel(x, torch.ones(3, 64, dtype=torch.int8), torch.ones(3, 2), None)[:, 0]
    expected = torch.tensor([0, 64e-25, math.nan, math.nan, 64])
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=0, equal_nan=True)


def test_it_refuses_shapes_that_do_not_fit(kernel):
    x, codes, scales = torch.ones(64), torch.ones(3, 64, dtype=torch.int8), torch.ones(3, 2)
    for wrong in [(x[:32], codes, scales), (x, codes, scales[:2]), (x, codes, torch.ones(3, 4)), (x, x, x)]:
        with pytest.raises(RuntimeError, match="quantized_linear needs"):
            kernel(*wrong, None)


@pytest.mark.parametrize("native", [True, False])
def test_devices_take_it_where_it_is_built_and_keep_scales_narrow(kernel, mesh, monkeypatch, native):
    memory_stats = pytest.importorskip("dtorch_ops_system").memory_stats
    monkeypatch.setattr(_native, "available", lambda: native)
    torch.manual_seed(0)
    x, weight = torch.randn(3, 1024), torch.randn(2048, 1024)
    codes, scales = dq.quantize(dt.distribute_tensor(weight, mesh, [dt.Shard(0)]), 4)
    found = torch.ops.dtorch_quantized.linear(x, codes, scales).full_tensor()
    assert [stats.allocated for stats in memory_stats(mesh)] == [weight.numel() * 4.5 / 8 / 2] * 2
    codes, scales = codes.full_tensor(), scales.full_tensor()
    assert_rounds(found, x, codes, scales)
    assert torch.equal(found, kernel(x, codes, scales, None)) == native
    assert (values(codes, scales) - weight).std() < 0.084  # rounding to the largest weight's step gives 0.086


@pytest.mark.skipif(not EXAMPLES, reason="`make test-native` builds these")
@pytest.mark.parametrize("name", dict.fromkeys([*_instruction_sets.supported(), "neon"]))
def test_each_instruction_set(tmp_path, name):
    foreign = name not in _instruction_sets.supported()
    compiler, run = ("aarch64-linux-gnu-g++", ["qemu-aarch64"]) if foreign else ("c++", [])
    if not all(map(shutil.which, [compiler, *run])):
        pytest.skip("needs Debian's g++-aarch64-linux-gnu and qemu-user")
    flags = ["-std=c++20", "-static", "-Wall", "-Wextra", "-Werror", *_loader.kernel_flags(name)]
    source, driver = Path(__file__).with_name("quantized_driver.cpp"), tmp_path / "driver"
    folders = f"-I{_loader.SOURCES}", f"-I{_quantized.SOURCES}"
    subprocess.run([compiler, *flags, *folders, source, "-o", driver], check=True)

    @settings(max_examples=int(EXAMPLES))
    @given(products(), st.booleans())
    def check(product, exact):
        x, codes, scales = product
        sizes = torch.tensor([*x.shape, *scales.shape, 8 if codes.dtype == torch.int8 else 4, exact])
        data = b"".join(each.numpy().tobytes() for each in (sizes, x, scales, codes))
        output = subprocess.run([*run, driver], input=data, capture_output=True, check=True).stdout
        assert_rounds(torch.frombuffer(bytearray(output), dtype=x.dtype).view(len(x), -1), *product, 0, exact)

    check()
