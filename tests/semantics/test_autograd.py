"""Grad modes, autocast, and derivatives in both directions."""

import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import dtorch_core as dt
from dtorch_ops_standard._elementwise.counter_rng import CounterDrawParam
from same_answer import agree, ar


def leaf(*shape):
    return torch.randn(shape).requires_grad_()


def write_slice(y):
    y[1:3].mul_(y[:2].clone())


def write_twice(y):
    view = y.t()[::2]
    view.sin_()
    y[0] = view[1, :1] * 2
    view[0, 1:].zero_()


def write_element(y):
    y.view(-1)[7] = y[0, 0].exp()
    y.diagonal().add_(y.detach()[0, 5])


def write_strided(y):
    y[1:].as_strided((2, 2), (7, 2), 8).mul_(3)


def write_reshaped(y):
    y.t_().unsqueeze_(0)[0, 2:].sin_()
    y.squeeze_(0).t_()


@pytest.mark.parametrize("write", [write_slice, write_twice, write_element, write_strided, write_reshaped])
def test_writes_through_views_are_differentiated(place, write):
    def program(x):
        y = x * 2
        earlier = y[2]
        write(y)
        ((y * ar(4, 6)).sum() + earlier.square().sum()).backward()
        return y

    agree(place, program, leaf(4, 6), exact=False)


@pytest.mark.parametrize(
    "window", [((2, 3), (6, 1), 7), ((3, 3), (1, 1), 9), ((2, 2), (6, 2), None), ((9,), (1,), 4)]
)
def test_as_strided_is_differentiated_at_the_views_offset(place, window):
    def program(x, y):
        view = (x * 1)[1:].as_strided(*window)
        scattered = torch.as_strided_scatter(x * 1, y, (2, 2), (6, 2), 7)
        (view.square().sum() + (scattered * ar(4, 6)).sum()).backward()

    agree(place, program, leaf(4, 6), leaf(2, 2), exact=False)


def test_complex_gradients(place):
    def program(x):
        ((x.conj() * x.mT).imag.square().sum() + (x @ x.mH).abs().sum()).backward()

    agree(place, program, torch.randn(4, 4, dtype=torch.complex128).requires_grad_(), exact=False)


def test_plain_leaves_get_plain_gradients(place):
    def gradients(x):
        torch.manual_seed(1)
        w, b, c = leaf(5, 6), leaf(5), leaf(4, 6)
        for _ in range(2):  # the second accumulates
            inner = c * 2
            first = x * inner
            (F.linear(x + inner, w, b).square().sum() + torch.stack([x, c]).sum() + first.sum()).backward()
        return [w.grad, b.grad, c.grad, *torch.autograd.grad((x * w[0]).sum(), w)]

    assert {type(grad) for grad in agree(place, gradients, ar(4, 6), exact=False)} == {torch.Tensor}


def test_a_plain_tensor_written_between_two_uses_gets_a_plain_gradient(shard):
    def gradient(x):
        w = torch.ones(4, requires_grad=True)
        inner = w * 2
        first = x + inner
        inner.mul_(3)
        (first * (x + inner)).sum().backward()
        return w.grad

    assert type(agree(shard, gradient, ar(4))) is torch.Tensor


def test_gathering_a_plain_gradient_is_listed_and_can_be_forbidden(shard):
    w, x = leaf(4), shard(ar(4))
    with dt.trace() as trace:
        (x * w).sum().backward()
    assert "the gradient of a plain tensor" in [each.cause for each in trace.collectives]
    with dt.strict(), pytest.raises(dt.PlacementError, match="gradient of a plain tensor"):
        (x * w).backward(x)
    with warnings.catch_warnings(action="error"):
        assert torch.equal(pickle.loads(pickle.dumps(w)), w)


def test_second_derivatives_and_checkpoints(place):
    def program(x):
        w = torch.full((6,), 0.5, requires_grad=True)
        y = checkpoint(lambda x: F.dropout(x * w).tanh(), x, use_reentrant=False)
        grads = torch.autograd.grad(y.pow(3).sum(), (x, w), create_graph=True)
        (grads[0].sum() + grads[1].square().sum()).backward()
        return w.grad

    agree(place, program, leaf(4, 6), exact=False)


def test_version_counters_are_torchs(shard):
    for x in (leaf(4), shard(leaf(4))):
        y = x.exp()
        y.data.add_(0)
        y.sum().backward(retain_graph=True)
        y.detach()[1:].add_(0)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()
        with pytest.raises(RuntimeError, match="leaf Variable"):
            x[1:].add_(1)


def test_no_grad(place):
    def program(x):
        with torch.no_grad():
            y = F.linear(x, x)
            x[0].add_(1)
        return y, y.requires_grad, F.linear(x, x).requires_grad

    agree(place, program, ar(4, 6).requires_grad_())


def test_inference_mode(place):
    def program(x):
        with torch.inference_mode():
            view, fresh = x[1:].t(), x + 1
            view.mul_(2)
            same = x.to(x.dtype) is x, x.contiguous() is x, x.float() is x
            made = fresh.reshape(-1), torch.where(x > 3, x, 0), x.to(torch.float64), x[0, 0].item()
            made += (
                x.as_strided((2,), (1,), 3),
                x.clone().resize_(2).unsqueeze_(0),
                torch.rand_like(x),
                x.data,
            )
        outside = fresh[1:], fresh * 2
        return view, same, made, outside, [y.is_inference() for y in (view, fresh, *outside)]

    agree(place, program, ar(4, 6))


def test_an_inference_tensor_refuses_writes_outside_the_mode(shard):
    with torch.inference_mode():
        x = shard(ar(4))
    with pytest.raises(RuntimeError, match="inference tensor"):
        x.add_(1)


@pytest.mark.parametrize("grad", [False, True])
def test_autocast_is_that_of_the_call(executor, shard, grad):
    def program(x, w):
        with torch.autocast("cpu", torch.bfloat16):
            y = F.linear(x, w)
            inside = y, x @ w.t(), F.mse_loss(y, y + 1), y + x[:, :1]
        if grad:
            y.sum().backward()
        return inside, F.linear(x, w)

    agree(shard, program, ar(4, 2).requires_grad_(grad), ar(3, 2).requires_grad_(grad))


def test_forward_mode(place):
    def program(x, tangent, w):
        with forward_ad.dual_level():
            y = F.linear(forward_ad.make_dual(x, tangent), w).tanh() * 2 + 1
            y[1:].mul_(2)
            return tuple(forward_ad.unpack_dual(F.rms_norm(y, (5,)).softmax(0).sum(1)))

    agree(place, program, torch.randn(4, 6), torch.randn(4, 6), torch.randn(5, 6), exact=False)


def test_forward_mode_passes_through_a_redistribution(shard):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(shard(ar(4)), shard(-ar(4)))
        for moved in (dual.redistribute(), dual.full_tensor()):
            assert forward_ad.unpack_dual(moved).tangent.tolist() == (-ar(4)).tolist()


def test_forward_mode_adds_nothing_to_a_recorded_decomposition(shard):
    with forward_ad.dual_level():
        forward_ad.make_dual(shard(ar(4, 2)), shard(ar(4, 2))).softmax(0)
    with dt.strict(fallbacks=False):
        assert shard(ar(4, 2)).softmax(0).placements == (dt.Shard(0),)


def test_dt_call_refuses_a_tangent_that_it_would_drop(shard):
    with forward_ad.dual_level(), pytest.raises(dt.InputError, match="forward-mode"):
        dual = forward_ad.make_dual(shard(ar(4)), shard(ar(4)))
        dt.call(CounterDrawParam("uniform", (0, 1)), dual, torch.tensor(0))


def test_function_transforms(shard):
    def program(x):
        grad = torch.func.grad(lambda x: (x @ x.t()).sin().sum())(x)
        return grad, torch.vmap(torch.dot)(x, x), torch.func.jvp(torch.sin, (x,), (x,))

    agree(shard, program, torch.randn(4, 3), exact=False)
