"""Python state that a captured function changes, or reads while others change it."""

import array
import collections
import contextvars
import cProfile
import ctypes
import dataclasses
import datetime
import functools
import importlib
import io
import itertools
import logging
import os
import pstats
import random
import sys
import sysconfig
import threading
import time
import types
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import dtorch_core as dt
from dtorch_core import _compat
from same_answer import ar, whole

pytestmark = pytest.mark.filterwarnings("error:dt.capture")

LIBRARY = """
import torch

steps, scale, table = 0, 1, {"scale": [1]}

class Counter(torch.nn.Module):
    step, shared, factor = 0, 0, 1
    def own(self): self.step += 1; return self.step
    def of_class(self): type(self).shared += 1; return self.shared
    def get(self): return self.factor

def count():
    global steps
    steps += 1
    return steps

def count_in_default(seen=[]): seen.append(0); return len(seen)
def count_in_attribute(): f = count_in_attribute; f.calls = getattr(f, "calls", 0) + 1; return f.calls
def get_scale(): return scale
def get_entry(): return table["scale"][0]
def get_default(value=1): return value
"""


@pytest.fixture(params=[True, False], ids=["stamps", "no stamps"])
def stamps(request, monkeypatch):
    if request.param and not _compat.Stamps.available:
        pytest.skip("this Python's dicts have no versions")
    monkeypatch.setattr(_compat.Stamps, "available", request.param)


@pytest.fixture
def install(monkeypatch):
    """Makes a module that passes for an installed library's."""

    def install():
        library = types.ModuleType("a_library")
        library.__file__ = f"{sysconfig.get_path('purelib')}/a_library.py"  # nothing is written there
        monkeypatch.setitem(sys.modules, "a_library", library)
        exec(compile(LIBRARY, library.__file__, "exec"), vars(library))
        return library

    return install


def bumping(holder, key=0):
    def bump():
        holder[key] += 1
        return int(holder[key])

    return bump


def counting_attribute(holder):
    def bump():
        holder.value = getattr(holder, "value", 0) + 1
        return holder.value

    return bump


def counting_variable():
    variable = contextvars.ContextVar("count", default=0)
    return lambda: variable.set(variable.get() + 1) and variable.get()


def generator():
    count = 0
    while True:
        yield (count := count + 1)


def first_of(items):
    def first():
        for item in items:
            return item

    return first


def rotating():
    order = collections.OrderedDict.fromkeys(range(9))
    return lambda: order.move_to_end(next(iter(order))) or next(iter(order))


class Slotted:
    __slots__ = ("value",)


class Box:
    value = 1


# Each makes a function that gives the next number of a series.
COUNTERS = {
    "library's module": lambda library: library.Counter().own,
    "library's class": lambda library: library.Counter().of_class,
    "library's global": lambda library: lambda: library.count(),
    "default argument": lambda library: library.count_in_default,
    "function attribute": lambda library: library.count_in_attribute,
    "local import": lambda library: lambda: __import__("a_library").count(),
    "list": lambda _: bumping([0]),
    "Counter": lambda _: bumping(collections.Counter()),
    "numpy": lambda _: bumping(np.zeros(1)),
    "bytearray": lambda _: bumping(bytearray(1)),
    "array": lambda _: bumping(array.array("d", [0])),
    "slots": lambda _: counting_attribute(Slotted()),
    "ctypes": lambda _: counting_attribute(ctypes.c_int()),
    "thread-local": lambda _: counting_attribute(threading.local()),
    "context variable": lambda _: counting_variable(),
    "itertools.count": lambda _: itertools.count().__next__,
    "partial of next": lambda _: functools.partial(next, itertools.count()),
    "cycle": lambda _: first_of(itertools.cycle(range(9))),
    "map": lambda _: first_of(map(abs, range(9))),
    "generator": lambda _: first_of(generator()),
    "order of a dict": lambda _: rotating(),
    "lines": lambda _: first_of(map(int, io.StringIO("\n".join("012345678")))),
    "Random": lambda _: functools.partial(random.Random(0).randrange, 99),
    "numpy's Generator": lambda _: functools.partial(np.random.default_rng(0).integers, 99),
}


@pytest.mark.parametrize("make", COUNTERS.values(), ids=COUNTERS)
def test_a_counter_that_moves_the_result_only_later_is_not_frozen(mesh, install, stamps, make):
    counter = make(install())
    numbers = [int(counter()) for _ in range(7)]
    counter, x = make(install()), dt.ones((), device_mesh=mesh)
    early = tuple(numbers[:3])  # the recordings all give the same steps
    captured = dt.capture(lambda x: x * (-1 if (n := int(counter())) in early else n))
    with pytest.warns(UserWarning, match="uncaptured"), dt.trace() as trace:
        assert [captured(x).item() for _ in numbers] == [-1 if n in early else n for n in numbers]
    assert "uncaptured, since it" in trace.fallbacks[-1].reason


def test_a_tally_and_a_hooks_list_see_every_call(mesh):
    module, seen = nn.ReLU(), []
    module.register_forward_hook(lambda *_: seen.append("called"))
    captured = dt.capture(module)
    with pytest.warns(UserWarning, match="changes a list"):
        for _ in range(6):
            captured(dt.ones(2, device_mesh=mesh))
    assert seen == ["called"] * 6


OUTSIDE_WORLD = {
    "time.time": lambda: int(time.time() // 1e6),
    "time.monotonic": lambda: int(time.monotonic() > 0),
    "datetime.now": lambda: datetime.datetime.now().year,
    "time.perf_counter": lambda clock=functools.partial(time.perf_counter): int(clock() > 0),  # noqa: B008
    "posix.stat": lambda: int(os.path.exists(__file__)),
    "print": lambda: print(end="") or 1,
    "posix.urandom": lambda: len(os.urandom(1)),
}


@pytest.mark.parametrize("name", OUTSIDE_WORLD)
def test_a_slow_clock_or_a_file_is_not_frozen(mesh, name):
    read = OUTSIDE_WORLD[name]
    captured = dt.capture(lambda x: x * read())
    with pytest.warns(UserWarning, match=f"it calls .*{name}"):
        for _ in range(4):
            captured(dt.ones((), device_mesh=mesh))
    assert captured.replays == 0


def setting(holder, read=lambda holder: holder.value, name="value"):
    return lambda: read(holder), lambda: setattr(holder, name, 2)


def item(holder, key=0):
    return lambda: float(holder[key]), lambda: holder.__setitem__(key, 2)


def with_value(holder):
    holder.value = 1
    return holder


def a_context_variable(library):
    variable = contextvars.ContextVar("scale", default=1)
    return lambda: variable.get(), lambda: variable.set(2)


def a_cached_singleton(library):
    get = functools.lru_cache(lambda: Box())
    return lambda: get().value, lambda: setattr(get(), "value", 2)


def a_weak_reference(make, read):
    box = Box()
    reference = make(box)
    return lambda: read(reference).value, lambda: setattr(box, "value", 2)


def a_local_import(library):
    def read():
        from a_library import scale

        return scale

    return read, lambda: setattr(library, "scale", 2)


def a_computed_name(library):
    name = "".join(["sca", "le"])
    settings = types.ModuleType("settings")
    setattr(settings, name, 1)
    return lambda: getattr(settings, name), lambda: setattr(settings, name, 2)


def a_logger(library):
    logger = logging.Logger("quiet", logging.ERROR)
    return lambda: logger.debug("unheard") or logger.level, lambda: logger.setLevel(logging.CRITICAL)


def an_unused_tensor(make, read, change):
    tensor = make(3)
    return lambda: float(read(tensor)), lambda: change(tensor)


def spread(size):
    return dt.ones(size, device_mesh=dt.DeviceMesh("cpu", [0, 1]))


@dataclasses.dataclass
class Other:
    value: int = 2


# Each makes a function that reads a number, and one that changes it.
SETTINGS = {
    "library's global": lambda library: (library.get_scale, lambda: setattr(library, "scale", 2)),
    "library's table": lambda library: (library.get_entry, lambda: library.table["scale"].insert(0, 2)),
    "library's class": lambda library: (library.Counter().get, lambda: setattr(library.Counter, "factor", 2)),
    "new global": lambda library: setting(library, lambda m: getattr(m, "value", 1)),
    "defaults": lambda library: (
        library.get_default,
        lambda: setattr(library.get_default, "__defaults__", (2,)),
    ),
    "code": lambda library: (
        library.get_scale,
        lambda: setattr(library.get_scale, "__code__", (lambda: 2).__code__),
    ),
    "class of an object": lambda _: (
        lambda box: (lambda: box.value, lambda: setattr(box, "__class__", Other))
    )(Box()),
    "dict of an object": lambda _: (
        lambda box: (lambda: box.value, lambda: setattr(box, "__dict__", {"value": 2}))
    )(Box()),
    "new attribute": lambda _: setting(Box()),
    "slot": lambda _: setting(with_value(Slotted())),
    "thread-local": lambda _: setting(with_value(threading.local())),
    "attribute of a tensor": lambda _: setting(with_value(torch.ones(1))),
    "ctypes": lambda _: setting(ctypes.c_int(1)),
    "numpy": lambda _: item(np.ones(3)),
    "numpy view": lambda _: item(np.ones((3, 3)).T[1]),
    "numpy in a module": lambda _: (lambda m: (lambda: m.a.sum(), lambda: m.a.fill(2)))(
        types.SimpleNamespace(a=np.ones(2))
    ),
    "bytearray": lambda _: item(bytearray(1)),
    "ChainMap": lambda _: item(collections.ChainMap({0: 1})),
    "read-only view": lambda _: (lambda d: (item(types.MappingProxyType(d))[0], item(d)[1]))({0: 1}),
    "environ": lambda _: (lambda: int(os.environ.get("A_SCALE", 1)), lambda: os.environ.update(A_SCALE="2")),
    "getenv": lambda _: (lambda: int(os.getenv("A_SCALE", 1)), lambda: os.environ.update(A_SCALE="2")),
    "context variable": a_context_variable,
    "cached singleton": a_cached_singleton,
    "weak reference": lambda _: a_weak_reference(weakref.ref, lambda reference: reference()),
    "weak proxy": lambda _: a_weak_reference(weakref.proxy, lambda proxy: proxy),
    "local import": a_local_import,
    "import_module": lambda library: (
        lambda: importlib.import_module("a_library").scale,
        lambda: setattr(library, "scale", 2),
    ),
    "computed name": a_computed_name,
    "logger": a_logger,
    "plain shape": lambda _: an_unused_tensor(torch.ones, len, lambda x: x.resize_(5)),
    "shape": lambda _: an_unused_tensor(spread, len, lambda x: setattr(x, "data", spread(5))),
    "version": lambda _: an_unused_tensor(torch.ones, lambda x: x._version, torch.Tensor.zero_),
    "requires_grad": lambda _: an_unused_tensor(
        spread, lambda x: x.requires_grad, lambda x: x.requires_grad_()
    ),
}


@pytest.mark.parametrize("make", SETTINGS.values(), ids=SETTINGS)
def test_a_replay_follows_what_others_change(mesh, install, stamps, make):
    (read, change), x = make(install()), dt.ones((), device_mesh=mesh)
    captured = dt.capture(lambda x: x * float(read()))
    with mock.patch.dict(os.environ), torch.no_grad():
        before = read()
        assert [captured(x).item() for _ in range(4)] == [before] * 4
        assert captured.replays == 2
        change()
        assert [captured(x).item() for _ in range(3)] == [read()] * 3 != [before] * 3
        assert captured.replays == 3


class Doubling(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return result * 2 if function is F.relu else result


class Negating(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        return -result if op is torch.ops.aten.relu.default else result


class Mixed(nn.Module):
    def forward(self, x):
        factor = 1 + torch.backends.mkldnn.enabled + 2 * torch.is_anomaly_enabled()
        return x.exp() * abs(-factor)


hooks = nn.modules.module
PATCHES = {
    "class": lambda model: mock.patch.object(nn.ReLU, "forward", lambda self, x: x.tanh()),
    "base class": lambda model: mock.patch.object(nn.Module, "__call__", lambda self, x: self.forward(x) + 1),
    "inherited method": lambda model: mock.patch.object(nn.ReLU, "__call__", lambda self, x: x),
    "instance": lambda model: mock.patch.object(model[1], "forward", torch.tanh),
    "F.relu": lambda model: mock.patch.object(F, "relu", lambda x, inplace: x.tanh()),
    "torch.relu": lambda model: mock.patch.object(torch, "relu", torch.tanh),
    "F.linear": lambda model: mock.patch.object(F, "linear", lambda x, weight, bias: x),
    "Tensor.exp": lambda model: mock.patch.object(torch.Tensor, "exp", torch.Tensor.sin),
    "shadowed builtin": lambda model: mock.patch.dict(globals(), abs=float),
    "hook": lambda model: model[1].register_forward_hook(lambda module, args, y: y + 1),
    "pre-hook": lambda model: model[1].register_forward_pre_hook(lambda module, args: -args[0]),
    "global hook": lambda model: hooks.register_module_forward_hook(lambda module, args, y: y + 1),
    "global pre-hook": lambda model: hooks.register_module_forward_pre_hook(lambda module, args: -args[0]),
    "submodule": lambda model: mock.patch.dict(model._modules, {"1": nn.Tanh()}),
    "function mode": lambda model: Doubling(),
    "dispatch mode": lambda model: Negating(),
    "backend switch": lambda model: torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
    "other switch": lambda model: torch.autograd.set_detect_anomaly(True),
}


@pytest.mark.parametrize("patch", PATCHES.values(), ids=PATCHES)
def test_a_replay_follows_a_patch_and_its_end(mesh, stamps, patch):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), Mixed()).requires_grad_(False), ar(2, 4) - 3
    model[0].weight = nn.Parameter(dt.distribute_tensor(torch.eye(4), mesh) / 2, requires_grad=False)
    captured, x = dt.capture(model), dt.distribute_tensor(x, mesh)
    plain = whole(model(x))
    assert_close(whole([captured(x) for _ in range(3)]), [plain] * 3)
    assert captured.replays == 1
    with patch(model):
        expected, results = model(x), [captured(x) for _ in range(3)]
    assert not torch.allclose(whole(expected), plain)
    assert_close(whole([*results, captured(x)]), [whole(expected)] * 3 + [plain])


def test_an_equal_value_or_an_unrelated_global_costs_no_recording(mesh, stamps, monkeypatch):
    box, x = Box(), dt.ones((), device_mesh=mesh)
    captured = dt.capture(lambda x: x * box.value * F.relu(x))
    for k in range(5):
        box.value = float("2.5")
        monkeypatch.setitem(globals(), "value", k)
        assert captured(x).item() == 2.5
    assert captured.replays == 3


def test_a_setting_that_it_changes_is_changed_at_every_call(mesh):
    captured = dt.capture(lambda x: torch.set_default_dtype(torch.float64) or x + 1)
    with pytest.warns(UserWarning, match="settings"):
        for _ in range(4):
            try:
                captured(dt.ones(2, device_mesh=mesh))
                assert torch.get_default_dtype() == torch.float64
            finally:
                torch.set_default_dtype(torch.float32)


def test_an_array_that_it_returns_or_writes_is_each_calls_own(mesh):
    def write(x, array):
        array += 1
        return x

    x, arrays = dt.ones(2, device_mesh=mesh), np.zeros((5, 2))
    making, writing = dt.capture(lambda x: np.zeros(2)), dt.capture(write)
    with pytest.warns(UserWarning, match="uncaptured"):
        made = [(making(x), writing(x, array))[0] for array in arrays]
    assert len(set(map(id, made))) == 5 and (arrays == 1).all()


def test_a_custom_operator_on_plain_tensors_runs_at_every_call(mesh):
    numbers = itertools.count()

    @torch.library.custom_op("capture_test::next_number", mutates_args=())
    def next_number(like: torch.Tensor) -> torch.Tensor:
        return like + next(numbers) // 3

    captured = dt.capture(lambda x: x + torch.ops.capture_test.next_number(torch.zeros(())))
    assert [captured(dt.zeros((), device_mesh=mesh)).item() for _ in range(7)] == [0, 0, 0, 1, 1, 1, 2]


def test_a_subclass_among_the_arguments_keeps_its_behaviour():
    class Doubled(torch.Tensor):
        def neg(self):
            return self.as_subclass(torch.Tensor) * 2

    captured = dt.capture(lambda x: x.neg())
    assert [captured(torch.ones(())).item() for _ in range(3)] == [-1] * 3
    assert captured(torch.ones(()).as_subclass(Doubled)).item() == 2


def test_a_write_count_is_not_frozen(mesh):
    weight = dt.ones((), device_mesh=mesh)
    captured = dt.capture(lambda: weight * weight.write_count)
    with pytest.warns(UserWarning, match="write_count"):
        assert [captured().item() for _ in range(3)] == [0] * 3
    weight.add_(1)
    assert captured().item() == 2


def test_a_function_that_settles_is_captured_after_a_pause(mesh):
    left = [5]

    @dt.capture
    def step(x):
        left[0] = max(left[0] - 1, 0)
        return x + left[0]

    x = dt.zeros((), device_mesh=mesh)
    with pytest.warns(UserWarning, match="uncaptured"):
        assert whole([step(x) for _ in range(300)]) == [4, 3, 2, 1] + [0] * 296
    assert step.replays


def test_a_profiler_goes_on_after_a_recording(mesh):
    captured, x = dt.capture(torch.neg), dt.ones(2, device_mesh=mesh)
    with cProfile.Profile() as profile:
        for _ in range(3):
            captured(x)
        spread(1)
    assert captured.replays == 1
    assert "spread" in {name for _, _, name in pstats.Stats(profile).stats}


def test_only_the_recording_thread_is_compiling(mesh):
    inside, asked, seen = threading.Event(), threading.Event(), []

    def function(x):
        seen.extend([is_compiling(), torch.compiler.is_compiling()])
        inside.set()
        assert asked.wait(10)
        return x + 1

    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(dt.capture(function), dt.ones((), device_mesh=mesh))
        assert inside.wait(10)
        here = is_compiling()
        asked.set()
        assert result.result().item() == 2
    assert here is False and seen == [True, True] and is_compiling() is False


def test_threads_record_and_replay_one_function_at_once(mesh):
    weight, barrier = dt.distribute_tensor(ar(4), mesh, [dt.Shard(0)]), threading.Barrier(3)

    @dt.capture
    def step(total, x):
        for _ in range(30):
            x = x + weight
        return total.add_(x).sum()

    def run(k):
        total, x = weight * 0, torch.full((4,), float(k))
        barrier.wait(10)
        return [step(total, x).item() for _ in range(12)]

    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(run, range(3)))
    assert found == [[(180 + 4 * k) * n for n in range(1, 13)] for k in range(3)]
    assert step.replays


def test_a_recording_leaves_another_threads_hidden_states_alone():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    ours, theirs = (
        transformers.LlamaModel(transformers.LlamaConfig(vocab_size=9, **sizes)) for _ in range(2)
    )
    ids, found = torch.tensor([[1, 2]]), []

    def meanwhile(*_):
        with ThreadPoolExecutor(1) as pool:
            found.append(pool.submit(theirs, ids, output_hidden_states=True).result().hidden_states)

    ours.layers[0].register_forward_pre_hook(meanwhile)
    found.append(dt.capture(ours)(ids, output_hidden_states=True, use_cache=False).hidden_states)
    assert [len(states) for states in found] == [3, 3]


def test_a_model_runs_while_another_thread_records_it():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaModel(transformers.LlamaConfig(vocab_size=9, use_cache=False, **sizes))
    ids, barrier = torch.tensor([[1, 2]]), threading.Barrier(2)
    expected, started, ended = model(ids)[0], threading.Event(), threading.Event()

    def overlap(*_):
        """The plain call enters attention first, and leaves it while the recording is inside."""
        started.set()
        barrier.wait(10)
        assert not is_compiling() or ended.wait(10)

    model.layers[0].self_attn.q_proj.register_forward_pre_hook(overlap)
    with ThreadPoolExecutor(1) as pool:
        plain = pool.submit(model, ids)
        plain.add_done_callback(lambda _: ended.set())
        assert started.wait(10)
        assert_close([dt.capture(model)(ids)[0], plain.result()[0]], [expected] * 2)
