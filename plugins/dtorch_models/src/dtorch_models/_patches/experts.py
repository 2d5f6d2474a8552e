"""The product by a mixture's experts that transformers makes while it is recorded by `dt.capture`."""

from __future__ import annotations

import torch

EXPERTS_PRODUCT = "transformers.grouped_mm_fallback.default"


def experts_product(tokens: torch.Tensor, experts: torch.Tensor, offs: torch.Tensor) -> torch.Tensor:
    """What it calls at other times, which leaves the experts sharded."""
    return torch.nn.functional.grouped_mm(tokens, experts, offs=offs)


def has_grouped_mm() -> bool:
    """transformers also takes its own product on a GPU that lacks torch's."""
    return all(torch.cuda.get_device_capability(k) >= (8, 0) for k in range(torch.cuda.device_count()))
