"""A call on real shards: `compute` on each device must add up to the one-device result."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce

import torch

import dtorch_core as dt
from dtorch_testing._call import Call, Inputs
from dtorch_testing._checks.compare import Expected, identical
from dtorch_testing._checks.contract import check_declarations
from dtorch_testing._checks.kernels import compute, result_name, shard_info, with_mutated
from dtorch_testing._checks.one_device import Reference, is_refusal
from dtorch_testing._errors import Fault, Refused, about, blame, summary
from dtorch_testing._memory import shares_memory
from dtorch_testing._shards import index_of_shard, reduce_op, split, term_of_each_device

_COMBINE: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "sum": torch.add,
    "max": torch.maximum,
    "min": torch.minimum,
}


def row_text(inputs: Iterable[dt.Placement | None], outputs: Iterable[dt.Placement | None]) -> str:
    """A row without its cuts, which is what coverage counts."""

    def side(placements: Iterable[dt.Placement | None]) -> str:
        return ", ".join(f"Shard({p.dim})" if isinstance(p, dt.Shard) else repr(p) for p in placements)

    return f"[{side(inputs)}] -> [{side(outputs)}]"


@dataclass(frozen=True)
class Placed:
    """An operator inferred on a call's placements. `moved` says that no row took them as they are."""

    operator: dt.Operator
    moved: bool

    @cached_property
    def rows(self) -> list[str]:
        """The row that it matched on each mesh dim that has several devices."""
        inputs, outputs = self.operator.inputs, self.operator.outputs
        return [
            row_text([x and x.placements[dim] for x in inputs], [y.placements[dim] for y in outputs])
            for dim, count in enumerate(self.operator.device_mesh.shape)
            if count > 1
        ]


def place(call: Call, param: dt.OpParam) -> Placed:
    """Infer on the placements of a call that one device takes."""
    mesh, pairs = call.mesh, zip(call.inputs, call.placements or [None] * len(call.inputs), strict=True)
    operands = [None if x is None else dt.Operand.of(dt.TensorMeta.of(x), mesh, on) for x, on in pairs]
    with about(call):
        try:
            operator = call.operator(param, operands, mesh)
            operator.infer()
        except Exception as error:
            if isinstance(error, dt.InputError) and is_refusal(error):
                raise Refused(summary(error)) from error
            raise Fault("placement", f"inference on these placements raised {summary(error)}") from error
    operator.inputs = operator.matched_inputs()
    return Placed(operator, any(a is not b for a, b in zip(operands, operator.inputs, strict=True)))


def _input_shards(call: Call, operator: dt.Operator) -> list[Inputs]:
    """The inputs of each device."""
    columns = [
        None if x is None else split(x, operand, call.seed + index)
        for index, (x, operand) in enumerate(zip(call.inputs, operator.inputs, strict=True))
    ]
    return [[column[k] if column else None for column in columns] for k in range(operator.device_mesh.size())]


def _run_device(call: Call, operator: dt.Operator, k: int, inputs: Inputs) -> list[torch.Tensor]:
    shard = shard_info(operator, k)
    declared = list(zip(shard.output_shapes, operator.output_metas, strict=True))
    always = operator.aliases or operator.mutates or operator.side_effects or not declared
    if not always and all(0 in shape for shape, _ in declared):  # the executors skip it too
        return [torch.empty(shape, dtype=meta.dtype, device=shard.device) for shape, meta in declared]
    with blame("placement", f"on device {k}, with shards of shapes {list(shard.input_shapes)}, compute"):
        outputs = compute(call, operator, inputs, shard)
    for position, (y, (shape, meta)) in enumerate(zip(outputs, declared, strict=True)):
        if y.shape != shape or y.dtype != meta.dtype:
            got, wanted = f"{y.dtype} {tuple(y.shape)}", f"{meta.dtype} {shape}"
            raise Fault("placement", f"on device {k}, output {position} is {got}, but the row says {wanted}")
        index = operator.aliases.get(position)
        base = None if index is None else inputs[index]
        if base is not None and y.numel() and not shares_memory(y, base):
            raise Fault("placement", f"on device {k}, output {position} is no view of input {index}")
    return outputs


def _assemble(call: Call, name: str, shards: Sequence[torch.Tensor], operand: dt.Operand) -> torch.Tensor:
    """The whole tensor that the shards stand for. Raises a Fault if replicas disagree."""
    held = term_of_each_device(operand)
    terms = [torch.zeros(operand.shape, dtype=operand.dtype) for _ in range(max(held) + 1)]
    first: dict[object, int] = {}
    for k, (term, shard) in enumerate(zip(held, shards, strict=True)):
        twin = first.setdefault((term, operand.ranges(k)), k)
        if twin == k:
            terms[term][index_of_shard(operand, k)] = shard.cpu()
        elif not identical(shard, shards[twin]):
            try:  # CUDA kernels that use atomics do not repeat bit for bit
                Expected(call, call.inputs, [shards[twin]]).compare(
                    "", "", 0, shard, exact=call.device == "cpu"
                )
            except Fault:
                problem = f"devices {twin} and {k} hold replicas of {name}, but their values differ"
                raise Fault("placement", problem) from None
    op = reduce_op(operand)
    if op is None:
        return terms[0]
    if operand.dtype.is_floating_point and operand.dtype.itemsize < 4:
        terms = [term.float() for term in terms]
    return reduce(_COMBINE[op], terms).to(operand.dtype)


def check_rows(call: Call, placed: Placed, reference: Reference) -> None:
    """Run `compute` on every device's shards. Put together, they must give the one-device result."""
    operator = placed.operator
    with about(call, placed.rows):
        check_declarations(operator)
        if list(operator.output_metas) != list(reference.operator.output_metas):
            raise Fault("meta", f"the inferred meta depends on the placements: {operator.output_metas}")
        results = [
            with_mutated(operator, own, _run_device(call, operator, k, own))
            for k, own in enumerate(_input_shards(call, operator))
        ]
        operands = [*operator.outputs, *(operator.inputs[index] for index in operator.mutates)]
        for position, operand in enumerate(operands):
            name, local = result_name(operator, len(operands), position), [own[position] for own in results]
            terms = local if reduce_op(operand) == "sum" else ()
            view = position in operator.aliases and operator.aliases[position] not in operator.mutates
            try:
                got = _assemble(call, name, local, operand)
                reference.expected.compare("placement", name, position, got, terms=terms, exact=view)
            except Fault as fault:
                fault.values |= {f"{name} on device {k}": shard for k, shard in enumerate(local)}
                raise


def check_rows_refuse(call: Call, placed: Placed, reason: str) -> None:
    """Values that one device refuses, such as an index out of range, must be refused on shards too."""
    operator = placed.operator
    if any(x and reduce_op(x) for x in operator.inputs) or not any(y.meta.numel for y in operator.outputs):
        return
    try:
        for k, own in enumerate(_input_shards(call, operator)):
            _run_device(call, operator, k, own)
    except Fault:
        return
    with about(call, placed.rows):
        raise Fault("placement", f"no device refuses values that one device refuses with {reason}")
