"""A captured training step must leave what a plain loop does: weights, gradients, state and generator."""

import copy
from functools import partial
from operator import attrgetter

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import dtorch_core as dt
from same_answer import R, S, whole

pytestmark = pytest.mark.filterwarnings("error:dt.capture", "error:.*lr_scheduler")


class Job:
    """A small model with dropout, on a mesh or plain, with its optimizer and a scheduler."""

    def __init__(self, mesh, optimizer=optim.AdamW, scheduler=None):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Dropout(0.25), nn.Linear(6, 2))
        for layer, placements in [(self.model[0], (S(0), S(0))), (self.model[3], (S(1), R))] if mesh else []:
            for name, placement in zip(("weight", "bias"), placements, strict=True):
                value = dt.distribute_tensor(getattr(layer, name).detach(), mesh, [placement])
                setattr(layer, name, nn.Parameter(value))
        self.optimizer = optimizer(self.model.parameters(), lr=0.05)
        self.scheduler = (scheduler or partial(lr_scheduler.CosineAnnealingLR, T_max=9))(self.optimizer)

    def visible(self):
        weights = list(self.model.parameters())
        state = weights, [p.grad for p in weights], self.optimizer.state_dict()["state"]
        rates = [group["lr"] for group in self.optimizer.param_groups]
        return copy.deepcopy(whole([*state, rates, self.scheduler.last_epoch, torch.get_rng_state()]))


def follow(mesh, step, between=lambda job, k: None, calls=6, **options):
    """Compare a captured loop with a plain one after each call, and return the count of replays."""
    captured, runs = dt.capture(step), []
    for on, function in [(None, step), (mesh, captured)]:
        job, seen = Job(on, **options), []
        for k in range(calls):
            result = function(job.model, job.optimizer, job.scheduler, torch.randn(3, 4))
            seen.append([whole(result), job.visible()])
            between(job, k)
        runs.append(seen)
    assert_close(runs[1], runs[0], rtol=1e-4, atol=1e-5)
    return captured.replays


def loss_of(model, x):
    return model(x).square().mean()


def usual(model, optimizer, scheduler, x):
    optimizer.zero_grad()
    (loss := loss_of(model, x)).backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    return loss, norm


def schedule(job, k):
    job.scheduler.step()


OPTIMIZERS = {
    "AdamW": optim.AdamW,
    "fused AdamW": partial(optim.AdamW, fused=True),
    "foreach SGD": partial(optim.SGD, momentum=0.9, foreach=True),
    "Adafactor, which reads values": optim.Adafactor,
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_a_step_is_replayed_while_the_rate_changes(mesh, optimizer):
    assert follow(mesh, usual, schedule, optimizer=optimizer) == 3


def test_a_plain_model_is_replayed_too():
    assert follow(None, usual, schedule) == 3


def clears_afterwards(model, optimizer, scheduler, x):
    (loss := loss_of(model, x)).backward()
    with torch.no_grad():
        optimizer.step()
    scheduler.step()
    model.zero_grad()
    return loss.detach() * 2


def zeroes_in_place(model, optimizer, scheduler, x):
    optimizer.zero_grad(set_to_none=False)
    loss_of(model, x).backward()
    optimizer.step()


def steps_twice(model, optimizer, scheduler, x):
    target = torch.randn(2)
    first, _ = usual(model, optimizer, scheduler, x)
    (model(x) - target).sum().backward()
    optimizer.step()
    return first + model[0].weight.sum(), model[0].weight.grad


def autocasts(model, optimizer, scheduler, x):
    optimizer.zero_grad()
    with torch.autocast("cpu"):
        model[0](x).float().sum().backward()
        optimizer.step()


def checkpoints(reentrant, model, optimizer, scheduler, x):
    optimizer.zero_grad()
    checkpoint(model[1:], model[0](x), use_reentrant=reentrant).sum().backward()
    optimizer.step()


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return -grad * ctx.saved_tensors[0] * torch.rand(())


def has_a_function_and_a_hook(model, optimizer, scheduler, x):
    optimizer.zero_grad()
    y = Reverse.apply(model(x))
    y.register_hook(lambda grad: grad * 2)
    y.sum().backward()
    optimizer.step()


def assigns_gradients(model, optimizer, scheduler, x):
    weights = list(model.parameters())
    (slope,) = torch.autograd.grad(loss_of(model, x), weights[0], create_graph=True)
    for weight, grad in zip(weights, torch.autograd.grad(slope.square().sum(), weights), strict=True):
        weight.grad = grad
    optimizer.step()


STEPS = [clears_afterwards, zeroes_in_place, steps_twice, autocasts, has_a_function_and_a_hook]
STEPS += [assigns_gradients, partial(checkpoints, True), partial(checkpoints, False)]


@pytest.mark.parametrize("step", STEPS)
def test_other_shapes_of_a_step_are_replayed(mesh, step):
    assert follow(mesh, step) >= 2


def micro_batch(model, optimizer, scheduler, x):
    loss_of(model, x).backward()


@pytest.mark.parametrize("distributed", [True, False])
def test_gradients_accumulate_over_calls(mesh, distributed):
    def every_third(job, k):
        if k % 3 == 2:
            job.optimizer.step()
            job.optimizer.zero_grad()

    assert follow(mesh if distributed else None, micro_batch, every_third, calls=12) >= 7


def halve_gradient(weight):
    weight.grad.mul_(0.5)


def load_earlier_state(job):
    state = copy.deepcopy(job.optimizer.state_dict())
    state["state"][0]["step"].fill_(1)
    job.optimizer.load_state_dict(state)
    job.model.load_state_dict({name: x * 0.5 for name, x in job.model.state_dict().items()})


CHANGES = {
    "load_state_dict": load_earlier_state,
    "freezing": lambda job: job.model[0].weight.requires_grad_(False),
    "a tensor hook": lambda job: job.model[0].weight.register_hook(lambda grad: -grad),
    "a late hook": lambda job: job.model[0].bias.register_post_accumulate_grad_hook(halve_gradient),
    "a module's hook": lambda job: job.model[3].register_full_backward_hook(lambda m, x, y: (x[0] * 3,)),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_between_replays_is_seen(mesh, change):
    assert follow(mesh, usual, lambda job, k: k == 3 and change(job), calls=8) >= 2


def test_a_rate_that_is_read_by_a_getter_is_guarded(mesh):
    def step(model, optimizer, scheduler, x):
        return usual(model, optimizer, scheduler, x)[0] * groups_of(optimizer)[0]["lr"]

    groups_of = attrgetter("param_groups")
    assert follow(mesh, step, lambda job, k: k == 4 and job.scheduler.step()) >= 1


def test_weights_may_be_arguments(mesh):
    def step(weight, x):
        weight.grad = None
        (weight * x).square().sum().backward()
        with torch.no_grad():
            weight -= 0.01 * weight.grad

    captured = dt.capture(step)
    ours, theirs = dt.ones(4, device_mesh=mesh, requires_grad=True), torch.ones(4, requires_grad=True)
    for x in torch.randn(6, 4):
        captured(ours, x), step(theirs, x)
        assert_close(whole([ours, ours.grad]), [theirs, theirs.grad])
    assert captured.replays == 3


def passes_a_closure(model, optimizer, scheduler, x):
    optimizer.zero_grad()
    optimizer.step(lambda: loss_of(model, x).backward())


def returns_the_rate(model, optimizer, scheduler, x):
    usual(model, optimizer, scheduler, x)
    scheduler.step()
    return optimizer.param_groups[0]["lr"]


def returns_the_count(model, optimizer, scheduler, x):
    usual(model, optimizer, scheduler, x)
    scheduler.step()
    return scheduler.last_epoch // 5


def borrows_the_rate(model, optimizer, scheduler, x):
    optimizer.param_groups[0]["lr"] *= 2
    usual(model, optimizer, scheduler, x)
    optimizer.param_groups[0]["lr"] /= 2


@pytest.mark.parametrize("step", [passes_a_closure, returns_the_rate, returns_the_count, borrows_the_rate])
def test_a_step_that_cannot_be_replayed_warns_and_stays_right(mesh, step):
    with pytest.warns(UserWarning, match="uncaptured"):
        assert follow(mesh, step, scheduler=partial(lr_scheduler.StepLR, step_size=5)) == 0


def test_a_backward_pass_into_an_earlier_graph_runs_uncaptured(mesh):
    weight, backward = dt.ones(4, device_mesh=mesh, requires_grad=True), dt.capture(torch.Tensor.backward)
    with pytest.warns(UserWarning, match="uncaptured"):
        for k in range(4):
            backward((weight * k).sum())
    assert weight.grad.tolist() == [6.0] * 4


def test_state_that_gets_a_history_keeps_it(mesh):
    weight, total = dt.ones(4, device_mesh=mesh, requires_grad=True), dt.zeros(4, device_mesh=mesh)
    add = dt.capture(lambda: total.add_(weight))
    with pytest.warns(UserWarning, match="no_grad"):
        [add() for _ in range(4)]
    total.sum().backward()
    assert weight.grad.tolist() == [4.0] * 4


def test_an_optimizer_that_comes_to_change_what_the_step_reads_raises(mesh):
    job, captured = Job(mesh), dt.capture(usual)
    job.optimizer.register_step_post_hook(
        lambda optimizer, *_: optimizer.param_groups[0]["lr"] or job.model.eval()
    )
    for _ in range(4):
        captured(job.model, job.optimizer, None, torch.ones(3, 4))
    job.optimizer.param_groups[0]["lr"] = 0.0
    with pytest.raises(dt.CaptureError, match=r"AdamW\.step has changed .*training"):
        captured(job.model, job.optimizer, None, torch.ones(3, 4))


def step_in_hooks(job):
    optimizers = {weight: optim.Adam([weight]) for weight in job.model.parameters()}

    def hook(weight):
        optimizers[weight].step()
        weight.grad = None

    for weight in optimizers:
        weight.register_post_accumulate_grad_hook(hook)


def test_optimizers_may_step_inside_the_backward_pass(mesh):
    assert follow(mesh, micro_batch, lambda job, k: k or step_in_hooks(job)) == 2


def test_sharded_random_numbers_are_new_at_each_replay():
    dt.init(rng="sharded")
    x = dt.ones(64, device_mesh=dt.init_device_mesh("cpu", (2,)), placements=[S(0)])
    runs = []
    for function in (torch.dropout, captured := dt.capture(torch.dropout)):
        torch.manual_seed(0)
        runs.append([function(x, 0.5, True).tolist() for _ in range(5)])
    assert runs[0] == runs[1] and runs[0][3] != runs[0][4] and captured.replays == 3


@pytest.mark.parametrize(
    ("executor_name", "dims", "adapter"),
    [("processes", {"tp": 2}, False), ("threads", {"fsdp": 2}, True)],
)
def test_twenty_steps_of_a_llama_follow_plain_torchs_losses(executor_name, dims, adapter):
    transformers, models = pytest.importorskip("transformers"), pytest.importorskip("dtorch_models")
    peft = adapter and pytest.importorskip("peft")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    dt.init(executor_name)
    mesh = dt.init_device_mesh("cpu", tuple(dims.values()), mesh_dim_names=tuple(dims))

    def step(model, optimizer, ids):
        optimizer.zero_grad()
        (loss := model(input_ids=ids, labels=ids).loss).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.detach()

    runs = []
    for function in (step, captured := dt.capture(step)):
        torch.manual_seed(0)
        model = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(vocab_size=16, attention_dropout=0.1, **sizes)
        )
        if adapter:
            model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], lora_dropout=0.1))
            model.model.model.forward = partial(checkpoint, model.model.model.forward, use_reentrant=False)
        if function is captured:
            models.parallelize(model, mesh)
        optimizer = optim.AdamW(model.parameters(), lr=1e-2, eps=1e-4)
        scheduler = transformers.get_cosine_schedule_with_warmup(optimizer, 3, 20)
        runs.append([])
        for ids in torch.randint(16, (20, 2, 5)):
            runs[-1].append(function(model, optimizer, ids).item())
            scheduler.step()
    assert runs[1] == pytest.approx(runs[0], rel=1e-4)
    assert captured.replays >= 16
