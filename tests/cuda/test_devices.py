"""What differs between CUDA and CPU meshes in torch: devices, autograd's threads, and random numbers."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence

import dtorch_core as dt
from nn_oracle import distribute_module
from on_cuda import FLOATS, NEEDS_GPU, assert_close, assert_same_gradients, cuda_mesh

pytestmark = NEEDS_GPU

S0 = dt.Shard(0)


def test_results_that_a_kernel_leaves_on_the_host_stay_there():
    x, lengths = torch.randn(5, 3, 4, device="cuda", requires_grad=True), torch.tensor([5, 3, 2])
    spread = dt.distribute_tensor(x, cuda_mesh(tp=2), [dt.Shard(1)])
    packed, expected = (pack_padded_sequence(each, lengths) for each in (spread, x))
    assert type(packed.batch_sizes) is torch.Tensor and torch.equal(packed.batch_sizes, expected.batch_sizes)
    assert_close(packed.data, expected.data)
    packed.data.square().sum().backward(), expected.data.square().sum().backward()
    assert_close(spread.grad, x.grad)


@pytest.mark.parametrize("place", ["cpu", "cuda", "mesh", "list"])
def test_ctc_loss_takes_its_lengths_from_anywhere(place):
    mesh, x = cuda_mesh(tp=2), torch.randn(9, 2, 5, device="cuda", requires_grad=True)
    targets, lengths = torch.randint(1, 5, (2, 3), device="cuda"), torch.tensor([[9, 7], [3, 2]])
    spread = dt.distribute_tensor(x, mesh)
    given = {"cpu": lengths, "cuda": lengths.cuda(), "list": lengths.tolist()}
    F.ctc_loss(x.log_softmax(-1), targets, *lengths).backward()
    given = dt.distribute_tensor(lengths, mesh) if place == "mesh" else given[place]
    F.ctc_loss(spread.log_softmax(-1), targets, *given).backward()
    assert_close(spread.grad, x.grad)


@pytest.mark.parametrize(
    ("kind", "packed"), [(nn.LSTM, False), (nn.LSTM, True), (nn.GRU, False), (nn.GRU, True), (nn.RNN, True)]
)
def test_recurrent_layers_never_hand_their_weights_to_cudnn(kind, packed, monkeypatch):
    def run(layer, x):
        x = pack_padded_sequence(x, torch.tensor([5, 3, 2])) if packed else x
        return layer(x)[0].data if packed else layer(x)[0]

    mesh, x = cuda_mesh(tp=2), torch.randn(5, 3, 4, device="cuda")
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
    plain = kind(4, 6).cuda()
    layer, expected = distribute_module(copy.deepcopy(plain), mesh), run(plain, x)
    torch.backends.cudnn.enabled = True
    output = run(layer, dt.distribute_tensor(x, mesh))
    assert torch.backends.cudnn.enabled
    assert_close(output, expected)
    output.square().sum().backward(), expected.square().sum().backward()
    assert_same_gradients(layer, plain)


def test_a_cpu_tensor_with_a_gradient_is_refused_at_the_call():
    x, w = dt.ones(4, 4, device_mesh=cuda_mesh(tp=2), placements=[S0]), torch.randn(4, 4)
    assert_close(x * w, w)
    with pytest.raises(dt.InputError, match=r"on cpu that requires a gradient.*\.to\('cuda:0'\)"):
        x * w.requires_grad_()


@pytest.mark.parametrize(
    ("shape", "function"),
    [((), lambda x, w: x * w), ((), lambda x, w: x * w.exp() + w), ((4, 4), lambda x, w: x.clone().copy_(w))],
    ids=["scalar", "scalar twice", "copy"],
)
def test_cpu_tensors_that_torch_mixes_with_cuda_get_their_gradient(shape, function):
    x, w = torch.randn(4, 4, device="cuda"), torch.randn(shape, requires_grad=True)
    (expected,) = torch.autograd.grad(function(x, w).square().sum(), w)
    function(dt.distribute_tensor(x, cuda_mesh(tp=2), [S0]), w).square().sum().backward()
    assert type(w.grad) is torch.Tensor and w.grad.is_cpu
    assert_close(w.grad, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_plain_tensor_on_another_gpu_gets_its_gradient_there():
    x, w = dt.ones(4, device_mesh=cuda_mesh(tp=1)), torch.randn(4, device="cuda:1", requires_grad=True)
    (x * w).sum().backward()
    assert w.grad.device == w.device and w.grad.tolist() == [1] * 4


@pytest.mark.parametrize("start", [torch.Tensor.backward, lambda loss: loss.full_tensor().backward()])
def test_strict_holds_in_backward(start):
    x = dt.ones(4, 4, device_mesh=cuda_mesh(tp=2), placements=[S0])
    loss = (x * torch.randn(4, 4, device="cuda", requires_grad=True)).sum()
    with dt.strict(), pytest.raises(dt.PlacementError, match="gradient of a plain tensor"):
        start(loss)


def test_a_trace_of_backward_names_the_users_line():
    x = dt.ones(4, 4, device_mesh=cuda_mesh(tp=2), placements=[S0], requires_grad=True)
    loss = x.sin().sum()
    with dt.trace() as trace:
        torch.autograd.grad(loss, x)
    assert trace.operators and all(__file__ in each.location for each in trace.operators)


def test_a_move_to_the_device_of_another_stage_stays_on_the_mesh():
    def add(x, y):
        return x.to(y.device) + x.type_as(y) * y + x.new_ones(3, device=y.device)

    plain = torch.randn(3, device="cuda"), torch.randn(3, device="cuda")
    x, y = map(dt.distribute_tensor, plain, cuda_mesh(pp=2).stages("pp"))
    assert x.to(y.device) is x and y.type_as(x) is y
    assert_close(dt.capture(add)(x, y), add(*plain))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_move_to_another_gpu_is_reported():
    x = dt.ones(3, device_mesh=cuda_mesh(tp=1))
    with dt.trace() as trace:
        assert x.cpu().is_cpu and not trace.fallbacks
        assert x.to("cuda:1").device.index == 1 and "plain tensor" in trace.fallbacks[0].reason


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    "draw",
    [
        lambda x: F.dropout(x, 0.3),
        lambda x: F.dropout(x.transpose(0, 2), 0.3),
        lambda x: F.dropout(x.clone(), 0.3, inplace=True),
        lambda x: F.dropout1d(x, 0.3),
        lambda x: F.alpha_dropout(x, 0.3, training=True),
        lambda x: x + torch.randn_like(x),
    ],
)
def test_a_seeded_run_draws_what_torch_draws(draw, dtype):
    plain, results = torch.randn(4, 6, 8).to("cuda", dtype).requires_grad_(), []
    for x in plain, dt.distribute_tensor(plain, cuda_mesh(tp=2), [S0]):
        torch.manual_seed(0)
        y = draw(x)
        results.append([y, *torch.autograd.grad(y.sum(), x), torch.rand(3, device="cuda")])
    for theirs, ours in zip(*results, strict=True):
        assert_close(ours, theirs)


def test_factories_and_stages_draw_from_the_first_gpus_generator():
    first, second = cuda_mesh(pp=2).stages("pp")
    torch.manual_seed(0)
    expected = [torch.randn(50, device="cuda"), *(F.dropout(torch.ones(50, device="cuda")) for _ in range(2))]
    torch.manual_seed(0)
    drawn = [
        dt.randn(50, device_mesh=second),
        *(F.dropout(dt.ones(50, device_mesh=m)) for m in (first, second)),
    ]
    assert all(torch.equal(x.full_tensor(), y) for x, y in zip(drawn, expected, strict=True))
