"""Running one function on plain tensors and on distributed ones, and comparing all that it did."""

import math

import torch
from torch.testing import assert_close

import dtorch_core as dt

R, P, S = dt.Replicate(), dt.Partial(), dt.Shard
LAYOUTS = {
    "R": ((2,), [R]),
    "S0": ((2,), [S(0)]),
    "S-1 of 3": ((3,), [S(-1)]),
    "P": ((2,), [P]),
    "S0,S-1": ((2, 2), [S(0), S(-1)]),
    "P,S0": ((2, 2), [P, S(0)]),
}


def ar(*shape, dtype=torch.float32):
    return torch.arange(math.prod(shape)).to(dtype).view(shape)


def placer(shape, placements):
    """A function that distributes any tensor so, with Replicate for a Shard of no dims."""
    mesh = dt.init_device_mesh("cpu", shape)

    def place(x):
        return dt.distribute_tensor(x, mesh, [R if p.is_shard() and not x.ndim else p for p in placements])

    place.mesh = mesh
    return place


def whole(value):
    if isinstance(value, dict):
        return {key: whole(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [whole(item) for item in value]
    if isinstance(value, dt.Tensor):
        return value.detach().full_tensor()
    return value.detach().resolve_conj().resolve_neg() if isinstance(value, torch.Tensor) else value


def agree(place, function, *inputs, exact=True):
    """The results, the inputs afterwards and the generator's state must all be plain torch's."""
    outcomes = []
    for make in (torch.clone, place):
        own = [make(x.detach()).requires_grad_(x.requires_grad) for x in inputs]
        torch.manual_seed(0)
        result = function(*own)
        outcomes.append(whole([result, own, [x.grad for x in own if x.is_leaf], torch.get_rng_state()]))
    tolerance = {"rtol": 0, "atol": 0} if exact else {}
    assert_close(outcomes[1], outcomes[0], equal_nan=True, **tolerance)
    return result
