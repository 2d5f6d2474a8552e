from functools import partial

import pytest
import torch
from torch.nn import functional as F

import dtorch_core as dt
from nn_oracle import S0, S1, S2, R, assert_same, compare, largest_move, randn

REDUCTIONS = ["none", "mean", "sum"]


def test_a_weighted_mean_is_not_the_mean_of_means(mesh):
    scores = dt.distribute_tensor(-torch.arange(8.0).view(4, 2), mesh, [S0])
    assert F.nll_loss(scores, torch.tensor([0, 0, 1, 1]), torch.tensor([1.0, 3.0])).item() == 4.75


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("placements", [(S0, R), (R, S1), (S0, S1)], ids=str)
def test_cross_entropy_exchanges_only_summaries(placements, smoothing, reduction):
    def loss(scores, target, weight):
        options = {"ignore_index": 3, "reduction": reduction, "label_smoothing": smoothing}
        return F.cross_entropy(scores, target, weight.detach(), **options)

    target, weight = torch.tensor([0, 3, 299, 3, 103]), randn(300).abs()
    run = compare(loss, (randn(5, 300), *placements), (target,), (weight,), devices=(2, 3))
    assert largest_move(run.forward, run.backward) <= 240


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("placement", [S0, S1, S2], ids=str)
@pytest.mark.parametrize("shape", [(2, 40, 3), (2, 40, 3, 2)], ids=str)
def test_cross_entropy_over_positions(shape, placement, reduction):
    target = (randn(shape[0], *shape[2:]).abs() * 20).long().clamp(max=39)
    run = compare(
        partial(F.cross_entropy, reduction=reduction), (randn(*shape), placement), (target,), devices=(3,)
    )
    assert largest_move(run.forward, run.backward) <= 288


@pytest.mark.parametrize("placement", [S0, S1], ids=str)
def test_cross_entropy_with_probabilities(placement):
    compare(F.cross_entropy, (randn(4, 6), placement), (randn(4, 6, seed=1).softmax(1), placement))


@pytest.mark.parametrize("placement", [S0, S1], ids=str)
def test_a_mean_over_no_target_is_nan(placement):
    assert compare(F.nll_loss, (randn(4, 6), placement), (torch.full((4,), -100),)).result.isnan()


@pytest.mark.parametrize("placement", [S0, S1], ids=str)
@pytest.mark.parametrize("wrong", [-1, 6])
def test_a_target_out_of_range_is_refused(mesh, wrong, placement):
    scores = dt.distribute_tensor(randn(2, 6), mesh, [placement])
    with pytest.raises(dt.WorkerError, match=f"Target {wrong} is out of bounds"):
        F.nll_loss(scores, torch.tensor([0, wrong])).item()


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize(
    "loss",
    [
        F.mse_loss,
        F.l1_loss,
        F.smooth_l1_loss,
        F.huber_loss,
        F.soft_margin_loss,
        F.binary_cross_entropy,
        F.binary_cross_entropy_with_logits,
        F.kl_div,
    ],
    ids=lambda loss: loss.__name__,
)
@pytest.mark.filterwarnings("ignore:reduction. 'mean' divides")
def test_elementwise_losses_move_nothing(loss, reduction):
    x, y = randn(5, 3).sigmoid(), randn(5, 3, seed=1).sigmoid()
    run = compare(
        lambda x, y: loss(x, y.detach(), reduction=reduction), (x, S0, S1), (y, S0, S1), devices=(4, 2)
    )
    assert not run.forward.collectives and not run.backward.collectives


def test_half_precision_means_do_not_overflow(mesh):
    x = dt.full((4096, 2), -100.0, dtype=torch.float16, device_mesh=mesh, placements=[S0])
    assert_same(F.nll_loss(x, torch.zeros(4096, dtype=torch.int64)), torch.tensor(100.0).half())
    assert_same(F.mse_loss(x, torch.zeros_like(x)), torch.tensor(10000.0).half())


def test_targets_of_another_shape_are_refused(mesh):
    scores = dt.distribute_tensor(randn(4, 6), mesh, [S0])
    with pytest.raises(dt.InputError, match=r"target of shape \[4\], not \[3\]"):
        torch.ops.aten.nll_loss_forward(scores, torch.zeros(3, dtype=torch.int64), None, 1, -100)
