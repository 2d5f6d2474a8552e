"""Functions with state, views and writes, and the check that their captures do what they do."""

import inspect

import torch
from torch.testing import assert_close

import dtorch_core as dt
from same_answer import ar, whole


def replays(place, make, calls=4, plain=()):
    """`make(place)` gives a function and its state. Compare results, arguments and state after each call."""
    (expected, expected_state), (function, state) = make(torch.clone), make(place)
    captured = dt.capture(function)
    count = len(inspect.signature(function).parameters)
    for call in range(calls):
        values = [ar(4, 4).flip(k % 2) * (call + 1) + k for k in range(count)]
        ours = [x.clone() if k in plain else place(x) for k, x in enumerate(values)]
        torch.manual_seed(call)
        with dt.trace() as trace:
            result = captured(*ours)
        drawn = torch.get_rng_state()
        torch.manual_seed(call)
        assert_close(whole([result, ours, state]), [expected(*values), values, expected_state])
        assert torch.equal(drawn, torch.get_rng_state())
    return [record.op_type for record in trace.operators]


def stateless(function):
    return lambda place: (function, [])


def with_cache(place):
    cache, position = place(torch.zeros(6, 4)), torch.zeros(1, dtype=torch.int64)
    first_rows = cache[:2]

    def step(x):
        cache.index_copy_(0, position, x[:1])
        position.add_(1)
        return cache.sum(0) + first_rows[1]

    return step, [cache, position, first_rows]


def with_weights(place):
    weight, scale = place(ar(4, 4)), ar(4)
    return lambda x: ((x @ weight.T).relu() * scale).softmax(-1), []


def writing_arguments(x, y):
    x[1:].mul_(2)
    y += x
    return x, y.T, x[0]


def shared_outputs(x):
    y = x * 2
    return {"all": y, "row": y[1], "nested": [(y.T, None), 3], "flat": (x + 1).view(-1)}


def with_constants(x):
    mask = torch.zeros(4)
    mask[1] = 1
    before = x * mask
    mask[2] = 5
    return before + x * mask + torch.tensor([1.0, 2, 3, 4]), mask


PROGRAMS = {
    "cache": with_cache,
    "weights": with_weights,
    "writes": stateless(writing_arguments),
    "shared outputs": stateless(shared_outputs),
    "constants": stateless(with_constants),
    "plain random": stateless(lambda x: x + torch.randn(4)),
    "random": stateless(lambda x: torch.rand_like(x) + torch.randn(4) * torch.dropout(x, 0.5, True)),
    "reduction": stateless(lambda x, y: (x @ y).sum()),
}
