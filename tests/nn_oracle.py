"""Running a layer on plain and on distributed tensors, forwards and backwards."""

from typing import NamedTuple

import torch

import dtorch_core as dt

R, P = dt.Replicate(), dt.Partial()
S0, S1, S2, S3 = map(dt.Shard, range(4))


class Run(NamedTuple):
    result: dt.Tensor
    forward: dt.Trace
    backward: dt.Trace | None


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape)))


def largest_move(*traces):
    """The bytes of the largest exchange between devices."""
    moves = [c for trace in traces for c in trace.collectives if c.kind not in ("scatter", "gather")]
    return max((c.bytes for c in moves), default=0)


def assert_same(got, wanted, **tolerances):
    got = got.full_tensor() if isinstance(got, dt.Tensor) else got
    if wanted.dtype == torch.float32:
        tolerances = {"rtol": 1e-4, "atol": 1e-5} | tolerances
    torch.testing.assert_close(got.detach(), wanted.detach(), equal_nan=True, **tolerances)


def compare(function, *placed, devices=(2,), grad=True, fallbacks=False):
    """Check values and gradients. Each of `placed` is a tensor followed by its placements."""
    mesh = dt.init_device_mesh("cpu", devices)
    plain = [x.clone().requires_grad_(grad and x.is_floating_point()) for x, *_ in placed]
    spread = [dt.distribute_tensor(x, mesh, on or None) for x, (_, *on) in zip(plain, placed, strict=True)]
    wanted, backward = function(*plain), None
    with dt.trace() as forward:
        result = function(*spread)
    assert_same(result, wanted)
    if grad:
        seed = randn(*wanted.shape).to(wanted.dtype)
        on = [R if p.is_partial() else p for p in result.placements]
        spread_seed = dt.distribute_tensor(seed, mesh, on)
        wanted.backward(seed)
        with dt.trace() as backward:
            result.backward(spread_seed)
        for x, y in zip(spread, plain, strict=True):
            if y.grad is not None:
                assert_same(x.grad, y.grad)
    assert fallbacks or not [f.name for trace in (forward, backward) if trace for f in trace.fallbacks]
    return Run(result, forward, backward)


def distribute_module(module, mesh, placements=None):
    """Distribute every parameter and buffer in place. `placements` names those that are not replicated."""
    for path, tensor in (*module.named_parameters(), *module.named_buffers()):
        owner, _, name = path.rpartition(".")
        new = dt.distribute_tensor(tensor.detach(), mesh, (placements or {}).get(path))
        is_weight = isinstance(tensor, torch.nn.Parameter)
        setattr(module.get_submodule(owner), name, torch.nn.Parameter(new) if is_weight else new)
    return module
