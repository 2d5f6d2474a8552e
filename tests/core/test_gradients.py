"""When and how the pending sums on parameters' gradients are reduced."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch
from torch.autograd.graph import get_gradient_edge
from torch.testing import assert_close

import dtorch_core as dt
from dtorch_core._tensor import gradients
from dtorch_core._tensor.gradients import GradientPlacer

SHAPES = [(5, 3), (3,), (4, 3), (), (7, 3)]


class Program:
    """The same loss on parameters that are placed, and on plain ones."""

    def __init__(self, mesh, placement=lambda shape: dt.Replicate(), shapes=SHAPES):
        torch.manual_seed(0)
        self.mesh, self.plain = mesh, [torch.nn.Parameter(torch.randn(shape)) for shape in shapes]
        self.weights = [
            torch.nn.Parameter(dt.distribute_tensor(x.detach(), mesh, [placement(x.shape)]))
            for x in self.plain
        ]

    def losses(self):
        x = torch.randn(6, 3)
        given = (dt.distribute_tensor(x, self.mesh, [dt.Shard(0)]), self.weights), (x, self.plain)
        terms = [[(x @ w.T if w.ndim == 2 else x * w).sin().sum() for w in weights] for x, weights in given]
        return [torch.stack(each).sum() for each in terms]

    def backward(self):
        with dt.strict():
            torch.autograd.backward(self.losses())

    def step(self, set_to_none=True):
        with dt.strict():
            grads = [weight.grad for weight in self.weights]
        assert [x.placements for x in grads] == [x.placements for x in self.weights]
        assert_close([x.full_tensor() for x in grads], [x.grad for x in self.plain])
        torch.optim.SGD([*self.weights, *self.plain]).zero_grad(set_to_none)


def reductions(*actions):
    """The reductions of each action, under one trace."""
    found = []
    with dt.trace() as trace:
        for action in actions:
            start = len(trace.collectives)
            action()
            found.append([each.kind for each in trace.collectives[start:] if "reduce" in each.kind])
    return found


@pytest.fixture
def three():
    return dt.init_device_mesh("cpu", (3,))


@pytest.mark.parametrize("passes", [1, 3])
def test_a_step_has_one_all_reduce_which_moves_into_its_last_pass(three, passes):
    program = Program(three)
    for step in range(4):
        found = reductions(*[program.backward] * passes, program.step)
        assert found[passes - (step >= 2)] == ["all_reduce"] and sum(map(len, found)) == 1


def test_steps_of_changing_length_are_right(three):
    program = Program(three)
    for passes in (2, 2, 2, 1, 2, 4, 1):
        for _ in range(passes):
            program.backward()
        program.step()


def test_stored_shards_share_a_reduce_scatter(three):
    program = Program(three, lambda shape: dt.Shard(0, stored=True) if len(shape) == 2 else dt.Replicate())
    first, second, read = reductions(program.backward, program.backward, program.step)
    assert not first + second and sorted(read) == ["all_reduce", "reduce_scatter"]


def test_a_trace_has_the_reductions_of_a_pass_that_may_be_the_last(three):
    program = Program(three)
    for expected in ([1, 1], [0, 1]):
        for count in expected:
            with dt.trace() as trace:
                program.backward()
            assert [each.kind for each in trace.collectives].count("all_reduce") == count
        program.step()


def test_a_large_stored_gradient_is_not_kept_whole(three):
    program = Program(three, lambda shape: dt.Shard(0, stored=True), [(100_000, 3)])
    assert reductions(program.backward, program.backward, program.step) == [["reduce_scatter"]] * 2 + [[]]


def test_a_gradient_that_the_program_holds_is_up_to_date_after_backward(three):
    program = Program(three)
    program.backward()
    held = program.weights[0].grad
    program.step(set_to_none=False)
    assert reductions(program.backward) == [["all_reduce"]]
    assert_close(held.full_tensor(), program.plain[0].grad)


def test_hooks_and_autograd_grad_get_reduced_gradients(three):
    program, seen = Program(three), []
    program.weights[0].register_hook(lambda grad: seen.append(grad.placements))
    program.weights[1].register_post_accumulate_grad_hook(lambda x: seen.append(x.grad.placements))
    program.backward()
    program.step()
    seen += [x.placements for x in torch.autograd.grad(program.losses()[0], program.weights[2:])]
    assert seen == [(dt.Replicate(),)] * 5 and all(x.grad is None for x in program.weights)


def test_assigning_a_gradient_drops_the_sum_that_waits(three):
    program = Program(three)
    program.backward()
    for weight in (*program.weights, *program.plain):
        weight.grad = None
    program.backward()
    program.step()


def test_a_sum_that_waits_goes_with_its_parameter(three):
    program = Program(three)
    program.backward()
    waiting = weakref.ref(next(iter(program.weights[0]._backward_hooks.values())).sum)
    gc.disable()
    try:
        del program
        assert waiting() is None
    finally:
        gc.enable()
    (other := Program(three)).backward()
    other.step()


def test_a_sum_that_waits_survives_new_data(three):
    program = Program(three)
    program.backward()
    program.weights[0].data = program.weights[0].data.double()
    assert_close(program.weights[0].grad.full_tensor(), program.plain[0].grad)


def test_a_bucket_is_unpacked_only_once_the_next_is_on_its_way(three):
    program = Program(three, shapes=[(80_000, 3)] * 10)
    with dt.trace() as trace:
        program.backward()
    order = [x.op_type for x in trace.operators if "pack" in x.op_type]
    assert order == ["dtorch::pack"] * 2 + ["dtorch::unpack"] * 2
    program.step()


def test_the_older_name_of_grad_is_up_to_date(three):
    program = Program(three)
    program.backward()
    assert_close(program.weights[0]._grad.full_tensor(), program.plain[0].grad)


def test_hooks_on_the_accumulator_see_the_gradient_and_may_replace_it(three):
    program, seen = Program(three), []
    nodes = [get_gradient_edge(x).node for x in (*program.weights[:2], *program.plain[:2])]
    for first, second in (nodes[:2], nodes[2:]):
        first.register_prehook(lambda grads: (grads[0] * 2,))
        second.register_hook(lambda _, grads: seen.append(grads[0].sum().item()))
    program.backward()
    program.step()
    assert seen[0] == pytest.approx(seen[1], abs=1e-4)


@pytest.mark.parametrize("write", [torch.Tensor.zero_, torch.Tensor.abs_, lambda x: x.add_(x)])
def test_writing_to_a_gradient_that_a_hook_kept_leaves_the_weights_alone(three, write):
    program, kept, x = Program(three), [], torch.randn(6, 3)
    for rows, weight in (
        (dt.distribute_tensor(x, three, [dt.Shard(0)]), program.weights[0]),
        (x, program.plain[0]),
    ):
        (view := weight.T).register_hook(kept.append)
        (rows @ view).sin().sum().backward()
    expected = program.plain[0].grad.clone()
    write(kept[0])
    assert_close(program.weights[0].grad.full_tensor(), expected)


def test_two_threads_may_add_to_one_gradient(three, monkeypatch):
    """Both passes are past the weight's hook before either reaches its accumulator."""

    def meeting(placer, grad):
        result = place(placer, grad)
        both.wait(30)
        return result

    program, both, place = Program(three, shapes=[(5, 3)]), threading.Barrier(2), GradientPlacer.__call__
    ours, theirs = zip(program.losses(), program.losses(), strict=True)
    monkeypatch.setattr(GradientPlacer, "__call__", meeting)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(torch.autograd.backward, ours))
    torch.autograd.backward(theirs)
    program.step()


def test_a_read_waits_for_the_thread_that_is_delivering(three, monkeypatch):
    def slow(*args):
        reads.append(pool.submit(lambda: program.weights[0].grad))
        wait(reads, timeout=0.05)
        return wrap(*args)

    program, reads, wrap = Program(three, shapes=[(5, 3)]), [], gradients.wrap
    program.backward()
    monkeypatch.setattr(gradients, "wrap", slow)
    with ThreadPoolExecutor(1) as pool:
        assert program.weights[0].grad is reads[0].result() is not None
