from functools import partial

import pytest
import torch
from torch.nn import functional as F

import dtorch_core as dt
from nn_oracle import S0, S1, S2, S3, P, R, assert_same, compare, largest_move, randn

CONVOLUTIONS = {
    1: (F.conv1d, F.conv_transpose1d),
    2: (F.conv2d, F.conv_transpose2d),
    3: (F.conv3d, F.conv_transpose3d),
}


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("rank", CONVOLUTIONS)
@pytest.mark.parametrize("split", ["batch", "inputs", "outputs", "groups"])
def test_convolution_by_batch_and_channel_moves_nothing(split, rank, transposed):
    groups, pairs = (3 if split == "groups" else 1), dt.Shard(0, block=2)
    x, weight, bias, result = {
        "batch": (S0, R, R, S0),
        "inputs": (S1, S0 if transposed else S1, R, P),
        "outputs": (R, S1 if transposed else S0, S0, S1),
        "groups": (dt.Shard(1, block=2), pairs, pairs, dt.Shard(1, block=2)),
    }[split]
    run = compare(
        partial(CONVOLUTIONS[rank][transposed], stride=2, padding=1, groups=groups),
        (randn(3, 6, *[4] * rank), x),
        (randn(6, 6 // groups, *[3] * rank) / 4, weight),
        (randn(6), bias),
        devices=(4,),
    )
    assert not run.forward.collectives and run.result.placements == (result,)
    assert all(c.kind == "all_reduce" and not c.implicit for c in run.backward.collectives)


@pytest.mark.parametrize(
    ("width", "kernel", "options", "moves"),
    [
        (8, 2, {"stride": 2}, False),
        (8, 1, {}, False),
        (11, 2, {"stride": 3}, False),
        (6, 2, {"stride": 2}, True),
        (8, 3, {"padding": 1}, True),
        (8, 2, {"stride": 2, "dilation": 2}, True),
    ],
)
def test_a_window_across_a_shard_edge(width, kernel, options, moves):
    run = compare(partial(F.conv2d, **options), (randn(2, 1, 4, width), S3), (randn(3, 1, kernel, kernel),))
    assert bool(run.forward.collectives) == moves


def test_patches_and_their_transpose_stay_in_place():
    def there_and_back(x, weight):
        return F.conv_transpose2d(F.conv2d(x, weight, stride=2), weight, stride=2)

    run = compare(there_and_back, (randn(2, 3, 4, 8), S2, S3), (randn(5, 3, 2, 2) / 4,), devices=(2, 2))
    assert not run.forward.collectives and len(run.backward.collectives) == 1


@pytest.mark.parametrize("placement", [S0, S1], ids=str)
@pytest.mark.parametrize(
    "layer",
    [
        partial(F.conv2d, weight=randn(4, 4, 3, 3)),
        partial(F.conv2d, weight=randn(4, 1, 3, 3), groups=4),
        partial(F.max_pool2d, kernel_size=2),
        partial(F.interpolate, scale_factor=2),
        partial(F.pad, pad=[1, 1]),
        partial(F.group_norm, num_groups=2),
    ],
)
def test_channels_last_stays_so(layer, placement):
    x = randn(2, 4, 6, 6).contiguous(memory_format=torch.channels_last)
    result = compare(layer, (x, placement)).result
    assert result.stride() == layer(x).stride()
    assert_same(result.permute(0, 2, 3, 1).view(2, -1), layer(x).permute(0, 2, 3, 1).view(2, -1))


@pytest.mark.parametrize(
    "weight", [randn(3, 4, 2).double(), randn(3, 5, 2), randn(3, 4, 9)], ids=["dtype", "channels", "kernel"]
)
def test_what_convolution_refuses_is_refused_at_the_call(mesh, weight):
    with pytest.raises(dt.InputError):
        F.conv1d(dt.distribute_tensor(randn(2, 4, 6), mesh, [S0]), weight)


def test_convolution_counts_its_flops(mesh):
    with dt.trace() as trace:
        F.conv2d(dt.ones(2, 4, 6, 6, device_mesh=mesh), dt.ones(8, 2, 3, 3, device_mesh=mesh), groups=2)
    assert trace.operators[-1].operator.cost().flops == 2 * (2 * 8 * 4 * 4) * (2 * 3 * 3)


PLANEWISE = {
    "max_pool1d": (1, partial(F.max_pool1d, kernel_size=3, stride=2)),
    "max_pool2d": (2, partial(F.max_pool2d, kernel_size=3, stride=2, padding=1, ceil_mode=True)),
    "avg_pool3d": (3, partial(F.avg_pool3d, kernel_size=2)),
    "adaptive_avg_pool2d": (2, partial(F.adaptive_avg_pool2d, output_size=(2, 3))),
    "adaptive_max_pool1d": (1, partial(F.adaptive_max_pool1d, output_size=2)),
    "reflect": (2, partial(F.pad, pad=[1, 2, 2, 0], mode="reflect")),
    "replicate": (3, partial(F.pad, pad=[1] * 6, mode="replicate")),
    "circular": (1, partial(F.pad, pad=[1, 2], mode="circular")),
    "nearest": (1, partial(F.interpolate, scale_factor=1.5)),
    "bicubic": (2, partial(F.interpolate, size=(3, 7), mode="bicubic", antialias=True)),
    "trilinear": (3, partial(F.interpolate, scale_factor=2, mode="trilinear", align_corners=True)),
}


@pytest.mark.parametrize("name", PLANEWISE)
def test_batch_and_channels_stay_in_place(name):
    rank, layer = PLANEWISE[name]
    run = compare(layer, (randn(3, 2, *[5] * rank), S0, S1), devices=(2, 3))
    assert name == "circular" or not largest_move(run.forward, run.backward)


@pytest.mark.parametrize("name", PLANEWISE)
def test_a_spatial_dim_is_moved_if_need_be(name):
    rank, layer = PLANEWISE[name]
    compare(layer, (randn(3, 2, *[5] * rank), S2))


def test_pooling_inside_shards_gives_global_positions():
    def positions(x):
        return F.max_pool2d(x, 2, return_indices=True)[1]

    run = compare(positions, (randn(2, 3, 8, 7), S2, S3), devices=(2, 2), grad=False)
    assert not run.forward.collectives


@pytest.mark.parametrize("pad", [(2, 3), (-1, 2), (1, -4), (-3, -1), (-5, 2)], ids=str)
@pytest.mark.parametrize("placement", [S1, dt.Shard(1, groups=(2, 3))], ids=str)
def test_constant_padding_of_a_sharded_dim_moves_nothing(placement, pad):
    run = compare(partial(F.pad, pad=pad, value=7), (randn(2, 5), placement), devices=(4,))
    assert not run.forward.collectives
