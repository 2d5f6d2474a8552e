"""Run torch's operator database on sharded and Partial inputs, and compare with plain torch.

Exits with 1 if DTorch gives a wrong result, hangs, or is right on every sample for under 98% of operators.
"""

from __future__ import annotations

import argparse
import json
import random
import sys
import warnings
from collections import Counter
from functools import partial
from typing import Any

import torch
from calls import PLACEMENTS, operators, samples
from subjects import Call, DTensor, DTorch, sweep

_FAULTS = ("wrong", "hangs", "raises")  # an operator counts under the first that any of its calls has


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="conformance", description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="OPERATOR", help="such as topk or linalg.svd; default: all"
    )
    parser.add_argument("--samples", type=int, default=3, help="for each operator; 0 takes all (default: 3)")
    parser.add_argument("--slice", type=int, metavar="N", help="draw only N operators")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--devices", type=int, nargs="*", default=[2, 3], help="DTorch's meshes (default: 2 3)"
    )
    parser.add_argument("--backward", action="store_true", help="compare gradients too, where torch has them")
    parser.add_argument("--dtensor", action="store_true", help="also run DTensor, on 2 gloo ranks")
    parser.add_argument("--timeout", type=float, default=20, help="seconds after which a call counts as hung")
    parser.add_argument("--json", action="store_true", help="print every call's verdict as JSON")
    options = parser.parse_args()
    if unknown := set(options.names) - set(operators()):
        parser.error(f"not among op_db's deterministic float32 operators: {', '.join(sorted(unknown))}")
    if options.samples < 0 or min([*options.devices, 1 if options.slice is None else options.slice]) < 1:
        parser.error("--samples must be 0 or more, and --slice and --devices 1 or more")
    return options


def measure(subject: Any, calls: list[Call], timeout: float) -> dict[str, Any]:
    records = []
    for (sample, placement), verdict in zip(calls, sweep(subject, calls, timeout), strict=True):
        call = {"operator": sample.operator, "sample": sample.number, "placement": placement}
        records.append(call | verdict._asdict())
        if verdict.kind in _FAULTS:
            line = "{kind}: {operator}, sample {sample}, {placement}: {detail}".format(**records[-1])
            print(f"[{len(records)}/{len(calls)}] {subject.name}: {line[:400]}", file=sys.stderr)
    worst = {record["operator"]: "right" for record in records}
    for fault in reversed(_FAULTS):
        worst |= {record["operator"]: fault for record in records if record["kind"] == fault}
    return {"name": subject.name, "operators": worst, "calls": records}


def show(reports: list[dict[str, Any]]) -> None:
    print("| | Operators | Right | Raise | Hang or crash | Silently wrong | Calls | No communication |")
    print("|---" * 8 + "|")
    for report in reports:
        count, kinds = len(report["operators"]), Counter(report["operators"].values())
        calls, local = len(report["calls"]), sum(call["kind"] == "local" for call in report["calls"])
        cells = [report["name"], count, f"{kinds['right']} ({kinds['right'] / count:.1%})"]
        cells += [*(kinds[fault] for fault in reversed(_FAULTS)), calls, f"{local} ({local / calls:.1%})"]
        print("|", " | ".join(map(str, cells)), "|")


def passes(report: dict[str, Any]) -> bool:
    kinds = Counter(report["operators"].values())
    return not kinds["wrong"] and not kinds["hangs"] and kinds["right"] >= 0.98 * kinds.total()


def main() -> int:
    options, known = parse(), operators()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # a thread pool would not survive the fork
    names = options.names or list(known)
    if options.slice:
        names = random.Random(options.seed).sample(names, min(options.slice, len(names)))
    draw = partial(samples, count=options.samples, seed=options.seed, backward=options.backward)
    drawn = [sample for name in names for sample in draw(name, known[name])]
    if not drawn:
        sys.exit("these operators have no sample with dense tensors to distribute")
    calls = [(sample, placement) for sample in drawn for placement in PLACEMENTS]
    ours = [measure(DTorch(devices), calls, options.timeout) for devices in options.devices]
    reports = ours + ([measure(DTensor(), calls, options.timeout)] if options.dtensor else [])
    if options.json:
        print(json.dumps(reports))
    else:
        show(reports)
    return 0 if all(map(passes, ours)) else 1


sys.exit(main())
