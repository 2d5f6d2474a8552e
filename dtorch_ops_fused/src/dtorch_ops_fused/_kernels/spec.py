"""What a kernel computes, which is also what a compiled one is specialised to."""

from __future__ import annotations

import hashlib
import json
from typing import NamedTuple

LEADING = 3  # dims before the last. Their lengths and strides are arguments, so no length recompiles.


class KernelSpec(NamedTuple):
    """All that a kernel is specialised to.

    Attributes:
        formula: A name in `FORMULAS`.
        device: The device, or its type.
        inputs: The name of each input's dtype, or None for an absent input.
        output: The name of the result's dtype.
        width: The length of the last dim, or None if that is dynamic too.
        constants: The formula's numbers, such as `eps`.
        unit: A divisor of the last length and of all other strides, which lets Triton use wide loads. The
            compiled kernel is given those strides in units, and the last length too if it is dynamic.
    """

    formula: str
    device: str
    inputs: tuple[str | None, ...]
    output: str
    width: int | None
    constants: tuple[float, ...]
    unit: int = 1

    def __str__(self) -> str:
        return f"{self.formula} ({self.output}{f', width {self.width}' if self.width else ''}, {self.device})"


def digest_of(source: str, arguments: object) -> str:
    """The checksum that is stored with a compiled kernel, so that damage to it shows."""
    return hashlib.sha256(json.dumps([source, arguments]).encode()).hexdigest()
