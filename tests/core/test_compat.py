"""The behaviour that the core needs from torch's private names."""

import itertools
import random
import types

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

import dtorch_core as dt
from dtorch_core import _compat

aten = torch.ops.aten


def test_the_wrapper_has_global_meta_and_no_address(mesh):
    x = dt.distribute_tensor(torch.ones(2, 3).t(), mesh, [dt.Shard(0)])
    assert (x.shape, x.stride(), x.dtype) == ((3, 2), (1, 3), torch.float32)
    assert not torch.overrides.has_torch_function((x,))
    with pytest.raises(RuntimeError):
        torch.Tensor.data_ptr(x)


def test_a_composite_arrives_whole_unless_a_gradient_is_needed(mesh):
    x, w = dt.ones(2, 3, device_mesh=mesh), dt.ones(4, 3, device_mesh=mesh, requires_grad=True)

    def names():
        with dt.trace() as trace:
            torch.nn.functional.linear(x, w)
        return [record.name for record in trace.operators]

    assert names() == ["aten.t.default", "aten.mm.default"]
    with torch.no_grad():
        assert names() == ["aten.linear.default"]
        with torch.autocast("cpu"):
            assert torch.nn.functional.linear(x, w).dtype == torch.bfloat16


def test_composites_and_schemas_can_be_asked_for():
    assert _compat.is_composite(aten.reshape.default)
    assert not _compat.is_composite(aten.view.default)
    assert _compat.run_composite(aten.reshape.default, (torch.ones(4), [2, 2]), {}).shape == (2, 2)
    assert _compat.schema(aten.add_.Tensor).arguments[0].alias_info.is_write


def test_each_layer_of_torch_forbids_a_bypass():
    class Mode(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return func(*args, **kwargs or {})

    assert _compat.bypassable((torch.ones(1),), {})
    assert not _compat.bypassable((), {"other": [torch.ones(1, requires_grad=True)]})
    for layer in (torch.autocast("cpu"), forward_ad.dual_level(), Mode()):
        with layer:
            assert not _compat.bypassable((), {})
    assert not torch.vmap(lambda x: x * _compat.bypassable((), {}))(torch.ones(1)).item()
    with torch.device("meta"):
        assert _compat.function_modes()


def test_plain_torch_undoes_the_callers_settings():
    x = torch.ones(2, 2, requires_grad=True)
    with torch.autocast("cpu"), torch.device("meta"), _compat.plain_torch():
        y, made = x @ x, torch.ones(1)
    assert (y.dtype, y.requires_grad, made.device.type) == (torch.float32, False, "cpu")


def test_setting_data_moves_the_payload(mesh):
    x = torch.nn.Parameter(dt.ones(2, device_mesh=mesh))
    x.data = dt.zeros(3, device_mesh=mesh, dtype=torch.float64)
    assert (x.shape, x.dtype, x.tolist(), _compat.is_parameter(x)) == ((3,), torch.float64, [0, 0, 0], True)


def test_real_dicts_builtin_bases_and_fields_can_be_read():
    class Hidden(list):
        value = 1

        def __getattribute__(self, name):
            raise AssertionError(name)

    hidden, numbers = Hidden(), itertools.count()
    hidden.own = 2
    assert _compat.attributes_of(hidden) == {"own": 2} and _compat.attributes_of(Hidden)["value"] == 1
    assert (
        _compat.builtin_base(Hidden) is list and _compat.builtin_base(random.Random).__module__ == "_random"
    )
    assert _compat.is_immutable(list) and not _compat.is_immutable(Hidden)
    before = _compat.fields_of(itertools.count, numbers)
    assert _compat.fields_of(itertools.count, numbers) == before
    next(numbers)
    assert _compat.fields_of(itertools.count, numbers) != before


@pytest.mark.skipif(not _compat.Stamps.available, reason="this Python's dicts have no versions")
def test_stamps_show_each_kind_of_change():
    class Box:
        pass

    def function(value=1, *, other=1):
        box.value = value

    box, table, cell = Box(), {}, types.CellType(1)
    for _ in range(200):  # Python specialises code that runs often, and must still stamp the dict
        function()
    stamps = _compat.Stamps([table, _compat.attributes_of(box)], [box], [cell, function])
    for change, expected in [
        (lambda: table.update(key=1), ([0], False)),
        *[(lambda k=k: function(k), ([1], False)) for k in range(2, 99)],
        (lambda: setattr(cell, "cell_contents", 2), ([], True)),
        (lambda: setattr(function, "__defaults__", (2,)), ([], True)),
        (lambda: setattr(function, "__kwdefaults__", {}), ([], True)),
        (lambda: setattr(function, "__code__", function.__code__.replace()), ([], True)),
        (lambda: setattr(box, "__dict__", {}), ([], True)),
        (lambda: setattr(box, "__class__", type("Other", (), {})), ([], True)),
    ]:
        assert stamps.stale() is None
        change()
        new, *found = stamps.stale()
        assert tuple(found) == expected
        stamps.accept(new)


def test_modes_switches_and_containers_can_be_asked_for():
    with torch.device("meta"):
        assert _compat.default_devices() == (torch.device("meta"),) and not _compat.is_intercepted()
    for layer in (torch.overrides.BaseTorchFunctionMode(), TorchDispatchMode(), forward_ad.dual_level()):
        with layer:
            assert _compat.is_intercepted()
    before = [read() for read in _compat.BACKEND_SWITCHES]
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert [read() for read in _compat.BACKEND_SWITCHES] != before
    assert [_compat.is_container(kind) for kind in (dict, torch.Size, int)] == [True, True, False]
    assert _compat.direct(aten.neg.default)(torch.ones(())) == -1
    assert "_state_dict_hooks" in _compat.IDLE_MODULE_FIELDS
    assert torch.nn.Module._call_impl.__qualname__ in _compat.MODULE_CALL


def test_both_ways_to_start_autograd_can_be_wrapped(monkeypatch):
    monkeypatch.setitem(vars(torch.autograd), "_engine_run_backward", torch.autograd._engine_run_backward)
    started, x = [], torch.ones((), requires_grad=True)
    _compat.wrap_backward(lambda run: lambda *args, **kwargs: started.append(1) or run(*args, **kwargs))
    (x * 2).backward()
    assert torch.autograd.grad(x * 3, x) == (3,) and x.grad == 2 and len(started) == 2


def test_autograds_graph_can_be_walked():
    leaf = torch.ones(2, requires_grad=True)
    earlier, start = leaf * 2, _compat.next_node_number()
    later, product, accumulator = _compat.graph_behind([earlier.sum()])
    assert _compat.node_number(product) < start <= _compat.node_number(later)
    assert _compat.leaf_of(accumulator) is leaf and _compat.leaf_of(product) is None
    assert not _compat.has_node_hooks(accumulator)
    accumulator.register_prehook(print)
    assert _compat.has_node_hooks(accumulator) and not _compat.watches_autograd()
    with torch.autograd.graph.save_on_cpu():
        assert _compat.watches_autograd()
