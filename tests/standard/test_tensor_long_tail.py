"""Torch's decompositions, the fallback, and shapes that depend on values."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import dtorch_core as dt
from dtorch_ops_standard import _compat
from dtorch_ops_standard._fallback.decompositions import DECOMPOSED
from same_answer import LAYOUTS, R, S, agree, ar, placer, whole

aten = torch.ops.aten

CALLS = {
    aten.alias_copy.default: lambda x: (x,),
    aten.diagonal_copy.default: lambda x: (x, 0, 1, 2),
    aten.expand_copy.default: lambda x: (x, [2, -1, -1, -1, -1]),
    aten.narrow_copy.default: lambda x: (x, 0, 1, 2),
    aten.permute_copy.default: lambda x: (x, [3, 0, 2, 1]),
    aten.split_with_sizes_copy.default: lambda x: (x, [1, 3]),
    aten.squeeze_copy.default: lambda x: (x[:, :1],),
    aten.squeeze_copy.dim: lambda x: (x[:, :1], 1),
    aten.squeeze_copy.dims: lambda x: (x[:, :1], [1, 2]),
    aten.t_copy.default: lambda x: (x.flatten(1),),
    aten.transpose_copy.int: lambda x: (x, 0, 2),
    aten.unbind_copy.int: lambda x: (x, 1),
    aten.unfold_copy.default: lambda x: (x, 1, 2, 1),
    aten.unsqueeze_copy.default: lambda x: (x, 0),
    aten.view_copy.default: lambda x: (x, [-1]),
    aten._chunk_cat.default: lambda x: ([x, x], 1, 2),
    aten._unsafe_masked_index.default: lambda x: (x, x > 0, [None, torch.tensor([3, 0, 0, 1])], 7),
    aten.channel_shuffle.default: lambda x: (x, 2),
    aten.pixel_shuffle.default: lambda x: (x, 2),
    aten.pixel_unshuffle.default: lambda x: (x, 2),
    aten.rot90.default: lambda x: (x,),
    aten.take.default: lambda x: (x, torch.tensor([63, -2, 0])),
    aten._addmm_activation.default: lambda x: (ar(3), x.flatten(1), ar(16, 3) / 48),
    aten._euclidean_dist.default: lambda x: (x.flatten(1), ar(3, 16) / 48),
    aten._prelu_kernel.default: lambda x: (x, ar(1, 4, 1, 1)),
    aten._weight_norm_interface.default: lambda x: (x, ar(4, 1, 1, 1)),
    aten.dist.default: lambda x: (x, x * 3, 3),
    aten.glu.default: lambda x: (x, 1),
    aten.glu_backward.default: lambda x: (x[:, :2], x, 1),
    aten.trace.default: lambda x: (x.flatten(1),),
    aten.vdot.default: lambda x: (x.flatten(), x.flatten()),
}


def noise():
    return torch.randn(4, 4, 2, 2, generator=torch.Generator().manual_seed(0))


def test_every_decomposition_exists_and_has_a_call_here():
    assert set(CALLS) == DECOMPOSED
    assert all(map(_compat.decomposition, DECOMPOSED))


@pytest.mark.parametrize("op", CALLS, ids=str)
def test_a_decomposition_keeps_a_sharded_input_from_being_gathered(op):
    x = placer((2,), [S(0)])(noise())
    with dt.trace() as trace:
        result = op(*CALLS[op](x))
    assert not trace.fallbacks
    assert op is aten.trace.default or sum(collective.bytes for collective in trace.collectives) <= 16
    assert_close(whole(result), whole(op(*CALLS[op](noise()))))


@pytest.mark.parametrize("layout", [((1,), [S(0)]), ((2,), [R])])
def test_whole_inputs_get_the_real_kernel(layout):
    for op, arguments in CALLS.items():
        agree(placer(*layout), lambda x, op=op, arguments=arguments: op(*arguments(x)), noise())


def test_the_fallback_gathers_and_says_so():
    x = placer((2,), [S(0)])(ar(4, 4))
    with dt.trace() as trace:
        result = x.median()
    assert result.item() == ar(4, 4).median().item()
    assert [record.name for record in trace.fallbacks] == ["aten.median.default"]
    assert [(record.kind, record.implicit) for record in trace.collectives] == [("all_gather", True)]


def assign(x, index, value):
    x[index] = value


@pytest.mark.parametrize("layout", LAYOUTS)
def test_shapes_that_depend_on_values(layout):
    for function in (
        lambda x: x.nonzero(),
        lambda x: torch.where(x > 2),
        lambda x: x.unique(return_inverse=True, return_counts=True),
        lambda x: x[x > 2],
        lambda x: x[x > 99],
        lambda x: x[x[:, 0] > 0, 1:],
        lambda x: x[:, torch.tensor([True, False, True])],
        lambda x: x.masked_select(x > 2),
        lambda x: assign(x, x > 2, -x[x > 2]),
        lambda x: x.index_put((x > 2,), torch.tensor(2.0), accumulate=True),
        lambda x: x.repeat_interleave(x[0].long(), dim=1),
        lambda x: x.flatten().long().bincount(),
    ):
        agree(placer(*LAYOUTS[layout]), function, ar(5, 3) % 4)


def test_a_mask_of_rows_gathers_the_mask_and_not_the_rows():
    place = placer((2,), [S(0)])
    x, mask = place(ar(8, 100)), place(ar(8) > 5)
    with dt.trace() as trace:
        picked = x[mask]
    assert sum(collective.bytes for collective in trace.collectives) == mask.numel()
    assert_close(picked.full_tensor(), ar(8, 100)[6:])


def test_a_mask_of_the_wrong_shape_is_refused():
    x = placer((2,), [S(0)])(ar(4, 3))
    with pytest.raises(IndexError, match="shape of the mask"):
        x[torch.ones(3, dtype=torch.bool)]
    with pytest.raises(IndexError, match="shape of the mask"):
        x[torch.ones(1, dtype=torch.bool)] = 0


def test_tensors_that_are_not_dense_stay_plain():
    x = placer((2,), [S(0)])(ar(4, 3))
    with dt.trace() as trace:
        assert type(x.to_sparse()) is torch.Tensor
    assert "plain tensor" in trace.fallbacks[0].reason
    assert torch.equal(torch.quantize_per_tensor(x, 1.0, 0, torch.quint8).dequantize(), ar(4, 3))
    with pytest.raises(dt.InputError, match="only dense tensors"):
        x + ar(4, 3).to_sparse()


def test_tensors_among_mixed_results_return_to_the_mesh_and_are_reported():
    x = placer((2,), [S(0)])(ar(4, 2))
    with torch.library._scoped_library("mixed", "DEF") as library:
        library.define("parts(Tensor x) -> (Tensor, int, Tensor[])")
        library.impl("parts", lambda x: (x + 1, len(x), [x * 2]), "CPU")
        with dt.trace() as trace:
            first, count, (second,) = torch.ops.mixed.parts(x)
        with dt.strict(), pytest.raises(dt.PlacementError):
            torch.ops.mixed.parts(x)
    assert count == 4 and [each.name for each in trace.fallbacks] == ["mixed.parts.default"]
    assert_close([first.full_tensor(), second.full_tensor()], [ar(4, 2) + 1, ar(4, 2) * 2])


def test_calls_whose_meta_kernel_or_decomposition_does_not_serve():
    place = placer((2,), [S(0)])
    agree(place, lambda x: x.take(torch.tensor(3)), ar(4, 3))
    agree(place, lambda x: x.to_sparse().to_dense(), ar(4, 3))
    agree(place, lambda x: F.embedding_bag(torch.tensor([[0, 3], [1, 1]]), x), ar(4, 3))
