"""The attention that CUDA meshes train with, on devices that have no fused kernel for it."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as attention

import dtorch_core as dt
from dtorch_ops_standard import _compat
from dtorch_ops_standard._nn.attention import kernels
from dtorch_ops_standard._nn.attention.training import AttentionBackwardParam, FusedAttentionParam
from nn_oracle import S0, S1, R, assert_same, randn

STATE = torch.tensor([7, 12])


def both_passes(options, grad, q, k, v, mask, *state):
    output, sums = dt.call(FusedAttentionParam(**options), q, k, v, mask, *state)
    param = AttentionBackwardParam(**options, of_mask=True)
    return output, *dt.call(param, grad, q, k, v, output, sums, mask, *state)


def inputs():
    return [randn(3, heads, 5, 4, seed=k) for k, heads in enumerate((4, 4, 2, 2))] + [randn(4, 5, 5)]


def test_it_gives_torchs_values_and_gradients():
    grad, *given = inputs()
    found = both_passes({"kernel": "efficient", "scale": 0.3}, grad, *given)
    output = attention(*[x.requires_grad_() for x in given], scale=0.3, enable_gqa=True)
    for got, wanted in zip(found, (output, *torch.autograd.grad(output, given, grad)), strict=True):
        assert_same(got, wanted)


@pytest.mark.parametrize("placements", [[S0, R], [S1, R], [S0, S1]], ids=str)
def test_dropout_is_the_same_on_every_layout(placements):
    options, (*given, mask) = {"kernel": "efficient", "dropout_p": 0.4}, inputs()
    mesh = dt.init_device_mesh("cpu", (2, 2))
    with dt.strict():
        found = both_passes(options, *[dt.distribute_tensor(x, mesh, placements) for x in given], mask, STATE)
    for got, wanted in zip(found, both_passes(options, *given, mask, STATE), strict=True):
        assert_same(got, wanted)


def test_dropout_keeps_the_mean_and_both_passes_drop_alike():
    q, v = torch.zeros(2, 2, 60, 4), torch.ones(2, 2, 60, 4)
    options = {"kernel": "efficient", "dropout_p": 0.4}
    output, _, _, of_values, _ = both_passes(options, v, q, q, v, torch.zeros(60, 60), STATE)
    assert output.std() > 0.05 and abs(output.mean() - 1) < 0.03
    assert_same(of_values.sum(), output.sum())


def test_a_cuda_mesh_is_inferred_with_no_gpu():
    dt.init("meta")
    mesh = dt.init_device_mesh("cuda", (2,))
    q = dt.empty(2, 4, 16, 8, device_mesh=mesh, placements=[S1], requires_grad=True)
    with dt.strict(fallbacks=False), dt.trace() as trace:
        (attention(q, q, q, is_causal=True) + attention(q, q, q)).sum().backward()
    names = [each.op_type for each in trace.operators]
    assert names.count("standard::fused_attention") == names.count("standard::attention_backward") == 2


def test_the_private_names_that_it_uses():
    shell = _compat.shell((2, 3), (1, 2), torch.float16, torch.device("cpu"))
    assert dt.TensorMeta.of(shell) == dt.TensorMeta((2, 3), (1, 2), torch.float16)
    assert not _compat.acts_before_autograd(shell.device)
    with torch.autocast("cpu"):
        assert _compat.acts_before_autograd(shell.device)
    assert torch.vmap(lambda x: x * _compat.acts_before_autograd(x.device))(torch.ones(1)) == 1


@pytest.mark.parametrize("kernel", ["flash", "efficient", "cudnn"])
@pytest.mark.parametrize("dropout_p", [0.0, 0.2])
def test_each_cuda_kernel_is_called_as_its_schema_and_meta_kernel_want(kernel, dropout_p, monkeypatch):
    """The only check of the calls of cuDNN, which the stand-in lacks."""
    monkeypatch.setattr(kernels, "_drawing", lambda call, device: nullcontext())
    q, k = (torch.empty(2, 4, n, 16, dtype=torch.float16, device="meta") for n in (5, 13))
    mask = None if kernel == "flash" else torch.empty(2, 1, 1, 13, dtype=torch.bool, device="meta")
    call = kernels.Call(kernel, False, 0.3, dropout_p, 1, 4, dt.Ranges.span(0, 2), dt.Ranges.span(0, 4), 4)
    output, sums = kernels.forward(call, q, k, k, mask)
    found = kernels.backward(call, [q, q, k, k, output, sums], mask, False)
    assert [y.shape for y in (output, sums, *found)] == [q.shape, q.shape[:3], q.shape, k.shape, k.shape]


@pytest.mark.parametrize("scale", [0.0, -1.0])
def test_a_causal_call_with_no_positive_scale_gives_what_torch_does(mesh, scale):
    attend = partial(torch.nn.functional.scaled_dot_product_attention, is_causal=True, scale=scale)
    inputs = [torch.arange(24.0).view(1, 2, 3, 4).cos()] * 3
    result = attend(*(dt.distribute_tensor(x, mesh, [dt.Shard(1)]) for x in inputs))
    torch.testing.assert_close(result.full_tensor(), attend(*inputs), equal_nan=True)


def test_a_shard_of_one_innermost_head_takes_the_kernel_of_the_whole(mesh):
    q, (k, v) = torch.randn(2, 7, 6, 2).permute(0, 3, 1, 2), torch.randn(2, 2, 2, 7, 6)
    sharded = [dt.distribute_tensor(x, mesh, [dt.Shard(1)]) for x in (q, k, v)]
    found, expected = (
        torch.nn.functional.scaled_dot_product_attention(*each, is_causal=True, scale=-1.0)
        for each in (sharded, (q, k, v))
    )
    torch.testing.assert_close(found.full_tensor(), expected)
