"""A replacement for the experts' product that transformers calls while `dt.capture` records it."""

from __future__ import annotations

import torch

EXPERTS_PRODUCT = "transformers.grouped_mm_fallback.default"


def experts_product(tokens: torch.Tensor, experts: torch.Tensor, offs: torch.Tensor) -> torch.Tensor:
    """torch's grouped product, which leaves the experts sharded. transformers calls it when not recorded."""
    return torch.nn.functional.grouped_mm(tokens, experts, offs=offs)


def has_grouped_mm() -> bool:
    """Whether every GPU has torch's grouped product. On an older one, transformers' own must stay."""
    return all(torch.cuda.get_device_capability(k) >= (8, 0) for k in range(torch.cuda.device_count()))
