"""Loading packs. Each test shows the loader a folder of made-up distributions, and no others."""

import importlib
import subprocess
import sys
import textwrap
import warnings

import importlib_metadata
import pytest

import dtorch_core as dt
from dtorch_core import _plugins
from dtorch_core._dispatch import intercepts
from dtorch_core._operators import factory

PACK = """
from dataclasses import dataclass
import torch, dtorch_core as dt

@dataclass(frozen=True)
class Param(dt.OpParam):
    pass

class Op(dt.Operator):
    op_type, param_type, overrides, torch_ops = {op_type!r}, Param, {overrides}, [{torch_ops}]
    infer_output_meta = compute = lambda *args: []

@dt.hookimpl
def dtorch_operators():
    return [Op]
"""


def pack(op_type, overrides=False, torch_ops=""):
    return PACK.format(op_type=op_type, overrides=overrides, torch_ops=torch_ops)


class Site:
    def __init__(self, folder, monkeypatch):
        self.folder, self.monkeypatch, self.points = folder, monkeypatch, []

    def add(self, name, source, requires="dtorch-core", point=None):
        module, info = f"made_up_{name}", self.folder / f"{name}_dist-1.0.dist-info"
        (self.folder / f"{module}.py").write_text(textwrap.dedent(source))
        info.mkdir()
        (info / "METADATA").write_text(f"Name: {name}-dist\nVersion: 1.0\nRequires-Dist: {requires}\n")
        (info / "entry_points.txt").write_text(f"[dtorch]\n{point or name} = {module}\n")
        self.points += importlib_metadata.Distribution.at(info).entry_points
        importlib.invalidate_caches()

    def load(self):
        """A new registry, the plugins by distribution, and the warnings."""
        with self.monkeypatch.context() as patch, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            patch.setattr(importlib_metadata, "entry_points", lambda group: self.points)
            plugins = _plugins.Plugins()
            patch.setattr(factory, "plugins", lambda: plugins)
            registry = dt.OperatorFactory()
        return registry, {p.distribution: p for p in plugins.found}, [str(w.message) for w in caught]


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("DTORCH_DISABLE_PLUGINS", raising=False)
    yield Site(tmp_path, monkeypatch)
    for name in [name for name in sys.modules if name.startswith("made_up_")]:
        del sys.modules[name]


def owners(registry):
    return {cls.op_type: registry.plugin_of(cls) for cls in registry.operators()}


BAD = pack("bad::op")


@pytest.mark.parametrize(
    ("source", "requires", "words"),
    [
        ("import no_such_module", "dtorch-core", "No module named 'no_such_module'"),
        ("def (", "dtorch-core", "SyntaxError"),
        ("raise SystemExit('no licence')", "dtorch-core", "no licence"),
        (BAD.replace("dtorch_operators", "dtorch_operator"), "dtorch-core", "no hook dtorch_operator;"),
        (BAD.replace("@dt.hookimpl", ""), "dtorch-core", "lacks the @dt.hookimpl"),
        (BAD + "@dt.hookimpl\ndef dtorch_fallback(overload): pass", "dtorch-core", "overload"),
        (BAD.replace("return [Op]", "return [Op, 1 / 0]"), "dtorch-core", "ZeroDivisionError"),
        (BAD.replace("return [Op]", "return [Op, Param]"), "dtorch-core", "not a subclass of dt.Operator"),
        (BAD + "@dt.hookimpl\ndef dtorch_decompositions(): return 3", "dtorch-core", "TypeError"),
        (BAD, "dtorch-core>=9", "it needs dtorch-core>=9"),
        (BAD, "DTorch_Core (<0.0.1)", "it needs DTorch_Core<0.0.1"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_bad_plugin_is_skipped_with_a_warning_and_the_rest_work(site, source, requires, words):
    site.add("able", pack("able::op"))
    site.add("bad", source, requires)
    site.add("calm", pack("calm::op"))
    registry, plugins, (warning,) = site.load()
    assert owners(registry) == {"able::op": "able", "calm::op": "calm"}
    assert [plugin.status for plugin in plugins.values()] == ["loaded", "failed", "loaded"]
    assert "bad-dist 1.0" in warning
    assert words in warning
    assert words in plugins["bad-dist"].error


@pytest.mark.parametrize("requires", ["dtorch-core>=9; extra == 'next'", "dtorch-core-tools>=9"])
def test_other_requirements_do_not_count(site, requires):
    site.add("able", pack("able::op"), requires)
    assert owners(site.load()[0]) == {"able::op": "able"}


def test_a_hook_of_a_later_core_may_be_optional(site):
    site.add("able", pack("able::op") + "@dt.hookimpl(optionalhook=True)\ndef dtorch_future(): pass")
    assert owners(site.load()[0]) == {"able::op": "able"}


def test_two_entry_points_of_one_name_both_load(site):
    site.add("one", pack("one::op"), point="same")
    site.add("two", pack("two::op"), point="same")
    assert owners(site.load()[0]) == {"one::op": "same", "two::op": "same"}


RELU = "torch.ops.aten.relu.default"


@pytest.mark.parametrize("overrides", [False, True])
@pytest.mark.parametrize(("second", "torch_ops"), [("one::op", ""), ("two::op", RELU)])
def test_two_claims_are_an_error_that_names_both(site, second, torch_ops, overrides):
    site.add("one", pack("one::op", overrides, torch_ops))
    site.add("two", pack(second, overrides, torch_ops))
    with pytest.raises(dt.PluginError, match=r"one-dist 1\.0.* and .*two-dist 1\.0.*overrides = True"):
        site.load()


@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize("winner", ["one", "two"])
def test_the_pack_that_overrides_wins_in_any_order(site, winner, backwards):
    for name in ["one", "two"][:: -1 if backwards else 1]:
        site.add(name, pack("same::op", name == winner, RELU))
    registry, _, warned = site.load()
    assert (owners(registry), warned) == ({"same::op": winner}, [])
    assert [registry.plugin_of(registry.for_torch(op)) for op in registry.torch_ops()] == [winner]


def test_decompositions_are_tried_in_order_of_name_not_of_loading(site):
    site.add(
        "zed", "import dtorch_core as dt\n@dt.hookimpl\ndef dtorch_decompositions(): return {'a::op': max}"
    )
    site.add("able", pack("a::op") + "@dt.hookimpl\ndef dtorch_decompositions(): return {'a::op': min}")
    for _ in range(2):
        registry = site.load()[0]
        assert registry.decompositions(registry.operators()[0]) == [min, max]
        site.points.reverse()


@pytest.mark.parametrize("names", ["bad", "other, bad-dist", "Bad_Dist"])
def test_a_disabled_plugin_is_not_even_imported(site, monkeypatch, names):
    site.add("able", pack("able::op"))
    site.add("bad", "raise ImportError")
    monkeypatch.setenv("DTORCH_DISABLE_PLUGINS", names)
    registry, plugins, warned = site.load()
    assert (owners(registry), plugins["bad-dist"].status, warned) == ({"able::op": "able"}, "disabled", [])


INTERCEPT = """
import torch, dtorch_core as dt

@torch.library.custom_op("acme::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2

@dt.hookimpl
def dtorch_intercepts():
    return {torch.ops.acme.twice.default: lambda proceed, x: x + x}
"""


def test_a_pack_can_intercept_an_overload_before_autograd(site):
    site.add("acme", INTERCEPT)
    script = """
        import torch, dtorch_core as dt
        x = dt.ones(2, device_mesh=dt.init_device_mesh("cpu", (2,)), requires_grad=True)
        torch.ops.acme.twice(x).sum().backward()  # the op itself has no derivative
        print(x.grad.tolist(), torch.ops.acme.twice(torch.ones(1)).tolist())
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    assert subprocess.check_output(command, cwd=site.folder, text=True) == "[2.0, 2.0] [2.0]\n"


def test_an_operator_may_be_registered_before_the_intercepts_are():
    script = """
        import torch, dtorch_core as dt
        from dtorch_ops_standard._fallback.fallback import Fallback
        dt.register(Fallback)
        x = dt.ones(1, 1, 2, 2, device_mesh=dt.init_device_mesh("cpu", (1,)), requires_grad=True)
        print(torch.nn.functional.scaled_dot_product_attention(x, x, x).sum().item())
    """
    assert subprocess.check_output([sys.executable, "-c", textwrap.dedent(script)], text=True) == "4.0\n"


def test_intercepts_that_are_malformed_or_clash_are_refused(site, monkeypatch):
    source = "import torch, dtorch_core as dt\n@dt.hookimpl\ndef dtorch_intercepts(): return {{{}: max}}"
    site.add("bad", source.format("torch.ops.aten.relu"))
    site.add("core", source.format("torch.ops.aten.as_strided.default"))
    site.add("one", source.format(RELU))
    site.add("two", source.format(RELU))
    monkeypatch.setattr(importlib_metadata, "entry_points", lambda group: site.points)
    monkeypatch.setattr(intercepts, "plugins", _plugins.Plugins)
    clash = pytest.raises(dt.PluginError, match=r"aten.relu.default is offered by both one .* and two")
    with pytest.warns(match="by the core itself|must map overloads") as warned, clash:
        intercepts.install.__wrapped__(print)
    assert len(warned) == 2


def test_loading_the_installed_plugins_imports_nothing_heavy():
    heavy = {"hypothesis", "pytest", "transformers", "torch._dynamo", "torch._inductor"}
    script = f"import sys, dtorch_core as dt; dt.OperatorFactory.default(); print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
