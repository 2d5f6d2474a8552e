"""Micro-batches must not repeat a change to Python state, nor outlive one."""

import contextvars
import copy
import dataclasses
import gc
import io
import itertools
import os
import random
import threading
import time
import types
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import dtorch_core as dt
import dtorch_models as dm
from pipelined import assert_same, named_mesh, noise


class Layer(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.linear, self.function = nn.Linear(6, 6), function

    def forward(self, x):
        return self.function(self.linear(x))


def build(function, distributed):
    torch.manual_seed(0)
    model = nn.Sequential(Layer(function), Layer(function))
    return dm.parallelize(model, named_mesh(pp=2), micro_batches=2) if distributed else model


@dataclasses.dataclass(slots=True)
class Slots:
    value: int = 0


def count_in_slots():
    slots = Slots()

    def draw():
        slots.value += 1
        return slots.value

    return draw


def count_in_array():
    array = np.zeros(1)
    return lambda: float(np.add(array, 1, out=array)[0])


def count_in_cell():
    count = 0

    def draw():
        nonlocal count
        return (count := count + 1)

    return draw


def count_in_file():
    file = io.StringIO()
    return lambda: file.write("x") + file.tell()


def seeded(module):
    module.seed(0)
    return lambda: module.random()


SOURCES = {
    "default_rng": lambda: (rng := np.random.default_rng(0)) and (lambda: rng.random()),
    "RandomState": lambda: (rng := np.random.RandomState(0)) and (lambda: rng.normal()),
    "Random": lambda: (rng := random.Random(0)) and (lambda: rng.random()),
    "random": lambda: seeded(random),
    "numpy.random": lambda: seeded(np.random),
    "iterator": lambda: (numbers := itertools.count(1)) and (lambda: next(numbers)),
    "generator": lambda: (numbers := (k for k in range(1, 99))) and (lambda: next(numbers)),
    "slots": count_in_slots,
    "array": count_in_array,
    "cell": count_in_cell,
    "file": count_in_file,
}


@pytest.mark.parametrize("source", SOURCES)
def test_a_stack_that_changes_state_runs_once_for_each_call(source):
    def outputs(distributed):
        draw = SOURCES[source]()
        model = build(lambda x: x * draw(), distributed)
        return [model(noise(4, 6)) for _ in range(3)]

    with pytest.warns(UserWarning, match="without micro-batches"):
        assert_same(outputs(True), outputs(False))


class Config:
    value = 0


class Helper:
    def __call__(self):
        return VALUE


VALUE = 0
package = types.ModuleType("package")
package.settings = types.ModuleType("package.settings")
slots, config, helper, array, tensor = Slots(), Config(), Helper(), np.zeros(1), torch.ones(1)
variable, local = contextvars.ContextVar("variable"), threading.local()
SWITCHES = {
    "submodule": (lambda: package.settings.value, lambda on: setattr(package.settings, "value", on)),
    "slots": (lambda: slots.value, lambda on: setattr(slots, "value", on)),
    "class": (lambda: config.value, lambda on: setattr(Config, "value", on)),
    "helper": (lambda: helper(), lambda on: globals().update(VALUE=on)),
    "array": (lambda: array[0], array.fill),
    "tensor": (lambda: tensor.value, lambda on: setattr(tensor, "value", on)),
    "context": (lambda: variable.get(), variable.set),
    "environment": (lambda: os.environ["SWITCH"] == "1", lambda on: os.environ.update(SWITCH=str(on))),
    "thread": (lambda: getattr(local, "value", 0), lambda on: setattr(local, "value", on)),
}


@pytest.mark.parametrize("switch", SWITCHES)
def test_a_proof_ends_when_what_the_code_reads_changes(switch, monkeypatch):
    monkeypatch.setenv("SWITCH", "0")
    read, write = SWITCHES[switch]
    plain, model = (build(lambda x: x - x.mean(0) if read() else x, each) for each in (False, True))
    for on in (0, 1):
        write(on)
        with dt.trace() as trace, warnings.catch_warnings(action="ignore"):
            assert_same(model(noise(4, 6)), plain(noise(4, 6)))
        assert bool(trace.fallbacks) == (on or switch == "thread")


def test_a_function_patched_into_a_library_counts_as_the_users(monkeypatch):
    calls = []
    monkeypatch.setattr(torch.nn.functional, "relu", lambda x, inplace: calls.append(len(x)) or x)
    model = nn.Sequential(nn.Linear(6, 6), nn.ReLU(), nn.Linear(6, 6))
    dm.parallelize(model, named_mesh(pp=2), micro_batches=2)
    with pytest.warns(UserWarning, match="a call changes a list"):
        model(noise(4, 6))
    assert calls == [4]


def test_a_proof_sees_the_attributes_of_a_weight():
    class Centring(nn.Linear):
        def forward(self, x):
            return super().forward(x - x.mean(0) if getattr(self.weight, "centres", False) else x)

    plain = nn.Sequential(nn.Linear(6, 6), Centring(6, 6))
    model = dm.parallelize(copy.deepcopy(plain), named_mesh(pp=2), micro_batches=2)
    model(noise(4, 6))
    plain[1].weight.centres = model[1].weight.centres = True
    with pytest.warns(UserWarning, match="mean"):
        assert_same(model(noise(4, 6)), plain(noise(4, 6)))


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_callback_of_the_garbage_collector_is_not_the_stacks_code():
    model, thresholds = build(torch.relu, True), gc.get_threshold()
    gc.callbacks.append(lambda *_: time.perf_counter())
    gc.set_threshold(10, 10**6, 10**6)
    try:
        with dt.trace() as trace:
            model(noise(4, 6))
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.pop()
    assert not trace.fallbacks
