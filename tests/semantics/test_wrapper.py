"""Calls that look for data in the tensor itself, and calls from several threads."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils import rnn

import dtorch_core as dt
from same_answer import S, agree, ar


def test_python_values_are_global(place):
    x, plain = place(ar(2, 2)), ar(2, 2)
    assert x.tolist() == [row.tolist() for row in x] == plain.tolist()
    assert (f"{x.sum():.2f}", f"{x[1, 1]}", 3 in x, len(x)) == ("6.00", "3.0", True, 2)
    assert repr(x).startswith("dt.Tensor([[0., 1.],")
    assert "abcd"[x.long()[1, 0]] == "c"


def test_numpy_gets_a_copy_that_refuses_the_writes_it_would_lose(place):
    x = place(ar(4, 3)).t()
    for array in (x.numpy(), x.numpy(force=True), np.asarray(x)):
        assert np.array_equal(array, ar(4, 3).t().numpy())
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 1
    assert np.asarray(x, dtype=np.float64).flags.writeable and np.array(x).flags.writeable
    with pytest.raises(RuntimeError, match="require"):
        x.clone().requires_grad_().numpy()


@pytest.mark.parametrize("library", [np, torch])
def test_dlpack_gives_only_a_copy_that_was_asked_for(place, library):
    x = place(ar(4, 3)).t()
    assert library.from_dlpack(x, copy=True).tolist() == ar(4, 3).t().tolist()
    with pytest.raises(BufferError, match="copy=True"):
        library.from_dlpack(x)
    with pytest.raises(BufferError, match="require"):
        library.from_dlpack(x.clone().requires_grad_(), copy=True)


def test_numpy_values_mix_in(shard):
    agree(shard, lambda x: (x * np.float32(2), np.float64(3) + x, x[np.array([1, 0])], x[np.int64(2)]), ar(4))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: int(x.data_ptr()),
        torch.utils.dlpack.to_dlpack,
        lambda x: int(x.untyped_storage().data_ptr()),
        lambda x: torch.empty(0).set_(x.untyped_storage()),
        lambda x: x.storage(),
        lambda x: x.apply_(abs),
        lambda x: x.share_memory_(),
    ],
)
def test_calls_that_need_an_address_raise(shard, call):
    with pytest.raises((RuntimeError, TypeError)):
        call(shard(ar(4)))


def test_new_tensors_from_distributed_elements(executor, place):
    def program(x):
        a, b = x[0, 1], x.sum()
        made = [torch.tensor([a, b]), torch.tensor([[a.long()], [2]]), torch.tensor([a > 0, b < 0])]
        made += [
            torch.as_tensor([a * 1j, b]),
            torch.tensor([a, b], dtype=torch.float64),
            torch.Tensor([a, b]),
        ]
        return made, torch.as_tensor(x) is x, torch.asarray(x, dtype=torch.float64), x.new_tensor([1, 2])

    agree(place, program, ar(4, 2))


def test_new_tensor_and_new_stay_on_the_mesh(shard):
    def program(x):
        copied = (
            x.new_tensor(x, dtype=torch.int32),
            x.new_tensor(x).zero_(),
            x.new_tensor(2, requires_grad=True),
        )
        return *copied, x.new([1, 2]), x.new(2, 3).fill_(1), x.new(), x.new(x).add_(1)

    made = agree(shard, program, ar(4, 2))
    assert all(y.device_mesh == shard.mesh for y in made)
    assert made[2].requires_grad
    agree(shard, lambda x: torch.nn.init.trunc_normal_(x, a=-0.5), ar(4, 2))


def test_arguments_that_torch_reads_on_the_host(place):
    def program(x, cuts):
        parts = torch.tensor_split(x, cuts), torch.tensor_split(ar(5), cuts), torch.tensor_split(x, cuts[1])
        parts[0][1].zero_()
        with torch.inference_mode():
            parts += (torch.tensor_split(x, cuts),)
        return parts, x.narrow(0, cuts[0], 2), F.one_hot(cuts), torch.arange(cuts[1]), x.view(cuts[0], -1)

    agree(place, program, ar(5, 2), torch.tensor([1, 3]))


def test_packed_sequences(shard):
    lstm = torch.nn.LSTM(2, 3)

    def program(x):
        return rnn.pad_packed_sequence(lstm(rnn.pack_padded_sequence(x, [4, 2, 1]))[0])

    agree(shard, program, torch.randn(4, 3, 2), exact=False)


def test_a_plain_tensor_is_read_at_the_call_and_written_at_once(executor, place):
    def program(x):
        plain = ar(4, 2)
        y = x + plain
        plain.index_copy_(0, torch.tensor([1]), x[:1]).add_(1)
        plain[2:] += y[:2]
        return y, plain

    assert type(agree(place, program, ar(4, 2))[1]) is torch.Tensor


def test_a_tensor_reports_a_device_that_the_controller_has():
    dt.init("meta")
    x = dt.ones(4, 2, device_mesh=dt.init_device_mesh("cuda", (2,)), placements=[S(0)], requires_grad=True)
    x[1:].sum().backward()
    assert (x.grad.shape, torch.zeros(1, device=x.device).shape) == ((4, 2), (1,))


def test_threads_share_tensors(executor, shard):
    total, weight = shard(torch.zeros(4, 8)), shard(ar(8, 8))

    def work(index):
        generator = torch.Generator().manual_seed(index)
        x = shard(torch.zeros(8))
        with torch.inference_mode(index % 2 == 0):
            for step in range(20):
                total[index].add_(x.random_(9, generator=generator) @ weight)
                total[:, ::2].add_(1)
                assert len(x.nonzero()) <= 8 if step % 5 else total.sum().item() > 0

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    expected = torch.zeros(4, 8)
    for index in range(4):
        generator = torch.Generator().manual_seed(index)
        expected[index] = sum(torch.zeros(8).random_(9, generator=generator) for _ in range(20)) @ ar(8, 8)
    expected[:, ::2] += 80
    assert torch.equal(total.full_tensor(), expected)


@dataclass(frozen=True)
class GateParam(dt.OpParam):
    entered: threading.Event
    opened: threading.Event


class Gate(dt.Operator):
    op_type = "tests::gate"
    param_type = GateParam

    def infer_output_meta(self):
        return [self.inputs[0].meta]

    def compute(self, inputs, shard):
        self.param.entered.set()
        assert self.param.opened.wait(20)
        return [inputs[0].clone()]


@pytest.mark.parametrize("wait", [torch.nonzero, lambda x: torch.zeros(4).copy_(x), lambda x: x.sum().item()])
def test_a_thread_that_waits_for_a_value_does_not_hold_up_the_others(register, wait):
    dt.init("threads")
    register(Gate)
    gate, x = (
        GateParam(threading.Event(), threading.Event()),
        dt.ones(4, device_mesh=dt.DeviceMesh("cpu", [0])),
    )
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(lambda: wait(dt.call(gate, x)))
        assert gate.entered.wait(20)
        y = x + 1
        gate.opened.set()
        waiting.result()
    assert y.tolist() == [2] * 4
