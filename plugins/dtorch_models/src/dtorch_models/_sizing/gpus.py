"""Published figures of GPUs. docs/running/planning.md names the source of each."""

from __future__ import annotations

from typing import NamedTuple


class Gpu(NamedTuple):
    """A GPU's memory in bytes, and its rates a second. FLOPs are dense, and `link` is one direction's."""

    name: str
    memory: float
    half_flops: float
    float_flops: float
    bandwidth: float
    link: float


GPUS = {
    "a100": Gpu("A100 SXM 80 GB", 80e9, 312e12, 19.5e12, 2.039e12, 300e9),
    "a100-40": Gpu("A100 SXM 40 GB", 40e9, 312e12, 19.5e12, 1.555e12, 300e9),
    "h100": Gpu("H100 SXM", 80e9, 989.4e12, 66.9e12, 3.35e12, 450e9),
    "h200": Gpu("H200 SXM", 141e9, 989.4e12, 66.9e12, 4.8e12, 450e9),
    "b200": Gpu("B200", 180e9, 2250e12, 75e12, 8e12, 900e9),
    "l40s": Gpu("L40S", 48e9, 362.05e12, 91.6e12, 0.864e12, 32e9),
}
