import copy
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import dtorch_core as dt
from nn_oracle import S0, S1, S2, S3, assert_same, compare, distribute_module, largest_move, randn

aten = torch.ops.aten


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: F.layer_norm(x, [200], w, w),
        lambda x, w: x.softmax(-1) * w,
        lambda x, w: x.log_softmax(-1) * w,
    ],
    ids=["layer_norm", "softmax", "log_softmax"],
)
def test_a_sharded_row_exchanges_only_summaries(function, grad):
    run = compare(function, (randn(4, 200), S1), (randn(200), S0), devices=(3,), grad=grad)
    assert run.result.placements == (S1,)
    assert 0 < largest_move(run.forward, run.backward or run.forward) <= 96


@pytest.mark.parametrize("grad", [False, True])
def test_rms_norm_of_a_sharded_row(grad):
    run = compare(lambda x, w: F.rms_norm(x, [200], w), (randn(4, 200), S1), (randn(200), S0), grad=grad)
    assert run.result.placements == (S1,) and largest_move(run.forward) == 32


def test_layer_norm_of_a_sharded_batch_moves_only_the_weights_gradients():
    run = compare(lambda x, w: F.layer_norm(x, [6], w), (randn(3, 5, 6), S0, S1), (randn(6),), devices=(4, 2))
    assert not run.forward.collectives and len(run.backward.collectives) == 1


def test_a_large_mean_does_not_spoil_a_sharded_variance(mesh):
    x = randn(4, 64) + 1000
    got = F.layer_norm(dt.distribute_tensor(x, mesh, [S1]), [64])
    assert_same(got, F.layer_norm(x.double(), [64]).float(), atol=1e-3)


def test_gradients_that_are_not_asked_for_are_none(mesh):
    x = dt.distribute_tensor(randn(4, 6), mesh, [S0])
    _, mean, scale = torch.native_layer_norm(x, [6], None, None, 1e-5)
    results = aten.native_layer_norm_backward(x, x, [6], mean, scale, randn(6), None, [False, True, False])
    assert [y is None for y in results] == [True, False, True]


def test_the_rms_norm_backward_of_cuda(mesh):
    x, weight, grad = randn(4, 6).requires_grad_(), randn(6).requires_grad_(), randn(4, 6, seed=1)
    wanted = torch.autograd.grad(F.rms_norm(x, [6], weight, 1e-5), (x, weight), grad)
    with torch.no_grad():
        spread, scale = dt.distribute_tensor(x, mesh, [S1]), (x.square().mean(1, True) + 1e-5).rsqrt()
        got = aten._fused_rms_norm_backward(grad, spread, [6], scale, weight, [True, True])
    for pair in zip(got, wanted, strict=True):
        assert_same(*pair)


def test_safe_softmax_of_a_row_that_is_all_masked():
    x = randn(3, 4)
    x[0], x[1, :2] = -math.inf, -math.inf
    compare(lambda x: aten._safe_softmax(x, 1), (x, S1))


@pytest.mark.parametrize("placement", [S0, S1, dt.Shard(1, block=2), S2, S3], ids=str)
def test_group_norm(placement):
    run = compare(
        lambda x, w, b: F.group_norm(x, 3, w, b),
        (randn(2, 6, 9, 8), placement),
        (randn(6),),
        (randn(6, seed=1),),
    )
    assert run.result.placements == (placement,) and largest_move(run.forward, run.backward) <= 96
    assert bool(run.forward.collectives) == (placement not in (S0, dt.Shard(1, block=2)))


@pytest.mark.parametrize(
    ("placement", "memory_format"),
    [(S0, torch.contiguous_format), (S1, torch.channels_last), (S3, torch.channels_last)],
    ids=str,
)
@pytest.mark.parametrize("statistics", ["plain", "replicated", "sharded"])
def test_batch_norm_sees_the_whole_batch(statistics, placement, memory_format):
    mesh, plain = dt.init_device_mesh("cpu", (3,)), nn.BatchNorm2d(4, momentum=0.3)
    layer = copy.deepcopy(plain)
    if statistics != "plain":
        names = ("weight", "bias", "running_mean", "running_var") * (statistics == "sharded")
        distribute_module(layer, mesh, dict.fromkeys(names, (S0,)))
    for step, training in enumerate((True, True, False)):
        x = (randn(4, 4, 5, 6, seed=step) * 2 + 1).contiguous(memory_format=memory_format).requires_grad_()
        spread = dt.distribute_tensor(x, mesh, [placement])
        wanted = plain.train(training)(x)
        wanted.sin().sum().backward()
        with dt.trace() as trace:
            got = layer.train(training)(spread)
            got.sin().sum().backward()
        if statistics != "sharded" or placement == S1:  # or else moving so small an input is cheapest
            assert max((c.bytes for c in trace.collectives), default=0) <= 2 * 96  # a bucket of two gradients
        assert got.stride() == wanted.stride()
        assert_same(got, wanted)
        assert_same(spread.grad, x.grad)
        assert_same(layer.weight.grad, plain.weight.grad, atol=1e-4)
        for name, value in plain.state_dict().items():
            assert_same(layer.state_dict()[name], value)


def test_the_batch_norm_of_cudnn(mesh):
    x, weight, grad = randn(4, 3, 5), randn(3), randn(4, 3, 5, seed=1)
    spread = dt.distribute_tensor(x, mesh, [S0])
    y, *saved, workspace = aten.cudnn_batch_norm(spread, weight, weight, None, None, True, 0.1, 1e-5)
    grads = aten.cudnn_batch_norm_backward(spread, grad, weight, None, None, *saved, 1e-5, workspace)
    wanted = F.batch_norm(x.requires_grad_(), None, None, weight, weight, True)
    assert_same(y, wanted)
    assert_same(grads[0], torch.autograd.grad(wanted, x, grad)[0])


@pytest.mark.parametrize("placement", [S0, S1, S2], ids=str)
def test_instance_norm(placement):
    compare(F.instance_norm, (randn(2, 4, 6), placement))


@pytest.mark.parametrize("placement", [S0, S1], ids=str)
def test_bfloat16_statistics_have_the_real_kernels_dtype(mesh, placement):
    x = randn(4, 6).bfloat16()
    got = torch.native_layer_norm(dt.distribute_tensor(x, mesh, [placement]), [6], None, None, 1e-5)
    for pair in zip(got, torch.native_layer_norm(x, [6], None, None, 1e-5), strict=True):
        assert_same(*pair)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x.long().softmax(0),
        lambda x: F.layer_norm(x, [5]),
        lambda x: F.layer_norm(x, [6], torch.ones(6).double()),
        lambda x: F.batch_norm(x, torch.ones(6).double(), torch.ones(6).double(), training=True),
        lambda x: F.group_norm(x.long(), 2),
    ],
)
def test_what_the_kernel_refuses_is_refused_at_the_call(mesh, call):
    with pytest.raises(RuntimeError):
        call(randn(4, 6))
    with pytest.raises(dt.InputError):
        call(dt.distribute_tensor(randn(4, 6), mesh, [S0]))


def test_on_cuda_half_precision_has_float32_statistics():
    dt.init("meta")
    mesh = dt.init_device_mesh("cuda", (2,))
    x = dt.ones(4, 6, dtype=torch.bfloat16, device_mesh=mesh, placements=[S0], requires_grad=True)
    weight = dt.ones(6, dtype=torch.bfloat16, device_mesh=mesh, requires_grad=True)
    y, mean, _ = torch.native_layer_norm(x, [6], weight, None, 1e-5)
    y.sum().backward()
    assert (mean.dtype, x.grad.dtype, weight.grad.dtype) == (torch.float32, torch.bfloat16, torch.bfloat16)
