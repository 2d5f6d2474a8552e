"""In-place and `out=` forms."""

import warnings

import pytest
import torch

import dtorch_core as dt
from same_answer import agree, ar

OUT_CALLS = {
    "add": lambda x, out: torch.add(x, 1, out=out),
    "sin": lambda x, out: torch.sin(x, out=out),
    "lt": lambda x, out: torch.lt(x, 3, out=out),
    "abs": lambda x, out: torch.abs(x, out=out),
    "sum": lambda x, out: torch.sum(x / 2, 0, out=out),
    "mean": lambda x, out: torch.mean(x, 1, out=out),
    "cumsum": lambda x, out: torch.cumsum(x / 2, 0, out=out),
    "amax": lambda x, out: torch.amax(x, 0, out=out),
    "argmax": lambda x, out: torch.argmax(x, 0, out=out),
    "mm": lambda x, out: torch.mm(x, x.t(), out=out),
    "cat": lambda x, out: torch.cat([x, x], out=out),
    "stack": lambda x, out: torch.stack([x, x], out=out),
    "topk": lambda x, out: torch.topk(x, 3, out=(out, torch.empty(0, dtype=torch.int64)))[0],
    "index_select": lambda x, out: torch.index_select(x, 0, torch.tensor([3, 0]), out=out),
    "nonzero": lambda x, out: torch.nonzero(x, out=out),
    "cholesky_inverse": lambda x, out: torch.cholesky_inverse(x[1:] + 1, out=out),
    "matrix_rank": lambda x, out: torch.linalg.matrix_rank(x, out=out),
    "arange": lambda x, out: torch.arange(5, out=out),
    "full": lambda x, out: torch.full((2, 3), 1, out=out),
    "randn": lambda x, out: torch.randn(4, 5, out=out),
}
IN_PLACE_CALLS = {
    "cumsum_": lambda x: x.cumsum_(0),
    "cumprod_": lambda x: x.cumprod_(1),
    "cumsum_ dtype": lambda x: x.cumsum_(0, dtype=torch.float64),
    "tril_": lambda x: x.tril_(),
    "addmm_": lambda x: x.addmm_(x.clone(), x.clone()),
    "addmm_ broadcast": lambda x: x[:1].addmm_(x.clone(), x.clone()),
    "sqrt_": lambda x: x.sqrt_(),
    "div_": lambda x: x.div_(2),
    "scatter_": lambda x: x.scatter_(0, torch.tensor([[1, 2]]), 1),
}


def same_outcome(place, function, *inputs):
    try:
        function(*[x.clone() for x in inputs])
    except (RuntimeError, TypeError):
        with pytest.raises(RuntimeError):
            function(*map(place, inputs))
    else:
        agree(place, function, *inputs, exact=False)


@pytest.mark.parametrize("name", OUT_CALLS)
def test_out_takes_the_dtypes_that_torch_takes(shard, name):
    for dtype in (torch.float32, torch.float64, torch.int64, torch.bool, torch.complex64):
        same_outcome(shard, OUT_CALLS[name], ar(4, 3), torch.empty(0, dtype=dtype))


@pytest.mark.parametrize("name", IN_PLACE_CALLS)
def test_in_place_takes_the_dtypes_that_torch_takes(shard, name):
    for dtype in (torch.float32, torch.int32, torch.bool):
        same_outcome(shard, IN_PLACE_CALLS[name], ar(3, 3, dtype=dtype))


def test_an_empty_out_takes_the_placements_of_the_result(shard):
    x, out = shard(ar(4, 3)), shard(torch.empty(0))
    with dt.strict():
        assert torch.add(x.t(), 1, out=out) is out
    assert (out.shape, out.stride(), out.placements) == ((3, 4), (1, 3), (dt.Shard(1),))


@pytest.mark.parametrize("rows", [1, 5])
def test_a_resized_out_still_shares_with_its_views(place, rows):
    def program(x, out):
        view = out[1]
        with pytest.warns(UserWarning, match="was resized"):
            torch.neg(x, out=out)
        view.add_(100)
        return view

    agree(place, program, ar(rows, 4), ar(3, 3))


def test_out_may_be_a_view_a_list_or_plain(place):
    def program(x, out):
        torch.mul(x, 2, out=out.t()[1:])
        torch.unbind_copy(x[:, :3], out=[out[0], out[3]])
        return torch.exp2(x, out=torch.empty(0))

    with warnings.catch_warnings(action="error"):
        assert type(agree(place, program, ar(2, 4), ar(4, 3))) is torch.Tensor


def test_out_beside_another_written_argument(shard):
    def program(x, mean, variance, y, saved_mean, saved_scale):
        outs = {"out": y, "save_mean": saved_mean, "save_invstd": saved_scale}
        torch.ops.aten._native_batch_norm_legit.out(x, None, None, mean, variance, True, 0.1, 1e-5, **outs)

    agree(shard, program, ar(4, 3), ar(3), ar(3), *[torch.empty(0)] * 3, exact=False)
