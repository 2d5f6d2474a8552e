"""What `dtorch plan` prints."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from dtorch_models._common.meshes import mesh_text

_COLUMNS = {
    "weight_bytes": "Weights",
    "kv_cache_bytes": "KV cache",
    "gradient_bytes": "Gradients",
    "optimizer_bytes": "Optimizer",
    "activation_bytes": "Activations",
    "peak_bytes": "Peak",
}


def _scaled(value: float, unit: str) -> str:
    """A value in three digits, with a prefix for its power of 1,000."""
    prefixes = ["", *"kMGTPE"]
    while value >= 999.5 and prefixes[1:]:
        value, prefixes = value / 1000, prefixes[1:]
    return f"{value:.3g} {prefixes[0]}{unit}"


def _time(seconds: float) -> str:
    return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:,.2f} s"


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    first, *widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in [header, *rows]
    )


def _which(sizes: Mapping[str, int], group: Sequence[Mapping[str, Any]]) -> str:
    """Name a group of devices, as in "8 at pp=1". Dims that the group spans are left out."""
    parts = []
    for name, size in sizes.items():
        held = sorted({device["coordinate"][name] for device in group})
        if len(held) < size:
            run = len(held) > 2 and held[-1] - held[0] == len(held) - 1
            parts.append(f"{name}={f'{held[0]}-{held[-1]}' if run else ','.join(map(str, held))}")
    return f"{len(group)} at {' '.join(parts)}" if parts else str(len(group))


def _devices(report: Mapping[str, Any]) -> str:
    groups: dict[tuple[str, ...], list[Any]] = {}
    columns = {key: title for key, title in _COLUMNS.items() if key in report["devices"][0]}
    for device in report["devices"]:
        held = [_scaled(device[key], "B") for key in columns]
        row = (*held, "yes" if device["fits"] else "NO", _scaled(device["flops"], "FLOP"))
        groups.setdefault(row, []).append(device)
    rows = [(_which(report["mesh"], group), *row) for row, group in groups.items()]
    return _table(["Devices", *columns.values(), "Fits", "Work"], rows)


def _collectives(report: Mapping[str, Any]) -> str:
    rows = [
        (row["kind"], ",".join(row["dims"]), f"{row['count']:,}", _scaled(row["bytes"], "B"))
        for row in report["collectives"]
    ]
    return _table(["Collective", "Over", "Count", "Bytes"], rows) if rows else "No collectives."


def _ranking(reports: Sequence[Mapping[str, Any]]) -> str:
    rows = [
        (
            mesh_text(report["mesh"]),
            _time(report["estimated_seconds"]),
            *[
                _scaled(max(d[name] for d in report["devices"]), "B")
                for name in ("weight_bytes", "peak_bytes")
            ],
            _scaled(sum(row["bytes"] for row in report["collectives"]), "B"),
        )
        for report in reports
    ]
    header = ["Mesh that fits", "Estimated time", "Most weights", "Highest peak", "Moved"]
    return _table(header, rows) + "\n\nThe first in full:" if rows else "No mesh fits. The nearest:"


def _job(training: Mapping[str, Any] | None) -> str:
    if not training:
        return ""
    notes = [
        training["optimizer"],
        training["mixed_precision"] and f"autocast to {training['mixed_precision']}",
        training["checkpointing"] and "checkpointing",
        training["lora"] and f"LoRA of rank {training['lora']} ({training['parameters']:,} parameters)",
    ]
    return f", with {', '.join(filter(None, notes))}"


def as_text(report: Mapping[str, Any]) -> str:
    """A report as tables."""
    inputs = ", ".join(f"{name} {shape}" for name, shape in report["inputs"].items())
    batches = f", {report['micro_batches']} micro-batches" if report["micro_batches"] > 1 else ""
    quantized = f", quantized to {report['quantize']}" if report["quantize"] else ""
    closing = [f"Fallback: {name}, {count} times" for name, count in report["fallbacks"].items()]
    verdict = "fits" if report["fits"] else "does NOT fit"
    closing += [
        f"It {verdict} in {_scaled(report['memory_bytes'], 'B')} a device.",
        f"Work in all: {_scaled(report['flops'], 'FLOP')}",
        f"Estimated time: {_time(report['estimated_seconds'])} (a roofline on published figures)",
    ]
    sections = [
        f"{report['class']}, {report['parameters']:,} parameters in {report['dtype']}{quantized}\n"
        f"{report['work']} on {inputs}{batches}{_job(report['training'])}",
        *([_ranking(report["ranking"])] if "ranking" in report else []),
        f"{mesh_text(report['mesh'])} on {len(report['devices'])} x {report['gpu']}\n{_devices(report)}",
        _collectives(report),
        "\n".join(closing),
    ]
    return "\n\n".join(sections)
