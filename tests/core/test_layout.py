import pickle
from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dtorch_core as dt
import layouts
from dtorch_core import Partial, Replicate, Shard, extend
from dtorch_core._layout.spec import Spec
from dtorch_core._layout.transfer import transfers


def held(length, count, shard):
    x = dt.distribute_tensor(torch.arange(length), dt.init_device_mesh("cpu", (count,)), [shard])
    return [local.tolist() for local in x.local_tensors()]


@pytest.mark.parametrize(
    ("length", "count", "shard", "expected"),
    [
        (5, 2, Shard(0), [[0, 1, 2], [3, 4]]),
        (5, 4, Shard(-1), [[0, 1], [2, 3], [4], []]),
        (0, 2, Shard(0), [[], []]),
        (4, 3, Shard(0, sizes=[1, 0, 3]), [[0], [], [1, 2, 3]]),
        (9, 2, Shard(0, block=3), [[0, 1, 2, 3, 4, 5], [6, 7, 8]]),
        (6, 2, Shard(0, groups=3), [[0, 2, 4], [1, 3, 5]]),
        (6, 2, Shard(0, groups=[4, 2]), [[0, 1, 4], [2, 3, 5]]),
        (6, 2, Shard(0, groups=2, sizes=[1, 2]), [[0, 3], [1, 2, 4, 5]]),
    ],
)
def test_cuts(length, count, shard, expected):
    assert held(length, count, shard) == expected


def test_the_earlier_mesh_dim_is_outermost():
    x = dt.distribute_tensor(torch.arange(7), dt.init_device_mesh("cpu", (2, 2)), [Shard(0), Shard(0)])
    assert [local.tolist() for local in x.local_tensors()] == [[0, 1], [2, 3], [4, 5], [6]]
    assert x.local_shapes == [(2,), (2,), (2,), (1,)]


def test_equality_compares_the_normal_form(mesh):
    (placement,) = dt.zeros(2, 9, device_mesh=mesh, placements=[Shard(1, block=3)]).placements
    assert placement == Shard(1, block=3) == Shard(1, block=3)
    assert placement == Shard(-1, sizes=[6, 3])
    assert placement != Shard(1)
    assert placement != Shard(0, block=3)
    assert dt.zeros(9, device_mesh=mesh, placements=[Shard(0, sizes=[5, 4])]).placements == (Shard(0),)


@given(st.data())
def test_reported_placements_rebuild_the_layout(data):
    mesh = data.draw(layouts.meshes())
    whole = torch.arange(35).view(7, 5)
    written = data.draw(layouts.placements(mesh, whole.shape))
    x = dt.distribute_tensor(whole, mesh, written)
    assert list(x.placements) == written
    for y in (x, x[1:], torch.cat([x, x])):  # the last two have cuts that nobody wrote
        assert y.redistribute(placements=pickle.loads(pickle.dumps(y.placements))) is y


@given(st.sets(st.integers(0, 20)), st.sets(st.integers(0, 20)))
def test_ranges_behave_as_sets(a, b):
    def ranges(values):
        return dt.Ranges((k, k + 1) for k in values)

    assert ranges(a) & ranges(b) == ranges(a & b)
    assert ranges(a) | ranges(b) == ranges(a | b)
    assert ranges(a).indices().tolist() == sorted(a)
    assert ranges(a).scale(3).blocks(3) == ranges(a)
    positions = ranges(a).locate(ranges(a & b))
    assert positions == ranges(sorted(a).index(k) for k in a & b)
    assert ranges(a).pick(positions) == ranges(a & b)


def test_sub_meshes():
    mesh = dt.init_device_mesh("cpu", (2, 3), mesh_dim_names=("dp", "tp"))
    assert (mesh.size(), mesh.size("tp"), mesh.ndim) == (6, 3, 2)
    assert [part.mesh.tolist() for part in mesh.unbind("dp")] == [[0, 1, 2], [3, 4, 5]]
    assert mesh.unbind("tp")[1] == dt.DeviceMesh("cpu", [1, 4], mesh_dim_names=["dp"])
    assert mesh["tp"] == mesh.unbind("dp")[0]
    assert mesh["tp", "dp"].mesh.tolist() == [[0, 3], [1, 4], [2, 5]]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda mesh: dt.DeviceMesh("tpu", [0]), "'cpu' or 'cuda'"),
        (lambda mesh: dt.DeviceMesh("cpu", [0, 0]), "distinct device numbers"),
        (lambda mesh: dt.DeviceMesh("cpu", [[0, 1], [2]]), "rectangular"),
        (lambda mesh: dt.init_device_mesh("cpu", 2), "tuple of positive integers"),
        (lambda mesh: dt.init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "a")), "distinct names"),
        (lambda mesh: mesh.unbind("dp"), "no dim 'dp'"),
        (lambda mesh: Partial("avg"), "reduce_op"),
        (lambda mesh: Shard(0, block=0), "block"),
        (lambda mesh: dt.zeros(4, device_mesh=mesh, placements=[Shard(1)]), "out of range"),
        (lambda mesh: dt.zeros(4, device_mesh=mesh, placements=[Replicate()] * 2), "needs 1 placements"),
        (lambda mesh: dt.zeros(4, device_mesh=mesh, placements=Shard(0)), "must be a list"),
        (lambda mesh: dt.zeros(4, device_mesh=mesh, placements=[Shard(0, sizes=[1, 1])]), "add up to 4"),
        (lambda mesh: dt.zeros(4, device_mesh=mesh, placements=[Shard(0, groups=3)]), "groups"),
        (lambda mesh: dt.zeros(4, device_mesh=mesh).redistribute([Shard(0)]), "placements="),
        (
            lambda mesh: dt.zeros(
                4, device_mesh=dt.init_device_mesh("cpu", (2, 2)), placements=[Partial(), Partial("max")]
            ),
            "one kind of Partial",
        ),
        (lambda mesh: dt.from_local_tensors([torch.ones(2)], mesh, [Shard(0)]), "needs 2 shards"),
        (lambda mesh: dt.from_local_tensors([torch.ones(2), torch.ones(3)], mesh, [Partial()]), "has shape"),
        (
            lambda mesh: dt.from_local_tensors([torch.ones(2), torch.zeros(2)], mesh, [Replicate()]),
            "values differ",
        ),
    ],
)
def test_bad_input_names_its_cause(mesh, make, message):
    with pytest.raises(dt.InputError, match=message):
        make(mesh)


def test_from_local_tensors_takes_the_cut_from_the_shards(mesh):
    x = dt.from_local_tensors([torch.ones(1, 2), torch.zeros(3, 2)], mesh, [Shard(0)])
    assert x.placements == (Shard(0, sizes=[1, 3]),)
    assert x.tolist() == [[1, 1], [0, 0], [0, 0], [0, 0]]


@pytest.mark.parametrize("placement", [Shard(1), Replicate(), Partial(), Partial("max")])
def test_factories(mesh, placement):
    where = {"device_mesh": mesh, "placements": [placement]}
    torch.testing.assert_close(dt.ones(2, 3, **where).full_tensor(), torch.ones(2, 3))
    torch.testing.assert_close(dt.full((2, 3), 7, **where).full_tensor(), torch.full((2, 3), 7))
    torch.testing.assert_close(dt.eye(3, **where).full_tensor(), torch.eye(3))
    assert dt.empty((2, 3), dtype=torch.int8, **where).placements == (placement,)
    torch.manual_seed(0)
    drawn = dt.randn(2, 3, **where)
    torch.manual_seed(0)
    assert torch.equal(drawn.full_tensor(), torch.randn(2, 3))


def test_a_transfers_figures_are_those_of_its_routes():
    with extend.scratch_runtime("meta"):
        whole = dt.init_device_mesh("cpu", (2, 2, 3))
        first, second = whole.unbind(0)
        meta = dt.TensorMeta.contiguous((2, 7), torch.float32)
        choices = list(product([dt.Replicate(), dt.Shard(0), dt.Shard(1), dt.Partial()], repeat=2))
        for before, after, mesh in product(choices, choices, (first, second)):
            ends = dt.Operand.of(meta, first, before).spec, dt.Operand.of(meta, mesh, after).spec
            for step in transfers(*ends):
                assert (step.bytes, step.mesh_dims) == step._traffic


def test_the_shard_of_a_broadcast_tensor_keeps_its_innermost_dim():
    mask = dt.TensorMeta((2, 1, 16, 16), (0, 256, 16, 1), torch.bool)
    assert Spec.of(mask, dt.DeviceMesh("cpu", [0])).local_meta(0).stride == (256, 256, 16, 1)
