"""dt.LibraryOperator: a torch.library op, a rule and an example make a sharded, checked operator."""

import pickle

import pytest
import torch
from torch import Tensor

import dtorch_core as dt
import dtorch_testing
from dtorch_core import _compat


@torch.library.custom_op("kit_tests::affine", mutates_args=())
def affine(x: Tensor, bias: Tensor | None = None, *, scale: float = 2.0) -> tuple[Tensor, Tensor]:
    y = (x * scale if bias is None else x * scale + bias).contiguous()
    return y, y.sum(-1)


affine.register_fake(affine._init_fn)


class Affine(dt.LibraryOperator):
    op = affine
    rule = "m n, n -> m n, m"

    @classmethod
    def examples(cls):
        yield cls.example(torch.randn(4, 6))
        yield cls.example(torch.randn(4, 6), torch.randn(6), scale=0.5)


@torch.library.custom_op("kit_tests::accumulate", mutates_args=["total"])
def accumulate(total: Tensor, parts: list[Tensor]) -> None:
    for part in parts:
        total.add_(part)


class Accumulate(dt.LibraryOperator):
    op = torch.ops.kit_tests.accumulate
    rule = "..., ..., ... ->"

    @classmethod
    def examples(cls):
        yield cls.example(torch.randn(4, 6), [torch.randn(4, 6), torch.randn(6)])


@torch.library.custom_op("kit_tests::unfaked", mutates_args=())
def unfaked(x: Tensor) -> Tensor:
    return x + 1


@pytest.mark.parametrize("cls", [Affine, Accumulate])
def test_it_passes_the_kit(register, cls):
    report = dtorch_testing.check_operator(register(cls), examples=15)
    assert (report.status, report.notes) == ("passed", []), str(report)
    assert report.rows_reached >= 2


def test_a_wrong_rule_is_caught(register):
    class Wrong(Affine):
        def placement_signature(self):
            """It is linear, but not with a bias."""
            total = dt.Partial()
            return (
                dt.PlacementSignature.builder().add([total, dt.Replicate()], [total] * 2, safe=True).finish()
            )

    (failure,) = dtorch_testing.check_operator(register(Wrong), shrink=False).failures
    assert failure.rows == ["[Partial(), Replicate()] -> [Partial(), Partial()]"]


def doubling(name, slope):
    """An operator for a custom op that doubles, and whose autograd formula multiplies by `slope`."""
    op = torch.library.custom_op(f"kit_tests::{name}", mutates_args=(), schema="(Tensor x) -> Tensor")(double)
    op.register_fake(double)
    op.register_autograd(lambda ctx, grad: grad * slope)
    examples = classmethod(lambda cls: [cls.example(torch.randn(4, 6))])
    cls = globals()[name] = type(
        name,
        (dt.LibraryOperator,),
        {"op": op, "rule": "... -> ...", "examples": examples, "__module__": __name__},
    )
    return cls


def double(x):
    return (x * 2).contiguous()


def test_its_autograd_formula_is_held_to_finite_differences(register):
    report = dtorch_testing.check_operator(register(doubling("right", 2)), examples=10)
    assert (report.status, report.unchecked) == ("passed", []), str(report)
    (failure,) = dtorch_testing.check_operator(register(doubling("wrong", 2.1)), shrink=False).failures
    assert (failure.check, "finite differences" in failure.problem) == ("gradient", True)


def test_the_arguments_of_the_call_vary(register):
    class Wrong(Affine):
        def compute(self, inputs, shard):
            whole = inputs[0].shape == self.inputs[0].shape
            return affine(*inputs, scale=self.param["scale"] if whole else abs(self.param["scale"]))

    (failure,) = dtorch_testing.check_operator(register(Wrong), shrink=False).failures
    assert "('scale', -" in failure.falsifying


def test_a_rank_that_the_rule_does_not_name_runs_whole(register, mesh):
    register(Affine)
    x = torch.randn(2, 3, 5)
    y, total = affine(dt.distribute_tensor(x, mesh, [dt.Shard(0)]))
    torch.testing.assert_close((y.full_tensor(), total.full_tensor()), affine(x))


def test_a_torch_call_runs_on_shards_without_communication(register, mesh):
    register(Affine)
    x, bias = torch.randn(3, 5), torch.randn(5)
    sharded = dt.distribute_tensor(x, mesh, [dt.Shard(1)])
    with dt.strict(fallbacks=False):
        y, total = affine(sharded, bias)
    assert (y.placements, total.placements) == ((dt.Shard(1),), (dt.Partial(),))
    torch.testing.assert_close((y.full_tensor(), total.full_tensor()), affine(x, bias))


def test_the_param_holds_every_argument_and_pickles():
    param, inputs = Affine.example(torch.ones(1, 1))
    assert (param["scale"], inputs[1]) == (2.0, None)
    assert pickle.loads(pickle.dumps(param)) == param == Affine.example(torch.ones(1, 1), None, scale=2.0)[0]
    with pytest.raises(dt.InputError, match="do not fit"):
        Affine.example(torch.ones(1, 1), size=3)


def test_mistakes_are_named(register, mesh):
    with pytest.raises(dt.PluginError, match=r"must be a torch\.library operator"):
        type("Plain", (dt.LibraryOperator,), {"op": torch.relu})
    with pytest.raises(dt.PluginError, match="needs one '->'"):
        type("Typo", (dt.LibraryOperator,), {"op": affine, "rule": "m n, n"})
    with pytest.raises(dt.PluginError, match="other than tensors"):
        type("Number", (dt.LibraryOperator,), {"op": torch.ops.aten.equal})
    register(type("Unfaked", (dt.LibraryOperator,), {"op": unfaked}))
    with pytest.raises(dt.PluginError, match="needs a fake kernel"):
        unfaked(dt.ones(2, device_mesh=mesh))
    register(Affine)
    with pytest.raises(dt.InputError, match="kit_tests::affine"):
        affine(dt.ones(2, 3, device_mesh=mesh), torch.ones(4))


def test_the_private_names_of_torch_that_it_uses():
    overload = torch.ops.kit_tests.affine.default
    assert [_compat.overload_of(op) for op in (affine, torch.ops.kit_tests.affine, overload)] == [
        overload
    ] * 3
