"""Joining, cutting, reordering and indexing: the values, and that nothing moves where nothing needs to."""

import pytest
import torch
from torch.testing import assert_close

import dtorch_core as dt
from same_answer import LAYOUTS, R, S, agree, ar, placer, whole

ROWS = torch.tensor([5, 0, 3])
PLACES = torch.tensor([[5, 0, 1, 2], [3, 3, 0, 5]])


def assign(x, index, value):
    x[index] = value
    return x


STAY_PUT = {
    "cat": lambda x: torch.cat([x, x * 2]),
    "stack": lambda x: torch.stack([x, -x], 1),
    "flip": lambda x: x.flip(0, 1),
    "roll": lambda x: x.roll((2, -1), (0, 1)),
    "rot90": lambda x: x.rot90(),
    "repeat": lambda x: x.repeat(2, 3, 2),
    "repeat_interleave": lambda x: x.repeat_interleave(3, 0),
    "triu": lambda x: x.triu(1),
    "tril_": lambda x: x.tril_(-1),
    "index": lambda x: x[ROWS],
    "index pairs": lambda x: x[ROWS, ROWS % 4],
    "index_select": lambda x: x.index_select(0, ROWS),
    "gather": lambda x: x.gather(0, PLACES),
    "assign rows": lambda x: assign(x, ROWS - 6, ar(3, 4)),
    "assign pairs": lambda x: assign(x, (ROWS, ROWS % 4), -1),
    "assign under a mask": lambda x: assign(x, x % 3 == 0, -1),
    "assign under a mask of columns": lambda x: assign(x, (slice(None), ar(4) > 1), -1),
    "accumulate": lambda x: x.index_put_((PLACES[1],), ar(4), accumulate=True),
    "index_copy_": lambda x: x.index_copy_(0, ROWS, ar(3, 4)),
    "index_add": lambda x: x.index_add(0, PLACES[1], ar(4, 4), alpha=2),
    "index_fill": lambda x: x.index_fill(0, ROWS - 6, 7),
    "scatter": lambda x: x.scatter(0, PLACES, -ar(2, 4)),
    "scatter_add_": lambda x: x.scatter_add_(0, PLACES % 2, ar(2, 4)),
    "slice_scatter": lambda x: x.slice_scatter(-x[1:5], 0, 1, 5),
    "select_scatter": lambda x: x.select_scatter(ar(4), 0, 4),
    "frexp": lambda x: tuple(x.frexp()),
    "polar": lambda x: torch.view_as_real(torch.polar(x, x * 0)),
}


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("name", STAY_PUT)
def test_nothing_moves(name, dim):
    x = placer((3,), [S(dim)])(ar(6, 4))
    with dt.trace() as trace:
        result = STAY_PUT[name](x)
    assert (trace.collectives, trace.fallbacks) == ([], [])
    assert_close(whole(result), whole(STAY_PUT[name](ar(6, 4))), rtol=0, atol=0)


@pytest.mark.parametrize(
    "layout", [((4,), [S(0)]), ((2,), [S(0, groups=3)]), LAYOUTS["S0,S-1"], LAYOUTS["P,S0"]]
)
def test_other_layouts(layout):
    for function in STAY_PUT.values():
        agree(placer(*layout), function, ar(6, 4))


def test_a_cat_on_the_sharded_dim_and_the_slices_that_undo_it_move_nothing():
    place = placer((2,), [S(0)])
    a, b = place(ar(5, 2)), place(-ar(3, 2))
    with dt.trace() as trace:
        joined = torch.cat([a, b])
        pieces = [joined[:5], joined[5:], *joined.split([5, 3])]
    assert trace.collectives == []
    for piece, original in zip(pieces, [a, b, a, b], strict=True):
        assert piece.placements == original.placements
        assert_close(piece.local_tensors(), original.local_tensors())


@pytest.mark.parametrize("function", [lambda x: x[1:5], lambda x: x[:, 1:], lambda x: x[:, 2]])
def test_the_gradient_of_a_window_stays_sharded(function):
    x = placer((2,), [S(0)])(ar(6, 4)).requires_grad_()
    y = function(x)
    with dt.trace() as trace:
        (grad,) = torch.autograd.grad(y, x, y.detach())
    plain = ar(6, 4).requires_grad_()
    assert (trace.collectives, trace.fallbacks) == ([], [])
    assert_close(whole(grad), torch.autograd.grad(function(plain), plain, function(plain))[0])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: tuple(x.sort(1, descending=True)),
        lambda x: tuple(x.cummax(2)),
        lambda x: tuple(x.median(1)),
        lambda x: x.diagonal(0, 1, 2),
        lambda x: x.unfold(2, 2, 1),
        lambda x: x.view(torch.int16),
        lambda x: x.masked_scatter(ar(4, 3, 3) % 2 == 0, ar(20)),
        lambda x: torch.fft.rfft(x),
        lambda x: torch.linalg.det(x),
        lambda x: tuple(torch.linalg.qr(x)),
        lambda x: torch.linalg.cross(x, x.mT),
        lambda x: torch.diag_embed(x),
    ],
)
def test_a_sharded_batch_stays_sharded(function):
    x = torch.randn(4, 3, 3, generator=torch.Generator().manual_seed(0))
    sharded = placer((3,), [S(0)])(x)
    with dt.strict(fallbacks=False):
        result = function(sharded)
    assert_close(whole(result), whole(function(x)))


def test_a_lookup_in_a_sharded_dim_keeps_signs_and_non_finite_values():
    x = torch.tensor([-0.0, float("inf"), 0.0, float("nan")])
    index = torch.tensor([3, 2, 1, 0])
    for function in (lambda x: x[index], lambda x: x.gather(0, index)):
        assert agree(placer((2,), [S(0)]), function, x).full_tensor()[1:].signbit().tolist() == [
            False,
            False,
            True,
        ]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, index: x[index],
        lambda x, index: assign(x, index, 1),
        lambda x, index: x.gather(0, index[None]),
        lambda x, index: x.scatter(0, index[None], 1),
        lambda x, index: x.index_fill(0, index, 1),
    ],
)
@pytest.mark.parametrize("outside", [6, -7])
def test_an_index_that_no_device_holds_is_an_error(function, outside):
    with pytest.raises(dt.DTorchError, match="out of"):
        function(placer((2,), [S(0)])(ar(6, 4)), torch.tensor([0, outside])).full_tensor()


@pytest.mark.parametrize("function", [torch.linalg.det, lambda x: torch.linalg.slogdet(x)[1]])
@pytest.mark.parametrize("placement", [R, S(0), S(1)])
def test_a_gathered_matrix_is_factored_the_way_its_gradient_expects(function, placement):
    x = torch.randn(4, 4, generator=torch.Generator().manual_seed(0), requires_grad=True)
    for window in (lambda x: x, lambda x: x[:3, :3], lambda x: x.T):
        agree(placer((2,), [placement]), lambda x, w=window: function(w(x)).backward(), x, exact=False)
