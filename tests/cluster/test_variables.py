"""A worker's kernels see what the program has assigned."""

import importlib
import sys
import threading
from functools import wraps
from itertools import count
from unittest import mock

import pytest
import torch

import dtorch_core as dt
from dtorch_core import extend
from toys import elementwise

SOURCE = """
import dataclasses, os, threading, torch, dtorch_core as dt

SCALE, OPTIONS, TABLE, LOCK, HANDLE = 1, {"shift": 0}, torch.zeros(1), threading.Lock(), None

class Settings:
    factor = 1

def helper(x):
    return x

def formula(x):
    with LOCK:
        extra = int(os.environ.get("DTORCH_TEST_EXTRA", 0)) + (HANDLE is not None)
        return helper(x) * SCALE * Settings.factor + OPTIONS["shift"] + TABLE + extra

@torch.library.custom_op(f"{__name__}::op", mutates_args=())
def op(x: torch.Tensor) -> torch.Tensor:
    return formula(x)

op.register_fake(lambda x: torch.empty_like(x))

@dataclasses.dataclass(frozen=True)
class Param(dt.OpParam):
    pass

@dt.register
class Operator(dt.Operator):
    op_type, param_type = f"{__name__}::operator", Param

    def infer_output_meta(self):
        return [self.inputs[0].meta]

    def compute(self, inputs, shard):
        return [formula(inputs[0])]

def operator(x):
    return dt.call(Param(), x)
"""
_numbers = count()


@pytest.fixture
def module(tmp_path, monkeypatch):
    name = f"kernels_with_variables_{next(_numbers)}"
    (tmp_path / f"{name}.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module(name)
    del sys.modules[name]


@pytest.fixture
def x():
    with extend.scratch_runtime("processes"):
        yield dt.distribute_tensor(torch.arange(4.0), dt.init_device_mesh("cpu", (2,)), [dt.Replicate()])


@pytest.mark.parametrize("name", ["op", "operator"])
def test_each_call_sees_the_variables_of_its_time(module, x, name, monkeypatch):
    found, wanted, helper = [], [], module.helper

    def call():
        found.append(getattr(module, name)(x))
        wanted.append(module.formula(torch.arange(4.0)).tolist())

    for change in (
        lambda: setattr(module, "SCALE", 2),
        lambda: setattr(module, "SCALE", 3),
        lambda: setattr(module.Settings, "factor", 5),
        lambda: module.OPTIONS.update(shift=7),
        lambda: module.TABLE.add_(11),
        lambda: monkeypatch.setenv("DTORCH_TEST_EXTRA", "13"),
        lambda: setattr(module, "helper", wraps(helper)(lambda x: helper(x) + 1)),
        lambda: setattr(module, "helper", torch.neg),
        lambda: setattr(module, "helper", helper),
    ):
        change()
        call()
        call()
    with mock.patch.object(module, "helper", lambda x: x * x):
        call()
    call()
    assert [y.tolist() for y in found] == wanted


def test_a_replay_and_code_sent_by_value_see_them_too(module, x):
    offset = 0
    shift = elementwise(lambda local, _: local * module.SCALE + offset)
    step = dt.capture(module.op)
    for module.SCALE, offset in [(1, 0)] * 4 + [(2, 0), (2, 5)]:
        assert step(x).tolist() == [k * module.SCALE for k in range(4)]
        assert shift(x).tolist() == [k * module.SCALE + offset for k in range(4)]
    assert step.replays


@pytest.mark.parametrize("late", [False, True])
def test_what_cannot_be_copied_is_refused_by_name(module, x, late):
    if late:
        assert module.op(x).tolist() == x.tolist()
    module.HANDLE = threading.Lock()
    with pytest.raises(dt.WorkerError, match="HANDLE"):
        module.op(x).tolist()
    module.HANDLE = None
    assert module.op(x).tolist() == x.tolist()
