"""Small inputs that sharded-tensor libraries have got wrong."""

import torch
import torch.nn.functional as F

import dtorch_core as dt
from same_answer import P, R, S, agree, ar, placer


def test_a_constant_is_added_once_to_a_pending_sum(executor, shard):
    assert (shard(ar(6)).sum() + 3).item() == 18


def test_a_cast_rounds_the_sum_and_not_its_parts(executor, mesh):
    x = dt.from_local_tensors([torch.tensor([0.6, 1.5])] * 2, mesh, [P])
    assert x.to(torch.int64).tolist() == [1, 3]


def test_an_in_place_step_on_a_pending_sum(executor, shard):
    total = shard(ar(6)).sum()
    assert total.clamp_(max=2) is total
    assert total.item() == 2


def test_overwriting_a_pending_sum(executor, mesh):
    x = dt.from_local_tensors([ar(3), ar(3) + 1], mesh, [P])
    assert x.fill_(5).tolist() == [5, 5, 5]


def test_the_python_value_of_a_pending_sum(executor, shard):
    assert shard(ar(6)).sum().item() == 15


def test_an_empty_shard(executor):
    x = placer((4,), [S(0)])(ar(3))
    assert (x.max().item(), x.argmax().item()) == (2, 2)


def test_the_mean_of_uneven_shards(executor, shard):
    assert shard(ar(3, 4)).mean().item() == 5.5


def test_indices_are_global(executor):
    x = placer((2,), [S(1)])(torch.tensor([[9, 1, 2, 3], [0, 1, 8, 2]]))
    assert x.max(1).indices.tolist() == [0, 2]


def test_two_mesh_dims_on_one_tensor_dim(executor):
    agree(placer((2, 2), [S(1), S(1)]), lambda x: x.view(16, 3).view(2, 8, 3), ar(2, 8, 3))


def test_an_in_place_change_of_shape(executor, shard):
    x = shard(ar(1, 4))
    x.squeeze_(0)
    assert x.shape == (4,)
    assert x.tolist() == [0, 1, 2, 3]


def test_a_write_through_a_view(executor, shard):
    x = shard(torch.ones(4, 2))
    x[:2].zero_()
    assert x.tolist() == [[0, 0], [0, 0], [1, 1], [1, 1]]


def test_a_view_of_a_changed_base(executor, shard):
    x = shard(torch.ones(4, 2))
    view = x[:2]
    x.add_(1)
    assert view.tolist() == [[2, 2], [2, 2]]


def test_randomness_does_not_depend_on_the_layout(executor, shard):
    agree(shard, torch.rand_like, torch.zeros(4, 2))


def test_heads_that_do_not_divide(executor):
    x, w = ar(1, 3, 8), ar(8, 8)
    y = F.linear(placer((4,), [R])(x), placer((4,), [S(0)])(w)).view(1, 3, 2, 4)
    assert torch.equal(y.full_tensor(), F.linear(x, w).view(1, 3, 2, 4))


def test_two_lookups_in_one_sharded_table(executor, shard):
    a, b = torch.tensor([0, 7, 3]), torch.tensor([5, 1, 3])
    agree(shard, lambda table: F.embedding(a, table) + F.embedding(b, table), ar(8, 2))
