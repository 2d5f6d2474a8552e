"""Calls that the conformance kit found by varying params and ranks."""

import math
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

import dtorch_core as dt
import dtorch_testing

aten = torch.ops.aten


def sharded(x, mesh, dim=0):
    return dt.distribute_tensor(x, mesh, [dt.Shard(dim)])


@pytest.mark.parametrize(
    "call",
    [
        lambda x, y: aten.huber_loss_backward(x[0, 0], x, y, 1, -1.0),
        lambda x, y: torch.isin(x.round(), y.round()[:, ::2]),
    ],
    ids=["negative delta", "strided members"],
)
def test_they_give_what_torch_gives(mesh, call):
    x, y = torch.randn(2, 4, 6)
    assert_close(call(sharded(x, mesh), sharded(y, mesh)).full_tensor(), call(x, y))


def test_a_channel_without_variance_or_eps_has_an_infinite_gradient(mesh):
    grad, x, one, zero = torch.tensor([[3.0], [-1.0]]), torch.ones(2, 1), torch.ones(1), torch.zeros(1)

    def of_weight(grad, x):
        saved = torch.empty(0), torch.empty(0)
        return aten.native_batch_norm_backward(
            grad, x, one, zero, zero, *saved, False, 0.0, [False, True, True]
        )[1]

    assert of_weight(sharded(grad, mesh), sharded(x, mesh)).item() == of_weight(grad, x).item() == math.inf


def test_an_infinite_scale_gives_torchs_nan_in_the_gradient_of_a_layer_norms_weight(mesh):
    x, mean, scale = torch.full((1, 4), 2.0), torch.ones(1, 1), torch.full((1, 1), math.inf)

    def of_weight(x):
        return aten.native_layer_norm_backward(
            x, x, [4], mean, scale, torch.ones(4), None, [False, True, False]
        )[1]

    assert_close(of_weight(sharded(x, mesh, 1)).full_tensor(), of_weight(x), equal_nan=True)


def test_broadcast_statistics_are_not_read_past_their_end(mesh):
    x, one = torch.randn(64, 4), torch.ones(1, 1)

    def of_input(x, statistic):
        return aten.native_layer_norm_backward(
            x, x, [4], statistic, statistic, None, None, [True, False, False]
        )[0]

    got = of_input(dt.distribute_tensor(x, mesh), dt.distribute_tensor(one, mesh).expand(64, 1))
    assert_close(got.full_tensor(), of_input(x, one.repeat(64, 1)))


def test_an_infinite_scale_gives_torchs_infinities_in_the_gradient_of_a_batch_norms_input(mesh):
    grad, x = torch.tensor([[3.0], [1.0], [2.0]]), torch.tensor([[2.0], [-1.0], [1.0]])
    saved = torch.zeros(1), torch.full((1,), math.inf)

    def of_input(grad, x):
        return aten.native_batch_norm_backward(
            grad, x, None, None, None, *saved, True, 0.0, [True, False, False]
        )[0]

    assert of_input(grad, x).isinf().all()
    assert_close(of_input(sharded(grad, mesh), sharded(x, mesh)).full_tensor(), of_input(grad, x))


def test_the_variance_along_a_broadcast_dim_may_be_a_rounding_error():
    param, _ = dtorch_testing.example("standard::moments", 8)
    x = torch.tensor([[0.025566 - 0.24198464j], [-0.14673239 - 0.02161947j]]).expand(2, 12)
    dtorch_testing.check_call(param, [x], (2,), [[dt.Shard(0)]])


def test_a_negative_length_that_torch_lets_through_is_rightly_refused():
    param, inputs = dtorch_testing.example("standard::as_strided", 0)
    with pytest.raises(dt.InputError, match="no negative numbers"):
        dtorch_testing.check_call(replace(param, args=(param.args[0], (0, -1), (2, 1))), inputs)


def test_addmv_of_no_columns_gives_the_addend_in_each_row(mesh):
    got = torch.addmv(torch.full((1,), 3.0), sharded(torch.ones(5, 0), mesh), torch.ones(0))
    assert_close(got.full_tensor(), torch.full((5,), 3.0))


def test_attention_to_no_keys_takes_both_masks(mesh):
    def attend(q, k, mask):
        return torch.nn.functional.scaled_dot_product_attention(q, k, k, mask, is_causal=True)

    tensors = torch.randn(2, 2, 4, 3), torch.randn(2, 2, 0, 3), torch.randn(2, 2, 4, 0)
    assert_close(attend(*(sharded(x, mesh) for x in tensors)).full_tensor(), attend(*tensors))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: aten._scaled_dot_product_flash_attention_for_cpu(x, x, x[..., :1]), "one head size"),
        (lambda x: aten.soft_margin_loss(x, x, 3), "reduction must be"),
        (lambda x: aten.binary_cross_entropy_backward(x[..., :1], x, x), "expected grad_output"),
        (lambda x: aten._upsample_bicubic2d_aa(x, [5, 5], False, 1e-6, None), "reach past"),
        (lambda x: aten._upsample_bilinear2d_aa(x, [4, 50], False, None, 2.0), "reach past"),
        (lambda x: aten._adaptive_avg_pool2d(x[:0], [10, -1]), "is negative"),
        (lambda x: x[:0, :1].expand(-1, -2, -1, -1), "is negative"),
        (lambda x: aten.log_sigmoid_backward(x, x, x.new_empty(0)), "the buffer must have"),
        (lambda x: aten._fft_r2c(x, [8, 2], 0, True), "distinct dims"),
        (lambda x: aten._fft_r2c(x, [2], 5, True), "normalization"),
        (
            lambda x: aten._fused_adagrad_(
                [x],
                [x + 1],
                [x + 2],
                [x[0, 0, 0] + 1],
                lr=0.1,
                lr_decay=0.0,
                weight_decay=0.0,
                eps=1e-8,
                maximize=False,
            ),
            "one number",
        ),
    ],
    ids=[
        "head sizes",
        "unknown reduction",
        "a broadcast gradient",
        "a tiny scale",
        "too many outputs for the scale",
        "a negative size in an empty batch",
        "a negative length of an empty view",
        "an empty buffer",
        "fft dims",
        "fft normalization",
        "a vector of steps",
    ],
)
def test_what_a_kernel_would_fail_on_is_refused_at_the_call(mesh, call, words):
    with pytest.raises(dt.InputError, match=words):
        call(sharded(torch.ones(2, 2, 4, 4), mesh))
