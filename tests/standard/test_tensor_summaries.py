"""Reductions and scans over a sharded dim exchange summaries, whatever the tensor's length."""

import math

import pytest
import torch
from torch.testing import assert_close

import dtorch_core as dt
from same_answer import LAYOUTS, S, agree, ar, placer, whole

OVER_LAST_DIM = {
    "sum": lambda x: x.sum(-1),
    "mean": lambda x: x.mean(),
    "nansum": lambda x: x.nansum(-1),
    "count_nonzero": lambda x: x.count_nonzero(-1),
    "any": lambda x: (x > 1).any(-1),
    "prod": lambda x: (1 + x / 100).prod(-1),
    "var": lambda x: x.var(-1),
    "std": lambda x: x.std(),
    "var_mean": lambda x: torch.var_mean(x, -1, correction=0, keepdim=True),
    "norm": lambda x: x.norm(),
    "norm 0": lambda x: x.norm(0, -1),
    "norm inf": lambda x: torch.linalg.vector_norm(x, math.inf, -1),
    "dist": lambda x: torch.dist(x, x * 2),
    "logsumexp": lambda x: x.logsumexp(-1),
    "aminmax": lambda x: tuple(x.aminmax(dim=-1)),
    "argmax": lambda x: x.argmax(),
    "argmin": lambda x: x.argmin(-1),
    "max": lambda x: tuple(x.max(-1)),
    "min": lambda x: tuple(x.min(-1, keepdim=True)),
    "cumsum": lambda x: x.cumsum(-1),
    "cumprod": lambda x: (1 + x / 100).cumprod(-1),
    "logcumsumexp": lambda x: x.logcumsumexp(-1),
}


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("name", OVER_LAST_DIM)
def test_the_bytes_exchanged_do_not_grow_with_the_sharded_dim(name):
    function, moved = OVER_LAST_DIM[name], []
    for length in (30, 300):
        x = noise(4, length)
        sharded = placer((3,), [S(1)])(x)
        with dt.trace() as trace, dt.strict(fallbacks=False):
            result = function(sharded)
        assert_close(whole(result), whole(function(x)))
        assert not trace.fallbacks
        moved.append(sum(collective.bytes for collective in trace.collectives))
    assert moved[0] == moved[1]


@pytest.mark.parametrize("layout", [((4,), [S(1)]), ((2,), [S(1, groups=[2, 3])]), ((2, 2), [S(1), S(1)])])
def test_empty_interleaved_and_nested_shards(layout):
    for function in OVER_LAST_DIM.values():
        agree(placer(*layout), function, noise(3, 5), exact=False)


@pytest.mark.parametrize("layout", ["S0,S-1", "P,S0"])
def test_two_mesh_dims(layout):
    for function in OVER_LAST_DIM.values():
        agree(placer(*LAYOUTS[layout]), function, noise(3, 5), exact=False)


def test_one_device_gives_plain_torchs_very_bits():
    for function in OVER_LAST_DIM.values():
        agree(placer((1,), [S(1)]), function, noise(4, 300))


def test_indices_are_global_and_the_first_of_equals_wins():
    x = torch.tensor([[9.0, 1, 2, 9], [0, 1, 8, 2], [0, 1, math.nan, math.nan]])
    assert agree(placer((2,), [S(1)]), lambda x: x.max(1).indices, x).tolist() == [0, 2, 2]


@pytest.mark.parametrize("layout", ["S-1 of 3", "S0,S-1", "P,S0"])
@pytest.mark.parametrize("length", [12, 400])  # torch's topk takes another algorithm for a long row
def test_ties_name_plain_torchs_indices(layout, length):
    def picks(x):
        found = x.topk(3), x.topk(6, largest=False), x.topk(4, sorted=False), x.sort(descending=True)
        found += x.max(1), x.min(1), x.mode(), x.median(1), x.nanmedian(1), x.kthvalue(5), x.cummax(1)
        return [tuple(each) for each in found], x.argmax(), x.argmin(1), x.argsort()

    x = ar(4, length) % 3
    x[2, 5::4], x[3, 1::5] = math.inf, math.nan
    agree(placer(*LAYOUTS[layout]), picks, x)


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (torch.std, torch.tensor([1e20, -1e20, 3e20, 0])),
        (lambda x: x.var(0), noise(64, 2) + 1e4),
        (torch.norm, torch.full((64,), 300.0).half()),
        (lambda x: x.logsumexp(0), torch.tensor([-math.inf, -math.inf, 0, 1])),
        (lambda x: x.logsumexp(0), torch.full((4,), -math.inf)),
        (lambda x: x.cumprod(0), torch.tensor([1e30, 1e30, 1e-30, 1e-30])),
        (lambda x: x.cumsum(0), torch.ones(1024, dtype=torch.bfloat16)),
        (lambda x: x.cumsum(0), torch.ones(600, dtype=torch.uint8)),
    ],
)
def test_summaries_keep_the_range_and_precision_of_torchs_kernels(function, x):
    agree(placer((2,), [S(0)]), function, x, exact=False)


def test_the_median_along_a_broadcast_dim_is_its_one_value():
    x = placer((2,), [S(0)])(ar(4, 1))
    assert x.expand(4, 3).median(1).values.tolist() == [0, 1, 2, 3]
