"""A small operator whose kernel a test supplies."""

import itertools
from dataclasses import dataclass

import dtorch_core as dt

_numbers = itertools.count()


def elementwise(kernel, **members):
    """Register `kernel(local, shard_info)` as an operator that shards on any dim, and return its caller."""

    @dataclass(frozen=True)
    class Param(dt.OpParam):
        value: object = None

    defaults = {
        "op_type": f"toy::elementwise{next(_numbers)}",
        "param_type": Param,
        "infer_output_meta": lambda self: [self.inputs[0].meta.compact()],
        "placement_signature": lambda self: dt.PlacementSignature.builder().einsum("... -> ...").finish(),
        "compute": lambda self, inputs, shard: [kernel(inputs[0], shard)],
    }
    dt.register(type("Toy", (dt.Operator,), defaults | members))
    return lambda *inputs, value=None, **options: dt.call(Param(value), *inputs, **options)
