"""`torch.func` and `torch.compile` on a parallelised model give what they give on the plain one."""

import copy

import pytest
import torch
from torch import func, nn
from torch.testing import assert_close

import dtorch_core as dt
import dtorch_models as dm
from same_answer import whole

X = torch.randn(4, 8, generator=torch.Generator().manual_seed(0))


def mlp(dim=None, first=nn.Identity):
    torch.manual_seed(0)
    model = nn.Sequential(first(), nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 4))
    return dm.parallelize(model, dt.init_device_mesh("cpu", (2,), mesh_dim_names=(dim,))) if dim else model


def weights_of(model):
    return {name: p.detach() for name, p in model.named_parameters()}


def per_sample_gradients(model):
    gradient = func.grad(lambda weights, x: func.functional_call(model, weights, x[None]).square().sum())
    return func.vmap(gradient, in_dims=(None, 1))(weights_of(model), X.T)


def ensemble(model):
    weights, _ = func.stack_module_state([model, copy.deepcopy(model)])
    return func.vmap(lambda weights: func.functional_call(model, weights, X))(weights)


def backward_after_vmap(model):
    x = X.clone().requires_grad_()
    func.vmap(lambda rows: model(rows) * model(X[:1]))(x[:, None]).sum().backward()
    return x.grad, [p.grad for p in model.parameters()]


TRANSFORMS = {
    "per-sample gradients": per_sample_gradients,
    "ensemble": ensemble,
    "backward after vmap": backward_after_vmap,
    "jacrev": lambda model: func.jacrev(model)(X),
    "jacfwd": lambda model: func.jacfwd(model)(X),
    "hessian": lambda model: func.hessian(lambda x: model(x).sum())(X[:2]),
    "functionalize": lambda model: func.functionalize(model)(X),
}


@pytest.mark.parametrize("dim", ["dp", "fsdp"])
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_a_transform_gives_the_plain_models_result(dim, transform):
    assert_close(whole(transform(mlp(dim))), transform(mlp()), rtol=1e-4, atol=1e-5)


def test_each_device_computes_its_own_samples_gradients():
    assert per_sample_gradients(mlp("dp"))["1.weight"].local_shapes == [(2, 32, 8)] * 2


def test_a_write_to_the_input_shows_through_a_transform():
    x = X.clone()
    with torch.no_grad():
        func.vmap(mlp("dp", lambda: nn.ReLU(inplace=True)))(x[:, None])
    assert_close(x, X.relu())


def in_place(model):
    model.compile()
    return model


COMPILERS = {
    "default": torch.compile,
    "method": in_place,
    "fullgraph": lambda model: torch.compile(model, fullgraph=True),
    "closure": lambda model: torch.compile(lambda x: model(x * 1) * 1),
}


@pytest.mark.parametrize("dim", ["dp", "tp"])
@pytest.mark.parametrize("compile", COMPILERS.values(), ids=COMPILERS)
def test_a_compiled_model_runs_uncompiled_and_says_so(dim, compile):
    ours, theirs = mlp(dim), mlp()
    compiled = compile(ours)
    for _ in range(2):
        with dt.trace() as trace:
            compiled(X).square().sum().backward()
        theirs(X).square().sum().backward()
        assert ["uncompiled" in each.reason for each in trace.fallbacks] == [True]
    assert_close(whole([p.grad for p in ours.parameters()]), [p.grad for p in theirs.parameters()])


def test_plain_code_is_still_compiled(mesh):
    graphs = []

    def function(x):
        return x.sin() + 1

    def compiled():
        return torch.compile(function, backend=lambda graph, inputs: graphs.append(graph) or graph)

    assert_close(compiled()(dt.distribute_tensor(X, mesh)).full_tensor(), function(X))
    assert not graphs
    both = compiled()
    assert_close([both(X), both(X), both(dt.distribute_tensor(X, mesh)).full_tensor()], [function(X)] * 3)
    assert len(graphs) == 1


@torch.no_grad()
def test_a_compiled_model_can_be_captured():
    captured = dt.capture(torch.compile(mlp("tp")))
    assert_close(whole([captured(X * k) for k in range(5)]), [mlp()(X * k) for k in range(5)])
    assert captured.replays
