"""A call means what it meant when it was made, however much later a device runs it."""

import os
import subprocess
import sys
import textwrap

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import dtorch_core as dt
from toys import elementwise

SWITCHES = {
    "flash": (lambda: torch.backends.cuda.flash_sdp_enabled(), torch.backends.cuda.enable_flash_sdp),
    "oneDNN": (
        lambda: torch.backends.mkldnn.enabled,
        lambda on: setattr(torch.backends.mkldnn, "enabled", on),
    ),
    "cuDNN": (lambda: torch.backends.cudnn.enabled, lambda on: setattr(torch.backends.cudnn, "enabled", on)),
    "TF32": (
        lambda: torch.backends.cuda.matmul.allow_tf32,
        lambda on: setattr(torch.backends.cuda.matmul, "allow_tf32", on),
    ),
    "deterministic": (
        lambda: torch.are_deterministic_algorithms_enabled(),
        torch.use_deterministic_algorithms,
    ),
}


@pytest.fixture(params=["threads", "processes"])
def mesh(request):
    dt.init(request.param)
    return dt.init_device_mesh("cpu", (2,))


def test_a_kernel_sees_the_switches_of_its_call(mesh):
    x = dt.zeros(1, device_mesh=mesh)
    for name, (get, assign) in SWITCHES.items():
        seen, before = elementwise(lambda x, shard, get=get: x + get()), get()
        results = [seen(x)]
        assign(not before)
        try:
            results.append(seen(x))
        finally:
            assign(before)
        results.append(seen(x))
        assert [y.item() for y in results] == [before, not before, before], name


@pytest.mark.parametrize("length", [4, 400_000])
def test_denormals_are_flushed_as_at_the_call(mesh, length):
    def results(x, total):
        return [x * 1e-20, total()]

    tiny = torch.full((length,), 1e-20)
    parts = [torch.full((length,), value) for value in (2e-38, -1.5e-38)]  # their sum is denormal
    x, pending = dt.distribute_tensor(tiny, mesh), dt.from_local_tensors(parts, mesh, [dt.Partial()])
    got, expected = [], []
    try:
        for on in (False, True, False):
            if not torch.set_flush_denormal(on):
                pytest.skip("this CPU cannot flush denormals")
            got += results(x, pending.redistribute)
            expected += results(tiny[:1], lambda: parts[0][:1] + parts[1][:1])
    finally:
        torch.set_flush_denormal(False)
    assert [y[0].item() == 0 for y in expected] == [False, False, True, True, False, False]
    assert [y.full_tensor()[0].item() for y in got] == [y.item() for y in expected]


def test_attention_from_before_a_block_is_read_inside_it(mesh):
    plain = torch.randn(2, 2, 16, 8)
    expected, q = scaled_dot_product_attention(plain, plain, plain), dt.distribute_tensor(plain, mesh)
    y = scaled_dot_product_attention(q, q, q)
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        assert torch.equal(y.full_tensor(), expected)


@pytest.mark.filterwarnings("ignore:dt.capture")
def test_a_capture_that_sets_a_switch_keeps_its_meaning():
    seen = elementwise(lambda x, shard: x + torch.backends.cuda.flash_sdp_enabled())

    @dt.capture
    def step(x):
        with sdpa_kernel(SDPBackend.MATH):
            return seen(x)

    x = dt.zeros(1, device_mesh=dt.DeviceMesh("cpu", [0]))
    assert [step(x).item() for _ in range(4)] == [0] * 4


def run(executor, body, *arguments):
    start = "import sys, torch, dtorch_core as dt\nmesh = dt.init_device_mesh('cpu', (2,))\n"
    command = [sys.executable, "-c", start + textwrap.dedent(body), *arguments]
    return subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"DTORCH_EXECUTOR": executor}
    )


@pytest.mark.parametrize("executor", ["threads", "processes"])
def test_an_error_that_nobody_read_fails_the_process_and_loses_no_output(executor, tmp_path):
    body = """
        log = open(sys.argv[1], "w")
        log.write("not flushed")
        x = dt.zeros(4, device_mesh=mesh)
        print(x.sum().item())
        x[torch.tensor([9])]
    """
    done = run(executor, body, tmp_path / "log")
    assert (done.returncode, done.stdout, (tmp_path / "log").read_text()) == (1, "0.0\n", "not flushed")
    assert done.stderr.count("never read") == 1 and "called at <string>:8: IndexError" in done.stderr


def test_queued_work_runs_at_exit():
    body = """
        @torch.library.custom_op("tests::say", mutates_args=())
        def say(x: torch.Tensor) -> torch.Tensor:
            sys.stdout.write("ran\\n")
            return x.clone()

        say.register_fake(torch.empty_like)
        y = say(dt.zeros(4, device_mesh=mesh))
    """
    done = run("threads", body)
    assert (done.returncode, done.stdout) == (0, "ran\nran\n")
