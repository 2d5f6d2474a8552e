"""Measure DTorch beside its peers, and print the tables of docs/performance.md."""

import argparse
import json
import multiprocessing
import os
import platform
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from timing import Row, Times, best

NEEDS = {
    "command": ["transformers"],
    "startup": ["transformers"],
    "decode": ["transformers"],
    "large_decode": ["transformers"],
    "quantized": ["transformers", "dtorch_ops_quantized"],
    "serving": ["transformers", "dtorch_serve"],
    "prefill": ["transformers"],
    "contention": ["transformers"],
    "peers": ["transformers"],
    "training": ["transformers"],
    "calls": [],
    "flux": ["transformers", "diffusers"],
    "pipeline": ["transformers"],
    "scaling": [],
    "processes": ["zmq"],
    "fused": [],
}
"""Each group is the module of that name, and needs these packages."""

TABLES = {
    "Language models": [
        "command",
        "startup",
        "decode",
        "large_decode",
        "quantized",
        "serving",
        "prefill",
        "contention",
        "peers",
        "training",
    ],
    "Calls, other models and scaling": ["calls", "flux", "pipeline", "scaling", "processes"],
    "Fused operators": ["fused"],
}


def run_group(name: str, device: str, rounds: int) -> list[Row]:
    return [row | {"group": name} for row in import_module(name).run(device, rounds)]


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 or value == int(value) else f"{value:#.3g}"


def spread(times: dict[str, Any]) -> str:
    if times["least"] == times["most"]:
        return figure(times["median"])
    return f"{figure(times['median'])} ({figure(times['least'])}–{figure(times['most'])})"  # noqa: RUF001


def disagreeing(row: Row) -> list[str]:
    return [name for name, times in row["times"].items() if not times.get("agrees", True)]


def verdict(row: Row) -> str:
    if {row["ours"], row["peer"]} & set(disagreeing(row)):
        return "**outputs differ**"
    return {True: "holds", False: "**missed**", None: ""}[row["met"]]


def targets(rows: list[Row]) -> str:
    lines = ["| Work | DTorch | Against | Its figure | Ratio | Target | |", "|---|---|---|---|---|---|---|"]
    for row in rows:
        ours, peer = (spread(row["times"][row[side]]) for side in ("ours", "peer"))
        value = f"{row['value']:+.3g}" if row["excess"] else f"{row['value']:.2f}"
        target = "none" if row["most"] is None else f"≤ {'+' * row['excess']}{row['most']:.3g}"
        cells = f"{row['work']}, {row['unit']}", ours, row["peer"], peer, value, target, verdict(row)
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def details(rows: list[Row]) -> str:
    """Every contender, with the time of its first turn: that includes inference and any compiling."""
    lines = [
        "| Work | Contender | Median (least to most) | Rounds | First turn, s | Output |",
        "|---" * 6 + "|",
    ]
    shown: list[Times] = []
    for row in rows:
        if row["times"] not in shown:
            shown.append(row["times"])
            for name, times in row["times"].items():
                first = f"{times['first_s']:.1f}" if "first_s" in times else ""
                work, output = f"{row['work']}, {row['unit']}", times.get("output", "")
                lines.append(
                    f"| {work} | {name} | {spread(times)} | {times['rounds']} | {first} | {output} |"
                )
    return "\n".join(lines)


def draw(rows: list[Row], path: Path) -> None:
    """The times of the group `command` as bars, with llama.cpp at its best setting for each type."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    times = next(row["times"] for row in rows if row["group"] == "command")
    labels = {name.partition(", ")[0] if name.startswith("llama.cpp") else name for name in times}
    shown = {label: times[label if label in times else best(times, label)] for label in labels}
    names = sorted(shown, key=lambda name: -shown[name]["median"])
    medians = [shown[name]["median"] for name in names]
    whiskers = [
        [abs(shown[name][end] - shown[name]["median"]) for name in names] for end in ("least", "most")
    ]
    colours = ["#1f6feb" if "dtorch" in name.lower() else "#afb8c1" for name in names]
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        axes = Figure(figsize=(7.5, 3.2), layout="constrained").subplots()
        bars = axes.barh([name.replace("`", "") for name in names], medians, xerr=whiskers, color=colours)
        axes.bar_label(bars, list(map(figure, medians)), padding=4)
        axes.set_xlabel("SmolLM2-135M, ms a token: median, least and most")
        axes.spines[["top", "right"]].set_visible(False)
        axes.figure.savefig(path, metadata={"Date": None, "Creator": None, "Type": None, "Format": None})


def hardware(device: str) -> str:
    if device == "cuda":
        return f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
    info = Path("/proc/cpuinfo")
    names = [line for line in info.read_text().splitlines() if "model name" in line] if info.exists() else []
    name = names[0].partition(":")[2].strip() if names else platform.machine()
    return f"{os.cpu_count()} cores of {name} ({torch.backends.cpu.get_cpu_capability()})"


def run_groups(names: list[str], device: str, rounds: int) -> tuple[list[Row], list[str]]:
    """The rows, and the error of each group that failed."""
    rows, failed = [], []
    for name in names:
        if missing := [module for module in NEEDS[name] if not find_spec(module)]:
            print(f"Skipped {name}: {' and '.join(missing)} not installed\n")
            continue
        print(f"measuring {name}", file=sys.stderr)
        started = time.perf_counter()
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            try:
                rows += pool.submit(run_group, name, device, rounds).result()
            except Exception as error:  # the other groups take minutes, and must not be lost
                failed.append(f"{name} failed: {error.__cause__ or error!s}")
        print(f"{name} took {time.perf_counter() - started:.0f} s", file=sys.stderr)
    return rows, failed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"some of {', '.join(NEEDS)}; by default all")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=5, help="timed turns of each contender")
    parser.add_argument(
        "--json", type=Path, help="keep the rows in this file; its other groups stay, and are printed"
    )
    parser.add_argument(
        "--chart", type=Path, help="draw the group command to this SVG file; needs matplotlib"
    )
    args = parser.parse_args()
    names = args.groups or list(NEEDS)
    if not set(names) <= set(NEEDS) or args.rounds < 1:
        parser.error(f"the groups are {', '.join(NEEDS)}, and --rounds is at least 1")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    earlier = json.loads(args.json.read_text()) if args.json and args.json.exists() else []
    kept = [row for row in earlier if row["group"] not in names]
    chartable = args.device == "cpu" and "command" in [*names, *(row["group"] for row in kept)]
    if args.chart and not (chartable and find_spec("matplotlib")):
        parser.error("--chart needs the group command, on the CPU, and matplotlib")
    rows, failed = run_groups(names, args.device, args.rounds)
    rows = sorted(kept + rows, key=lambda row: list(NEEDS).index(row["group"]))
    if args.json:
        args.json.write_text(json.dumps(rows, indent=1))
    print(f"{hardware(args.device)}, torch {torch.__version__}\n")
    for title, groups in TABLES.items():
        if shown := [row for row in rows if row["group"] in groups]:
            print(f"## {title}\n\n{targets(shown)}\n")
    print(f"## Every contender\n\n{details(rows)}")
    if args.chart and any(row["group"] == "command" for row in rows):
        draw(rows, args.chart)
    failed += [f"{row['work']}: the output of {name} differs" for row in rows for name in disagreeing(row)]
    if failed:
        sys.exit("\n".join(dict.fromkeys(failed)))


if __name__ == "__main__":
    main()
