"""State outside a captured function, and changes to it that a replay must not miss."""

import collections
import copy
import dataclasses
import random
import sys
import types
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import dtorch_core as dt
from same_answer import S, ar, whole

pytestmark = pytest.mark.filterwarnings("error:dt.capture")


def counter_in_a_cell(place):
    steps = 0

    def step(x):
        nonlocal steps
        steps += 1
        return x / steps

    return step, ()


def counter_in_a_dict(place):
    state = {"t": 0}

    def step(x):
        state["t"] += 1
        return x * 0.9 ** state["t"]

    return step, ()


def counter_in_a_module(place):
    class Counting(nn.Module):
        position = 0

        def forward(self, x):
            self.position += 1
            return self.rest(x)

        def rest(self, x):
            return x * self.position

    return Counting(), ()


def growing_list(place):
    seen = []
    return lambda x: seen.append(1) or x * len(seen), ()


def dict_argument(place):
    def step(x, state):
        state["inner"][0] = state["inner"][0] + x
        return x * 1

    return step, [{"inner": [place(ar(4))]}]


def data_of_an_argument(place):
    return lambda x, p: setattr(p, "data", p.data - x), [place(ar(4))]


def data_of_a_plain_tensor(place):
    held = ar(4)
    return lambda x: setattr(held, "data", held * 2) or x + held, ()


def shape_of_an_argument(place):
    return lambda x, p: p.t_() + x, [place(ar(4, 4))]


def gradient_of_an_argument(place):
    weight = place(ar(4))
    weight.grad = place(ar(4))
    return lambda x, p: x if p.grad is None else x + p.grad, [weight]


def reseeding(place):
    return lambda x: torch.manual_seed(0) and x + torch.randn(4), ()


def own_generator(place):
    return lambda x: x + torch.randn(4, generator=torch.Generator()), ()


def iterator(place):
    numbers = iter(range(9))
    return lambda x: x + next(numbers), ()


UNREPEATABLE = [
    iterator,
    counter_in_a_cell,
    counter_in_a_dict,
    counter_in_a_module,
    growing_list,
    dict_argument,
    data_of_an_argument,
    data_of_a_plain_tensor,
    shape_of_an_argument,
    gradient_of_an_argument,
    reseeding,
    own_generator,
]


@pytest.mark.parametrize("distributed", [True, False])
@pytest.mark.parametrize("make", UNREPEATABLE)
def test_it_runs_uncaptured_and_stays_right(mesh, make, distributed):
    place = (lambda x: dt.distribute_tensor(x, mesh)) if distributed else torch.clone
    (function, ours), (expected, theirs) = make(place), make(torch.clone)
    captured = dt.capture(function)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for k in range(4):
            result = captured(place(ar(4) + k), *ours)
            assert_close(whole([result, ours]), [expected(ar(4) + k, *theirs), theirs])
    assert {"uncaptured" in str(each.message) for each in caught} == {True}


def test_a_generator_is_not_returned_twice(mesh):
    captured = dt.capture(lambda x: (x + k for k in range(2)))
    with pytest.warns(UserWarning, match="generator"):
        assert [len(list(captured(dt.ones(4, device_mesh=mesh)))) for _ in range(3)] == [2] * 3


def test_a_closure_in_the_result_has_its_own_calls_tensor(mesh):
    captured = dt.capture(lambda x: lambda: x)
    with pytest.warns(UserWarning, match="returns a function"):
        assert [captured(dt.full((), k, device_mesh=mesh))().item() for k in range(3)] == [0, 1, 2]


@pytest.mark.parametrize("draw", [random.random, np.random.rand])
def test_other_random_numbers_are_not_frozen(mesh, draw):
    captured, x = dt.capture(lambda x: x + draw()), dt.zeros((), device_mesh=mesh)
    with pytest.warns(UserWarning, match="random numbers"):
        assert len({captured(x).item() for _ in range(3)}) == 3


def test_an_arguments_offset_and_attributes_count(mesh):
    rows = dt.distribute_tensor(ar(3, 4), mesh)
    second = dt.capture(lambda x: x.as_strided((), (), x.storage_offset() + 1) * 1)
    assert [second(row).item() for row in rows] == [1, 5, 9]
    scaled = dt.capture(lambda x: x.sum() * getattr(x, "scale", 1))
    for rows.scale in (2, 3):
        assert scaled(rows).item() == 66 * rows.scale


def test_an_unfrozen_weights_gradient_is_not_lost(mesh):
    weight = dt.ones(4, device_mesh=mesh)
    captured = dt.capture(lambda: weight * 2)
    captured(), captured()
    weight.requires_grad_()
    with pytest.raises(dt.CaptureError, match="cannot differentiate"):
        (captured() + weight).sum().backward()


def test_what_only_the_first_call_does_is_not_replayed(mesh):
    total, started = dt.ones(4, device_mesh=mesh), False

    @dt.capture
    def step():
        nonlocal started
        if not started:
            total.zero_()
            started = True
        return total.add_(1).sum()

    assert [step().item() for _ in range(4)] == [4, 8, 12, 16]


def test_changes_from_outside_are_seen(mesh, monkeypatch):
    @dataclasses.dataclass(slots=True)
    class Slotted:
        scale: int = 1

    class Holder:
        shift = 1

        def get(self):
            return self.own

    slotted, holder, queue, members = Slotted(), Holder(), collections.deque([1]), {1}
    settings, array = types.ModuleType("settings"), np.ones(4, "float32")
    settings.factor = holder.own = 1
    monkeypatch.setitem(sys.modules, "settings", settings)

    def function(x, get, array):
        number = slotted.scale + Holder.shift + queue[-1] + len(members) + settings.factor + get()
        return x * number + torch.tensor(array)

    changes = [
        lambda: setattr(slotted, "scale", 2),
        lambda: setattr(Holder, "shift", 2),
        lambda: setattr(holder, "own", 2),
        lambda: setattr(settings, "factor", 2),
        lambda: queue.append(2),
        lambda: members.add(2),
        lambda: array.fill(2),
    ]
    captured, arguments = dt.capture(function), (dt.ones(4, device_mesh=mesh), holder.get, array)
    for change in changes:
        with dt.trace() as trace:
            captured(*arguments), captured(*arguments), captured(*arguments)
        assert trace.operators[-1].op_type == "dtorch::subgraph"
        change()
        assert_close(whole(captured(*arguments)), whole(function(*arguments)))


@pytest.mark.parametrize("set_to_none", [True, False])
def test_an_optimizers_step_uses_the_newest_gradients(mesh, set_to_none):
    weights = nn.Parameter(dt.distribute_tensor(ar(4), mesh, [S(0)])), nn.Parameter(ar(4))
    optimizers = [torch.optim.SGD([weight], lr=0.1, momentum=0.5) for weight in weights]
    steps = dt.capture(optimizers[0].step), optimizers[1].step
    for k in range(5):
        for weight, optimizer, step in zip(weights, optimizers, steps, strict=True):
            optimizer.zero_grad(set_to_none)
            (weight * weight * k).sum().backward()
            step()
        assert_close(weights[0].full_tensor(), weights[1])


@pytest.mark.parametrize("name", ["Bert", "Llama"])
def test_a_model_takes_its_mask_as_an_input(name):
    transformers, models = pytest.importorskip("transformers"), pytest.importorskip("dtorch_models")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = getattr(transformers, f"{name}Config")(vocab_size=9, **sizes)
    model = transformers.AutoModel.from_config(config).eval()
    mesh = dt.init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
    captured = dt.capture(models.parallelize(copy.deepcopy(model), mesh))
    for length in (5, 4, 3, 2):
        inputs = torch.randint(9, (1, 5)), (torch.arange(5) < length)[None].long()
        with torch.no_grad(), dt.trace() as trace:
            ours, theirs = (run(*inputs, output_hidden_states=True) for run in (captured, model))
        assert_close(whole(ours.hidden_states), theirs.hidden_states)
        assert not torch.compiler.is_compiling()
    assert trace.operators[-1].op_type == "dtorch::subgraph"
