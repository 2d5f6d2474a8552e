"""A case on real shards: is the row that it matches sound?"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

import dtorch_core as dt
from dtorch_testing._case import Case, Fault, Refused, about, blame, summary
from dtorch_testing._compare import Slack, expect_same, show
from dtorch_testing._contract import check_declarations
from dtorch_testing._kernel import compute, torch_device
from dtorch_testing._memory import shares_memory
from dtorch_testing._shards import assemble, reduce_op, split
from dtorch_testing._whole import Reference, is_refusal, result_name, with_mutated


def row_text(inputs: Sequence[dt.Placement | None], outputs: Sequence[dt.Placement | None]) -> str:
    """A row without its cuts, which is what coverage counts."""

    def side(placements: Sequence[dt.Placement | None]) -> str:
        return ", ".join(f"Shard({p.dim})" if isinstance(p, dt.Shard) else repr(p) for p in placements)

    return f"[{side(inputs)}] -> [{side(outputs)}]"


@dataclass(frozen=True)
class Placed:
    """An operator inferred on a case's placements. Its inputs are those of the rows that it matched."""

    operator: dt.Operator
    moved: bool

    @property
    def rows(self) -> list[str]:
        """The row of each mesh dim that has several devices."""
        sides: Any = self.operator.inputs, self.operator.outputs
        dims = [dim for dim, count in enumerate(self.operator.device_mesh.shape) if count > 1]
        return [row_text(*([x and x.placements[dim] for x in side] for side in sides)) for dim in dims]


def operands_of(case: Case) -> tuple[list[dt.Operand | None], dt.DeviceMesh]:
    mesh = dt.init_device_mesh(case.device, case.mesh_shape)
    pairs = zip(case.inputs, case.placements or [None] * len(case.inputs), strict=True)
    return [None if x is None else dt.Operand.of(dt.TensorMeta.of(x), mesh, on) for x, on in pairs], mesh


def place(case: Case, param: Any) -> Placed:
    """Infer on the case's placements, for a call that one device takes."""
    operands, mesh = operands_of(case)
    with about(case):
        try:
            operator = case.cls(param, operands, mesh)
            operator.infer()
        except Exception as error:
            if isinstance(error, dt.InputError) and is_refusal(error):
                raise Refused(summary(error)) from error
            raise Fault("placement", f"inference on these placements raised {summary(error)}") from error
    operator.inputs = operator.matched_inputs()
    return Placed(operator, any(a is not b for a, b in zip(operands, operator.inputs, strict=True)))


def _input_shards(case: Case, operator: dt.Operator) -> list[list[Any]]:
    """The inputs of each device."""
    count, device = operator.device_mesh.size(), torch_device(case)
    columns: list[Sequence[Any]] = [
        [None] * count if x is None else split(x, operand, case.seed + index, device)
        for index, (x, operand) in enumerate(zip(case.inputs, operator.inputs, strict=True))
    ]
    return [[column[k] for column in columns] for k in range(count)]


def _run_device(case: Case, operator: dt.Operator, k: int, inputs: list[Any]) -> list[torch.Tensor]:
    shard = dt.ShardInfo(
        torch_device(case),
        operator.device_mesh.coordinates[k],
        tuple(x and x.ranges(k) for x in operator.inputs),
        tuple(y.ranges(k) for y in operator.outputs),
    )
    declared = list(zip(shard.output_shapes, operator.output_metas, strict=True))
    always = operator.aliases or operator.mutates or operator.side_effects or not declared
    if not always and all(0 in shape for shape, _ in declared):  # the executors skip it too
        return [torch.empty(shape, dtype=meta.dtype, device=shard.device) for shape, meta in declared]
    with blame("placement", f"on device {k}, with shards of shapes {list(shard.input_shapes)}, compute"):
        outputs = compute(case, operator, inputs, shard)
    for position, (y, (shape, meta)) in enumerate(zip(outputs, declared, strict=True)):
        if y.shape != shape or y.dtype != meta.dtype:
            got, wanted = f"{y.dtype} {tuple(y.shape)}", f"{meta.dtype} {shape}"
            raise Fault("placement", f"on device {k}, output {position} is {got}, but the row says {wanted}")
        base = operator.aliases.get(position)
        if base is not None and y.numel() and not shares_memory(y, inputs[base]):
            raise Fault("placement", f"on device {k}, output {position} is no view of input {base}")
    return outputs


def check_rows(case: Case, placed: Placed, reference: Reference) -> None:
    """Run `compute` on every device's shards. Put together, they must give the one-device result."""
    operator = placed.operator
    with about(case, placed.rows):
        check_declarations(operator)
        if list(operator.output_metas) != list(reference.operator.output_metas):
            raise Fault("meta", f"the inferred meta depends on the placements: {operator.output_metas}")
        shards = _input_shards(case, operator)
        results = [
            with_mutated(operator, own, _run_device(case, operator, k, own)) for k, own in enumerate(shards)
        ]
        operands = with_mutated(operator, operator.inputs, operator.outputs)
        summed = [
            own[k] for own in shards for k, x in enumerate(operator.inputs) if x and reduce_op(x) == "sum"
        ]
        for position, (operand, wanted) in enumerate(zip(operands, reference.results, strict=True)):
            name, local = result_name(operator, len(operands), position), [own[position] for own in results]
            slack = Slack([*summed, *local] if summed or reduce_op(operand) == "sum" else ())
            view = position in operator.aliases and operator.aliases[position] not in operator.mutates
            got = assemble(case, name, local, operand)
            try:
                expect_same("placement", name, case, got, wanted, slack, exact=view)
            except Fault as fault:
                fault.values += [show(f"{name} on device {k}", shard) for k, shard in enumerate(local)]
                raise


def check_rows_refuse(case: Case, placed: Placed, reason: str) -> None:
    """Values that one device refuses, such as an index out of range, must be refused on shards too."""
    operator = placed.operator
    if any(x and reduce_op(x) for x in operator.inputs) or not any(y.meta.numel for y in operator.outputs):
        return
    try:
        for k, own in enumerate(_input_shards(case, operator)):
            _run_device(case, operator, k, own)
    except Fault:
        return
    with about(case, placed.rows):
        raise Fault("placement", f"no device refuses values that one device refuses with {reason}")
