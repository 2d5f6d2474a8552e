"""NaN and infinities lie where plain torch has them, through pending sums too."""

import math
import random

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

import dtorch_core as dt
from same_answer import LAYOUTS, P, R, S, agree, ar, placer, whole

inf, nan = math.inf, math.nan
ROWS = torch.tensor([[3.0, 3, 2, 0], [-1, -3, -5, 1]])  # the two parts of its column sums
ODD = torch.tensor([inf, 3e38, -inf, inf])

ON_A_SUM = {
    "times a tensor": lambda p: (p * ODD, ODD * p, p.clone().mul_(ODD)),
    "over a tensor": lambda p: (p / torch.tensor([0, 1e-39, -0.0, 0]), p / torch.zeros(4, dtype=torch.int64)),
    "times a number": lambda p: [p * factor for factor in (0, inf, -inf, nan, 3e38, 1e300, 1e-50)],
    "over a number": lambda p: [p / divisor for divisor in (0, inf, 1e-39, 1e-50)],
    "alpha": lambda p: (p.add(p, alpha=inf), torch.ones(4).sub(p, alpha=3e38)),
    "index_add": lambda p: p.index_add(0, torch.arange(4), p, alpha=3e38),
    "products": lambda p: (p[:1] @ ODD[:1], p.outer(ODD), F.linear(p[:, None], ODD[:, None], torch.ones(4))),
    "einsum": lambda p: torch.einsum("i,j->ij", p, ODD),
    "convolution": lambda p: F.conv1d(p.view(1, 1, 4), ODD.view(4, 1, 1)),
    "class weights": lambda p: F.nll_loss(p[None], torch.tensor([0]), ODD),
    "a derivative": lambda p: torch.ops.aten.tanh_backward(p, ODD),
    "narrowing": lambda p: (p * 30000).half(),
}


@pytest.mark.parametrize("name", ON_A_SUM)
def test_a_pending_sum_is_reduced_before_an_unsafe_factor(name):
    agree(placer((2,), [S(0)]), lambda x: ON_A_SUM[name](x.sum(0)), ROWS)


def test_the_reported_ratios():
    place = placer((2,), [S(0)])
    assert agree(place, lambda x: x.sum() / (x > 5).sum(), torch.tensor([[1.0, 2], [0, -1]])).item() == inf
    tiny = torch.tensor([1e-39])
    assert agree(place, lambda x: x.sum(0) / tiny, torch.tensor([[3.0], [-3]])).item() == 0


def test_parts_neither_overflow_nor_hide_an_overflow():
    place = placer((2,), [S(0)])
    agree(place, lambda x: x.sum(0) * 2, torch.tensor([[3e38], [-3e38]]))
    agree(place, lambda x: x.sum(0).double(), torch.tensor([[3e38], [3e38]]))
    large = torch.full((2, 1), 40000.0).half()
    agree(place, lambda x: [(x.T @ x.new_ones(2, 1)).float(), x.T @ x.new_ones(2, 1) / 2], large)


def test_a_product_does_not_scale_the_parts_of_its_own_sum():
    def products(x):
        bias, ones = torch.ones(4, 1), torch.ones(2, 1)
        scaled = [torch.addmm(bias, x.T, ones, **{name: inf}) for name in ("alpha", "beta")]
        scaled += [
            torch.addbmm(bias, x[..., None], ones[..., None], **{name: inf}) for name in ("alpha", "beta")
        ]
        return scaled, torch.einsum("ki,j->ij", x, ODD), torch.einsum("ki,kj,i->ij", x, ones, ODD)

    agree(placer((2,), [S(0)]), products, ROWS)


def test_a_sum_is_reduced_once_which_a_trace_lists_and_strict_allows():
    p = placer((2,), [S(0)])(ROWS).sum(0)
    with dt.trace() as trace, dt.strict():
        safe = -p, p / 4, p * 0.5, p * (ODD > 0), p[torch.tensor([1])], placer((2,), [P])(ar(4).long()) * 7
        assert all(y.placements == (P,) for y in safe) and not trace.collectives
        assert (p * ODD).placements == (p / ODD).placements == (R,)
    assert [(each.kind, each.implicit) for each in trace.collectives] == [("all_reduce", False)]


def test_the_mean_beside_a_variance_is_torchs_running_one():
    x = torch.tensor([[inf, 1, 2, 3], [1, 2, 3, inf], [1, -inf, 2, -inf], [1, 2, 3, 4]])
    agree(placer((2,), [S(1)]), lambda x: (torch.var_mean(x, 1), torch.std_mean(x[1:2])), x, exact=False)


STEPS = [
    *(f"x {sign} {other}" for sign in "+-*/" for other in ("y", "number")),
    "y / x",
    "x.clone().mul_(y)",
    "x.sum(dim, keepdim=True).expand(4, 4)",
    "x.mean(dim, keepdim=True) * y",
    "x.amax(dim, keepdim=True) - y",
    "x.amin(dim, keepdim=True) * y",
    "x.var(dim, keepdim=True) + y",
    "x.norm(dim=dim, keepdim=True) + y",
    "x.prod(dim, keepdim=True) + y",
    "x.logsumexp(dim, keepdim=True) + y",
    "x.nansum(dim, keepdim=True) * y",
    "x.argmax(dim, keepdim=True) + y",
    "x.topk(4, dim).indices + y",
    "x.cumsum(dim)",
    "x.softmax(dim)",
    "x.log_softmax(dim)",
    "x @ y",
    "F.linear(x, y, y[0])",
    "torch.einsum('ij,kj->ik', x, y)",
    "F.conv2d(x[None], y[None, None, :1, :1])[0]",
    "F.layer_norm(x, [4], y[0], y[1])",
    "F.rms_norm(x, [4], y[0], 1e-6)",
    "F.embedding(order, x)",
    "x[order]",
    "x.where(y > 0, y)",
    "x.double().float()",
]


@pytest.mark.parametrize("seed", range(4))
def test_random_programs(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    for _ in range(40):
        values = torch.randn(2, 4, 4)
        for _ in range(rng.randint(1, 4)):
            values.view(-1)[rng.randrange(32)] = rng.choice([0, inf, inf, -inf, nan])
        layouts = rng.choice([["S0", "P", "R"], ["S-1 of 3"], ["S0,S-1", "P,S0"]])
        chosen = [rng.choice(layouts) for _ in values]
        scope = {"torch": torch, "F": F, "order": torch.randperm(4), "dim": rng.randrange(2)}
        scope["number"] = rng.choice([0, 0.5, -3, inf])
        plain = scope | dict(zip("xy", values, strict=True))
        ours = scope | {k: placer(*LAYOUTS[name])(x) for k, name, x in zip("xy", chosen, values, strict=True)}
        steps = rng.sample(STEPS, 3)
        for step in steps:
            plain["x"], ours["x"] = eval(step, plain), eval(step, ours)
        got, note = whole(ours["x"]), f"{steps} on {chosen} with {scope['dim']}, {scope['number']}: {values}"
        assert_close(
            got, plain["x"], equal_nan=True, rtol=1e-2, atol=1e-2, msg=lambda text, note=note: text + note
        )
