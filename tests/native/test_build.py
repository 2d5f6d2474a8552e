"""The cache of built libraries. A tiny library stands in for the pack where a test has to build."""

import ctypes
import os
import shutil
import subprocess
import sys

import pytest
import torch

import dtorch_core as dt
import dtorch_native
from dtorch_native import _instruction_sets, _loader
from dtorch_native._cache import Build, BuildError, Library, compiler

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which(compiler()[0]), reason="needs Linux and a C++ compiler"
)
long = pytest.mark.skipif("DTORCH_TEST_EXAMPLES" not in os.environ, reason="`make test-native` runs it")

ANSWER = 'extern "C" __attribute__((visibility("default"))) int answer() { return %s; }'


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("DTORCH_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "tiny.cpp").write_text(ANSWER % 42)
    return tmp_path / "tiny.cpp"


def start(source, *flags):
    return Build("tiny", [Library("tiny", {source: flags})])


def answer(build):
    return ctypes.CDLL(str(*build.wait())).answer()


def test_it_builds_once_for_each_source_and_flags(source, capfd):
    assert [answer(start(source)) for _ in range(2)] == [42, 42]
    assert capfd.readouterr().err.count("\n") == 1
    source.write_text(ANSWER % "VALUE")
    assert [answer(start(source, f"-DVALUE={value}")) for value in (1, 2)] == [1, 2]


@pytest.mark.parametrize("damage", ["truncated", "changed", "no digest"])
def test_a_damaged_library_is_built_again(source, damage, capfd):
    (path,) = start(source).wait()
    if damage == "no digest":
        path.with_suffix(".sha256").unlink()
    else:
        whole = path.read_bytes()
        path.write_bytes(whole[:1000] if damage == "truncated" else whole[::-1])
    assert answer(start(source)) == 42
    assert capfd.readouterr().err.count("building tiny") == 2


def test_builds_that_start_together_compile_once(source, tmp_path, monkeypatch):
    counting = tmp_path / "counting"
    counting.write_text(f'#!/bin/sh\necho >> {tmp_path}/runs\nexec {" ".join(compiler())} "$@"\n')
    counting.chmod(0o755)
    monkeypatch.setenv("CXX", str(counting))
    assert [answer(build) for build in [start(source) for _ in range(3)]] == [42] * 3
    assert (tmp_path / "runs").read_text() == "\n\n"  # it compiled and it linked


def test_each_failure_says_why(source, monkeypatch):
    source.write_text(ANSWER % "nonsense")
    with pytest.raises(BuildError, match=r"(?s)build failed.*nonsense"):
        start(source).wait()
    with pytest.raises(BuildError, match="cannot be read"):
        start(source.with_name("absent.cpp"))
    monkeypatch.setenv("DTORCH_CACHE_DIR", str(source))
    with pytest.raises(BuildError, match="cache cannot be written"):
        start(source)
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(BuildError, match=r"no C\+\+ compiler 'no-such-compiler'"):
        start(source)
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(BuildError, match="only on Linux"):
        start(source)


@pytest.fixture
def unloaded(source, monkeypatch):
    monkeypatch.delenv("DTORCH_DISABLE_PLUGINS", raising=False)
    for name in ("_module", "_build", "_problem"):
        monkeypatch.setattr(_loader, name, None)


@pytest.mark.parametrize(
    ("variable", "value", "words"),
    [
        ("CXX", "no-such-compiler", "no C++ compiler"),
        ("CXX", "false", "exited with status 1"),
        ("CXX", "'c++", "cannot be split"),
        ("DTORCH_NATIVE_ISA", "mmx", "this CPU runs only"),
        (None, None, "Python's headers"),
    ],
)
def test_without_the_pack_s_library_calls_still_work(unloaded, monkeypatch, tmp_path, variable, value, words):
    if variable:
        monkeypatch.setenv(variable, value)
    else:
        monkeypatch.setattr(_loader, "_PYTHON_HEADERS", tmp_path)
    dtorch_native.start_build()
    assert not dtorch_native.available() and words in _loader.problem()
    x, weight = torch.randn(3, 8), torch.randn(6, 8)
    ours = dt.distribute_tensor(weight, dt.init_device_mesh("cpu", (2,)), [dt.Shard(0)])
    torch.testing.assert_close(torch.nn.functional.linear(x, ours).full_tensor(), x @ weight.T)


@pytest.mark.parametrize("names", ["native", "fused, DTorch_Native"])
def test_a_disabled_pack_builds_nothing(unloaded, monkeypatch, tmp_path, names):
    monkeypatch.setenv("DTORCH_DISABLE_PLUGINS", names)
    dtorch_native.start_build()
    assert not dtorch_native.available() and not (tmp_path / "cache").exists()


def test_a_process_may_fork_and_exit_during_the_build(source):
    program = f"""
import os, pathlib
from dtorch_native import _loader
from dtorch_native._cache import Library
tiny = Library("tiny", {{pathlib.Path({str(source)!r}): []}})
_loader.module_library = _loader.kernels_library = lambda *_: tiny
_loader._import = lambda path, _: path
_loader.start()
if os.fork() == 0:
    print(_loader.load(), flush=True)
os._exit(0)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert done.stdout.strip() == str(*start(source).wait())


TRIPLE = """
#include <ATen/core/Tensor.h>
#include <torch/library.h>

static at::Tensor triple(const at::Tensor& x) { return x.mul(3); }

TORCH_LIBRARY(toy_pack, library) { library.def("triple(Tensor x) -> Tensor"); }
TORCH_LIBRARY_IMPL(toy_pack, CPU, library) { library.impl("triple", triple); }
"""


def test_another_pack_builds_an_operator_and_offers_it(tmp_path, mesh):
    from dtorch_core._plugins import plugins

    (tmp_path / "triple.cpp").write_text(TRIPLE)
    offered = []

    class Pack:
        @dt.hookimpl
        def dtorch_kernel(self, operator, shard):
            call = operator.to_torch(operator.param, operator.inputs)
            if not call or call[0] != torch.ops.aten.mul.Tensor or call[1][1] != 3:
                return None
            dtorch_native.load_ops("toy_pack", [tmp_path / "triple.cpp"], ["-O0"])
            return lambda x: offered.append(shard.coordinate) or torch.ops.toy_pack.triple(x)

    pack, x = Pack(), torch.arange(6.0)
    plugins().manager.register(pack)
    try:
        assert torch.equal((dt.distribute_tensor(x, mesh, [dt.Shard(0)]) * 3).full_tensor(), x * 3)
    finally:
        plugins().manager.unregister(pack)
    assert set(offered) == {(0,), (1,)}


def test_load_ops_refuses_bad_arguments(source):
    with pytest.raises(ValueError, match="name"):
        dtorch_native.load_ops("../up", [source])
    with pytest.raises(TypeError, match="list"):
        dtorch_native.load_ops("tiny", source)
    with pytest.raises(ValueError, match="not a header"):
        dtorch_native.load_ops("tiny", [source.with_suffix(".h")])
    source.write_text("int absent(); int value = absent();")
    with pytest.raises(dtorch_native.BuildError, match=r"cannot be loaded.*absent"):
        dtorch_native.load_ops("tiny", [source])


@long
@pytest.mark.parametrize("command", ["g++", "clang++"])
@pytest.mark.parametrize("part", ["module", *_instruction_sets.supported()])
def test_the_sources_compile_without_a_warning(command, part):
    if not shutil.which(command):
        pytest.skip(f"needs {command}")
    library = _loader.module_library() if part == "module" else _loader.kernels_library(part)
    for path, flags in library.units.items():
        strict = ["-std=c++20", "-Wall", "-Wextra", "-Werror", "-c", "-o", os.devnull]
        subprocess.run([command, *strict, *flags, path], check=True)
