import re
import textwrap
from pathlib import Path

import pytest
import torch

import dtorch_core as dt
import dtorch_testing
from dtorch_ops_example import count_calls, decay, row_dot

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    "placement", [dt.Shard(0), dt.Shard(1), dt.Shard(1, groups=2), dt.Partial()], ids=repr
)
def test_decay_and_its_gradient_equal_plain_torch(mesh, placement):
    plain = torch.randn(3, 6, requires_grad=True)
    x = dt.distribute_tensor(plain, mesh, [placement])
    with dt.strict():
        y = decay(x, 0.5)
    expected = plain * 0.5 ** torch.arange(6)
    torch.testing.assert_close(y.full_tensor(), expected)
    weights = torch.randn(3, 6)
    (grad,) = torch.autograd.grad(y.full_tensor(), x, weights)
    torch.testing.assert_close(grad.full_tensor(), torch.autograd.grad(expected, plain, weights)[0])


def test_decay_refuses_integers():
    with pytest.raises(dt.InputError, match="needs floats"):
        decay(torch.arange(3), 0.5)


def test_row_dot_leaves_a_pending_sum(mesh):
    a, b = torch.randn(2, 3, 5)
    shards = [dt.distribute_tensor(x, mesh, [dt.Shard(1)]) for x in (a, b)]
    with dt.strict(fallbacks=False):
        y = row_dot(*shards, 2.0)
    assert y.placements == (dt.Partial(),)
    torch.testing.assert_close(y.full_tensor(), torch.linalg.vecdot(a, b) * 2)


def test_the_observer_counts_only_the_calls_inside(mesh):
    x = decay(dt.ones(4, device_mesh=mesh), 0.5)
    with count_calls() as counts:
        x = decay(decay(x, 0.5), 0.25)
    decay(x, 0.5).full_tensor()
    assert counts == {"example::decay": 2}


def test_the_kit_varies_the_rate_and_the_rank_of_its_one_example(monkeypatch):
    (check,) = dtorch_testing.checks("example::decay", device="cpu", examples=25)
    seen, check_input = set(), check.operator.check_input

    def watched(operator):
        seen.add((operator.param.rate, operator.inputs[0].ndim))
        check_input(operator)

    monkeypatch.setattr(check.operator, "check_input", watched)
    check()
    assert len({rate for rate, _ in seen}) > 3
    assert len({ndim for _, ndim in seen}) > 2


def test_the_tutorial_quotes_real_files():
    page = (ROOT / "docs/packs/writing-operators.md").read_text(encoding="utf-8")
    quotes = re.findall(r"<!-- from (\S+) -->\n```(?:py|toml)\n(.*?)```", page, re.DOTALL)
    assert len(quotes) == page.count("```py\n") + page.count("```toml\n") > 0
    for name, quote in quotes:
        source = (ROOT / name).read_text(encoding="utf-8")
        assert quote in source or textwrap.indent(quote, "    ") in source, f"{name} lacks:\n{quote}"


def test_the_reference_lists_every_hook_and_overridable_name():
    from dtorch_core import hookspecs

    page = (ROOT / "docs/packs/hooks.md").read_text(encoding="utf-8")
    hooks = [name for name in vars(hookspecs) if name.startswith("dtorch_")]
    members = [name for name, value in vars(dt.Operator).items() if not getattr(value, "__final__", False)]
    assert [name for name in hooks + members if name[0] != "_" and f"`{name}" not in page] == []
