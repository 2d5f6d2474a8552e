import pytest
import torch

import dtorch_core as dt
from dtorch_core import extend
from dtorch_core._plugins import plugins
from dtorch_core._runtime.runtime import runtime


def outline(program):
    return [step if type(step) is int else (step.inputs, step.outputs) for step in program.steps]


@pytest.fixture
def entries(mesh):
    """Those of `y = x.exp().sin() + x`, with x from an earlier batch. Also the handles of x and y."""
    x = dt.ones(2, device_mesh=mesh)
    dt.synchronize()
    y = x.exp().sin() + x
    return runtime().eager.graph.entries[:], x._ref.operand.handle, y._ref.operand.handle


def test_a_value_is_freed_after_its_last_use(entries):
    entries, x, y = entries
    program = extend.Program.of(extend.LogicalGraph(entries).nodes, [x], [y])
    assert outline(program) == [((0,), (1,)), ((1,), (2,)), 1, ((2, 0), (3,)), 2]
    assert (program.inputs, program.results) == ((0,), (3,))


def test_a_batch_keeps_its_own_frees(entries):
    entries, x, y = entries
    program = extend.Program.of_batch([*entries, x, "idle"])
    assert program.steps == (*entries, x, "idle")
    assert (set(program.inputs), program.results) == ({x, "idle"}, (y,))


def test_a_packs_runner_gets_a_captures_whole_program_once(mesh, monkeypatch):
    offered = []

    def dtorch_runner(program, device):
        def run(inputs):
            slots = program.frame(inputs)
            for call, values in program.run(slots):
                slots.update(zip(call.outputs, device.run_step(call, values), strict=False))
            return [slots.get(slot) for slot in program.results]

        offered.append(program)
        return run

    step = dt.capture(lambda x: x.exp().sum().log())
    x = dt.zeros(4, device_mesh=mesh, placements=[dt.Shard(0)])
    monkeypatch.setattr(plugins().manager.hook, "dtorch_runner", dtorch_runner)
    with dt.trace() as trace:
        results = [step(x).item() for _ in range(6)]
    assert results == [torch.tensor(4.0).log().item()] * 6
    (program,) = {
        each.operator.program for each in trace.operators if isinstance(each.operator, extend.SubGraphOp)
    }
    assert [call.inferred.transfer.kind for call in program.calls if call.inferred.transfer] == ["all_reduce"]
    assert offered.count(program) == 2
