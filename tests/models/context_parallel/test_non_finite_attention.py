"""NaN and infinities spread through attention as on one device, wherever torch's own kernels agree."""

import itertools
import math

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as attention
from torch.testing import assert_close

import dtorch_core as dt

BLOCKS = (torch.arange(6) < 3)[:, None] == (torch.arange(6) < 3)  # each query sees one device's keys
OPTIONS = {"all": {}, "causal": {"is_causal": True}, "masked": {"attn_mask": BLOCKS}}


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize(("name", "dim"), [("tp", 1), ("ulysses", 2), ("ring", 2)])
def test_one_odd_value_or_a_whole_block_of_them(name, dim, options):
    mesh = dt.init_device_mesh("cpu", (2,), mesh_dim_names=(name,))
    torch.manual_seed(0)
    places = (1, 4, slice(3, 6))
    for spoiled, place, value in itertools.product(range(3), places, (math.inf, -math.inf, math.nan)):
        qkv = torch.randn(3, 1, 2, 6, 8)
        qkv[spoiled, 0, 0, place, 2] = value
        expected = attention(*qkv, **OPTIONS[options])
        with sdpa_kernel(SDPBackend.MATH):
            agreed = torch.isclose(attention(*qkv, **OPTIONS[options]), expected, 1e-3, 1e-3, equal_nan=True)
        got = attention(*(dt.distribute_tensor(x, mesh, [dt.Shard(dim)]) for x in qkv), **OPTIONS[options])
        assert_close(got.full_tensor()[agreed], expected[agreed], equal_nan=True)


@pytest.mark.parametrize(("name", "dim"), [("tp", 1), ("ring", 2)])
def test_a_later_value_spoils_the_queries_that_it_does_in_torch(name, dim):
    mesh = dt.init_device_mesh("cpu", (2,), mesh_dim_names=(name,))
    q, (k, v) = torch.randn(1, 4, 600, 8), torch.randn(2, 1, 2, 600, 8)
    v[0, 0, 400, 1] = math.inf
    options = {"is_causal": True, "enable_gqa": True}
    got = attention(*(dt.distribute_tensor(x, mesh, [dt.Shard(dim)]) for x in (q, k, v)), **options)
    assert_close(got.full_tensor(), attention(q, k, v, **options), equal_nan=True)


def test_a_ring_weighs_blocks_of_large_scores_exactly():
    mesh = dt.init_device_mesh("cpu", (2,), mesh_dim_names=("ring",))
    q, k, v = torch.ones(1, 1, 6, 1), 2.0**20 + torch.arange(6.0).view(1, 1, 6, 1), torch.randn(1, 1, 6, 1)
    got = attention(*(dt.distribute_tensor(x, mesh, [dt.Shard(2)]) for x in (q, k, v)))
    assert_close(got.full_tensor(), attention(q, k, v))
