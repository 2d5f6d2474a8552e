"""The kit's own behaviour: what it varies, its hints and hooks, and what it leaves alone."""

import re
from contextlib import nullcontext
from dataclasses import dataclass, replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.database import InMemoryExampleDatabase

import dtorch_core as dt
import dtorch_testing
from dtorch_testing import _compat
from dtorch_testing._checks.compare import Expected
from dtorch_testing._checks.one_device import check_one_device, rehearse_on_cpu
from dtorch_testing._errors import Fault, Refused
from dtorch_testing._memory import laid_out_like, rearranged
from dtorch_testing._shards import unequal_terms
from testing import planted


def watched(base):
    """A variant of an operator that lists the operands and tensors that `compute` gets."""

    class Watched(base):
        seen = []  # noqa: RUF012

        def compute(self, inputs, shard):
            self.seen.append((self.inputs, list(inputs), shard))  # a runner empties its list afterwards
            return super().compute(inputs, shard)

    return Watched


def test_it_varies_sizes_dtypes_layouts_meshes_and_cuts(register):
    class Cube(planted.Relu):
        shapes = ((4, 6, 4),)

    cls = register(watched(Cube))
    assert dtorch_testing.check_operator(cls, examples=100).status == "passed"
    operands = [operands[0] for operands, _, _ in cls.seen]
    assert {0, 1, 2, 7, 129, 257} <= {n for x in operands for n in x.shape}
    assert all(x.shape[0] == x.shape[2] for x in operands)
    assert {x.dtype for x in operands} == {torch.float16, torch.bfloat16, torch.float32, torch.float64}
    assert {x.device_mesh.ndim for x in operands} == {1, 2, 3}
    large = [x for x in operands if min(x.shape) > 1]
    assert any(0 in x.stride for x in large), "broadcast"
    assert any(x.meta.has_order([0, 2, 1]) for x in large), "channels last"
    assert any(x.stride[0] < x.stride[1] and 0 not in x.stride for x in large), "transposed"
    assert any(x.meta.compact() != x.meta and 0 not in x.stride for x in large), "sliced"
    assert any(sum(p.is_shard(0) for p in x.placements) > 1 for x in operands), "nested"
    assert any(len(ranges) > 1 for _, _, shard in cls.seen for ranges in shard.input_ranges[0]), "grouped"
    assert any(inputs[0].isnan().any() for _, inputs, _ in cls.seen)
    sizes = [x.abs().max() for _, (x,), _ in cls.seen if x.numel() > 5 and x.isfinite().all()]
    assert any(0 < size < 1e-4 for size in sizes)
    assert any(size > 1e3 for size in sizes)


def test_sizes_that_depend_on_each_other_still_vary(register):
    cls = register(watched(planted.GroupScale))
    assert dtorch_testing.check_operator(cls, examples=20).status == "passed"
    assert len({operands[0].shape for operands, _, _ in cls.seen}) > 2


def test_a_size_that_the_param_fixes_is_only_a_note(register):
    class Fixed(planted.Relu):
        def check_input(self):
            if self.inputs[0].shape != (4, 6):
                raise dt.InputError("the shape is fixed")

    report = dtorch_testing.check_operator(register(Fixed), examples=50)
    assert report.status == "passed"
    assert report.notes == [f"it refused every {kind} but those of its examples" for kind in ("rank", "size")]


def test_hints_keep_values_and_layouts(register):
    class Fussy(planted.Lookup):
        @classmethod
        def check_hints(cls, param):
            return dt.CheckHints(keep_values=[1], keep_layouts=[0])

    cls = register(watched(Fussy))
    report = dtorch_testing.check_operator(cls, examples=15)
    assert (report.status, report.hints) == ("passed", ["keep_values=[1]", "keep_layouts=[0]"])
    assert "hints: keep_values=[1], keep_layouts=[0]" in str(report)
    for (table, index), (_, values), shard in cls.seen:
        assert table.meta.has_order([0, 1])
        if index.placements == (dt.Replicate(),) and values.any() and not values.eq(1).all():
            assert values.tolist() == [6, 0, 3, 3, 1], shard


@pytest.mark.parametrize(
    ("base", "hints"),
    [
        (planted.MixedDtypesRefusedLate, dt.CheckHints(late_errors=True)),
        (planted.ApproximatesTorch, dt.CheckHints(tolerance=1e7)),
        (planted.WrongBackward, dt.CheckHints(surrogate_gradient=True)),
        (planted.WrongForANegativeDim, dt.CheckHints(params={"dim": [0, 1]})),
    ],
)
def test_a_hint_excuses_what_it_names(register, base, hints):
    cls = type("Excused", (base,), {"check_hints": classmethod(lambda cls, param: hints)})
    assert dtorch_testing.check_operator(register(cls), examples=15).status == "passed"


def test_a_seed_fixes_the_cases(register):
    def cases(seed):
        cls = register(watched(planted.Mean))
        dtorch_testing.check_operator(cls, examples=8, seed=seed)
        # Sorted, since the devices of a replay run on threads of their own.
        return sorted(repr((operands[0].placements, inputs)) for operands, inputs, _ in cls.seen)

    assert cases(1) == cases(1) != cases(2)


def test_examples_sets_the_number_of_varied_cases(register):
    none, some = (dtorch_testing.check_operator(register(planted.Relu), examples=n) for n in (0, 30))
    assert (none.rows_reached, none.rows) == (2, 2)
    assert (none.varied, some.varied) == (0, 30)
    assert some.cases > none.cases + 30


def test_decompositions_are_counted(register):
    assert dtorch_testing.check_operator(register(planted.SoftmaxDecomposed), examples=15).decomposed > 5


def test_a_packs_strategy_finds_what_the_examples_cannot(register, monkeypatch):
    class Scale(planted.Relu):
        def kernel(self, x, shard):
            return x.cumsum(0) if self.param.value == "scan" else x

    assert dtorch_testing.check_operator(register(Scale), examples=20).status == "passed"
    strategy = st.tuples(st.just(planted.Param("scan")), st.just([torch.ones(4, 2)]))
    monkeypatch.setattr(dt.OperatorFactory, "test_strategies", lambda self, cls: [strategy])
    (failure,) = dtorch_testing.check_operator(Scale, shrink=False).failures
    assert "param = Param(value='scan')" in failure.snippet


def test_the_report_says_what_it_checked_and_what_not(register):
    class Named(planted.Relu):
        def table(self):
            return []

        @classmethod
        def examples(cls):
            yield planted.Param("only"), [torch.randn(4, 6)]

    assert dtorch_testing.check_operator(register(Named), examples=10).unchecked == [
        "gradients: it defines no backward()",
        "other values of value: no type or hint offers any",
        "rows: it has none, so it always runs on whole tensors",
    ]
    report = dtorch_testing.check_operator(register(planted.Cube), examples=10)
    assert (report.unchecked, set(report.checked)) == ([], {"gradient formula", "gradients", "replay"})
    (line,) = dtorch_testing.check_operator(planted.Cube, examples=0).unchecked
    assert line.startswith("replay: the run was too short")


def test_a_failure_is_stored_and_replayed_before_any_new_call(register):
    cls, database = register(watched(planted.WrongForALowerRank)), InMemoryExampleDatabase()
    settings.register_profile("remembering", database=database)
    settings.load_profile("remembering")
    try:
        first = dtorch_testing.check_operator(cls)
        again = dtorch_testing.check_operator(cls, seed=1, examples=1)
    finally:
        settings.load_profile("dtorch")
    assert again.failures[0].snippet == first.failures[0].snippet
    assert dtorch_testing.check_operator(cls, seed=1, examples=1).status == "passed"


@pytest.mark.parametrize("strategy", [st.just("no pair"), st.builds(lambda: 1 / 0), "no strategy"], ids=repr)
def test_a_broken_strategy_is_a_failure(register, monkeypatch, strategy):
    monkeypatch.setattr(dt.OperatorFactory, "test_strategies", lambda self, cls: [strategy])
    (failure,) = dtorch_testing.check_operator(register(planted.Relu)).failures
    assert failure.check == "contract"


@dataclass(frozen=True)
class ShrinkParam(dt.OpParam):
    lambd: float


class Shrink(planted.BoundTanh):
    """It lists an overload and has no to_torch."""

    param_type = ShrinkParam
    torch_ops = (torch.ops.aten.hardshrink.default,)
    overrides = True
    to_torch = dt.Operator.to_torch

    @classmethod
    def from_torch(cls, op, args, kwargs):
        return ShrinkParam(*args[1:] or [0.5]), args[:1]

    @classmethod
    def examples(cls):
        yield ShrinkParam(0.25), [torch.randn(4, 6)]


def test_without_to_torch_the_call_is_worked_out_from_the_schema(register):
    (failure,) = dtorch_testing.check_operator(register(Shrink), shrink=False).failures
    assert "against aten.hardshrink.default" in failure.problem


def test_it_says_so_if_that_cannot_be_done(register):
    class Rescaled(Shrink):
        @classmethod
        def from_torch(cls, op, args, kwargs):
            return ShrinkParam(2 * args[1]), args[:1]

        def decompose(self, inputs):
            return None

    report = dtorch_testing.check_operator(register(Rescaled), examples=5)
    assert "equality with torch, for 1 examples: define to_torch()" in report.unchecked
    assert any("decompose: it took no case" in line for line in report.unchecked)


@pytest.mark.parametrize("name", ["threads", "inline", "meta"])
def test_it_leaves_the_users_runtime_and_generator_alone(register, name):
    dt.init(name)
    x = dt.distribute_tensor(torch.arange(4.0), dt.init_device_mesh("cpu", (2,)), [dt.Shard(0)])
    state = torch.get_rng_state()
    assert dtorch_testing.check_operator(register(planted.SoftmaxDecomposed), examples=10).status == "passed"
    assert torch.equal(state, torch.get_rng_state())
    if name == "meta":
        with pytest.raises(dt.DTorchError, match="'meta' executor"):
            x.full_tensor()
    else:
        assert x.redistribute().tolist() == [0, 1, 2, 3]


def test_a_check_fails_as_a_hypothesis_test_does(register):
    (check,) = dtorch_testing.checks(register(planted.WrongForBool), device="cpu")
    with pytest.raises(AssertionError, match=r"(?s)planted::operator on cpu failed.*To reproduce") as caught:
        check()
    (note,) = caught.value.__notes__
    assert re.search(r"(?s)conforms\(.*call=Call\(planted::operator, BoolParam\(value=True\)", note), note


def test_without_a_gpu_cuda_is_skipped_unless_it_is_asked_for(register, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    on_cpu, on_cuda = dtorch_testing.checks(register(planted.Relu))
    assert on_cuda == replace(on_cpu, device="cuda")
    with pytest.raises(pytest.skip.Exception, match="no GPU"):
        on_cuda()
    with pytest.raises(dt.DeviceError, match="no GPU"):
        dtorch_testing.checks(planted.Relu, device="cuda")


def test_a_bad_index_never_reaches_a_gpu(register):
    def on_cuda(index):
        return dtorch_testing.Call(
            register(planted.Lookup), planted.Param(), [torch.eye(3).half(), torch.tensor([index])], "cuda"
        )

    rehearse_on_cpu(on_cuda(2))
    with pytest.raises(Refused, match="index out of range"):
        check_one_device(on_cuda(3))


@pytest.mark.parametrize(
    ("cls", "value", "outcome"),
    [
        (planted.RaisesOnSomeValues, torch.nan, pytest.raises(Fault, match="to refuse values")),
        (planted.WrongForLargeValues, 1e4, nullcontext()),
    ],
)
def test_the_rehearsal_for_a_gpu_takes_no_fault_for_a_refusal(register, cls, value, outcome):
    with outcome:
        rehearse_on_cpu(
            dtorch_testing.Call(register(cls), planted.Param(), [torch.full((4, 6), value)], "cuda")
        )


@pytest.mark.parametrize(
    ("function", "values", "dtype", "got", "same"),
    [
        (torch.prod, [0, 300, 300], torch.float16, torch.nan, True),
        (torch.prod, [1e200, 1e200, 0], torch.float64, 0, True),
        (torch.prod, [torch.inf, 1e-30, 1e-30], torch.float32, torch.nan, True),
        (torch.sum, [torch.inf, -4e4, -4e4], torch.float16, torch.nan, True),
        (torch.prod, [0, 300, 300], torch.float32, torch.nan, False),
        (torch.prod, [0, 300, 300], torch.float16, 1, False),
        (torch.prod, [torch.inf, 300, 300], torch.float16, 0, False),
        (torch.sum, [torch.inf, -4, -4], torch.float16, torch.nan, False),
        (torch.sum, [4e4, 4e4], torch.float16, 65504 / 2, False),
        (torch.atanh, 0.5, torch.float32, torch.nan, False),
        (torch.sqrt, -1, torch.float32, 1, False),
    ],
)
def test_nan_and_infinity_may_differ_only_where_some_order_overflows(function, values, dtype, got, same):
    inputs = [torch.tensor(values, dtype=dtype)]
    call = dtorch_testing.Call(planted.Relu, planted.Param(), inputs)
    expected = Expected(call, inputs, [function(*inputs)], lambda others: [function(*others)])
    with nullcontext() if same else pytest.raises(Fault, match="differs"):
        expected.compare("placement", "it", 0, torch.tensor(got, dtype=dtype))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: dtorch_testing.checks("planted::operater"), "Did you mean 'planted::operator'"),
        (lambda: dtorch_testing.checks(planted.Mean), "dt.register"),
        (lambda: dtorch_testing.checks(device="tpu"), "'cpu' or 'cuda'"),
        (lambda: dtorch_testing.check_operator(planted.Matmul, examples=-1), "from 0 up"),
        (lambda: dtorch_testing.example("planted::operator", 1), "has 1 examples"),
        (
            lambda: dtorch_testing.check_call(planted.Param(), [torch.ones(1, 1)], (2,), []),
            "lists of placements",
        ),
        (lambda: dtorch_testing.check_call(planted.Param(), [torch.eye(2), torch.eye(2).half()]), "refuses"),
    ],
)
def test_bad_arguments(register, call, words):
    register(planted.Matmul)
    with pytest.raises(dt.InputError, match=words):
        call()


DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int64, torch.bfloat16, torch.float16, torch.float64]


@given(st.sampled_from(DTYPES), st.sampled_from(["sum", "max", "min"]), st.integers(2, 6), st.integers(0, 99))
def test_the_terms_of_a_partial_differ_and_give_exactly_the_value(dtype, op, count, seed):
    value = torch.randn(200, generator=torch.Generator().manual_seed(seed), dtype=torch.float64) * 60
    value = (
        value > 0 if dtype == torch.bool else (value if dtype.is_floating_point else value.long()).to(dtype)
    )
    terms = unequal_terms(value, op, count, seed)
    stacked = torch.stack(terms).double()
    total = {"sum": stacked.sum, "max": stacked.amax, "min": stacked.amin}[op](0)
    assert torch.equal(
        total > 0 if dtype == torch.bool else total, value if dtype == torch.bool else value.double()
    )
    assert not any(torch.equal(terms[0], other) for other in [value, *terms[1:]])


@given(
    st.sampled_from(["contiguous", "transposed", "sliced", "broadcast", "channels-last"]), st.integers(0, 3)
)
def test_a_shard_lies_in_memory_as_the_whole_does(layout, dim):
    whole = rearranged(torch.arange(120.0).reshape(2, 3, 4, 5), layout, dim)
    copy = laid_out_like(whole, whole, "cpu")
    assert torch.equal(copy, whole)
    assert copy.stride() == whole.stride()


def test_the_private_names_of_torch_that_it_uses():
    arguments = _compat.arguments(torch.ops.aten.add.Tensor)
    assert [(a.name, a.kwarg_only) for a in arguments] == [("self", False), ("other", False), ("alpha", True)]
    declared = map(_compat.declared_type, _compat.arguments(torch.ops.aten.sum.dim_IntList))
    assert list(declared) == ["Tensor", "Optional[List[int]]", "bool", "Optional[ScalarType]"]
