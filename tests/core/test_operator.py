import logging

import pytest
import torch

import dtorch_core as dt
from dtorch_core import Partial, Replicate, Shard
from toys import elementwise

WHOLE = torch.arange(12.0).view(4, 3)


def no_rows(self):
    return dt.PlacementSignature()


def test_a_call_takes_either_kind_of_tensor(mesh):
    double = elementwise(lambda x, shard: x * 2)
    y = double(dt.distribute_tensor(WHOLE, mesh, [Shard(1)]))
    assert y.placements == (Shard(1),)
    assert torch.equal(y.full_tensor(), WHOLE * 2)
    assert type(double(WHOLE)) is torch.Tensor
    assert double(WHOLE, device_mesh=mesh).placements == (Replicate(),)


def test_inference_runs_once_for_each_distinct_call(mesh):
    seen = []
    op = elementwise(lambda x, shard: x.clone(), check_input=lambda self: seen.append(self.param.value))
    x = dt.ones(4, device_mesh=mesh)
    for value in (1, 1.0, True, 0.0, -0.0) * 3:
        op(x, value=value)
    assert [repr(value) for value in seen] == ["1", "1.0", "True", "0.0", "-0.0"]


def test_cached_torch_calls_keep_equal_numbers_apart(mesh):
    x = dt.ones(2, device_mesh=mesh, dtype=torch.bool)
    for value in (1, 1.0, True, 0.0, -0.0) * 3:
        got, expected = (x * value).full_tensor(), torch.ones(2, dtype=torch.bool) * value
        assert (got.dtype, str(got)) == (expected.dtype, str(expected))


def test_a_repeated_method_still_meets_autograd_and_modes(mesh):
    x, w = dt.ones(2, device_mesh=mesh), dt.ones(2, device_mesh=mesh)
    for _ in range(3):
        x * w
    assert (x * w.requires_grad_()).grad_fn is not None
    seen = []

    class Spy(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func.__name__)
            return func(*args, **kwargs or {})

    with torch.no_grad(), Spy():
        x * w
    assert "mul" in seen


def test_a_refused_call_raises_at_once_and_records_nothing(mesh):
    x, y = dt.ones(4, device_mesh=mesh), dt.ones(3, device_mesh=mesh)
    with dt.trace() as trace:
        with pytest.raises(dt.InputError, match="must match"):
            x + y
        with pytest.raises(IndexError):
            x.sum(3)
        with pytest.raises(dt.PlacementError, match="different meshes"):
            x + dt.ones(4, device_mesh=dt.DeviceMesh("cpu", [2, 3]))
    assert [record.op_type for record in trace.operators] == ["dtorch::fill"]


def test_an_implicit_collective_is_traced_to_its_line_and_logged(mesh, caplog):
    op = elementwise(lambda x, shard: x.cumsum(0), placement_signature=no_rows)
    x = dt.distribute_tensor(WHOLE, mesh, [Shard(0)])
    with dt.trace() as trace, caplog.at_level(logging.INFO, "dtorch"):
        y = op(x)
    (record,) = trace.collectives
    assert (record.kind, record.implicit) == ("all_gather", True)
    assert "toys.py:" in record.location
    assert "implicit all_gather" in caplog.text
    assert torch.equal(y.full_tensor(), WHOLE.cumsum(0))


def test_the_cheapest_redistribution_wins(mesh):
    big, small = (dt.ones(n, 64, device_mesh=mesh, placements=[Shard(1)]) for n in (64, 1))
    rows = big.redistribute(placements=[Shard(0)])
    with dt.trace() as trace:
        assert (rows + small).placements == (Shard(0),)
    assert [(record.kind, record.bytes) for record in trace.collectives] == [("all_gather", 256)]


def test_a_partial_is_reduced_once(mesh):
    p = dt.from_local_tensors([WHOLE, -2 * WHOLE], mesh, [Partial()])
    with dt.trace() as trace:
        results = [p.relu(), p.exp(), p * 2, p.full_tensor()]
    assert [record.kind for record in trace.collectives] == ["all_reduce"]
    assert results[0].placements == results[2].placements == (Replicate(),)
    assert torch.equal(results[2].full_tensor(), -2 * WHOLE)


def test_strict_explains_and_its_advice_works(mesh):
    p = dt.ones(4, device_mesh=mesh, placements=[Partial()])
    p.clone().relu()  # so that the refusal below comes from a cached inference
    with dt.strict():
        with pytest.raises(dt.PlacementError) as caught:
            p.relu()
        assert p.redistribute(placements=[Replicate()]).relu().tolist() == [1] * 4
        assert (dt.ones(4, device_mesh=mesh, placements=[Shard(0)]) + torch.ones(4)).tolist() == [2] * 4
    for part in (
        "aten.relu",
        "[Partial()]",
        "[Shard(0)] -> [Shard(0)]",
        ".redistribute(placements=[Replicate()])",
    ):
        assert part in str(caught.value)


def test_the_fallback_is_listed_and_can_be_forbidden(mesh):
    x = dt.distribute_tensor(WHOLE[:3], mesh)
    with dt.trace() as trace, dt.strict():
        assert torch.equal(torch.histc(x, 4).full_tensor(), torch.histc(WHOLE[:3], 4))
    assert [record.name for record in trace.fallbacks] == ["aten.histc.default"]
    with dt.strict(fallbacks=False), pytest.raises(dt.PlacementError, match="fallback"):
        torch.histc(x, 4)


def test_a_decomposition_is_recorded_once_and_comes_before_anything_implicit(mesh):
    calls = []

    def decompose(self, inputs):
        calls.append(self.inputs[0].placements)
        return inputs[0] - inputs[0].sum().redistribute(placements=[Replicate()])

    centre = elementwise(lambda x, shard: x - x.sum(), placement_signature=no_rows, decompose=decompose)
    with dt.strict():
        for whole in (WHOLE, WHOLE * 2):
            y = centre(dt.distribute_tensor(whole, mesh, [Shard(0)]))
            assert y.placements == (Shard(0),)
            assert torch.equal(y.full_tensor(), whole - whole.sum())
        centre(dt.distribute_tensor(WHOLE, mesh))
    assert calls == [(Shard(0),)]


def test_a_decomposition_cannot_hide_communication_or_read_values(mesh):
    x = dt.distribute_tensor(WHOLE, mesh, [Shard(0)])
    hides = elementwise(None, placement_signature=no_rows, decompose=lambda self, xs: xs[0] - xs[0].amax())
    hides(x)
    with dt.strict(), pytest.raises(dt.PlacementError):
        hides(x)
    reads = elementwise(
        None, placement_signature=no_rows, decompose=lambda self, xs: xs[0] * xs[0].sum().item()
    )
    with pytest.raises(dt.PluginError, match="cannot read values"):
        reads(x)


def test_a_result_never_shares_memory_unless_declared(mesh):
    lazy_kernel = elementwise(lambda x, shard: x)
    lazy_decomposition = elementwise(None, placement_signature=no_rows, decompose=lambda self, xs: xs[0])
    x = dt.distribute_tensor(WHOLE, mesh, [Shard(0)])
    for op in (lazy_kernel, lazy_decomposition) * 2:
        op(x).zero_()
    assert torch.equal(x.full_tensor(), WHOLE)


def test_a_kernel_is_held_to_the_inferred_meta(mesh):
    with pytest.raises(dt.WorkerError, match=r"gave torch.float64"):
        elementwise(lambda x, shard: x.double())(dt.ones(4, device_mesh=mesh)).full_tensor()


def test_an_operator_without_outputs_answers_for_each_device(mesh):
    op = elementwise(
        None,
        infer_output_size=lambda self: 0,
        infer_output_meta=lambda self: [],
        placement_signature=lambda self: dt.PlacementSignature.builder().add([Shard(0)], []).finish(),
        compute=lambda self, inputs, shard: (
            shard.coordinate,
            shard.input_ranges[0][0].start,
            len(inputs[0]),
        ),
    )
    assert op(dt.ones(5, device_mesh=mesh, placements=[Shard(0)])).result() == [((0,), 0, 3), ((1,), 3, 2)]


def test_backward_is_used_or_its_absence_is_an_error(mesh):
    x = dt.ones(4, device_mesh=mesh, placements=[Shard(0)], requires_grad=True)
    triple = elementwise(lambda x, shard: x * 3, backward=lambda self, grads, inputs, outputs: [grads[0] * 3])
    triple(x).sum().backward()
    assert x.grad.tolist() == [3] * 4
    with pytest.raises(dt.PluginError, match="no backward"):
        elementwise(lambda x, shard: x * 3)(x).sum().backward()


def test_an_incomplete_operator_is_refused():
    with pytest.raises(dt.PluginError, match="compute and infer_output_meta"):
        dt.register(type("Empty", (dt.Operator,), {}))
    with pytest.raises(dt.PluginError, match="no operator takes"):
        dt.call(type("Unknown", (dt.OpParam,), {})(), WHOLE)


def test_a_param_that_could_change_is_refused(mesh):
    with pytest.raises(dt.InputError, match="must be hashable"):
        elementwise(lambda x, shard: x + 1)(dt.ones(2, device_mesh=mesh), value=[1.0])


def test_a_kernel_that_only_sometimes_returns_its_input(mesh):
    clean = elementwise(lambda x, shard: x.nan_to_num() if x.isnan().any() else x)
    for _ in range(3):
        clean(dt.full((2,), torch.nan, device_mesh=mesh))
    x = dt.ones(2, device_mesh=mesh)
    clean(x).add_(1)
    assert x.tolist() == [1, 1]


def test_a_decomposition_is_not_recorded_with_the_callers_autocast(mesh):
    square = elementwise(
        None, placement_signature=no_rows, decompose=lambda self, xs: (xs[0] @ xs[0]).float()
    )
    whole = torch.randn(4, 4)
    x = dt.distribute_tensor(whole, mesh, [Shard(0)])
    with torch.autocast("cpu"):
        square(x)
    torch.testing.assert_close(square(x).full_tensor(), whole @ whole)
