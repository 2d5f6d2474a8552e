"""Measure the conformance kit: plant faults in the shipped operators by rule, and count those caught.

Each mutant changes one member of one operator, and is checked at default settings. A survivor is then
examined in two ways: by a plain comparison that shares no code with the kit, and by the kit with other
calls of that member alone. If neither sees a difference, it changes no result and does not count.
`make test-mutants` runs this file.
"""

import argparse
import contextlib
import dataclasses
import gc
import json
import multiprocessing
import random
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from hypothesis import settings

import dtorch_core as dt
import dtorch_testing
from dtorch_testing._checks.rows import row_text
from dtorch_testing._session import examples_of, select, session
from dtorch_testing._suggest import candidate_rows

REQUIRED = 0.98
FACTORY = dt.OperatorFactory.default()


class Mutation(NamedTuple):
    """`methods` replace the operator's own for calls that `describe` gives the name `member`."""

    rule: str
    member: str
    change: str
    methods: dict[str, Callable]

    def __str__(self):
        return f"{self.member}: {self.rule}: {self.change}"


def with_rows(edit):
    def placement_signature(self, original):
        rows = original().rows([x and x.meta for x in self.inputs], self.output_metas)
        return dt.PlacementSignature(tuple(edit(self, rows[1:])))

    return {"placement_signature": placement_signature}


def ranks(operator):
    return [x and x.ndim for x in operator.inputs], [meta.ndim for meta in operator.output_metas]


def added_rows(operator):
    taken = {row_text(row.inputs, ()) for row in operator.declared_rows}
    for inputs, outputs in candidate_rows(operator):
        if row_text(inputs, ()) not in taken:
            (row,) = dt.PlacementSignature.builder().add(inputs, outputs, safe=True).finish().rules

            def edit(self, rows, row=row):
                return [*rows, row] if ranks(self) == ranks(operator) else rows

            yield row_text(inputs, outputs), with_rows(edit)


def swapped_outputs(operator):
    for row in operator.rows[1:]:
        for position, meta in enumerate(operator.output_metas):
            others = [dt.Replicate(), dt.Partial(), dt.Partial("max"), *map(dt.Shard, range(meta.ndim))]
            for other in others if meta.numel else ():
                if row_text([other], ()) == row_text([row.outputs[position]], ()):
                    continue
                outputs = (*row.outputs[:position], other, *row.outputs[position + 1 :])

                def edit(self, rows, text=str(row), outputs=outputs):
                    same = ranks(self) == ranks(operator)
                    return [
                        dataclasses.replace(r, outputs=outputs) if same and str(r) == text else r
                        for r in rows
                    ]

                yield (
                    f"{row_text(row.inputs, row.outputs)} gives {row_text((), outputs)[6:]}",
                    with_rows(edit),
                )


def from_zero(shard):
    def moved(regions):
        return tuple(r and tuple(dt.Ranges.span(0, ranges.size) for ranges in r) for r in regions)

    return dataclasses.replace(
        shard, input_ranges=moved(shard.input_ranges), output_ranges=moved(shard.output_ranges)
    )


def dropped_offsets(operator):
    """Every shard is told that it starts at 0. Only an operator that looks at its ranges can notice."""
    codes = [
        getattr(value, "__code__", None) for cls in type(operator).__mro__ for value in vars(cls).values()
    ]
    if any({"input_ranges", "output_ranges"} & set(code.co_names) for code in codes if code):
        yield (
            "each shard starts at 0",
            {
                "compute": lambda self, original, inputs, shard: original(inputs, from_zero(shard)),
                "specialize": lambda self, original, shard: original(from_zero(shard)),
            },
        )


def with_meta(position, edit):
    def infer_output_meta(self, original):
        return [edit(meta) if k == position else meta for k, meta in enumerate(original())]

    return {"infer_output_meta": infer_output_meta}


def metas_for(operator, change):
    """The outputs' metas if each input's is changed, or none if the operator refuses that."""
    mesh = operator.device_mesh
    other = type(operator)(
        operator.param, [x and dt.Operand.of(change(x.meta), mesh) for x in operator.inputs], mesh
    )
    with contextlib.suppress(dt.InputError):
        other.infer()
    return other.output_metas


def reversed_in_memory(meta):
    return dt.TensorMeta.dense(meta.shape, meta.dtype, range(meta.ndim)[::-1])


def contiguous(meta):
    return dt.TensorMeta.contiguous(meta.shape, meta.dtype)


def altered_strides(operator):
    """The second kind is right for the example, and wrong only for other layouts."""
    for position, meta in enumerate(operator.output_metas):
        if sum(n > 1 for n in meta.shape) > 1:
            yield f"output {position} is reversed in memory", with_meta(position, reversed_in_memory)
    for position, meta in enumerate(metas_for(operator, reversed_in_memory)):
        if not meta.has_order(range(meta.ndim)):
            yield f"output {position} is always contiguous", with_meta(position, contiguous)


def altered_dtypes(operator):
    """The second kind is right for the example, and wrong only for other dtypes."""

    def always(position, dtype):
        return f"output {position} is always {dtype}", with_meta(
            position, lambda m: dataclasses.replace(m, dtype=dtype)
        )

    def widened(meta):
        return dataclasses.replace(meta, dtype=torch.float64) if meta.dtype == torch.float32 else meta

    for position, meta in enumerate(operator.output_metas):
        yield always(position, torch.float64 if meta.dtype != torch.float64 else torch.float32)
    for position, (meta, wide) in enumerate(
        zip(operator.output_metas, metas_for(operator, widened), strict=False)
    ):
        if wide.dtype != meta.dtype:
            yield always(position, meta.dtype)


RULES = {
    "add a row": added_rows,
    "swap an output placement": swapped_outputs,
    "drop an offset": dropped_offsets,
    "alter a stride": altered_strides,
    "alter a dtype": altered_dtypes,
}


def mutations(cls, count, seed):
    """Up to `count` for each rule, of examples drawn at random."""
    rng, examples = random.Random(f"{cls.op_type} {seed}"), examples_of(cls, "cpu")
    for rule, mutate in RULES.items():
        found = {}
        for example in rng.sample(examples, min(len(examples), 4 * count)):
            operator = cls(example.param, *stand_ins(example))
            if not (operator.random or operator.data_dependent or example.hints.uninitialized):
                operator.infer()
                options = [Mutation(rule, operator.describe(), *option) for option in mutate(operator)]
                found |= {str(each): each for each in rng.sample(options, min(len(options), count))}
        yield from rng.sample(list(found.values()), min(len(found), count))


def stand_ins(example):
    mesh = dt.DeviceMesh("cpu", [0])
    return [None if x is None else dt.Operand.of(dt.TensorMeta.of(x), mesh) for x in example.inputs], mesh


@contextlib.contextmanager
def patched(cls, attributes):
    saved = {name: vars(cls).get(name) for name in attributes}
    for name, value in attributes.items():
        setattr(cls, name, value)
    try:
        yield
    finally:
        for name, value in saved.items():
            delattr(cls, name) if value is None else setattr(cls, name, value)


def planted(cls, mutation):
    def mutated(original, replacement):
        def method(self, *args):
            if self.describe() != mutation.member:
                return original(self, *args)
            return replacement(self, original.__get__(self), *args)

        return method

    return patched(cls, {name: mutated(getattr(cls, name), new) for name, new in mutation.methods.items()})


def plain_runs(cls, examples):
    """The results of the examples on each row, in several dtypes and layouts, through `dt.call` alone."""
    generator, results = torch.Generator().manual_seed(0), []

    def vary(x, trial, kept):
        if x is None or not x.is_floating_point() or kept:
            return x
        order = torch.randperm(x.numel(), generator=generator)
        x = x.flatten()[order].view(x.shape).to((x.dtype, torch.float64)[trial % 2])
        return x.mT.contiguous().mT if trial % 3 == 2 and x.ndim > 1 else x

    def spread(x, mesh, placement):
        if not placement.is_partial() or not x.is_floating_point():
            return dt.distribute_tensor(x, mesh, [placement])
        other = x - torch.rand(x.shape, generator=generator).to(x.dtype) * (
            -1 if placement == dt.Partial("min") else 1
        )
        first = torch.rand(x.shape, generator=generator) < 0.5
        a, b = (x - other, other) if placement == dt.Partial() else (x, other)
        return dt.from_local_tensors([torch.where(first, a, b), torch.where(first, b, a)], mesh, [placement])

    for example, rows in examples:
        hints, mesh = example.hints, dt.init_device_mesh("cpu", (2,))
        for trial in range(6):
            inputs = [
                vary(x, trial, k in (*hints.keep_values, *hints.keep_layouts))
                for k, x in enumerate(example.inputs)
            ]
            for row in rows:
                try:
                    placed = [
                        x if x is None else spread(x, mesh, p) for x, p in zip(inputs, row, strict=True)
                    ]
                    outputs = dt.call(example.param, *placed, device_mesh=mesh)
                    tensors = [*(outputs if isinstance(outputs, tuple) else [outputs]), *placed]
                    results.append([y.full_tensor() for y in tensors if isinstance(y, dt.Tensor)])
                except RuntimeError:
                    results.append(None)
    with contextlib.suppress(dt.WorkerError):
        dt.synchronize()
    return results


def differs_plainly(cls, mutation, examples):
    with planted(cls, mutation), session("cpu"):
        rows = [[row.inputs for row in FACTORY.new_operator(x.param, x.inputs).rows] for x in examples]
        mutant = plain_runs(cls, zip(examples, rows, strict=True))
    with session("cpu"):
        original = plain_runs(cls, zip(examples, rows, strict=True))
    try:
        for got, wanted in zip(mutant, original, strict=True):
            if wanted is not None:
                torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4, equal_nan=True)
    except (AssertionError, TypeError):
        return True
    return False


def verdict(cls, mutation, deep):
    """Whether the mutant is "caught", "missed", "unreachable", or "equivalent" to the operator."""
    with planted(cls, mutation):
        failures = dtorch_testing.check_operator(cls, shrink=False).failures
    if failures:  # the kit rejects a row that its example cannot reach, which may change no result
        return "unreachable" if failures[0].check == "coverage" else "caught", failures[0].check
    examples = [
        x for x in examples_of(cls, "cpu") if cls(x.param, *stand_ins(x)).describe() == mutation.member
    ]
    if differs_plainly(cls, mutation, examples):
        return "missed", "a plain comparison differs"
    only = {"examples": classmethod(lambda _: [(x.param, x.inputs) for x in examples])}
    with planted(cls, mutation), patched(cls, only):
        failures = dtorch_testing.check_operator(cls, examples=deep, seed=1, shrink=False).failures
    failures = [failure for failure in failures if failure.check != "coverage"]
    return ("missed", failures[0].problem) if failures else ("equivalent", "")


def isolated(function, *args):
    """Call it in a process of its own: a mutant may hand a kernel a wrong size, and corrupt memory."""
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    child = context.Process(target=lambda: writer.send(function(*args)))
    child.start()
    child.join()
    if reader.poll():
        return reader.recv()
    if child.exitcode > 0:
        sys.exit("examining a mutant raised the error above")
    return "caught", f"the check died of signal {-child.exitcode}"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("targets", nargs="*", metavar="PLUGIN_OR_OP", help="default: every operator")
    parser.add_argument("--each", type=int, default=1, help="mutants for each operator and rule (default: 1)")
    parser.add_argument("--deep", type=int, default=200, help="calls that examine a survivor (default: 200)")
    parser.add_argument("--seed", type=int, default=0, help="picks the mutants")
    parser.add_argument("--log", type=Path, help="add each verdict to this file, and skip those that it has")
    options = parser.parse_args()
    settings.register_profile("mutants", database=None)  # one mutant's failure would help to catch the next
    settings.load_profile("mutants")
    torch.set_num_threads(1)  # a thread pool would not survive the fork
    dtorch_testing.check_operator("example::row_dot", examples=10)  # slow first imports happen here, once
    gc.freeze()  # as `dtorch check` does
    lines = options.log.read_text().splitlines() if options.log and options.log.exists() else []
    known, counts = {record["mutant"]: record for record in map(json.loads, lines)}, Counter()
    for cls in select(options.targets):
        for mutation in mutations(cls, options.each, options.seed):
            if (record := known.get(str(mutation))) is None:
                record = dict(
                    zip(("verdict", "why"), isolated(verdict, cls, mutation, options.deep), strict=True)
                )
                record |= {"operator": cls.op_type, "mutant": str(mutation)}
                if options.log:
                    with options.log.open("a") as log:
                        print(json.dumps(record), file=log)
            counts[mutation.rule, record["verdict"]] += 1
            if record["verdict"] in ("missed", "equivalent"):
                print(f"{record['verdict']}: {mutation} {record['why']}", file=sys.stderr, flush=True)
    print("| Rule | Caught | Missed | Rejected as unreachable | Change no result |\n|---|---|---|---|---|")
    for rule in RULES:
        cells = [counts[rule, kind] for kind in ("caught", "missed", "unreachable", "equivalent")]
        print(f"| {rule} | {' | '.join(map(str, cells))} |")
    caught, missed = (sum(counts[rule, kind] for rule in RULES) for kind in ("caught", "missed"))
    print(f"\nThe kit caught {caught} of the {caught + missed} mutants that change a result.")
    return int(caught < REQUIRED * (caught + missed))


if __name__ == "__main__":
    sys.exit(main())
