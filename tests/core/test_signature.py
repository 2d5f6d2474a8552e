import pytest
import torch

import dtorch_core as dt
from dtorch_core import Partial, Replicate, Shard

R, P = Replicate(), Partial()


def rows(builder, inputs, outputs):
    def metas(shapes):
        return [None if shape is None else dt.TensorMeta.contiguous(shape, torch.float32) for shape in shapes]

    first, *rest = builder.finish().rows(metas(inputs), metas(outputs))
    assert set(first.inputs + first.outputs) <= {R, None}
    return [(*row.inputs, *row.outputs) for row in rest]


def einsum(equation, **options):
    return dt.PlacementSignature.builder().einsum(equation, **options)


def test_matmul_is_five_rows():
    assert rows(einsum("m k, k n -> m n", linear=[0, 1]), [(2, 3), (3, 4)], [(2, 4)]) == [
        (Shard(0), R, Shard(0)),
        (Shard(1), Shard(0), P),
        (R, Shard(1), Shard(1)),
        (P, R, P),
        (R, P, P),
    ]


def test_a_broadcast_dim_is_replicated_and_an_underscore_is_never_split():
    found = rows(einsum("... _, ... _ -> ... _"), [(2, 3, 5), (1, 5)], [(2, 3, 5)])
    assert found == [(Shard(0), R, Shard(0)), (Shard(1), R, Shard(1))]


def test_a_compound_dim_splits_only_between_its_outer_blocks():
    assert rows(einsum("(g h), g -> (g h)"), [(9,), (3,)], [(9,)]) == [
        (Shard(0, block=3), Shard(0), Shard(0, block=3))
    ]


def test_an_optional_input_may_be_absent():
    builder = dt.PlacementSignature.builder().add([Shard(-1), Shard(0), Shard(0)], [Shard(-1)])
    assert rows(builder, [(2, 3), None], [(2, 3)]) == [(Shard(1), None, Shard(1))]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: einsum("a b"), "->"),
        (lambda: einsum("a a -> a"), "distinct"),
        (lambda: einsum("a + b -> a"), "cannot read"),
        (lambda: einsum("a -> a", linear=[1]), "lacks"),
        (lambda: rows(einsum("a -> a"), [(2, 3)], [(2, 3)]), "does not fit"),
        (lambda: dt.PlacementSignature.builder().add([Shard(0, sizes=[1, 1])], [R]), "cannot fix a cut"),
        (lambda: rows(dt.PlacementSignature.builder().add([Shard(2)], [R]), [(2,)], [(2,)]), "lacks"),
    ],
)
def test_a_malformed_rule_is_named(make, message):
    with pytest.raises(dt.PluginError, match=message):
        make()
