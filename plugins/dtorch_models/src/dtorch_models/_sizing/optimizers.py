"""The optimizers that `dtorch plan --train` offers. The command reads this before torch is imported."""

from __future__ import annotations

from typing import NamedTuple


class Optimizer(NamedTuple):
    """A class of `torch.optim`, its options, and how many tensors of a weight's size it keeps for each."""

    name: str
    options: dict[str, object]
    states: int


OPTIMIZERS = {
    "adamw": Optimizer("AdamW", {}, 2),
    "adamw-fused": Optimizer("AdamW", {"fused": True}, 2),
    "adam": Optimizer("Adam", {}, 2),
    "sgd": Optimizer("SGD", {}, 0),
    "sgd-momentum": Optimizer("SGD", {"momentum": 0.9}, 1),
}
