"""The public strategies, as an author would compose them."""

import enum
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Annotated, Literal

import pytest
import torch
from hypothesis import Phase, find, given, settings
from hypothesis import strategies as st

import dtorch_core as dt
import dtorch_testing
from dtorch_testing import strategies
from dtorch_testing._search import sample
from testing import planted


@settings(max_examples=30)
@given(strategies.meshes(max_devices=4), strategies.tensors(), st.data())
def test_a_distributed_tensor_holds_exactly_the_value_drawn(mesh, x, data):
    y = data.draw(strategies.distributed_tensors(mesh, x))
    assert y.device_mesh == mesh
    torch.testing.assert_close(y.full_tensor(), x, rtol=0, atol=0, equal_nan=True)


def test_tensors_take_a_shape_and_a_dtype_or_strategies_for_them():
    drawn = list(
        sample(strategies.tensors((3, 4), st.sampled_from([torch.int8, torch.float16]), finite=True), 40, 0)
    )
    assert {(x.shape, x.dtype) for x in drawn} == {((3, 4), torch.int8), ((3, 4), torch.float16)}
    assert all(x.isfinite().all() for x in drawn)
    assert len({x.stride() for x in drawn}) > 2


def test_shapes_reach_past_the_edges_of_tiles_and_shrink():
    assert find(strategies.shapes(min_dims=2), lambda shape: shape[0] > 128) == (129, 1)


class Kind(enum.Enum):
    A = 1
    B = 2


@dataclass(frozen=True)
class Everything(dt.OpParam):
    flag: bool = False
    kind: Kind = Kind.A
    name: Literal["a", "b"] = "a"
    scale: float = 1.5
    dim: int = 0
    limit: int | None = None
    dims: tuple[int, ...] = (0,)
    pair: tuple[bool, float] = (False, 1.0)
    dtype: torch.dtype = torch.float32
    chance: Annotated[float, SimpleNamespace(gt=0, le=1)] = 0.5
    width: Annotated[int, range(32, 129, 32)] = 32
    odd: Annotated[int, st.integers(0, 9).map(lambda n: 2 * n + 1)] = 1
    text: str = "kept"


def test_params_vary_by_type_within_their_annotations():
    drawn = list(sample(strategies.params(Everything()), 400, 0))
    seen = SimpleNamespace(**{name: {getattr(p, name) for p in drawn} for name in vars(Everything())})
    assert (seen.flag, seen.kind, seen.name, seen.text) == ({False, True}, set(Kind), {"a", "b"}, {"kept"})
    assert 0 in seen.scale and min(seen.scale) < 0 and max(seen.scale) > 50
    assert {-3, -1, 0, 2} <= seen.dim
    assert None in seen.limit and len(seen.limit) > 2
    assert {len(dims) for dims in seen.dims} == {0, 1, 2}
    assert {tuple(map(type, pair)) for pair in seen.pair} == {(bool, float)} and len(seen.pair) > 3
    assert torch.bfloat16 in seen.dtype
    assert 1 in seen.chance and all(0 < p <= 1 for p in seen.chance)
    assert seen.width == {32, 64, 96, 128}
    assert len(seen.odd) > 2 and all(n % 2 for n in seen.odd)


def test_calls_are_taken_by_the_operator_and_run_distributed(register):
    @settings(max_examples=15)
    @given(strategies.calls(register(planted.Cumsum)))
    def check(call):
        (x,) = call.distribute()
        assert dt.call(call.param, x).shape == call.inputs[0].cumsum(call.param.dim).shape

    check()


def test_an_authors_own_test_finds_a_fault(register):
    @settings(phases=[Phase.generate])
    @given(strategies.calls(register(planted.PartialThroughRelu)))
    def check(call):
        dtorch_testing.check_call(call)

    with pytest.raises(dtorch_testing.ConformanceError, match="output 0 differs") as caught:
        check()
    assert "call=Call(planted::operator" in "".join(caught.value.__notes__)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: strategies.meshes(max_devices=1), "2 or more"),
        (lambda: strategies.shapes(min_dims=3, max_dims=2), "min_dims <= max_dims"),
        (lambda: strategies.params(Everything), "an instance"),
        (lambda: strategies.calls("standard"), "operators"),
    ],
)
def test_bad_arguments(make, words):
    with pytest.raises(dt.InputError, match=words):
        make()
