"""From floats to codes and scales, and back, on plain tensors."""

from __future__ import annotations

from collections.abc import Iterator

import torch

GROUP = 32
"""The number of neighbours in a row that `quantize` gives one scale."""

# A group's largest weight becomes minus one of these numbers, whichever loses least. Past 8 it is clipped.
_EXTREME_CODES = {8: (127.0,), 4: (8.0, 7.0, 7.5, 8.6)}


def codes_per_byte(dtype: torch.dtype) -> int:
    return 2 if dtype == torch.uint8 else 1


def row_blocks(matrix: torch.Tensor, elements: int) -> Iterator[slice]:
    """Runs of rows with about this many elements each. There is always one."""
    rows, width = matrix.shape
    step = max(1, elements // max(width, 1))
    return (slice(start, start + step) for start in range(0, max(rows, 1), step))


def pack_int4(values: torch.Tensor) -> torch.Tensor:
    """int8 values from -8 to 7 as two's complement nibbles, the first of each pair in the low one."""
    return (values[..., 1::2] << 4 | values[..., ::2] & 15).view(torch.uint8)


def decode(codes: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The rows that these codes and scales stand for."""
    if codes.dtype == torch.uint8:
        signed = codes.view(torch.int8)
        codes = torch.stack([signed << 4, signed], -1).flatten(-2) >> 4
    groups, wide = scales.shape[-1], torch.promote_types(scales.dtype, dtype)
    grouped = torch.unflatten(codes, -1, (groups, codes.shape[-1] // max(groups, 1)))
    return (grouped * scales.to(wide).unsqueeze(-1)).flatten(-2).to(dtype).contiguous()


def encode(weight: torch.Tensor, bits: int, scale_dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes and scales of these rows. Those of a group depend on that group alone."""
    groups = torch.unflatten(weight.float().contiguous(), -1, (weight.shape[-1] // GROUP, GROUP))
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    extreme, limit = torch.where(high > -low, high, low), 2 ** (bits - 1)

    def rounded(scales: torch.Tensor) -> torch.Tensor:
        return (groups / scales.masked_fill(scales == 0, 1)).round_().clamp_(-limit, limit - 1)

    def error(scales: torch.Tensor) -> torch.Tensor:
        return rounded(scales).mul_(scales).sub_(groups).square_().sum(-1, keepdim=True)

    scales, *others = [(extreme / -code).to(scale_dtype).float() for code in _EXTREME_CODES[bits]]
    least = error(scales) if others else scales
    for other in others:
        found = error(other)
        scales, least = torch.where(found < least, other, scales), torch.minimum(found, least)
    codes = rounded(scales).nan_to_num_().to(torch.int8).flatten(-2)
    return pack_int4(codes) if bits == 4 else codes, scales.squeeze(-1)
