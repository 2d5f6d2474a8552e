"""A captured function must do, at every call, what the function does on plain tensors."""

import dataclasses
import threading
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import dtorch_core as dt
from capture_programs import PROGRAMS, replays, shared_outputs, stateless, with_cache
from same_answer import LAYOUTS, P, R, S, ar, placer, whole

pytestmark = pytest.mark.filterwarnings("error:dt.capture")


@pytest.mark.parametrize("layout", ["R", "S0", "S-1 of 3", "S0,S-1"])
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_replay_is_one_operator_with_plain_torchs_effects(executor, program, layout):
    operators = replays(placer(*LAYOUTS[layout]), PROGRAMS[program])
    assert operators.count("dtorch::subgraph") == 1
    assert set(operators) <= {"dtorch::subgraph", "dtorch::upload"}


@pytest.mark.parametrize("program", ["weights", "shared outputs", "reduction"])
def test_pending_sums_are_inputs_like_any_other(program):
    replays(placer((2,), [P]), PROGRAMS[program])


def test_plain_arguments_are_inputs():
    def function(x, y):
        y.add_(1)
        total = torch.zeros(4)
        total += y[0]
        return x * total + x * y.T, y.cumsum(0), y

    replays(placer((2,), [S(0)]), stateless(function), plain=[1])


def test_a_tensor_made_inside_starts_afresh(mesh):
    def function(x):
        total = dt.distribute_tensor(torch.ones(4, 4), mesh) if isinstance(x, dt.Tensor) else torch.ones(4, 4)
        return total.add_(x)

    replays(placer((2,), [R]), stateless(function))


def test_each_signature_is_replayed_from_its_third_call(mesh):
    scaled = dt.capture(lambda x, factor=1: x * factor)
    x = dt.distribute_tensor(ar(4, 4, dtype=torch.int64), mesh, [S(0)])
    for replayed in (0, 0, 4, 8):
        for value, factor in [(x, 1), (x, 1.0), (x[1:], 1), (x.redistribute(), 1)]:
            assert_close(scaled(value, factor=factor).full_tensor(), value.full_tensor() * factor)
        assert scaled.replays == replayed


def test_an_argument_is_not_confused_with_the_same_tensor_in_a_closure(mesh):
    weight, other = (dt.distribute_tensor(ar(4) + k, mesh) for k in range(2))
    captured = dt.capture(lambda x: x * 10 + weight)
    for x in (weight, weight, other, weight):
        assert_close(captured(x).full_tensor(), x.full_tensor() * 10 + ar(4))


def test_arguments_that_share_written_memory_run_uncaptured(mesh):
    def function(x, y):
        x.add_(1)
        return y * 2

    captured = dt.capture(function)
    for _ in range(2):
        captured(*(dt.distribute_tensor(ar(4), mesh) for _ in range(2)))
    x = dt.distribute_tensor(ar(4), mesh)
    with dt.trace() as trace:
        assert_close(captured(x, x[:]).full_tensor(), (ar(4) + 1) * 2)
    assert "shares memory" in trace.fallbacks[0].reason


@pytest.mark.parametrize("passed", [False, True])
def test_views_of_a_redistributed_view_keep_their_writes(mesh, passed):
    def program(base, wrap):
        diagonal = base.diagonal()
        part = diagonal[::2]
        function = wrap(lambda x: (diagonal * 1, x.add_(1)))
        results = []
        for _ in range(3):
            results.append(function(part if passed else base * 1)[0])
            part.add_(5)
        return results, base

    with warnings.catch_warnings(action="ignore" if passed else "error"):
        ours = program(dt.distribute_tensor(ar(4, 4), mesh, [S(0)]), dt.capture)
    assert_close(whole(ours), program(ar(4, 4), lambda function: function))


def test_recording_a_read_counts_as_no_write(mesh):
    weight = dt.ones(4, device_mesh=mesh)
    writes = weight.write_count
    dt.capture(lambda: weight * 2)()
    assert weight.write_count == writes


def test_outputs_share_memory_as_they_would_uncaptured(mesh):
    captured = dt.capture(shared_outputs)
    x = dt.distribute_tensor(ar(4, 4), mesh, [S(1)])
    earlier, later = [captured(x) for _ in range(4)][2:]
    later["row"].zero_()
    assert later["all"][1].count_nonzero() == 0
    assert_close(earlier["all"].full_tensor(), ar(4, 4) * 2)


def test_changes_to_a_module_are_seen(mesh):
    class Scaled(nn.Linear):
        def forward(self, x):
            return super().forward(x) * (2 if self.training else 1)

    module = Scaled(4, 4, bias=False)
    module.weight = nn.Parameter(dt.distribute_tensor(ar(4, 4), mesh, [S(0)]))
    changes = [
        lambda: module.weight.mul_(2),
        lambda: setattr(module.weight, "data", module.weight + 1),
        lambda: setattr(module, "weight", nn.Parameter(module.weight * 3)),
        module.eval,
        lambda: module.register_forward_hook(lambda module, args, y: y + 1),
    ]
    captured, x = dt.capture(module), ar(2, 4)
    with torch.no_grad():
        for change in changes:
            captured(x), captured(x)
            change()
            assert_close(captured(x).full_tensor(), module(x).full_tensor())


def test_a_rebound_closure_variable_is_seen(mesh):
    x = shift = dt.distribute_tensor(ar(4), mesh)
    captured = dt.capture(lambda x: x + shift)
    for _ in range(3):
        assert_close(captured(x).full_tensor(), ar(4) + shift.full_tensor())
        shift = shift * 2


@dataclasses.dataclass
class State:
    total: torch.Tensor
    steps: int = 0


def test_objects_in_the_result_are_built_again(mesh):
    captured = dt.capture(lambda x: State(x + 1, 7))
    states = [captured(dt.distribute_tensor(ar(4) * k, mesh)) for k in range(3)]
    assert_close(whole([state.total for state in states]), [ar(4) * k + 1 for k in range(3)])
    assert states[2].steps == 7


def replace_tensor(state, x):
    state.total = state.total + x
    return state.total * 1


def count_steps(state, x):
    state.steps += 1
    return x * state.steps


@pytest.mark.parametrize("distributed", [True, False])
@pytest.mark.parametrize("function", [replace_tensor, count_steps])
def test_what_cannot_be_replayed_warns_and_stays_right(mesh, function, distributed):
    place = (lambda x: dt.distribute_tensor(x, mesh)) if distributed else torch.clone
    captured, ours, theirs = dt.capture(function), State(place(ar(4))), State(ar(4))
    with pytest.warns(UserWarning, match="uncaptured") as caught:
        results = [captured(ours, place(ar(4))) for _ in range(4)]
    assert len(caught) == 1
    assert_close(whole(results), [function(theirs, ar(4)) for _ in range(4)])


def test_state_that_the_first_call_builds_is_captured_at_the_second(mesh):
    state = {}

    def function(x):
        if "total" not in state:
            state["total"] = torch.zeros_like(x)
        return state["total"].add_(x) * 1

    captured, x = dt.capture(function), dt.distribute_tensor(ar(4), mesh)
    assert_close(whole([captured(x) for _ in range(4)]), [ar(4) * k for k in (1, 2, 3, 4)])


def test_work_on_another_thread_is_not_frozen(mesh):
    def function(x):
        found = []
        thread = threading.Thread(target=lambda: found.append(x + 1))
        thread.start()
        thread.join()
        return found.pop() * 2

    captured = dt.capture(function)
    with pytest.warns(UserWarning, match="another thread"):
        results = [captured(dt.distribute_tensor(ar(4) * k, mesh)) for k in range(3)]
    assert_close(whole(results), [(ar(4) * k + 1) * 2 for k in range(3)])


READS = {
    "item": lambda x: x.sum().item(),
    "bool": lambda x: 1 if x.sum() > 0 else 0,
    "tolist": lambda x: x.tolist(),
    "numpy": lambda x: x.numpy(),
    "print": lambda x: repr(x),
    "mask": lambda x: x[x > 1],
    "equal": lambda x: torch.equal(x, x + 1),
    "list": lambda x: torch.tensor([x[0], x[1]]),
}


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("distributed", [True, False])
@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_reading_a_value_names_the_line(mesh, read, distributed, inference):
    x = dt.distribute_tensor(ar(4), mesh, [S(0)]) if distributed else ar(4)
    line = f"test_capture.py:{read.__code__.co_firstlineno}"
    with torch.inference_mode(inference), pytest.raises(dt.CaptureError, match=line):
        dt.capture(read)(x)
    assert x.sum().item() == 6


def test_a_draw_that_needs_distributed_values_is_refused(mesh):
    with pytest.raises(dt.CaptureError, match="value is read"):
        dt.capture(torch.bernoulli)(dt.zeros(4, device_mesh=mesh))


def test_a_backward_pass_from_outside_raises(mesh):
    weight = dt.distribute_tensor(ar(4).requires_grad_(), mesh)
    captured = dt.capture(lambda x: x * weight)
    for _ in range(3):
        with pytest.raises(dt.CaptureError, match="cannot differentiate"):
            (captured(ar(4)) + weight).sum().backward()


def test_a_replayed_write_invalidates_what_autograd_saved(mesh):
    state = dt.ones(4, device_mesh=mesh)
    bump = dt.capture(lambda: state.add_(1))
    assert bump() is bump() is state
    loss = (dt.ones(4, device_mesh=mesh, requires_grad=True) * state).sum()
    assert bump() is state
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def test_captures_nest():
    def make(place):
        step, state = with_cache(place)
        inner = step if place is torch.clone else dt.capture(step)
        return lambda x: inner(x) + inner(x * 2), state

    assert replays(placer((2,), [S(1)]), make, calls=3).count("dtorch::subgraph") == 1


def test_a_trace_lists_the_collectives_inside_and_strict_forbids_them(mesh):
    captured = dt.capture(lambda x: x.sum().exp())
    x = dt.distribute_tensor(ar(4), mesh, [S(0)])
    traces = []
    for _ in range(3):
        with dt.trace() as trace:
            captured(x)
        traces.append(trace.collectives)
    assert traces[0] == traces[2]
    assert traces[2][0].implicit
    with dt.strict(), pytest.raises(dt.PlacementError):
        captured(x)


def test_a_capture_spans_meshes(executor):
    first, second = dt.DeviceMesh("cpu", [0, 1]), dt.DeviceMesh("cpu", [2])
    captured = dt.capture(lambda x: (x + 1).redistribute(second, [R]) * 2)
    for k in range(3):
        assert_close(
            captured(dt.distribute_tensor(ar(4) * k, first, [S(0)])).full_tensor(), ar(4) * k * 2 + 2
        )


def test_each_replay_has_its_own_error(executor, mesh):
    table = dt.distribute_tensor(ar(4, 4), mesh)
    captured = dt.capture(lambda ids: nn.functional.embedding(ids, table) + 1)
    captured(torch.tensor([1])), captured(torch.tensor([1]))
    for _ in range(2):
        captured(torch.tensor([9]))
        with pytest.raises(IndexError, match=r"embedding.*test_capture\.py"):
            dt.synchronize()
        assert_close(captured(torch.tensor([2])).full_tensor(), ar(4, 4)[2:3] + 1)


def test_autocast_is_part_of_the_signature(mesh):
    captured, x = dt.capture(lambda x: x @ x), dt.distribute_tensor(ar(4, 4), mesh)
    for enabled in (False, True) * 3:
        with torch.autocast("cpu", enabled=enabled):
            assert_close(captured(x).full_tensor(), ar(4, 4) @ ar(4, 4))


def test_it_warns_if_no_call_ever_replays(mesh):
    captured = dt.capture(torch.neg)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for length in range(20):
            captured(dt.zeros(length, device_mesh=mesh))
    assert ["no replay" in str(each.message) for each in caught] == [True]


def test_the_meta_executor_replays():
    dt.init("meta")
    captured, x = (
        dt.capture(lambda x: (x @ x).relu()),
        dt.zeros(8, 8, device_mesh=dt.DeviceMesh("cpu", [0, 1])),
    )
    assert [captured(x).shape for _ in range(3)] == [(8, 8)] * 3
    dt.synchronize()


@dataclasses.dataclass(frozen=True)
class Scale:
    value: float


@dataclasses.dataclass(frozen=True, slots=True)
class Uncompared:
    value: float = dataclasses.field(compare=False)


class AlwaysEqual:
    def __init__(self, value):
        self.value = value

    def __eq__(self, other):
        return True

    def __hash__(self):
        return 0


@pytest.mark.parametrize("kind", [Scale, Uncompared, AlwaysEqual])
@pytest.mark.parametrize(("first", "second"), [(2, 2.0), (0.0, -0.0), (2, 5)])
def test_an_argument_counts_by_its_contents_and_not_by_its_own_equality(mesh, kind, first, second):
    step, x = dt.capture(lambda x, scale: x * scale.value), torch.ones(2, dtype=torch.int64)
    for value in (first, first, first, second):
        assert repr(step(dt.distribute_tensor(x, mesh), kind(value)).tolist()) == repr((x * value).tolist())
    assert step.replays == 1


@pytest.mark.parametrize("grad", [True, False])
@pytest.mark.parametrize("flag", [True, False])
def test_a_captured_function_sees_the_grad_mode_and_flags_of_a_plain_call(mesh, grad, flag):
    def function(x):
        made = [x, x * 2, x * weight, (x * 2).detach(), torch.ones_like(x * weight), x.argmax()]
        return x + 1, [torch.is_grad_enabled(), *(y.requires_grad for y in made)]

    weight, step = nn.Parameter(torch.ones(2)), dt.capture(function)
    x, spread = torch.ones(2, requires_grad=flag), dt.ones(2, device_mesh=mesh).requires_grad_(flag)
    with torch.set_grad_enabled(grad):
        assert [step(spread)[1] for _ in range(4)] == [function(x)[1]] * 4
    assert step.replays
